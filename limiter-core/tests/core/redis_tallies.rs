//! Windows, calendars and places in flight, shared by several replicas.

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{CalendarUnit, Limiter, OnOutage, Quota, RedisLimiter, StoreConfig};
use limiter_testkit::{Fault, RedisServer, avoid_period_end, eventually_async};

use crate::support::shared::*;
use crate::support::{DAY, SECOND, ms};

/// A window and a calendar, neither of which gives a token back during a test.
async fn quotas(count: u64) -> [Quota; 2] {
    let calendar = Quota::calendar(count, CalendarUnit::Year).unwrap();
    avoid_period_end(Limiter::new(calendar).check(()).reset_after()).await;
    [Quota::sliding_window(count, DAY).unwrap(), calendar]
}

async fn until_left(limiter: &RedisLimiter, left: u64) {
    let holds = async || limiter.peek("ann").await.is_ok_and(|found| found.remaining() == left);
    eventually_async(&format!("{left} are left"), PATIENCE, holds).await;
}

/// A replica that falls back on its share, and soon notices an outage.
fn lenient(url: String, quota: Quota) -> RedisLimiter {
    replica(StoreConfig::url(url, "shop").timeout(SECOND), quota)
}

#[tokio::test]
async fn four_replicas_pass_exactly_the_count() {
    let server = RedisServer::start();
    for (count, key) in [(1, "job"), (100, "ann"), (1_500, "bob")] {
        for quota in quotas(count).await {
            let fleet = [(); 4].map(|()| replica(strict(server.url()), quota));
            let passed = join_all(fleet.iter().map(|own| passes(own, key, 500))).await;
            assert_eq!(passed.iter().sum::<usize>() as u64, count, "{quota}");
            fleet[0].reset(key).await.unwrap();
            assert_eq!(fleet[0].check(key).await.unwrap().remaining(), count - 1);
        }
    }
}

#[tokio::test]
async fn a_waiter_passes_when_the_window_has_moved_on() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), Quota::sliding_window(2, ms(300)).unwrap());
    let start = std::time::Instant::now();
    for _ in 0..5 {
        assert!(limiter.wait("ann", 1, PATIENCE).await.unwrap().is_allowed());
    }
    assert!(start.elapsed() >= ms(600));
}

#[tokio::test]
async fn an_outage_leaves_each_replica_its_share_of_the_rest_and_redis_hears_of_it() {
    for quota in quotas(30).await {
        let (server, proxy) = behind_proxy(Fault::None);
        let (cut_off, other) = (lenient(proxy.url(), quota), lenient(server.url(), quota));
        eventually_async("both are counted", PATIENCE, async || cut_off.replicas() == 2).await;
        assert_eq!(passes(&cut_off, "ann", 10).await, 10);
        proxy.set(Fault::Refuse);
        let is_noticed = async || cut_off.peek("ann").await.is_err() && skips_redis(&cut_off);
        eventually_async("the outage is noticed", PATIENCE, is_noticed).await;
        assert_eq!(passes(&cut_off, "ann", 50).await, 10, "{quota}");
        proxy.set(Fault::None);
        until_left(&other, 10).await;
        until_left(&cut_off, 10).await;
    }
}

#[tokio::test]
async fn places_are_shared_and_come_back_when_their_permits_are_dropped() {
    let server = RedisServer::start();
    let fleet = [(); 3].map(|()| replica(strict(server.url()), Quota::concurrency(5).unwrap()));
    let permits = join_all(fleet.iter().cycle().take(60).map(|own| own.acquire("ann"))).await;
    let mut permits: Vec<_> = permits.into_iter().flatten().collect();
    assert_eq!(permits.len(), 5);
    permits.truncate(2);
    until_left(&fleet[0], 3).await;
    drop(permits);
    let is_gone = async || server.query::<Vec<String>>("KEYS *:places:*").is_empty();
    eventually_async("the key is deleted", SECOND * 6, is_gone).await;
}

#[tokio::test]
async fn a_request_that_is_dropped_while_redis_answers_frees_its_place() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), Quota::concurrency(1).unwrap());
    until_reachable(&limiter).await;
    server.freeze();
    let mut abandoned = Box::pin(limiter.acquire("ann"));
    assert!(abandoned.as_mut().now_or_never().is_none());
    // This lets the connection's task send the call.
    tokio::task::yield_now().await;
    drop(abandoned);
    server.thaw();
    assert!(limiter.acquire("ann").await.is_ok());
}

#[tokio::test]
async fn places_outlast_an_outage_and_a_redis_that_restarts_empty() {
    let ((server, proxy), quota) = (behind_proxy(Fault::None), Quota::concurrency(6).unwrap());
    let cut_off = lenient(proxy.url(), quota);
    let other = replica(strict(server.url()).on_outage(OnOutage::Refuse), quota);
    eventually_async("both are counted", PATIENCE, async || cut_off.replicas() == 2).await;
    let mut permits = vec![cut_off.acquire("ann").await.unwrap()];
    proxy.set(Fault::Refuse);
    let is_noticed = async || cut_off.peek("ann").await.is_err() && skips_redis(&cut_off);
    eventually_async("the outage is noticed", PATIENCE, is_noticed).await;
    permits.extend(join_all((0..9).map(|_| cut_off.acquire("ann"))).await.into_iter().flatten());
    assert_eq!(permits.len(), 3);

    server.kill();
    server.restart();
    proxy.set(Fault::None);
    until_left(&other, 3).await;
    drop(permits);
    until_left(&other, 6).await;
}
