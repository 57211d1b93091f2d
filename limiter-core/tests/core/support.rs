//! Short spellings of times, quotas and limiters, and futures that a test polls by hand.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use limiter_core::{
    Backend, CallError, Clock, Config, Gate, Key, Limiter, ManualClock, Quota, Refusal,
};

pub(crate) const NANO: Duration = Duration::from_nanos(1);
pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const MINUTE: Duration = Duration::from_secs(60);
pub(crate) const HOUR: Duration = Duration::from_secs(3_600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const YEAR: Duration = Duration::from_secs(365 * 86_400);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub(crate) fn token(count: u64, period: Duration, burst: u64) -> Quota {
    Quota::token_bucket(count, period).unwrap().with_burst(burst).unwrap()
}

pub(crate) fn leaky(count: u64, period: Duration, queue: u64) -> Quota {
    Quota::leaky_bucket(count, period, queue).unwrap()
}

pub(crate) fn manual(quota: Quota) -> (Limiter, ManualClock) {
    capped(quota, 10_000)
}

pub(crate) fn capped(quota: Quota, max_keys: u64) -> (Limiter, ManualClock) {
    let time = ManualClock::new();
    (Limiter::builder(quota).max_keys(max_keys).clock(time.clock()).build().unwrap(), time)
}

/// How many of `tries` checks pass.
pub(crate) fn passes(limiter: &Limiter, key: impl Key, tries: usize) -> usize {
    (0..tries).filter(|_| limiter.check(&key).is_allowed()).count()
}

/// A future that has been polled once, and runs on only when asked.
pub(crate) struct Started<'a, T> {
    future: LocalBoxFuture<'a, T>,
    output: Option<T>,
}

impl<'a, T> Started<'a, T> {
    pub(crate) fn new(future: impl Future<Output = T> + 'a) -> Self {
        let mut future = future.boxed_local();
        Self { output: future.as_mut().now_or_never(), future }
    }

    /// `None` while it is pending.
    pub(crate) fn output(&mut self) -> Option<&T> {
        if self.output.is_none() {
            self.output = self.future.as_mut().now_or_never();
        }
        self.output.as_ref()
    }

    /// Whether it ends `delay` from now, to the nanosecond. Leaves the clock where it was.
    pub(crate) fn ends_after(&mut self, time: &ManualClock, delay: Duration) -> bool {
        let mut has_ended_after = |delay| {
            time.advance(delay);
            let ended = self.output().is_some();
            time.rewind(delay);
            ended
        };
        !delay.checked_sub(NANO).is_some_and(&mut has_ended_after) && has_ended_after(delay)
    }
}

#[cfg(feature = "redis")]
pub(crate) mod shared {
    use std::time::Duration;

    use limiter_core::{Quota, Redis, RedisLimiter, StoreConfig};
    use limiter_testkit::redis::Commands;
    use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};

    /// Long enough that only a broken test waits it out.
    pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

    /// A store that a loaded machine does not time out, and that hides no failure.
    pub(crate) fn strict(url: String) -> StoreConfig {
        StoreConfig::url(url, "shop").timeout(PATIENCE).on_outage(limiter_core::OnOutage::Refuse)
    }

    /// A limiter with connections of its own, like one in another process.
    pub(crate) fn replica(config: StoreConfig, quota: Quota) -> RedisLimiter {
        RedisLimiter::new(&Redis::new(config).unwrap(), "api", quota).unwrap()
    }

    pub(crate) async fn passes(limiter: &RedisLimiter, key: &str, tries: usize) -> usize {
        let checks = futures_util::future::join_all((0..tries).map(|_| limiter.check(key))).await;
        checks.into_iter().filter(|decision| decision.as_ref().unwrap().is_allowed()).count()
    }

    pub(crate) fn behind_proxy(fault: Fault) -> (RedisServer, FaultProxy) {
        let server = RedisServer::start();
        let proxy = FaultProxy::start(server.addr());
        proxy.set(fault);
        (server, proxy)
    }

    pub(crate) async fn until_reachable(limiter: &RedisLimiter) {
        let answers = async || limiter.peek("ann").await.is_ok();
        eventually_async("Redis is in use", PATIENCE, answers).await;
    }

    /// Whether the store has given up on Redis for now.
    pub(crate) fn skips_redis(limiter: &RedisLimiter) -> bool {
        futures_util::FutureExt::now_or_never(limiter.peek("ann")).is_some()
    }

    pub(crate) fn bucket_keys(server: &RedisServer) -> Vec<String> {
        server.connection().keys("*:bucket:*").unwrap()
    }
}

/// The backend `vendor` of a gate on Tokio's clock, which the handle outlives.
pub(crate) fn vendor(rules: &str) -> Backend {
    gate_on_tokio(rules).backend("vendor").unwrap()
}

pub(crate) fn gate_on_tokio(rules: &str) -> Gate {
    let config = Config::from_toml(rules).unwrap();
    Gate::builder().config(config).clock(Clock::tokio()).build().unwrap()
}

/// Makes a call that succeeds at once, unless the backend refuses it.
pub(crate) async fn try_call(backend: &Backend) -> Result<(), Refusal> {
    backend.call(async { Ok::<_, Infallible>(()) }).await.map_err(|error| {
        let CallError::Refused(refusal) = error;
        refusal
    })
}
