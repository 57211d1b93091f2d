//! Limiters and gates whose buckets do not refill during a test, and that hide no failure.

use std::convert::Infallible;
use std::fmt::{Debug, Display};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{Request, Response};
use futures_util::future::join_all;
use limiter_testkit::{Logs, RedisServer, eventually_async};
use limiter_tower::{
    Cache, Gate, GateLayer, OnOutage, Quota, Redis, RedisLimiter, StoreConfig, StoreError,
};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};

pub(crate) const PREFIX: &str = "shop";

/// Long enough that only a broken test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(40);

/// A store's timeout for tests in which a server falls silent.
pub(crate) const BRIEF: Duration = Duration::from_millis(500);

/// The 2 s in which shared limiting returns, with room for a loaded machine.
const RECOVERY: Duration = Duration::from_secs(5);

/// What the documentation tells users to allow.
pub(crate) const ACL: &str = "~shop:* +eval +evalsha +script|load +time +mget +setex +setrange +del +zadd \
                              +zremrangebyscore +zcard +expire +ping +select";
pub(crate) const CLUSTER_ACL: &str = "+cluster|slots +asking";

/// Any fallback becomes an error, and a loaded machine causes none.
pub(crate) fn strict(config: StoreConfig) -> StoreConfig {
    config.timeout(PATIENCE).on_outage(OnOutage::Refuse)
}

pub(crate) fn store(config: StoreConfig) -> Redis {
    Redis::new(strict(config)).unwrap()
}

pub(crate) fn impatient_store(config: StoreConfig) -> Redis {
    Redis::new(strict(config).timeout(BRIEF)).unwrap()
}

/// It takes no leases, so that every count can be read exactly.
pub(crate) fn limiter(redis: &Redis, burst: u64) -> RedisLimiter {
    let quota = Quota::token_bucket(1, Duration::from_secs(3_600)).unwrap();
    RedisLimiter::new(redis, "api", quota.with_burst(burst).unwrap()).unwrap().lease(false)
}

pub(crate) fn with_login(url: &str, user: &str, password: &str) -> String {
    url.replacen("://", &format!("://{user}:{password}@"), 1)
}

/// How many of `tries` simultaneous checks pass. Each must be decided.
pub(crate) async fn passes(limiter: &RedisLimiter, key: &str, tries: usize) -> usize {
    let checks = join_all((0..tries).map(|_| limiter.check(key))).await;
    checks.into_iter().filter(|decision| decision.as_ref().unwrap().is_allowed()).count()
}

/// Two stores with this configuration spend one bucket, which can be read and reset.
pub(crate) async fn assert_shares(config: StoreConfig) {
    let (one, other) = (store(config.clone()), store(config));
    one.ready().await.unwrap();
    let (one, other) = (limiter(&one, 5), limiter(&other, 5));
    one.reset("ann").await.unwrap();
    assert_eq!(passes(&one, "ann", 3).await, 3);
    assert!(other.peek("ann").await.unwrap().is_allowed());
    assert_eq!(passes(&other, "ann", 4).await, 2);
}

pub(crate) fn cache(redis: &Redis) -> Cache<u32, u32> {
    Cache::builder("rows", Duration::from_secs(3_600)).redis(redis).build().unwrap()
}

/// What `cache` has for `key` without loading it.
pub(crate) async fn cached(cache: &Cache<u32, u32>, key: u32) -> Option<u32> {
    cache.get_or_load(key, async |_| std::io::Result::Ok(None)).await.unwrap()
}

/// Waits until Redis answers for `key`, without charging it or calling `ready`.
pub(crate) async fn until_answered(limiter: &RedisLimiter, key: &str) {
    eventually_async("Redis answers", PATIENCE, async || limiter.peek(key).await.is_ok()).await;
}

/// Like [`until_answered`], for a server that has just become healthy.
pub(crate) async fn recovers(limiter: &RedisLimiter, key: &str) {
    let start = Instant::now();
    until_answered(limiter, key).await;
    let took = start.elapsed();
    println!("shared limiting was back after {took:?}");
    assert!(took < RECOVERY, "{took:?}");
}

