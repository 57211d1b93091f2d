//! Changes hold when entries expire, calls fail, Redis is full or a replica was idle.

use std::io;

use futures_util::FutureExt;
use limiter_core::{Cache, CacheError, Filter, ManualClock, Redis, StoreErrorKind};
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};
use tokio::time::sleep;

use crate::deployment::{Deployment, connect, shared, store};
use crate::support::*;

const ENTRIES: &str = "shop:v1:cache:rows:*";

on_server_and_cluster!(a_deleted_row_stays_deleted_after_not_found_has_expired);

/// Replaces the log with a string, so that no replica hears of a change.
fn break_log(redis: &Deployment) {
    let mut set = limiter_testkit::redis::cmd("SET");
    set.arg("shop:v1:cache-log:rows:{log}").arg("broken");
    assert!(redis.masters().iter().any(|node| set.exec(&mut node.connection()).is_ok()));
}

async fn a_deleted_row_stays_deleted_after_not_found_has_expired(redis: Deployment) {
    let (db, time) = (Db::new(), ManualClock::new());
    let [a, b] =
        redis.replicas(HOUR, |c| c.stale_for(HOUR).not_found_for(ms(1)).clock(time.clock())).await;
    break_log(&redis);
    assert_eq!((db.get(&a, 7).await, db.get(&b, 7).await), (Some(1), Some(1)));
    db.write(None);
    a.invalidate(&7).await.unwrap();
    assert_eq!(db.get(&a, 7).await, None);
    redis.until_keys(ENTRIES, 0).await;
    time.advance(6 * SECOND);
    assert_eq!(db.get(&b, 7).await, None);
}

#[tokio::test]
async fn a_set_that_has_expired_or_cannot_be_decoded_still_ends_the_old_value() {
    let (redis, db, time) = (Deployment::server(), Db::new(), ManualClock::new());
    let [brief] = redis.replicas(ms(1), |cache| cache).await;
    let newer = Cache::builder("rows", HOUR).redis(&redis.connect().await).build().unwrap();
    let [reader] = redis.replicas(HOUR, |c| c.stale_for(HOUR).clock(time.clock())).await;
    break_log(&redis);
    assert_eq!(db.count(&reader, 7..9, 1).await, 2);
    db.write(2);
    brief.set(7, 2).await.unwrap();
    newer.set(8_u64, "two".to_owned()).await.unwrap();
    redis.until_keys(ENTRIES, 1).await;
    time.advance(6 * SECOND);
    assert_eq!(db.count(&reader, 7..9, 2).await, 2);
}

#[tokio::test]
async fn a_hung_refresh_does_not_keep_a_value_past_its_stale_time() {
    let (redis, db, time) = (Deployment::server(), Db::new(), ManualClock::new());
    let [brief] = redis.replicas(ms(1), |c| c.stale_for(25 * SECOND)).await;
    let [cache] = redis.replicas(HOUR, |c| c.recheck_after(HOUR).clock(time.clock())).await;
    db.get(&brief, 7).await;
    // Redis's clock has to pass the entry's one fresh millisecond.
    sleep(ms(2)).await;
    let stall = db.stall().await;
    let refreshing = async || db.get(&cache, 7).await == Some(1) && db.loads() == 2;
    eventually_async("a refresh begins", PATIENCE, refreshing).await;
    db.write(2);
    time.advance(26 * SECOND);
    redis.masters()[0].run("FLUSHALL");
    let late = db.ask(&cache, 7);
    eventually_async("it loads or answers", PATIENCE, async || {
        db.loads() > 2 || late.is_finished()
    })
    .await;
    drop(stall);
    assert_eq!(late.await.unwrap().unwrap(), Some(2));
}

#[tokio::test]
async fn a_key_that_was_set_survives_a_rebuild_from_an_older_list() {
    let deployment = Deployment::server();
    let redis = deployment.connect().await;
    for (cache, filter) in [
        (in_memory(HOUR), Filter::bloom(1_000, 0.001)),
        (shared(&redis, HOUR), Filter::shared_bloom(&redis, "ids", 1_000, 0.001)),
    ] {
        let filter = filter.unwrap();
        let cache = cache.filter(filter.clone()).build().unwrap();
        cache.set(7, 1).await.unwrap();
        filter.rebuild([1_u64, 2, 3]).await.unwrap();
        cache.invalidate(&7).await.unwrap();
        assert_eq!(Db::new().get(&cache, 7).await, Some(1));
    }
}

