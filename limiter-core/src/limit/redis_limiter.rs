//! A keyed limiter that a fleet shares.

use std::time::Duration;

use super::charge::{Charge, Keys, LimitStore, Terms};
use super::charges::Charges;
use super::limiter::retry_until;
use super::shared::SharedLimit;
use super::state::LimitState;
use crate::metrics::Labels;
use crate::store::memory::{DEFAULT_MAX_KEYS, Tier};
use crate::store::redis::{OnOutage, Redis};
use crate::values::decision::Decision;
use crate::values::error::{ConfigError, require_name};
use crate::values::key::Key;
use crate::values::permit::Permit;
use crate::values::quota::Quota;
use crate::values::refusal::Refusal;
use crate::values::store_error::StoreError;
use crate::values::time::Clock;

/// [`Limiter`](crate::Limiter)'s twin on Redis: every process that uses the same prefix and name
/// shares its counts.
///
/// While Redis is unreachable, charges follow the store's [`OnOutage`](crate::OnOutage), and fail only
/// under `Refuse`.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
/// use limiter_core::{Quota, Redis, RedisLimiter, StoreConfig};
///
/// let redis = Redis::new(StoreConfig::url("redis://127.0.0.1:6379", "shop"))?;
/// let mail = RedisLimiter::new(&redis, "mail", Quota::token_bucket(5, Duration::from_secs(60))?)?;
/// if mail.check("ann@example.com").await?.is_allowed() { /* send it */ }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct RedisLimiter {
    store: LimitStore,
    tier: Tier,
}

impl RedisLimiter {
    /// A limiter whose counts are stored under `name`.
    ///
    /// # Errors
    ///
    /// Unless `name` is 1 to 64 ASCII letters, digits, `_`, `-` or `.`.
    pub fn new(redis: &Redis, name: &str, quota: Quota) -> Result<Self, ConfigError> {
        require_name(name).map_err(|error| error.within("name"))?;
        Ok(Self::named(redis, name, quota, DEFAULT_MAX_KEYS, None))
    }

    /// The limiter for a cache's load budget, which stays in force while Redis is unreachable. Its name
    /// is one that no limit can have.
    pub(crate) fn for_cache(redis: &Redis, name: &str, quota: Quota) -> Self {
        Self::named(redis, &format!("cache:{name}"), quota, 1, Some(OnOutage::Local)).lease(false)
    }

    fn named(
        redis: &Redis,
        name: &str,
        quota: Quota,
        max_keys: u64,
        on_outage: Option<OnOutage>,
    ) -> Self {
        let (state, tier) = LimitState::new(name, Labels::NONE, quota, max_keys, Clock::system());
        let shared = Some(SharedLimit::new(redis, &state));
        Self {
            store: LimitStore {
                keys: Keys { state, shared },
                bans: None,
                on_outage,
                may_lease: true,
            },
            tier,
        }
    }

    /// Whether a busy key of a large token bucket is served from tokens that this replica has taken ahead
    /// of time. Default true. The fleet keeps to its quota either way, but with leases what a decision says
    /// is left is an estimate.
    #[must_use]
    pub fn lease(mut self, lease: bool) -> Self {
        self.store.may_lease = lease;
        self
    }

    /// Charges one request, if it can go now.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable and the store has [`OnOutage::Refuse`](crate::OnOutage::Refuse).
    #[inline]
    pub async fn check(&self, key: impl Key) -> Result<Decision, StoreError> {
        if let Some(decision) = self.take_leased(&key, 1) {
            return Ok(decision);
        }
        self.take_turn(&mut self.charges(key, 1, Duration::ZERO)).await
    }

    /// Like [`check`](Self::check), for a request that counts as `cost`.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable and the store has [`OnOutage::Refuse`](crate::OnOutage::Refuse).
    pub async fn check_cost(&self, key: impl Key, cost: u64) -> Result<Decision, StoreError> {
        if let Some(decision) = self.take_leased(&key, cost) {
            return Ok(decision);
        }
        self.take_turn(&mut self.charges(key, cost, Duration::ZERO)).await
    }

    /// Like [`check`](Self::check), and holds a place in flight until the permit is dropped. It is the way
    /// to use a [concurrency](Quota::concurrency) quota, for which the other calls hold nothing.
    ///
    /// # Errors
    ///
    /// If the request is refused, which it also is while Redis is unreachable under
    /// [`OnOutage::Refuse`](crate::OnOutage::Refuse).
    pub async fn acquire(&self, key: impl Key) -> Result<Permit, Refusal> {
        let mut charges = self.charges(key, 1, Duration::ZERO);
        let decision = self.take_turn(&mut charges).await;
        let decision = decision.map_err(|_| Refusal::store_unavailable())?;
        decision
            .refusal()
            .map_or(Ok(()), |refusal| Err(refusal.by(&self.store.keys.state.name)))?;
        Ok(Permit::new(decision, self.tier.quota.is_concurrency().then_some(charges)))
    }

    /// Whether a request would pass, and what the key has left. Charges nothing.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable.
    pub async fn peek(&self, key: impl Key) -> Result<Decision, StoreError> {
        self.charge(key, 1, Duration::ZERO).peek().await
    }

    /// Forgives all that the key has spent.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable.
    pub async fn reset(&self, key: impl Key) -> Result<(), StoreError> {
        self.charge(key, 1, Duration::ZERO).reset().await
    }

    /// Charges `cost` and waits for its turn, as [`Limiter::wait`](crate::Limiter::wait) does.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable and the store has [`OnOutage::Refuse`](crate::OnOutage::Refuse).
    pub async fn wait(
        &self,
        key: impl Key,
        cost: u64,
        deadline: Duration,
    ) -> Result<Decision, StoreError> {
        if self.tier.quota.is_bucket() {
            return self.take_turn(&mut self.charges(key, cost, deadline)).await;
        }
        let clock = &self.store.keys.state.clock;
        let attempt = move || {
            let mut charges = self.charges(&key, cost, deadline);
            async move { self.take_turn(&mut charges).await }
        };
        Box::pin(retry_until(clock, clock.now() + deadline, attempt)).await
    }

    /// The fast path: takes `cost` from the key's lease, without building a [`Charge`].
    #[inline(always)]
    fn take_leased(&self, key: impl Key, cost: u64) -> Option<Decision> {
        let digest = self.store.has_leases().then(|| self.store.digest(key))?;
        self.store.take_leased(digest, &self.tier.quota, cost)
    }

    /// Makes the charge, and waits out its delay.
    async fn take_turn(&self, charges: &mut Charges) -> Result<Decision, StoreError> {
        charges.reserve(false).await?;
        let decision = charges.decisions().flatten().next();
        let decision = decision.unwrap_or(Decision::untouched(self.tier.quota.burst()));
        if let Some(delay) = decision.delay() {
            let LimitState { clock, waits, .. } = &*self.store.keys.state;
            waits.record(delay);
            Box::pin(clock.timer(clock.now() + delay)).await;
        }
        charges.iter_mut().for_each(Charge::keep);
        Ok(decision)
    }

    /// The size of the fleet that an outage divides the quota by.
    pub fn replicas(&self) -> u64 {
        self.store.keys.shared.as_ref().map_or(1, |shared| shared.replicas())
    }

    #[inline(always)]
    fn charges(&self, key: impl Key, cost: u64, patience: Duration) -> Charges {
        self.charge(key, cost, patience).into()
    }

    #[inline(always)]
    fn charge(&self, key: impl Key, cost: u64, patience: Duration) -> Charge {
        self.store.charge(key, Terms { patience: Some(patience), ..Terms::new(self.tier, cost) })
    }
}
