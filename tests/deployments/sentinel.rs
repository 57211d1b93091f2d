//! A master that sentinels watch and replace.

use std::time::Duration;

use limiter_testkit::{FaultProxy, RedisServer, Sentinel, eventually_async, redis};
use limiter_tower::{Lock, LockGuard, StoreConfig, StoreErrorKind};

use crate::support::*;

fn config(sentinel: &Sentinel) -> StoreConfig {
    StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), PREFIX)
}

async fn fails_over(lose: fn(&RedisServer)) {
    let sentinel = Sentinel::start();
    let redis = impatient_store(config(&sentinel));
    let limiter = limiter(&redis, 10);
    until_answered(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 4).await, 4);
    sentinel.replica().catch_up_with(sentinel.master());

    lose(sentinel.master());
    limiter.check("bob").await.unwrap_err();
    let promoted = async || sentinel.replica().is_master();
    eventually_async("the replica is promoted", PATIENCE, promoted).await;
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 10).await, 6);
    redis.ready().await.unwrap();
}

#[tokio::test]
async fn a_killed_masters_buckets_live_on_in_its_replica() {
    fails_over(RedisServer::kill).await;
}

#[tokio::test]
async fn a_frozen_masters_buckets_live_on_in_its_replica() {
    fails_over(RedisServer::freeze).await;
}

#[tokio::test]
async fn a_replaced_master_is_left_although_it_still_accepts_writes() {
    let sentinel = Sentinel::start();
    let limiter = limiter(&store(config(&sentinel)), 10);
    assert_eq!(passes(&limiter, "ann", 4).await, 4);
    sentinel.replica().catch_up_with(sentinel.master());
    sentinel.order_failover();
    eventually_async("the failover ends", PATIENCE, async || sentinel.has_failed_over()).await;
    // The sentinels would otherwise demote it after some seconds.
    sentinel.master().run("ACL SETUSER default -slaveof -replicaof");

    let buckets = || sentinel.replica().query::<Vec<String>>("KEYS *:bucket:*").len();
    let (before, mut client) = (buckets(), 0);
    eventually_async("charges reach the new master", PATIENCE, async || {
        client += 1;
        assert!(limiter.check(client).await.unwrap().is_allowed());
        buckets() > before
    })
    .await;
    assert!(sentinel.master().is_master());
    assert_eq!(passes(&limiter, "ann", 10).await, 6);
}

#[tokio::test]
async fn one_sentinel_is_enough_to_start_and_none_to_go_on() {
    let sentinel = Sentinel::start();
    let [dead, frozen, last] = sentinel.sentinels() else { unreachable!() };
    dead.kill();
    frozen.freeze();
    let limiter = limiter(&impatient_store(config(&sentinel)), 1_000);
    until_answered(&limiter, "ann").await;
    last.kill();
    frozen.kill();
    assert_eq!(passes(&limiter, "ann", 1_001).await, 1_000);
}

#[tokio::test]
async fn the_file_names_the_master_and_a_wrong_name_is_reported() {
    let sentinel = Sentinel::start();
    let site = |master| {
        let location =
            format!("sentinel = {{ master = '{master}', nodes = {:?} }}", sentinel.urls());
        Site::new(&location, "limits.api.rate = '3/day'\nroutes.'*'.limits = ['api']")
    };
    assert_eq!(site(Sentinel::NAME).passes("/", 2).await, 2);
    assert_eq!(site(Sentinel::NAME).passes("/", 2).await, 1);
    let error = site("mian").0.ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unreachable);
    assert!(error.to_string().contains("mian"), "{error}");
}

#[tokio::test]
async fn a_login_is_for_the_master_even_if_the_sentinels_have_none() {
    let sentinel = Sentinel::start();
    sentinel.master().set_user("app", "opensesame", ACL);
    let urls = sentinel.urls().into_iter().map(|url| with_login(&url, "app", "opensesame"));
    let config = StoreConfig::sentinel(Sentinel::NAME, urls, PREFIX);
    assert_shares(config.clone()).await;
    sentinel.master().set_user("app", "changed", ACL);
    let error = store(config).ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Authentication, "{error}");
    assert_hides(&error, "opensesame");
}

