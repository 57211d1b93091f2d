//! `Lock`, with holders that are cancelled, cut off and killed.

use std::cell::Cell;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{Lock, LockGuard, Redis};
use limiter_testkit::{Fault, FaultProxy, eventually_async, redis};
use tokio::time::{sleep, timeout};

use crate::deployment::{Deployment, connect, store};
use crate::support::*;

/// Leaves out the fencing counters.
const LOCKS: &str = "shop:v1:lock:jobs:*}";

on_server_and_cluster!(
    holders_take_turns_with_rising_fencing_numbers,
    a_lock_outlives_its_lease_until_its_holder_is_killed,
    a_holder_whose_lock_was_taken_away_is_told_and_releases_nothing,
);

fn lock(redis: &Redis, lease: Duration) -> Lock {
    Lock::new(redis, "jobs").unwrap().lease(lease).unwrap()
}

async fn hold(lock: &Lock) -> LockGuard {
    lock.acquire("report", PATIENCE).await.unwrap().expect("the lock comes free")
}

async fn is_taken(lock: &Lock) -> bool {
    lock.try_acquire("report").await.unwrap().is_none()
}

fn behind_proxy() -> (Deployment, FaultProxy) {
    let redis = Deployment::server();
    let proxy = FaultProxy::start(redis.masters()[0].addr());
    (redis, proxy)
}

async fn holders_take_turns_with_rising_fencing_numbers(redis: Deployment) {
    let (inside, fence) = (Cell::new(false), Cell::new(0));
    let replica = async |_| {
        let lock = lock(&redis.connect().await, HOUR);
        for _ in 0..20 {
            let guard = hold(&lock).await;
            assert!(!inside.replace(true) && fence.replace(guard.fence()) < guard.fence());
            assert!(is_taken(&lock).await);
            inside.set(false);
            assert!(guard.release().await.unwrap());
        }
    };
    join_all((0..4).map(replica)).await;
}

async fn a_lock_outlives_its_lease_until_its_holder_is_killed(redis: Deployment) {
    let lock = lock(&redis.connect().await, 2 * SECOND);
    if redis.is_in_victim() {
        let _guard = hold(&lock).await;
        return sleep(PATIENCE).await;
    }
    let victim = redis.start_victim();
    redis.until_keys(LOCKS, 1).await;
    assert!(lock.acquire("report", ms(2_500)).await.unwrap().is_none());
    assert!(lock.try_acquire("another").await.unwrap().is_some());
    drop(victim);
    assert!(!hold(&lock).await.is_lost());
}

async fn a_holder_whose_lock_was_taken_away_is_told_and_releases_nothing(redis: Deployment) {
    let (a, b) = (lock(&redis.connect().await, 2 * SECOND), lock(&redis.connect().await, HOUR));
    let old = hold(&a).await;
    redis.masters().iter().for_each(|node| node.run("FLUSHALL"));
    let new = hold(&b).await;
    assert!(new.fence() > old.fence(), "even though the counter was lost");
    timeout(PATIENCE, old.lost()).await.unwrap();
    assert!(!old.release().await.unwrap());
    assert!(new.release().await.unwrap());
}

#[tokio::test]
async fn an_acquire_dropped_before_its_reply_leaves_the_lock_free() {
    let (redis, proxy) = behind_proxy();
    let lock = lock(&connect(store(proxy.url())).await, 3 * SECOND);
    hold(&lock).await.release().await.unwrap();
    proxy.set(Fault::Delay(ms(500)));
    let mut acquire = Box::pin(lock.try_acquire("report"));
    assert!(acquire.as_mut().now_or_never().is_none());
    redis.until_keys(LOCKS, 1).await;
    drop(acquire);
    redis.until_keys(LOCKS, 0).await;
}

#[tokio::test]
async fn quick_and_cancelled_rounds_leave_no_lock_and_no_renewal() {
    let (redis, lease) = (Deployment::server(), ms(600));
    let lock = lock(&redis.connect().await, lease);
    for round in 0..1_000 {
        match round % 3 {
            0 => drop(lock.try_acquire(round).now_or_never()),
            _ => drop(lock.try_acquire(round).await.unwrap().unwrap()),
        }
    }
    redis.until_keys(LOCKS, 0).await;
    let silent_for_a_lease = async || {
        redis.masters()[0].record_commands();
        sleep(lease).await;
        redis.masters()[0].recorded_scripts(":lock:jobs:").is_empty()
    };
    eventually_async("nothing is renewed", PATIENCE, silent_for_a_lease).await;
    assert!(redis.keys(LOCKS).is_empty());
}

#[tokio::test]
async fn a_renewal_that_times_out_is_tried_again() {
    let (redis, proxy) = behind_proxy();
    let guard = hold(&lock(&connect(store(proxy.url()).timeout(ms(300))).await, 4 * SECOND)).await;
    // The first renewal is due after a third of the lease.
    proxy.set(Fault::Silent);
    assert!(timeout(ms(1_700), guard.lost()).await.is_err());
    proxy.set(Fault::None);
    assert!(timeout(3 * SECOND, guard.lost()).await.is_err(), "it is held past its first lease");
    assert!(is_taken(&lock(&redis.connect().await, HOUR)).await);
}

#[tokio::test]
async fn a_holder_that_is_cut_off_is_told_before_another_acquires() {
    let (redis, proxy) = behind_proxy();
    let (a, b) =
        (lock(&connect(store(proxy.url())).await, SECOND), lock(&redis.connect().await, HOUR));
    let old = hold(&a).await;
    proxy.set(Fault::StopReading);
    let new = hold(&b).await;
    assert!(old.is_lost() && new.fence() > old.fence());
    timeout(PATIENCE, old.lost()).await.unwrap();
    proxy.set(Fault::None);
    assert!(!matches!(old.release().await, Ok(true)));
    eventually_async("it is back", PATIENCE, async || a.try_acquire("another").await.is_ok()).await;
    assert!(is_taken(&a).await);
    assert!(new.release().await.unwrap());
}

#[tokio::test]
async fn an_acquire_delivered_twice_is_undone_by_one_release() {
    let redis = Deployment::server();
    let (server, lock) = (&redis.masters()[0], lock(&redis.connect().await, HOUR));
    hold(&lock).await.release().await.unwrap();
    server.record_commands();
    let guard = hold(&lock).await;
    let acquire = server.recorded_scripts(":lock:jobs:").remove(0).0;
    let again = redis::Cmd::new().arg(&acquire).query(&mut server.connection());
    assert_eq!(again, Ok((guard.fence(),)));
    assert!(guard.release().await.unwrap());
    assert!(!is_taken(&lock).await);
}

#[tokio::test]
async fn of_many_tries_in_one_call_one_for_each_key_wins() {
    let redis = Deployment::server();
    let lock = lock(&redis.connect().await, HOUR);
    let mut fences = [0; 3];
    for _ in 0..3 {
        let tries = join_all((0..300).map(|n| lock.try_acquire(n / 2 % 3))).await;
        let guards = Vec::from_iter(tries.into_iter().filter_map(Result::unwrap));
        assert_eq!(guards.len(), 3);
        for (guard, fence) in guards.iter().zip(&mut fences) {
            assert!(std::mem::replace(fence, guard.fence()) < guard.fence());
        }
        let released = join_all(guards.into_iter().map(LockGuard::release)).await;
        assert!(released.into_iter().all(Result::unwrap));
    }
}
