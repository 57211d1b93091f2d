//! `RedisLimiter` on a healthy server.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use limiter_core::{Reason, Redis, RedisLimiter, StoreConfig};
use limiter_testkit::redis::{self, Commands};
use limiter_testkit::{RedisServer, eventually_async};
use tokio::runtime::Builder;

use crate::support::shared::*;
use crate::support::{DAY, HOUR, MINUTE, SECOND, leaky, ms, token};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn replicas_share_one_burst() {
    let server = RedisServer::start();
    let replicas = [(); 2].map(|()| {
        let limiter = replica(strict(server.url()), token(1, HOUR, 100));
        tokio::spawn(async move { passes(&limiter, "ann", 1_000).await })
    });
    assert_eq!(join_all(replicas).await.into_iter().map(Result::unwrap).sum::<usize>(), 100);
}

#[tokio::test]
async fn other_keys_names_and_prefixes_have_buckets_of_their_own() {
    let server = RedisServer::start();
    for (prefix, name) in [("shop", "api"), ("shop", "mail"), ("blog", "api")] {
        let redis = Redis::new(StoreConfig::url(server.url(), prefix).timeout(PATIENCE)).unwrap();
        let limiter = RedisLimiter::new(&redis, name, token(1, HOUR, 2)).unwrap();
        assert_eq!((passes(&limiter, "ann", 3).await, passes(&limiter, "bob", 3).await), (2, 2));
    }
    assert_eq!(bucket_keys(&server).len(), 6);
}

#[tokio::test]
async fn costs_peeks_and_resets_work_as_in_memory() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 5));
    assert_eq!(limiter.peek("ann").await.unwrap().remaining(), 5);
    assert!(bucket_keys(&server).is_empty());
    assert_eq!(limiter.check_cost("ann", 3).await.unwrap().remaining(), 2);

    let wait = limiter.check_cost("ann", 3).await.unwrap().retry_after().unwrap();
    assert!((HOUR - MINUTE..=HOUR).contains(&wait), "{wait:?}");
    let hopeless = limiter.wait("ann", 6, Duration::MAX).await.unwrap();
    assert_eq!(hopeless.refusal().unwrap().reason(), Reason::CostTooHigh);
    assert_eq!(limiter.peek("ann").await.unwrap().remaining(), 2);

    limiter.reset("ann").await.unwrap();
    assert_eq!(passes(&limiter, "ann", 9).await, 5);
}

#[tokio::test]
async fn a_leaky_bucket_spaces_its_waiters_and_refuses_the_rest() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), leaky(20, SECOND, 3));
    let start = Instant::now();
    let wait = async || (limiter.wait("ann", 1, MINUTE).await.unwrap(), start.elapsed());
    for (turn, (decision, after)) in (0..).zip(join_all((0..6).map(|_| wait())).await) {
        assert_eq!(decision.is_allowed(), turn < 4);
        assert!(!decision.is_allowed() || after >= ms(50 * turn), "{turn} left after {after:?}");
    }
}

#[tokio::test]
async fn a_cancelled_waiter_gives_its_place_back() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), leaky(1, HOUR, 3));
    let places_become = async |places| {
        let free = async || limiter.peek("ann").await.unwrap().remaining() == places;
        eventually_async("the queue has that many free places", PATIENCE, free).await;
    };
    assert!(limiter.check("ann").await.unwrap().is_allowed());
    tokio::select! {
        // The waiter must have read its reply: one that leaves before that stays charged.
        biased;
        decision = limiter.wait("ann", 1, DAY) => panic!("{decision:?} came an hour early"),
        () = places_become(2) => {}
    }
    places_become(3).await;
}

#[tokio::test]
async fn a_faster_quota_applies_at_once() {
    let server = RedisServer::start();
    assert_eq!(passes(&replica(strict(server.url()), token(1, MINUTE, 10)), "ann", 11).await, 10);
    let redeployed = replica(strict(server.url()), token(100, SECOND, 100));
    assert!(redeployed.peek("ann").await.unwrap().reset_after() <= ms(100));
    let whole_burst = async || redeployed.check_cost("ann", 100).await.unwrap().is_allowed();
    eventually_async("the bucket is full", PATIENCE, whole_burst).await;
}

#[tokio::test]
async fn switching_quotas_back_and_forth_keeps_what_was_spent() {
    let server = RedisServer::start();
    let [small, large] = [7, 100].map(|n| replica(strict(server.url()), token(n, DAY, n)));
    assert_eq!(passes(&large, "ann", 30).await, 30);
    for _ in 0..10 {
        assert_eq!(passes(&small, "ann", 1).await, 0);
        assert_eq!(large.peek("ann").await.unwrap().remaining(), 70);
    }
}

#[tokio::test]
async fn a_flushed_script_is_sent_again_and_charges_once() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 1_000)).lease(false);
    for round in 1..=3 {
        redis::cmd("SCRIPT").arg("FLUSH").exec(&mut server.connection()).unwrap();
        assert_eq!(passes(&limiter, "ann", 200).await, 200);
        assert_eq!(limiter.peek("ann").await.unwrap().remaining(), 1_000 - 200 * round);
    }
}

#[tokio::test]
async fn keys_are_stored_as_short_digests_that_expire_once_full() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 5));
    for key in ["ann@example.com", "{x}", "", &"secret".repeat(700)] {
        assert_eq!(passes(&limiter, key, 2).await, 2);
    }
    let keys = bucket_keys(&server);
    assert_eq!(keys.len(), 4);
    for key in keys {
        let digest = key.strip_prefix("shop:v1:bucket:api:{").unwrap().strip_suffix('}').unwrap();
        assert!(digest.len() == 32 && digest.bytes().all(|b| b.is_ascii_hexdigit()), "{key}");
        let lifetime = ms(server.connection().pttl(&key).unwrap());
        let latest = 2 * HOUR + 5 * HOUR / 8 + 2 * SECOND;
        assert!((2 * HOUR - MINUTE..latest).contains(&lifetime), "{lifetime:?}");
    }
}

#[test]
fn a_store_works_from_any_runtime_whatever_became_of_the_last() {
    let server = RedisServer::start();
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let first = runtime();
    let limiter = first.block_on(async { replica(strict(server.url()), token(1, HOUR, 5)) });
    let check = async || limiter.check("ann").await.unwrap().remaining();
    assert_eq!(first.block_on(check()), 4);
    assert_eq!(runtime().block_on(check()), 3, "while the first stands still");
    drop(first);
    assert_eq!(runtime().block_on(check()), 2, "after the first is gone");
}
