//! A set or an invalidation wins over every older value, here and on other replicas.

use limiter_core::CacheError;
use limiter_testkit::RedisServer;
use tokio::time::sleep;

use crate::deployment::{Deployment, connect, shared, store};
use crate::support::*;

on_server_and_cluster!(
    changes_reach_the_memory_of_other_replicas,
    a_load_begun_before_another_replicas_invalidation_stores_nothing,
    not_found_is_shared_and_ends_with_a_create,
    a_change_arrives_while_a_refresh_hangs,
    a_stale_value_is_served_at_once_after_redis_loses_it,
    a_set_gets_past_the_filter,
);

#[tokio::test(start_paused = true)]
async fn a_load_begun_before_an_invalidation_stores_nothing() {
    let (db, cache) = (Db::taking(ms(200)), in_memory(HOUR).build().unwrap());
    let _old = db.ask(&cache, 7);
    sleep(ms(100)).await;
    db.write(2);
    cache.invalidate(&7).await.unwrap();
    sleep(ms(50)).await;
    let during = db.ask(&cache, 7);
    sleep(ms(150)).await;
    assert_eq!((db.get(&cache, 7).await, during.await.unwrap().unwrap()), (Some(2), Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_begun_before_a_set_stores_nothing() {
    let (db, cache) = (Db::taking(ms(200)), in_memory(SECOND).stale_for(HOUR).build().unwrap());
    db.get(&cache, 7).await;
    sleep(SECOND).await;
    db.get(&cache, 7).await;
    db.until_loads(2).await;
    cache.set(7, 2).await.unwrap();
    sleep(ms(300)).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(2), 2));
}

#[tokio::test(start_paused = true)]
async fn not_found_ends_with_a_create() {
    let (db, cache) = (Db::new(), in_memory(HOUR).build().unwrap());
    db.write(None);
    assert_eq!((db.get(&cache, 7).await, db.get(&cache, 8).await), (None, None));
    db.write(1);
    cache.invalidate(&7).await.unwrap();
    cache.set(8, 1).await.unwrap();
    assert_eq!((db.count(&cache, 7..9, 1).await, db.loads()), (2, 3));
}

async fn changes_reach_the_memory_of_other_replicas(redis: Deployment) {
    let (db, [a, b]) = (Db::new(), redis.replicas(HOUR, |cache| cache.recheck_after(HOUR)).await);
    assert_eq!((db.get(&a, 7).await, db.get(&b, 7).await), (Some(1), Some(1)));
    db.write(2);
    a.invalidate(&7).await.unwrap();
    db.until_served(&b, 7, 2).await;
    assert_eq!(db.get(&a, 7).await, Some(2));
    b.set(7, 3).await.unwrap();
    assert_eq!(db.get(&b, 7).await, Some(3));
    db.until_served(&a, 7, 3).await;
    assert_eq!(db.loads(), 2);
}

async fn a_load_begun_before_another_replicas_invalidation_stores_nothing(redis: Deployment) {
    let (db, [a, b, c]) = (Db::new(), redis.replicas(HOUR, |cache| cache).await);
    let stall = db.stall().await;
    let old = db.ask(&a, 7);
    db.until_loads(1).await;
    db.write(2);
    b.invalidate(&7).await.unwrap();
    let during = [db.ask(&a, 7), db.ask(&b, 7)];
    db.until_loads(2).await;
    drop(stall);
    old.await.unwrap().unwrap();
    for caller in during {
        assert_eq!(caller.await.unwrap().unwrap(), Some(2));
    }
    assert_eq!(count(&db.get_all(&[a, b, c], [7; 3].into_iter()).await, 2), 3);
}

async fn not_found_is_shared_and_ends_with_a_create(redis: Deployment) {
    let (db, [a, b]) = (Db::new(), redis.replicas(HOUR, |cache| cache.not_found_for(HOUR)).await);
    db.write(None);
    assert_eq!((db.get(&a, 7).await, db.get(&b, 7).await, db.loads()), (None, None, 1));
    db.write(1);
    a.invalidate(&7).await.unwrap();
    assert_eq!(db.get(&a, 7).await, Some(1));
    db.until_served(&b, 7, 1).await;
}

#[tokio::test]
async fn an_invalidation_whose_message_is_lost_arrives_by_the_recheck() {
    let (redis, time) = (Deployment::server(), limiter_core::ManualClock::new());
    let (db, [a, b]) =
        (Db::new(), redis.replicas(HOUR, |c| c.stale_for(HOUR).clock(time.clock())).await);
    // With something else in the log's place, no message gets through.
    redis.masters()[0].run("SET shop:v1:cache-log:rows:{log} broken");
    assert_eq!((db.get(&a, 7).await, db.get(&b, 7).await), (Some(1), Some(1)));
    db.write(2);
    a.invalidate(&7).await.unwrap();
    redis.masters()[0].run("DEL shop:v1:cache-log:rows:{log}");
    time.advance(ms(4_999));
    assert_eq!(db.get(&b, 7).await, Some(1), "the message was lost");
    time.advance(ms(1));
    assert_eq!(db.get(&b, 7).await, Some(2));
}

#[tokio::test]
async fn an_invalidation_while_redis_is_dead_says_so_and_holds_here() {
    let (db, server) = (Db::new(), RedisServer::start());
    let cache = shared(&connect(store(server.url())).await, HOUR).build().unwrap();
    db.get(&cache, 7).await;
    server.kill();
    db.write(2);
    assert!(matches!(cache.invalidate(&7).await, Err(CacheError::Store(_))));
    assert_eq!(db.get(&cache, 7).await, Some(2));
}

async fn a_change_arrives_while_a_refresh_hangs(deployment: Deployment) {
    let replica =
        async || shared(&deployment.connect().await, ms(50)).stale_for(HOUR).build().unwrap();
    let (db, writer, reader) = (Db::new(), replica().await, replica().await);
    db.get(&reader, 7).await;
    let _stalled = db.stall().await;
    let refreshing = async || db.get(&reader, 7).await == Some(1) && db.loads() == 2;
    limiter_testkit::eventually_async("a refresh begins", PATIENCE, refreshing).await;
    writer.set(7, 2).await.unwrap();
    let changed = async || db.get(&reader, 7).await == Some(2);
    limiter_testkit::eventually_async("the change arrives", 10 * SECOND, changed).await;
}

async fn a_stale_value_is_served_at_once_after_redis_loses_it(deployment: Deployment) {
    let cache = shared(&deployment.connect().await, HOUR).stale_for(HOUR).recheck_after(ms(1));
    let (db, cache) = (Db::new(), cache.build().unwrap());
    db.get(&cache, 7).await;
    let _stalled = db.stall().await;
    for server in deployment.masters() {
        limiter_testkit::redis::cmd("FLUSHALL").exec(&mut server.connection()).unwrap();
    }
    let refreshing = async || db.get(&cache, 7).await == Some(1) && db.loads() == 2;
    limiter_testkit::eventually_async("it is served and refreshed", 5 * SECOND, refreshing).await;
}

async fn a_set_gets_past_the_filter(deployment: Deployment) {
    let redis = deployment.connect().await;
    let filter = limiter_core::Filter::shared_bloom(&redis, "ids", 1_000, 0.001).unwrap();
    filter.rebuild([1_u64]).await.unwrap();
    let (db, cache) = (Db::new(), shared(&redis, HOUR).filter(filter).build().unwrap());
    assert_eq!(db.get(&cache, 7).await, None);
    cache.set(7, 2).await.unwrap();
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(2), 0));
}