/// How many scripts `server` has run, and how often it was asked for a cluster's slots.
pub(crate) fn calls_to(server: &RedisServer) -> usize {
    ["eval", "evalsha", "cluster", "cluster|slots"].iter().map(|own| server.calls_of(own)).sum()
}

/// Asserts that a store that is left idle adds under one a second to each count of `calls`.
pub(crate) async fn assert_quiet_when_idle(config: StoreConfig, calls: impl Fn() -> Vec<usize>) {
    let redis = store(config);
    let limiter = limiter(&redis, 1);
    redis.ready().await.unwrap();
    assert_eq!(passes(&limiter, "ann", 1).await, 1);
    // The upkeep that the start and the request asked for is not part of being idle.
    sleep(Duration::from_secs(2)).await;
    let (began, before) = (Instant::now(), calls());
    sleep(Duration::from_millis(11_500)).await;
    let made = Vec::from_iter(calls().into_iter().zip(before).map(|(now, then)| now - then));
    let seconds = began.elapsed().as_secs_f64();
    println!("{made:?} calls in {seconds:.1} s");
    assert!(made.iter().all(|&calls| calls > 0 && (calls as f64) < seconds));
}

/// Waits for one line that holds all of `parts`.
pub(crate) async fn until_logged(logs: &Logs, parts: &[&str]) {
    let is_it = |line: &str| parts.iter().all(|part| line.contains(part));
    let what = format!("the log has {parts:?}");
    eventually_async(&what, PATIENCE, async || logs.text().lines().any(is_it)).await;
}

/// The error of `ready`, which must name `cause`, as the log must.
pub(crate) async fn refusal(config: StoreConfig, cause: &str) -> StoreError {
    let logs = Logs::all_threads();
    let redis = store(config);
    let _limiter = limiter(&redis, 5);
    let error = redis.ready().await.unwrap_err();
    let message = error.to_string();
    assert!(message.to_lowercase().contains(cause), "{message}");
    until_logged(&logs, &[&message]).await;
    error
}

#[track_caller]
pub(crate) fn assert_hides(error: &(impl Debug + Display), password: &str) {
    let shown = format!("{error} {error:?}");
    assert!(!shown.contains(password), "{shown}");
}

/// A gate behind the tower layer.
pub(crate) struct Site(pub(crate) Gate);

impl Site {
    /// `location` is the lines of `[store]` that say where Redis is.
    pub(crate) fn new(location: &str, rules: &str) -> Self {
        let store = format!("prefix = '{PREFIX}'\ntimeout = '40s'\non_outage = 'refuse'");
        Self(Gate::from_toml(&format!("{rules}\n[store]\n{store}\n{location}")).unwrap())
    }

    async fn get(&self, target: &str) -> Response<()> {
        let peer = SocketAddr::from(([192, 0, 2, 1], 4_000));
        let request = Request::get(target).extension(peer).body(Body::empty()).unwrap();
        let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
        GateLayer::new(&self.0).layer(handler).oneshot(request).await.unwrap().map(drop)
    }

    pub(crate) async fn status(&self, target: &str) -> u16 {
        self.get(target).await.status().as_u16()
    }

    /// What is left after one more request.
    pub(crate) async fn remaining(&self, target: &str) -> usize {
        self.get(target).await.headers()["x-ratelimit-remaining"].to_str().unwrap().parse().unwrap()
    }

    /// How many of `tries` simultaneous requests pass. The others must be over a limit.
    pub(crate) async fn passes(&self, target: &str, tries: usize) -> usize {
        let statuses = join_all((0..tries).map(|_| self.status(target))).await;
        assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
        statuses.into_iter().filter(|&status| status == 200).count()
    }

    /// How many requests pass, one at a time, before the first is over a limit.
    pub(crate) async fn drain(&self, target: &str) -> usize {
        for passed in 0..10_000 {
            if self.passes(target, 1).await == 0 {
                return passed;
            }
        }
        panic!("{target} is not limited");
    }
}
