//! A gate's limit, used from a handler with a key of the app's choosing.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::identity::{Address, Clients};
use super::limit::{Level, LimitRule};
use super::reply::Reply;
use super::rules::Rules;
use crate::algorithms::bucket::Demand;
use crate::algorithms::decision::Decision;
use crate::limit::{Charge, Pending};
use crate::values::key::{Key, KeyWriter};
use crate::values::refusal::{Reason, Refusal};
use crate::values::store_error::StoreError;

/// One of a gate's limits, from [`Gate::limit`](crate::Gate::limit). It keeps the quota that was
/// in force then, so get it anew for each use.
///
/// The buckets are those that routes charge: for `key = "user"` pass the user, for `"ip"` an
/// `IpAddr`, for `"global"` pass `()`, and for a list a tuple.
#[derive(Clone)]
pub struct NamedLimit {
    rules: Arc<Rules>,
    index: usize,
    /// `None` for an unlimited plan.
    level: Option<usize>,
}

impl NamedLimit {
    pub(super) fn new(rules: Arc<Rules>, name: &str) -> Option<Self> {
        Some(Self { index: rules.limit(name)?.index, level: Some(0), rules })
    }

    /// Uses the quota of `plan`, or the base quota if the limit has no such plan.
    #[must_use]
    pub fn plan(self, plan: &str) -> Self {
        Self { level: self.rules.limits[self.index].level_of(Some(plan)), ..self }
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
        let (limit, level) = self.parts();
        let full = Decision::full(&level.tier.quota);
        if self.level.is_none() {
            return Ok(full);
        }
        let mut pending = Pending([self.charge(key, cost)].into());
        let made = pending.make(false).await;
        let decision = pending.0[0].decision().unwrap_or(full);
        limit.own_counters.count(decision.is_allowed());
        if !decision.is_allowed() {
            limit.meter.count_refusal();
        }
        if !limit.shadow {
            let unavailable = Refusal::new(Reason::StoreUnavailable).retry_in(Refusal::SOON);
            made.map_err(|_| self.rules.reply(&unavailable))?;
            if let Some(refusal) = limit.refusal_for(&decision) {
                let fields =
                    self.rules.report(limit, level, &decision).into_iter().flat_map(|r| r.fields());
                let reply = self.rules.reply(&refusal);
                return Err(fields
                    .fold(reply, |reply, (field, value)| reply.with_header(field.name(), value)));
            }
            pending.turn().await;
        }
        pending.keep();
        Ok(if decision.is_allowed() { decision } else { full })
    }

    /// Whether a request would pass, and what the bucket holds. Charges nothing.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is away.
    pub async fn peek(&self, key: impl Key) -> Result<Decision, StoreError> {
        match self.level {
            Some(_) => self.charge(key, 1).peek().await,
            None => Ok(Decision::full(&self.parts().1.tier.quota)),
        }
    }

    /// Refills the key's bucket.
    ///
    /// # Errors
    ///
    /// If the limit is in Redis, and that is away.
    pub async fn reset(&self, key: impl Key) -> Result<(), StoreError> {
        self.charge(key, 1).reset().await
    }

    fn parts(&self) -> (&LimitRule, &Level) {
        let limit = &self.rules.limits[self.index];
        (limit, &limit.levels[self.level.unwrap_or(0)])
    }

    fn charge(&self, key: impl Key, cost: u64) -> Charge {
        let ((limit, level), digester) = (self.parts(), &self.rules.digester);
        let key = AsRoutesHaveIt(&self.rules.clients, key);
        #[cfg(feature = "redis")]
        if limit.meter.is_shared() {
            return limit.remote_charge(
                level,
                crate::store::redis::EncodedKey::of(key),
                cost,
                digester,
            );
        }
        let demand = Demand::new(&level.tier.quota, cost);
        Charge::new(limit.meter.clone(), level.tier, digester.digest(key), demand)
    }
}

impl fmt::Debug for NamedLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NamedLimit").field(&self.parts().0.meter.name).finish()
    }
}

/// A request's numbers are text, and its IPv6 address is a prefix.
struct AsRoutesHaveIt<'a, T>(&'a Clients, T);

impl<K: Key> Key for AsRoutesHaveIt<'_, K> {
    fn write(&self, out: &mut impl KeyWriter) {
        self.1.write(&mut AsRoutesHaveIt(self.0, out));
    }
}

impl<W: KeyWriter> KeyWriter for AsRoutesHaveIt<'_, &mut W> {
    fn bytes(&mut self, bytes: &[u8]) {
        self.1.bytes(bytes);
    }

    fn integer(&mut self, integer: i128) {
        self.1.bytes(itoa::Buffer::new().format(integer).as_bytes());
    }

    fn address(&mut self, address: IpAddr) {
        self.0.write(Address::new(address), self.1);
    }
}
