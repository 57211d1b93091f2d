//! Busy keys, served from tokens that a replica has taken ahead of time.

use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{OnOutage, RedisLimiter};
use limiter_testkit::{Fault, RedisServer, eventually_async};

use crate::support::shared::*;
use crate::support::{HOUR, SECOND, token};

const BURST: u64 = 500_000;

/// Makes `count` checks that must pass, and returns how many did not wait for Redis.
async fn leased(limiter: &RedisLimiter, key: &str, count: u64) -> u64 {
    let mut leased = 0;
    for _ in 0..count {
        let mut check = pin!(limiter.check(key));
        let at_once = check.as_mut().now_or_never();
        leased += u64::from(at_once.is_some());
        let decision = match at_once {
            Some(decision) => decision,
            None => check.await,
        };
        assert!(decision.unwrap().is_allowed());
    }
    leased
}

/// Returns how many checks that took.
async fn until_leased(limiter: &RedisLimiter, key: &str) -> u64 {
    let mut checks = 0;
    let is_leased = async || {
        checks += 50;
        leased(limiter, key, 50).await > 0
    };
    eventually_async("the key is leased", PATIENCE, is_leased).await;
    checks
}

async fn left(limiter: &RedisLimiter, key: &str) -> u64 {
    limiter.peek(key).await.unwrap().remaining()
}

#[tokio::test]
async fn a_busy_key_rarely_reaches_redis() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, SECOND, 1_000 * BURST));
    let is_local = async || leased(&limiter, "ann", 10_000).await > 9_900;
    eventually_async("under 1% reach Redis", PATIENCE, is_local).await;
}

#[tokio::test]
async fn small_bursts_and_limiters_that_opt_out_always_ask_redis() {
    let server = RedisServer::start();
    let small = replica(strict(server.url()), token(1, HOUR, 999));
    let exact = replica(strict(server.url()), token(1, HOUR, BURST)).lease(false);
    assert_eq!((leased(&small, "ann", 500).await, leased(&exact, "bob", 500).await), (0, 0));
    assert_eq!((left(&small, "ann").await, left(&exact, "bob").await), (499, BURST - 500));
}

#[tokio::test]
async fn four_greedy_replicas_keep_to_one_burst() {
    let server = RedisServer::start();
    let replicas = [(); 4].map(|()| replica(strict(server.url()), token(1, HOUR, 20_000)));
    let greed = async |limiter: &RedisLimiter| {
        let mut passed = 0;
        while limiter.check("ann").await.unwrap().is_allowed() {
            passed += 1;
        }
        passed
    };
    let passed: u64 = join_all(replicas.iter().map(greed)).await.into_iter().sum();
    // Each stall of the machine can cost the leases of that moment. The simulation holds this to 99%.
    assert!((14_000..=20_000).contains(&passed), "{passed}");
}

#[tokio::test]
async fn what_is_left_never_reads_high_and_a_drop_gives_the_rest_back() {
    let server = RedisServer::start();
    let join = || replica(strict(server.url()), token(1, HOUR, BURST));
    let (other, mut round) = (join(), 0);
    // A lease that a stall makes run out counts as spent, so this may take another round.
    let is_exact = async || {
        round += 1;
        let (limiter, key) = (join(), format!("ann-{round}"));
        let expected = BURST - until_leased(&limiter, &key).await - 1;
        assert!(limiter.check(&key).await.unwrap().remaining() <= expected);
        assert!(left(&other, &key).await <= expected);
        drop(limiter);
        left(&other, &key).await == expected
    };
    eventually_async("all is given back", PATIENCE, is_exact).await;
}

#[tokio::test]
async fn a_reset_drops_the_lease_and_gives_a_whole_burst() {
    let server = RedisServer::start();
    let (limiter, mut round) = (replica(strict(server.url()), token(1, HOUR, BURST)), 0);
    // A renewal that is under way can take a new lease after the reset.
    let is_whole = async || {
        round += 1;
        let key = format!("ann-{round}");
        until_leased(&limiter, &key).await;
        limiter.reset(&key).await.unwrap();
        assert_eq!(leased(&limiter, &key, 1).await, 0);
        left(&limiter, &key).await == BURST - 1
    };
    eventually_async("the bucket is whole", PATIENCE, is_whole).await;
}

#[tokio::test]
async fn a_lease_does_not_bring_back_the_quota_that_its_key_has_left() {
    let server = RedisServer::start();
    let quick = replica(strict(server.url()), token(1, SECOND, BURST));
    let slow = replica(strict(server.url()), token(1, HOUR, BURST));
    until_leased(&quick, "ann").await;
    assert!(slow.check("ann").await.unwrap().is_allowed());
    drop(quick);
    let seconds: u64 = server.query(&format!("TTL {}", bucket_keys(&server)[0]));
    assert!(seconds > 40 * 3_600, "{seconds}");
}

#[tokio::test]
async fn a_lease_ends_in_an_outage_and_returns_after_it() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()).on_outage(OnOutage::Refuse), token(1, HOUR, BURST));
    until_leased(&limiter, "ann").await;
    proxy.set(Fault::Refuse);
    eventually_async("the lease ends", PATIENCE, async || limiter.check("ann").await.is_err())
        .await;
    proxy.set(Fault::None);
    until_reachable(&limiter).await;
    until_leased(&limiter, "ann").await;
}

#[tokio::test]
async fn a_replicas_own_lease_never_keeps_out_a_larger_cost() {
    let server = RedisServer::start();
    let (limiter, mut round) = (replica(strict(server.url()), token(1, HOUR, 1_000)), 0);
    // A lease that a stall makes run out counts as spent, so this may take another round.
    let is_exact = async || {
        let mut passed = Vec::new();
        for cost in [100, 25, 10] {
            round += 1;
            let mut tokens = 0;
            while limiter.check_cost(round, cost).await.unwrap().is_allowed() {
                tokens += cost;
            }
            passed.push(tokens);
        }
        let key = format!("ann-{round}");
        leased(&limiter, &key, 20).await;
        passed == [1_000; 3] && limiter.check_cost(&key, 980).await.unwrap().is_allowed()
    };
    eventually_async("the whole burst passes", PATIENCE, is_exact).await;
}