#[tokio::test]
async fn a_set_reports_a_failed_add_which_withdraws_only_a_filter_that_lacks_the_key() {
    let server = RedisServer::start();
    let proxy = FaultProxy::start(server.addr());
    let filter = async |url| Filter::shared_cuckoo(&connect(store(url)).await, "ids", 100, 0.01);
    let (own, other) = (filter(proxy.url()).await.unwrap(), filter(server.url()).await.unwrap());
    let cache = in_memory(HOUR).filter(own.clone()).build().unwrap();
    other.rebuild([1_u64]).await.unwrap();

    proxy.set(Fault::HangUp);
    assert!(matches!(cache.set(1, 2).await, Err(CacheError::Store(_))));
    assert_eq!(Db::new().get(&cache, 1).await, Some(2));
    proxy.set(Fault::None);
    eventually_async("the filter is in use", PATIENCE, async || !own.might_contain(9_u64).await)
        .await;

    proxy.set(Fault::HangUp);
    assert!(matches!(cache.set(7, 2).await, Err(CacheError::Store(_))));
    proxy.set(Fault::None);
    eventually_async("the key is let through", PATIENCE, async || other.might_contain(7_u64).await)
        .await;
}

#[tokio::test]
async fn changes_that_failed_reach_redis_when_it_is_back() {
    let (db, server) = (Db::new(), RedisServer::start());
    let proxy = FaultProxy::start(server.addr());
    let redis = connect(store(proxy.url())).await;
    let writer = shared(&redis, HOUR).build().unwrap();
    let reader = shared(&connect(store(server.url())).await, HOUR).build().unwrap();
    assert_eq!(db.count(&reader, 0..300, 1).await, 300);
    proxy.set(Fault::HangUp);
    db.write(2);
    for id in 0..150 {
        assert!(writer.invalidate(&id).await.is_err());
        assert!(writer.set(150 + id, 2).await.is_err());
    }
    proxy.set(Fault::None);
    eventually_async("Redis answers", PATIENCE, async || redis.ready().await.is_ok()).await;
    assert_eq!(db.count(&writer, 0..300, 2).await, 300);
    let changed = async || db.count(&reader, 0..300, 2).await == 300;
    eventually_async("the other replica has the changes", PATIENCE, changed).await;
}

#[tokio::test]
async fn a_change_that_is_cancelled_or_too_large_still_ends_the_old_value() {
    let (redis, db) = (Deployment::server(), Db::new());
    let [writer, reader] = redis.replicas(HOUR, |cache| cache.max_value_bytes(1)).await;
    assert_eq!((db.count(&writer, 7..10, 1).await, db.count(&reader, 7..10, 1).await), (3, 3));
    db.write(2);
    assert!(writer.invalidate(&7).now_or_never().is_none());
    assert!(writer.set(8, 2).now_or_never().is_none());
    assert!(matches!(writer.set(9, u64::MAX).await, Err(CacheError::Value(_))));
    assert_eq!(db.count(&writer, 7..10, 2).await, 3);
    for id in 7..10 {
        db.until_served(&reader, id, 2).await;
    }
}

#[tokio::test]
async fn sets_past_maxmemory_fail_and_an_invalidation_gets_through() {
    let server = RedisServer::start_with(&["--maxmemory", "8mb"]);
    let replica = async || {
        let redis = connect(store(server.url())).await;
        let cache = Cache::builder("pages", HOUR).redis(&redis).recheck_after(HOUR);
        cache.deadline(PATIENCE).build().unwrap()
    };
    let (writer, reader) = (replica().await, replica().await);
    let length = async || {
        let page = reader.get_or_load(0, async |_| io::Result::Ok(Some(String::new()))).await;
        page.unwrap().unwrap().len()
    };
    let mut stored = 0;
    for id in 0..40_u64 {
        match writer.set(id, "x".repeat(900_000)).await {
            Ok(()) => stored += 1,
            Err(CacheError::Store(error)) => assert_eq!(error.kind(), StoreErrorKind::OutOfMemory),
            Err(error) => panic!("{error}"),
        }
        if id == 0 {
            assert_eq!(length().await, 900_000);
        }
    }
    assert!((1..10).contains(&stored), "{stored} were stored");
    writer.invalidate(&0).await.unwrap();
    eventually_async("the other replica hears of it", PATIENCE, async || length().await == 0).await;
}

