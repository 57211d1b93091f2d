//! How little of the load reaches a healthy server.

use std::time::Instant;

use futures_util::future::join_all;
use limiter_core::{OnOutage, StoreConfig};
use limiter_testkit::{Command, Fault, RedisServer};

use crate::support::shared::*;
use crate::support::{HOUR, MINUTE, SECOND, ms, token};

fn logging_every_call() -> RedisServer {
    let server = RedisServer::start();
    server.record_commands();
    server
}

/// The number of keys in each script call on buckets so far.
fn calls(server: &RedisServer) -> Vec<usize> {
    let keys = |call: &Command| {
        let [count, first_key] = [2, 3].map(|at| String::from_utf8_lossy(&call.0[at]));
        first_key.contains(":bucket:").then(|| count.parse().unwrap())
    };
    server.recorded_scripts(":bucket:").iter().filter_map(keys).collect()
}

#[tokio::test]
async fn waiting_requests_share_calls_of_bounded_size_and_get_exact_verdicts() {
    let server = logging_every_call();
    let limiter = replica(strict(server.url()), token(1, HOUR, 3));
    let checks = join_all((0..2_000).map(|n| limiter.check(n % 500))).await;
    for (n, decision) in (0..).zip(checks) {
        let (decision, earlier) = (decision.unwrap(), n / 500);
        let expected = (earlier < 3, 2_u64.saturating_sub(earlier));
        assert_eq!((decision.is_allowed(), decision.remaining()), expected, "request {n}");
    }
    let calls = calls(&server);
    assert!((1..=2_000 / 20).contains(&calls.len()), "{calls:?}");
    assert!(calls.iter().all(|&keys| keys <= 128), "{calls:?}");
}

#[tokio::test]
async fn requests_for_a_hot_key_are_merged_and_each_gets_its_own_count() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()), token(1, HOUR, 3_000)).lease(false);
    until_reachable(&limiter).await;
    let (before, start) = (proxy.request_bytes(), Instant::now());
    for (n, decision) in (1..).zip(join_all((0..5_000).map(|_| limiter.check("hot"))).await) {
        let decision = decision.unwrap();
        let expected = (n <= 3_000, 3_000_u64.saturating_sub(n));
        assert_eq!((decision.is_allowed(), decision.remaining()), expected, "request {n}");
    }
    // Twice a second a probe may carry the whole script.
    let probes = 10_000 * (2 * start.elapsed().as_secs() as usize + 2);
    let sent = proxy.request_bytes() - before;
    assert!(sent < 5_000 + probes, "{sent} bytes");
}

#[tokio::test]
async fn mixed_costs_on_one_key_are_decided_in_order() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 10));
    let checks = join_all([4, 4, 4, 1, 4, 1, 1].map(|cost| limiter.check_cost("ann", cost))).await;
    let verdicts = Vec::from_iter(checks.into_iter().map(|check| check.unwrap().is_allowed()));
    assert_eq!(verdicts, [true, true, false, true, false, true, false]);
}

#[tokio::test]
async fn a_burst_of_load_within_the_default_timeout_needs_no_fallback() {
    let server = RedisServer::start();
    let store = StoreConfig::url(server.url(), "shop").on_outage(OnOutage::Refuse);
    let limiter = replica(store, token(1, HOUR, 100));
    // A loaded machine may really starve Redis for a whole timeout, but not in every round.
    let mut failures = Vec::new();
    while failures.last() != Some(&0) {
        assert!(failures.len() < 5, "checks that Redis did not decide, by round: {failures:?}");
        until_reachable(&limiter).await;
        let check = |key| {
            let limiter = limiter.clone();
            tokio::spawn(async move { limiter.check(key).await })
        };
        let checks = join_all((0..10_000).map(check)).await;
        failures.push(checks.into_iter().map(Result::unwrap).filter(Result::is_err).count());
        assert!(!skips_redis(&limiter), "the burst began an outage");
    }
}

#[tokio::test]
async fn a_flood_from_an_empty_client_hardly_reaches_redis() {
    let server = logging_every_call();
    let limiter = replica(strict(server.url()), token(1, HOUR, 5));
    assert_eq!(passes(&limiter, "ann", 5).await, 5);
    for _ in 0..10_000 {
        let wait = limiter.check("ann").await.unwrap().retry_after().unwrap();
        assert!((HOUR - 5 * MINUTE..=HOUR).contains(&wait), "{wait:?}");
    }
    let calls = calls(&server).len();
    assert!((1..100).contains(&calls), "{calls} calls");
    assert_eq!(passes(&limiter, "bob", 9).await, 5);
}

#[tokio::test]
async fn a_refused_client_that_obeys_its_wait_passes() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, ms(200), 1));
    let refusal = async || loop {
        if let Some(wait) = limiter.check("ann").await.unwrap().retry_after() {
            break wait;
        }
    };
    for _ in 0..3 {
        refusal().await;
        tokio::time::sleep(refusal().await).await;
        assert!(limiter.check("ann").await.unwrap().is_allowed());
    }
}

#[tokio::test]
async fn a_refused_cost_does_not_bar_a_smaller_one() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 5));
    for (cost, allowed) in [(3, true), (3, false), (3, false), (2, true), (1, false)] {
        assert_eq!(limiter.check_cost("ann", cost).await.unwrap().is_allowed(), allowed);
    }
}

#[tokio::test]
async fn a_reset_reaches_a_flooding_client_here_at_once_and_elsewhere_within_a_second() {
    let server = RedisServer::start();
    let [here, elsewhere] = [(); 2].map(|()| replica(strict(server.url()), token(1, HOUR, 5)));
    assert_eq!(passes(&here, "ann", 9).await, 5);
    here.reset("ann").await.unwrap();
    assert_eq!(passes(&here, "ann", 9).await, 5);

    elsewhere.reset("ann").await.unwrap();
    let reset = Instant::now();
    loop {
        let asked = reset.elapsed();
        if here.check("ann").await.unwrap().is_allowed() {
            break;
        }
        assert!(asked < SECOND + ms(50), "still refused after {asked:?}");
        tokio::time::sleep(ms(2)).await;
    }
    assert_eq!(passes(&here, "ann", 9).await, 4);
}
