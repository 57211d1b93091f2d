//! A gate's limit, used from a handler with a key of the app's choosing.

use std::fmt;
use std::sync::Arc;

use super::reload::Rulebook;
use crate::gate::admit::{Admission, Claim};
use crate::gate::identity::HandlerKey;
use crate::gate::rules::{LimitRule, Rules};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::reply::Reply;
use crate::values::store_error::StoreError;

/// One of a gate's limits, from [`Gate::limit`](crate::Gate::limit). It follows the settings in
/// force. While a reload has removed the limit, it enforces those that it was made with.
///
/// The buckets are those that routes charge. For `key = "user"` pass the user, for `"ip"` an address
/// or its text, for `"global"` pass `()`, and for a list a tuple.
#[derive(Clone)]
pub struct NamedLimit {
    pub(super) rulebook: Arc<Rulebook>,
    /// The limit as it was when this handle was made, for use while a reload has removed it.
    pub(super) original: Arc<LimitRule>,
    pub(super) plan: Option<Box<str>>,
}

impl NamedLimit {
    /// Uses the quota of `plan`. If the limit has no such plan, that is logged once and the base
    /// quota applies.
    #[must_use]
    pub fn plan(self, plan: &str) -> Self {
        Self { plan: Some(plan.into()), ..self }
    }

    /// Charges one request, and waits out a leaky bucket's delay.
    ///
    /// # Errors
    ///
    /// The gate's usual reply to the refusal, for the adapter's `respond`.
    pub async fn check(&self, key: impl Key) -> Result<Decision, Reply> {
        self.check_cost(key, 1).await
    }

    /// Like [`check`](Self::check), for a request that counts as `cost`.
    ///
    /// # Errors
    ///
    /// The gate's usual reply to the refusal, for the adapter's `respond`.
    pub async fn check_cost(&self, key: impl Key, cost: u64) -> Result<Decision, Reply> {
        let rules = self.rulebook.rules.load_full();
        let Some(claim) = self.claim(&rules, self.plan.as_deref(), cost) else {
            return Ok(Decision::UNLIMITED);
        };
        let mut admission = Admission::new(&rules);
        admission.add(claim, respell(&rules, &claim, key, false), false);
        match admission.admit().await {
            Ok(grant) => {
                let untouched = Decision::untouched(claim.plan.tier.quota.burst());
                Ok(grant.tightest.map_or(untouched, |tightest| tightest.decision))
            }
            Err(denial) => {
                let quota = denial.tightest.and_then(|tightest| tightest.status(&rules));
                let fields = quota.into_iter().flat_map(|quota| quota.fields());
                let reply = rules.reply(&denial.refusal, Some(claim.limit));
                Err(fields
                    .fold(reply, |reply, (field, value)| reply.with_header(field.name(), value)))
            }
        }
    }

    /// Whether a request would pass, and what the bucket holds. Charges nothing.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is unreachable.
    pub async fn peek(&self, key: impl Key) -> Result<Decision, StoreError> {
        let rules = self.rulebook.rules.load_full();
        let Some(claim) = self.claim(&rules, self.plan.as_deref(), 1) else {
            return Ok(Decision::UNLIMITED);
        };
        let charge = claim.limit.store.charge(
            claim.plan.tier,
            respell(&rules, &claim, key, false),
            claim.cost,
            false,
        );
        charge.peek().await
    }

    /// Refills the key's bucket. A request that lacks a part of its key is counted by its address,
    /// so text that is an address also refills the bucket of such requests.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is unreachable.
    pub async fn reset(&self, key: impl Key) -> Result<(), StoreError> {
        let rules = self.rulebook.rules.load_full();
        // A key has one bucket whatever its plan.
        let Some(claim) = self.claim(&rules, None, 1) else { return Ok(()) };
        let store = &claim.limit.store;
        let keys = [false, true].map(|as_addresses| respell(&rules, &claim, &key, as_addresses));
        let are_same = store.digest(&keys[0]) == store.digest(&keys[1]);
        let charges = keys.map(|key| store.charge(claim.plan.tier, key, claim.cost, false));
        for charge in charges.into_iter().take(if are_same { 1 } else { 2 }) {
            charge.reset().await?;
        }
        Ok(())
    }

    /// `None` if the plan is unlimited.
    fn claim<'r>(&'r self, rules: &'r Rules, plan: Option<&str>, cost: u64) -> Option<Claim<'r>> {
        let limit = rules.limit_named(self.original.name()).unwrap_or(&self.original);
        let plan = plan.map_or(Some(&limit.base), |plan| limit.plan_named(plan))?;
        Some(Claim { limit, plan, cost, counters: &limit.handler_counters, has_identity: None })
    }
}

fn respell<'r, K>(
    rules: &'r Rules,
    claim: &Claim<'r>,
    key: K,
    as_addresses: bool,
) -> HandlerKey<'r, K> {
    HandlerKey { key, sources: &claim.limit.key, clients: &rules.clients, as_addresses }
}

impl fmt::Debug for NamedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NamedLimit").field(self.original.name()).finish()
    }
}