#[tokio::test]
async fn small_values_fill_a_server_to_its_cap_and_no_further() {
    let server = RedisServer::start_with(&["--maxmemory", "4mb"]);
    let redis = connect(store(server.url())).await;
    let cache = Cache::builder("pages", HOUR).redis(&redis).build().unwrap();
    let mut refused = 0;
    for id in 0..4_000_u64 {
        refused += usize::from(cache.set(id, "x".repeat(10_000)).await.is_err());
    }
    // A probe now finds the server full, unless a buffer has just been freed.
    drop(redis.ready().await);
    cache.invalidate(&0).await.unwrap();
    let keys: usize = server.query("DBSIZE");
    assert!(refused > 3_500 && keys < 2_000, "{refused} were refused, and {keys} keys are left");
}

/// Leaves the server no memory, and has `redis` count that as an outage.
async fn fill(server: &RedisServer, redis: &Redis) {
    server.run("CONFIG SET maxmemory 1");
    assert_eq!(redis.ready().await.unwrap_err().kind(), StoreErrorKind::OutOfMemory);
}

on_server_and_cluster!(invalidations_get_through_a_server_that_counts_as_down_for_being_full);

async fn invalidations_get_through_a_server_that_counts_as_down_for_being_full(redis: Deployment) {
    let (db, time, own) = (Db::new(), ManualClock::new(), redis.connect().await);
    let writer = shared(&own, HOUR).build().unwrap();
    let [reader] = redis.replicas(HOUR, |c| c.stale_for(HOUR).clock(time.clock())).await;
    break_log(&redis);
    assert_eq!(db.count(&reader, 0..10, 1).await, 10);
    for server in redis.masters() {
        fill(server, &own).await;
    }
    // Only the reader's memory has these.
    assert_eq!(db.count(&reader, 10..20, 1).await, 10);
    db.write(2);
    for id in 0..20 {
        writer.invalidate(&id).await.unwrap();
    }
    time.advance(6 * SECOND);
    assert_eq!(db.count(&reader, 0..20, 2).await, 20);
}

#[tokio::test]
async fn changes_to_ever_new_keys_do_not_grow_a_full_server() {
    let server = RedisServer::start();
    let redis = connect(store(server.url())).await;
    let filter = Filter::shared_bloom(&redis, "ids", 1_000, 0.01).unwrap();
    let cache = shared(&redis, HOUR).filter(filter).build().unwrap();
    fill(&server, &redis).await;
    for id in 0..300 {
        assert!(matches!(cache.set(id, 1).await, Err(CacheError::Store(_))));
        cache.invalidate(&id).await.unwrap();
    }
    // They are the log and one marker.
    assert_eq!(server.query::<Vec<String>>("KEYS *:cache*").len(), 2);
    assert_eq!(server.query::<Vec<String>>("KEYS *:filter:*"), [""; 0]);
}

/// Waits until the log has not been read for half a second, which is five of its intervals.
async fn until_idle(server: &RedisServer) {
    let reads = || server.calls_of("xrange");
    let quiet = async || {
        let before = reads();
        sleep(ms(500)).await;
        reads() == before
    };
    eventually_async("the log is no longer read", PATIENCE, quiet).await;
}

#[tokio::test]
async fn an_idle_cache_does_not_poll_and_misses_no_change() {
    let (redis, db) = (Deployment::server(), Db::new());
    let [a, b] = redis.replicas(HOUR, |cache| cache.stale_for(HOUR).recheck_after(HOUR)).await;
    assert_eq!(db.count(&b, 7..9, 1).await, 2);
    until_idle(&redis.masters()[0]).await;
    a.set(7, 2).await.unwrap();
    a.set(8, 2).await.unwrap();
    // The log has expired, as after a minute.
    redis.masters()[0].run("DEL shop:v1:cache-log:rows:{log}");
    assert_eq!((db.get(&b, 7).await, db.get(&b, 8).await), (Some(2), Some(2)));
    a.set(7, 3).await.unwrap();
    db.until_served(&b, 7, 3).await;

    until_idle(&redis.masters()[0]).await;
    redis.masters()[0].kill();
    assert_eq!((db.get(&b, 8).await, db.loads()), (Some(2), 2), "memory still stands in");
}
