//! A keyed limiter in this process.

use std::sync::Arc;
use std::time::Duration;

use crate::algorithms::bucket::{self, Demand};
use crate::store::memory::{
    BucketRef, Buckets, DEFAULT_MAX_KEYS, Digester, Tier, require_max_keys,
};
use crate::values::decision::Decision;
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::quota::Quota;
use crate::values::time::Clock;

/// One bucket per key, in memory. Clones share the buckets.
///
/// Only [`wait`](Self::wait) needs a runtime, and nothing needs cleaning up. An address is a key as
/// it stands: a [`Gate`](crate::Gate) groups IPv6 clients by prefix, and this does not.
///
/// ```
/// use std::time::Duration;
/// use limiter_core::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::token_bucket(2, Duration::from_secs(60))?);
/// assert!(limiter.check("ann").is_allowed());
/// assert!(limiter.check("ann").is_allowed());
/// assert!(limiter.check("ann").retry_after() > Some(Duration::from_secs(20)));
/// # Ok::<(), limiter_core::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Limiter(Arc<LimiterState>);

#[derive(Debug)]
struct LimiterState {
    buckets: Buckets,
    tier: Tier,
    /// The demand of a plain check, worked out once.
    single: Demand,
    digester: Digester,
    clock: Clock,
}

impl Limiter {
    /// A limiter on real time that holds up to 1,000,000 keys.
    pub fn new(quota: Quota) -> Self {
        Self::builder(quota).finish()
    }

    /// Starts a limiter with another clock or cap on keys.
    pub fn builder(quota: Quota) -> LimiterBuilder {
        LimiterBuilder { quota, max_keys: DEFAULT_MAX_KEYS, clock: None }
    }

    /// A limiter for one key.
    pub(crate) fn single(quota: Quota, clock: Clock) -> Self {
        Self::builder(quota).max_keys(1).clock(clock).finish()
    }

    /// Charges one request, if it can go now. On a leaky bucket that means nobody is ahead of it;
    /// [`wait`](Self::wait) joins the queue.
    #[inline]
    #[must_use]
    pub fn check(&self, key: impl Key) -> Decision {
        self.charge(key, Some(&self.0.single))
    }

    /// Like [`check`](Self::check), for a request that counts as `cost`.
    #[inline]
    #[must_use]
    pub fn check_cost(&self, key: impl Key, cost: u64) -> Decision {
        self.charge(key, self.demand(cost, Duration::ZERO).as_ref())
    }

    /// Whether a request would pass, and what the bucket holds. Charges nothing.
    #[must_use]
    pub fn peek(&self, key: impl Key) -> Decision {
        let found = self.bucket(key).read(self.0.clock.now());
        bucket::decide(&self.0.tier.quota, Some(&self.0.single), found.backlog, false)
    }

    /// Refills the key's bucket.
    pub fn reset(&self, key: impl Key) {
        self.bucket(key).set_backlog(self.0.clock.now(), |_| 0);
    }

    /// Charges `cost` and waits for its turn, first come first served. If that turn is more than
    /// `deadline` away, or a leaky bucket's queue is full, it is refused at once and uncharged.
    ///
    /// Dropping the future gives its place back, unless others have queued behind it.
    pub async fn wait(&self, key: impl Key, cost: u64, deadline: Duration) -> Decision {
        let LimiterState { tier, clock, .. } = &*self.0;
        let (bucket, demand, now) = (self.bucket(key), self.demand(cost, deadline), clock.now());
        let found = bucket.reserve(demand.as_ref(), now);
        let decision = bucket::decide(&tier.quota, demand.as_ref(), found.backlog, true);
        if let (Some(delay), Some(demand)) = (decision.delay(), demand) {
            let give_back = bucket::settle(&tier.quota, &demand, found, 0);
            let queued = OnCancel::new(|| {
                give_back.into_iter().for_each(|c| bucket.correct(c, clock.now()))
            });
            clock.timer(now + delay).await;
            queued.disarm();
        }
        decision
    }

    /// The keys that have a bucket of their own.
    pub fn keys(&self) -> usize {
        self.0.buckets.keys()
    }

    /// The charges that went to a shared overflow bucket because no key could make room.
    pub fn overflowed(&self) -> u64 {
        self.0.buckets.overflowed()
    }

    #[inline]
    fn charge(&self, key: impl Key, demand: Option<&Demand>) -> Decision {
        let now = self.0.clock.now();
        let found = self.bucket(key).reserve(demand, now);
        bucket::decide(&self.0.tier.quota, demand, found.backlog, true)
    }

    #[inline]
    fn demand(&self, cost: u64, patience: Duration) -> Option<Demand> {
        let quota = &self.0.tier.quota;
        Demand::new(quota, cost).map(|demand| demand.waiting(quota, patience))
    }

    #[inline]
    fn bucket(&self, key: impl Key) -> BucketRef<'_> {
        BucketRef {
            buckets: &self.0.buckets,
            tier: &self.0.tier,
            digest: self.0.digester.digest(key),
        }
    }
}

/// Builds a [`Limiter`].
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder {
    quota: Quota,
    max_keys: u64,
    clock: Option<Clock>,
}

impl LimiterBuilder {
    /// The cap on keys, at which those that have spent least make room. Default 1,000,000.
    pub fn max_keys(self, max_keys: u64) -> Self {
        Self { max_keys, ..self }
    }

    /// Sets the clock. Default [`Clock::system`].
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Builds the limiter.
    ///
    /// # Errors
    ///
    /// If `max_keys` is zero or above a billion.
    pub fn build(self) -> Result<Limiter, ConfigError> {
        require_max_keys(self.max_keys)?;
        Ok(self.finish())
    }

    fn finish(self) -> Limiter {
        let Self { quota, max_keys, clock } = self;
        let (buckets, tier) = Buckets::with_tier(None, max_keys, quota);
        let single = Demand::of_amount(&quota, quota.ticks_of(1)).waiting(&quota, Duration::ZERO);
        let clock = clock.unwrap_or_default();
        Limiter(Arc::new(LimiterState { buckets, tier, single, digester: Digester::new(), clock }))
    }
}
