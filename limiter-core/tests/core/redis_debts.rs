//! What Redis holds in the end after calls that it answered late or not at all.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use limiter_core::{OnOutage, RedisLimiter, StoreConfig};
use limiter_testkit::redis::Commands;
use limiter_testkit::{Cluster, Fault, Logs, RedisServer, eventually_async};
use tokio::time::sleep;

use crate::support::shared::*;
use crate::support::{DAY, HOUR, SECOND, leaky, ms, token};

async fn hasty(url: String, on_outage: OnOutage) -> RedisLimiter {
    let limiter = replica(strict(url).timeout(ms(100)).on_outage(on_outage), token(1, HOUR, 10));
    until_reachable(&limiter).await;
    limiter
}

async fn until_left(limiter: &RedisLimiter, key: impl limiter_core::Key, left: u64) {
    let holds = async || limiter.peek(&key).await.is_ok_and(|found| found.remaining() == left);
    eventually_async(&format!("{left} are left"), PATIENCE, holds).await;
}

/// Four replicas ask for far more than 40 a second, while Redis stalls for 180 ms twice a second.
async fn passes_while_redis_stalls(span: Duration) {
    let server = RedisServer::start();
    let store = StoreConfig::url(server.url(), "shop").replicas(4);
    let fleet = [(); 4].map(|()| replica(store.clone(), token(40, SECOND, 40)));
    join_all(fleet.iter().map(until_reachable)).await;
    let start = Instant::now();
    let stall = async {
        while start.elapsed() < span {
            server.run("CLIENT PAUSE 180");
            sleep(ms(500)).await;
        }
    };
    let client = async |replica: &RedisLimiter| {
        let mut passed = 0;
        while start.elapsed() < span {
            passed += passes(replica, "all", 1).await;
            sleep(ms(5)).await;
        }
        passed
    };
    let clients = join_all(fleet.iter().cycle().take(32).map(client));
    let timed = async { (clients.await.into_iter().sum::<usize>(), start.elapsed()) };
    let ((passed, elapsed), ()) = tokio::join!(timed, stall);
    println!("{passed} passed in {elapsed:.2?}");
    // The rate, the first burst and one more.
    assert!((40.0..=40.0 * elapsed.as_secs_f64() + 80.0).contains(&(passed as f64)));
}

#[tokio::test]
async fn stalls_too_short_to_be_an_outage_do_not_multiply_the_quota() {
    passes_while_redis_stalls(6 * SECOND).await;
}

#[tokio::test]
async fn what_a_share_granted_is_charged_although_redis_then_refuses_the_call() {
    let server = RedisServer::start();
    let limiter = hasty(server.url(), OnOutage::Local).await;
    let other = replica(strict(server.url()), token(1, HOUR, 10));
    assert_eq!(passes(&other, "ann", 10).await, 10);
    server.freeze();
    assert_eq!(passes(&limiter, "ann", 3).await, 3);
    server.thaw();
    let hours = async || other.peek("ann").await.unwrap().reset_after().as_secs().div_ceil(3_600);
    eventually_async("13 are spent", PATIENCE, async || hours().await == 13).await;
}

#[tokio::test]
async fn what_redis_took_for_a_request_that_was_refused_comes_back() {
    let server = RedisServer::start();
    let limiter = hasty(server.url(), OnOutage::Refuse).await;
    let other = replica(strict(server.url()), token(1, HOUR, 10));
    assert_eq!(passes(&other, "ann", 2).await, 2);
    server.freeze();
    // Enough timeouts in a row that the connection is given up before the replies come.
    while !skips_redis(&limiter) {
        limiter.check("ann").await.unwrap_err();
    }
    server.thaw();
    let refunded = async || !server.query::<Vec<String>>("KEYS *:receipt:*").is_empty();
    eventually_async("a refund has arrived", PATIENCE, refunded).await;
    until_left(&other, "ann", 8).await;
}

#[tokio::test]
async fn a_call_that_a_full_server_rejected_is_owed() {
    let server = RedisServer::start();
    let limiter = hasty(server.url(), OnOutage::Local).await;
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(passes(&limiter, "ann", 3).await, 3);
    server.run("CONFIG SET maxmemory 0");
    until_left(&limiter, "ann", 7).await;
}

#[tokio::test]
async fn the_debts_of_many_keys_arrive_unasked_and_leave_few_receipts_which_expire() {
    let (server, proxy) = behind_proxy(Fault::Refuse);
    let limiter = replica(strict(proxy.url()).on_outage(OnOutage::Local), token(1, HOUR, 10));
    for key in 0..5_000 {
        assert!(limiter.check_cost(key, 3).await.unwrap().is_allowed());
    }
    proxy.set(Fault::None);
    eventually_async("all have arrived", PATIENCE, async || bucket_keys(&server).len() == 5_000)
        .await;
    for found in join_all((0..5_000).map(|key| limiter.peek(key))).await {
        assert_eq!(found.unwrap().remaining(), 7);
    }
    let (receipts, mut raw) =
        (server.query::<Vec<String>>("KEYS *:receipt:*"), server.connection());
    assert!((1..=1_024).contains(&receipts.len()), "{} receipts", receipts.len());
    assert!(receipts.iter().all(|key| raw.ttl::<_, i64>(key).unwrap() > 0));
}

#[tokio::test]
async fn a_full_ledger_keeps_the_large_debt_and_says_that_it_dropped_others() {
    let ((_server, proxy), logs) = (behind_proxy(Fault::Refuse), Logs::this_thread());
    let limiter = replica(strict(proxy.url()).on_outage(OnOutage::Local), token(1, HOUR, 10));
    assert!(limiter.check_cost("ann", 9).await.unwrap().is_allowed());
    for key in 0..80_000 {
        assert!(limiter.check(key).await.unwrap().is_allowed());
    }
    assert_eq!(logs.count("debts and refunds were dropped"), 1);
    proxy.set(Fault::None);
    until_left(&limiter, "ann", 1).await;
}

#[tokio::test]
async fn a_cluster_takes_corrections_on_every_node() {
    let cluster = Cluster::start();
    let store = StoreConfig::cluster(cluster.urls(), "shop").timeout(PATIENCE);
    let limiter = replica(store, leaky(1, HOUR, 3));
    for key in 0..20 {
        assert!(limiter.check(key).await.unwrap().is_allowed());
        tokio::select! {
            biased;
            decision = limiter.wait(key, 1, DAY) => panic!("{decision:?} came an hour early"),
            () = until_left(&limiter, key, 2) => {}
        }
        until_left(&limiter, key, 3).await;
    }
}

#[test]
fn dropping_a_limiter_delivers_its_corrections_although_their_runtime_has_ended() {
    let server = RedisServer::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let [limiter, other] = [(); 2].map(|()| replica(strict(server.url()), leaky(1, HOUR, 3)));
    runtime.block_on(async {
        assert!(limiter.check("ann").await.unwrap().is_allowed());
        tokio::select! {
            biased;
            decision = limiter.wait("ann", 1, DAY) => panic!("{decision:?} came an hour early"),
            () = until_left(&limiter, "ann", 2) => {}
        }
    });
    drop((runtime, limiter));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(until_left(&other, "ann", 3));
}
