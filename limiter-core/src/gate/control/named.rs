//! A gate's limit, used from a handler with a key of the app's choosing.

use std::fmt;
use std::sync::Arc;

use super::reload::Rulebook;
use crate::gate::admit::{Admission, Claim};
use crate::gate::identity::{HandlerKey, Identity};
use crate::gate::rules::{Allowed, IdentityPlans, LimitRule, PlanRule, Rules};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::permit::Permit;
use crate::values::quota::Quota;
use crate::values::reply::Reply;
use crate::values::store_error::StoreError;

/// One of a gate's limits, from [`Gate::limit`](crate::Gate::limit). It follows the settings in
/// force. While a reload has removed the limit, it enforces those that it was made with.
///
/// The keys are those that routes charge. For `key = "user"` pass the user, for `"ip"` an address
/// or its text, for `"global"` pass `()`, and for a list a tuple.
#[derive(Clone)]
pub struct NamedLimit {
    pub(super) rulebook: Arc<Rulebook>,
    /// The limit as it was when this handle was made, for use while a reload has removed it.
    pub(super) original: Arc<LimitRule>,
    pub(super) plan: Option<Box<str>>,
    pub(super) quota: Option<Quota>,
}

impl NamedLimit {
    /// Uses the quota of `plan`. If the limit has no such plan, that is logged once and the base
    /// quota applies.
    #[must_use]
    pub fn plan(self, plan: &str) -> Self {
        Self { plan: Some(plan.into()), ..self }
    }

    /// Uses the quota that a request with `identity` has: its plan's, or its own.
    #[must_use]
    pub fn for_identity(self, identity: &Identity) -> Self {
        let has_plans = self.limit(&self.rulebook.rules.load()).plans.has_plans();
        let plan = identity.plan().filter(|_| has_plans).map(Into::into);
        Self { plan, quota: identity.quota(self.original.name()), ..self }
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
        Ok(self.admit(key, cost).await?.decision())
    }

    /// Like [`check`](Self::check), and holds a place in flight until the permit is dropped. It is the way
    /// to use a concurrency limit, for which the other calls hold nothing.
    ///
    /// # Errors
    ///
    /// The gate's usual reply to the refusal, for the adapter's `respond`.
    pub async fn acquire(&self, key: impl Key) -> Result<Permit, Reply> {
        self.admit(key, 1).await
    }

    async fn admit(&self, key: impl Key, cost: u64) -> Result<Permit, Reply> {
        let (rules, identity_plans) = (self.rulebook.rules.load_full(), IdentityPlans::default());
        let (limit, mut admission) = (self.limit(&rules), Admission::new(&rules, &identity_plans));
        let key = respell(&rules, limit, key, false);
        let seen = limit.see(&key);
        let claim = |plan| Claim { seen, ..Claim::new(limit, plan, cost) };
        let unlimited = || Permit::new(Decision::UNLIMITED, None::<()>);
        let claim = match self.allowed(limit, &key, &identity_plans) {
            Allowed::Quota(plan) => claim(plan),
            Allowed::Blocked => {
                let refusal = claim(&limit.plans.base).block();
                return if limit.shadow {
                    Ok(unlimited())
                } else {
                    Err(rules.reply(&refusal, None))
                };
            }
            Allowed::Unlimited => return Ok(unlimited()),
        };
        admission.add(claim, key, false);
        match admission.admit().await {
            Ok(grant) => {
                let untouched = Decision::untouched(claim.plan.tier.quota.burst());
                let decision = grant.tightest.map_or(untouched, |tightest| tightest.decision);
                Ok(Permit::new(decision, limit.has_places().then(|| admission.into_charges())))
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

    /// Whether a request would pass, and what the key has left. Charges nothing.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is unreachable.
    pub async fn peek(&self, key: impl Key) -> Result<Decision, StoreError> {
        let rules = self.rulebook.rules.load_full();
        let limit = self.limit(&rules);
        self.peek_as_is(limit, respell(&rules, limit, key, false)).await
    }

    /// [`Self::peek`] for a key that is spelled as a request's.
    pub(super) async fn peek_as_is(
        &self,
        limit: &LimitRule,
        key: impl Key,
    ) -> Result<Decision, StoreError> {
        let identity_plans = IdentityPlans::default();
        let charge = match self.allowed(limit, &key, &identity_plans) {
            Allowed::Quota(plan) => Claim::new(limit, plan, 1).charge(key, false),
            Allowed::Unlimited => return Ok(Decision::UNLIMITED),
            Allowed::Blocked => return Ok(Decision::BLOCKED),
        };
        charge.peek().await
    }

    /// Forgives all that the key has spent, and lifts its ban. A request that lacks a part of its key is
    /// counted by its address, so text that is an address also forgives such requests.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is unreachable.
    pub async fn reset(&self, key: impl Key) -> Result<(), StoreError> {
        let rules = self.rulebook.rules.load_full();
        let limit = self.limit(&rules);
        let keys = [false, true].map(|as_addresses| respell(&rules, limit, &key, as_addresses));
        let are_same = limit.store.digest(&keys[0]) == limit.store.digest(&keys[1]);
        for key in keys.into_iter().take(if are_same { 1 } else { 2 }) {
            reset_as_is(limit, key).await?;
        }
        Ok(())
    }

    fn limit<'r>(&'r self, rules: &'r Rules) -> &'r LimitRule {
        rules.limit_named(self.original.name()).unwrap_or(&self.original)
    }

    fn allowed<'r>(
        &self,
        limit: &'r LimitRule,
        key: impl Key,
        identity_plans: &'r IdentityPlans,
    ) -> Allowed<&'r PlanRule> {
        limit.allowed_for(
            key,
            limit.allowed(self.plan.as_deref(), self.quota.map(|quota| (quota, identity_plans))),
        )
    }
}

/// Forgives a key that is spelled as a request's.
pub(super) async fn reset_as_is(limit: &LimitRule, key: impl Key) -> Result<(), StoreError> {
    // A key has one count whatever its plan, and another while an operator has raised its quota.
    let base = &limit.plans.base;
    let raised = match limit.allowed_for(&key, Allowed::Quota(base)) {
        Allowed::Quota(plan) if plan.salt != base.salt => Some(plan),
        _ => None,
    };
    for charge in Vec::from_iter(
        [base].into_iter().chain(raised).map(|plan| Claim::new(limit, plan, 1).charge(&key, false)),
    ) {
        charge.reset().await?;
    }
    Ok(())
}

pub(super) fn respell<'r, K>(
    rules: &'r Rules,
    limit: &'r LimitRule,
    key: K,
    as_addresses: bool,
) -> HandlerKey<'r, K> {
    HandlerKey { key, sources: &limit.key, clients: &rules.clients, as_addresses }
}

impl fmt::Debug for NamedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NamedLimit").field(self.original.name()).finish()
    }
}
