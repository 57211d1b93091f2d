//! A keyed limiter in this process.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use crate::algorithms::counting;
use crate::algorithms::demand::{Demand, Reading};
use crate::store::memory::{
    DEFAULT_MAX_KEYS, Digest, Digester, KeyRef, LimitTable, Tier, require_max_keys,
};
use crate::values::decision::Decision;
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::permit::Permit;
use crate::values::quota::Quota;
use crate::values::refusal::Refusal;
use crate::values::time::{Clock, Moment};

/// A [`Quota`] for each key, in memory. Clones share what has been spent.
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
    table: LimitTable,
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
        self.charge(self.0.digester.digest(key), Some(&self.0.single))
    }

    /// Like [`check`](Self::check), for a request that counts as `cost`.
    #[inline]
    #[must_use]
    pub fn check_cost(&self, key: impl Key, cost: u64) -> Decision {
        self.charge(self.0.digester.digest(key), self.demand(cost, Duration::ZERO).as_ref())
    }

    /// Like [`check`](Self::check), and holds a place in flight until the permit is dropped. It is the way
    /// to use a [concurrency](Quota::concurrency) quota, for which the other calls hold nothing.
    ///
    /// # Errors
    ///
    /// If the request is refused.
    pub fn acquire(&self, key: impl Key) -> Result<Permit, Refusal> {
        let LimiterState { tier, single, digester, clock, .. } = &*self.0;
        let digest = digester.digest(key);
        let found = self.key(digest).reserve(Some(single), clock.now());
        let decision = counting::decide(&tier.quota, Some(single), &found, true);
        decision.refusal().map_or(Ok(()), Err)?;
        let place = tier.quota.is_concurrency().then(|| {
            let (limiter, demand) = (self.clone(), *single);
            OnCancel::new(move || limiter.give_back(digest, &demand, &found))
        });
        Ok(Permit::new(decision, place))
    }

    /// Whether a request would pass, and what the key has left. Charges nothing.
    #[must_use]
    pub fn peek(&self, key: impl Key) -> Decision {
        self.read(self.0.digester.digest(key), Some(&self.0.single))
    }

    /// Forgives all that the key has spent.
    pub fn reset(&self, key: impl Key) {
        self.key(self.0.digester.digest(key)).reset(self.0.clock.now());
    }

    /// Charges `cost` and waits for its turn. If that turn is more than `deadline` away, or a leaky
    /// bucket's queue is full, it is refused at once and uncharged.
    ///
    /// A bucket serves first come, first served, and dropping the future gives its place back unless
    /// others have queued behind it. The other algorithms promise no turn: the call tries again whenever
    /// it could pass.
    pub async fn wait(&self, key: impl Key, cost: u64, deadline: Duration) -> Decision {
        let LimiterState { tier, digester, clock, .. } = &*self.0;
        let (digest, demand, now) =
            (digester.digest(key), self.demand(cost, deadline), clock.now());
        if !tier.quota.is_bucket() {
            let attempt = || ready(Ok::<_, Infallible>(self.charge(digest, demand.as_ref())));
            let Ok(decision) = retry_until(clock, now + deadline, attempt).await;
            return decision;
        }
        let found = self.key(digest).reserve(demand.as_ref(), now);
        let decision = counting::decide(&tier.quota, demand.as_ref(), &found, true);
        if let (Some(delay), Some(demand)) = (decision.delay(), demand) {
            let queued = OnCancel::new(|| self.give_back(digest, &demand, &found));
            clock.timer(now + delay).await;
            queued.disarm();
        }
        decision
    }

    /// The keys that have a bucket of their own.
    pub fn keys(&self) -> usize {
        self.0.table.keys()
    }

    /// The charges that went to a shared overflow bucket because no key could make room.
    pub fn overflowed(&self) -> u64 {
        self.0.table.overflowed()
    }

    #[inline(always)]
    fn charge(&self, digest: Digest, demand: Option<&Demand>) -> Decision {
        let LimiterState { tier, clock, .. } = &*self.0;
        if tier.quota.is_concurrency() {
            return self.read(digest, demand);
        }
        counting::decide(&tier.quota, demand, &self.key(digest).reserve(demand, clock.now()), true)
    }

    #[inline(never)]
    fn read(&self, digest: Digest, demand: Option<&Demand>) -> Decision {
        let found = self.key(digest).read(demand, self.0.clock.now());
        counting::decide(&self.0.tier.quota, demand, &found, false)
    }

    fn give_back(&self, digest: Digest, demand: &Demand, found: &Reading) {
        if let Some(correction) = counting::settle(&self.0.tier.quota, demand, found, 0) {
            self.key(digest).correct(correction, self.0.clock.now());
        }
    }

    #[inline]
    fn demand(&self, cost: u64, patience: Duration) -> Option<Demand> {
        let quota = &self.0.tier.quota;
        Demand::new(quota, cost).map(|demand| demand.waiting(quota, patience))
    }

    #[inline]
    fn key(&self, digest: Digest) -> KeyRef<'_> {
        KeyRef { table: &self.0.table, tier: &self.0.tier, digest }
    }
}

/// Repeats `attempt` after each wait that it is told, until it passes or could do so only after `deadline`.
pub(super) async fn retry_until<E, F: Future<Output = Result<Decision, E>>>(
    clock: &Clock,
    deadline: Moment,
    attempt: impl Fn() -> F,
) -> Result<Decision, E> {
    loop {
        let decision = attempt().await?;
        match decision.retry_after().map(|wait| clock.now() + wait).filter(|at| *at <= deadline) {
            Some(at) => clock.timer(at).await,
            None => return Ok(decision),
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
        let clock = clock.unwrap_or_default();
        let (table, tier) = LimitTable::new(None, max_keys, quota, &clock);
        let single = Demand::of_amount(&quota, quota.ticks_of(1)).waiting(&quota, Duration::ZERO);
        Limiter(Arc::new(LimiterState { table, tier, single, digester: Digester::new(), clock }))
    }
}