#[tokio::test]
async fn an_idle_store_calls_each_server_less_than_once_a_second() {
    let sentinel = Sentinel::start();
    // A sentinel keeps no statistics by command, so its calls are counted on the way.
    let proxy = FaultProxy::start(sentinel.sentinels()[0].addr());
    let question = ("get-master-addr-by-name", Sentinel::NAME);
    let bytes = redis::cmd("SENTINEL").arg(question).get_packed_command().len();
    let calls = || vec![proxy.request_bytes() / bytes, calls_to(sentinel.master())];
    assert_quiet_when_idle(StoreConfig::sentinel(Sentinel::NAME, [proxy.url()], PREFIX), calls)
        .await;
}

#[tokio::test]
async fn the_sentinels_may_have_a_password_of_their_own() {
    let (sentinel, file) = (Sentinel::start(), tempfile::NamedTempFile::new().unwrap());
    sentinel.master().set_user("app", "opensesame", ACL);
    std::fs::write(&file, "opensesame").unwrap();
    sentinel.sentinels().iter().for_each(|own| own.run("ACL SETUSER default >watchword"));
    let config = |password| {
        let urls = sentinel.urls().into_iter().map(|url| with_login(&url, "", password));
        StoreConfig::sentinel(Sentinel::NAME, urls, PREFIX)
            .username("app")
            .password_file(file.path())
    };
    assert_shares(config("watchword")).await;
    let error = store(config("misspelt")).ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Authentication, "{error}");
    assert_hides(&error, "misspelt");
}

/// Takes the lock `job`, loses the master, and returns the guard and the lock once the replica serves.
async fn fail_over_under_lock(sentinel: &Sentinel, lease: Duration) -> (LockGuard, Lock) {
    let redis = store(config(sentinel));
    let lock = Lock::new(&redis, "jobs").unwrap().lease(lease).unwrap();
    let guard = lock.try_acquire("job").await.unwrap().unwrap();
    if sentinel.replica().query::<String>("INFO replication").contains("link_status:up") {
        sentinel.replica().catch_up_with(sentinel.master());
    }
    sentinel.master().kill();
    eventually_async("the failover ends", PATIENCE, async || sentinel.has_failed_over()).await;
    eventually_async("Redis is in use", PATIENCE, async || redis.ready().await.is_ok()).await;
    (guard, lock)
}

#[tokio::test]
async fn a_held_lock_outlasts_a_failover_that_is_shorter_than_its_lease() {
    let sentinel = Sentinel::start();
    let (guard, lock) = fail_over_under_lock(&sentinel, 3 * PATIENCE).await;
    assert!(!guard.is_lost() && lock.try_acquire("job").await.unwrap().is_none());
    let fence = guard.fence();
    assert!(guard.release().await.unwrap());
    assert!(lock.try_acquire("job").await.unwrap().unwrap().fence() > fence);
}

#[tokio::test]
async fn a_holder_hears_of_a_failover_that_is_longer_than_its_lease() {
    let sentinel = Sentinel::start();
    let (guard, lock) = fail_over_under_lock(&sentinel, Duration::from_secs(1)).await;
    // The sentinels wait 2 s before they even vote.
    let next = lock.acquire("job", PATIENCE).await.unwrap().unwrap();
    assert!(guard.is_lost() && next.fence() > guard.fence());
}

#[tokio::test]
async fn a_lock_that_a_failover_loses_is_followed_by_a_higher_fence() {
    let sentinel = Sentinel::start();
    // The replica cannot come back, so it misses the lock and its counter.
    sentinel.replica().run("CONFIG SET masterauth wrong");
    sentinel.master().run("CLIENT KILL TYPE replica");
    let is_cut_off = async || {
        sentinel.replica().query::<String>("INFO replication").contains("link_status:down")
    };
    eventually_async("the replica is cut off", PATIENCE, is_cut_off).await;
    let (guard, lock) = fail_over_under_lock(&sentinel, 3 * PATIENCE).await;
    let next = lock.try_acquire("job").await.unwrap().unwrap();
    assert!(next.fence() > guard.fence());
    assert!(!guard.release().await.unwrap());
    assert!(next.release().await.unwrap());
}
