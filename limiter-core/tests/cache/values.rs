//! What a cache on Redis will not read, store or be built with.

use std::io;

use limiter_core::{Cache, CacheError, Filter};

use crate::deployment::{Deployment, shared};
use crate::support::*;

#[tokio::test]
async fn a_value_of_an_older_type_is_a_miss_and_is_replaced() {
    let redis = Deployment::server();
    let older = Cache::builder("rows", HOUR).redis(&redis.connect().await).build().unwrap();
    older.set(7_u64, "seven".to_owned()).await.unwrap();
    assert_eq!(redis.keys("*:cache:*").len(), 1);
    let (db, [a, b]) = (Db::new(), redis.replicas(HOUR, |cache| cache).await);
    assert_eq!((db.get(&a, 7).await, db.get(&b, 7).await, db.loads()), (Some(1), Some(1), 1));
    assert_eq!(redis.keys("*:cache:*").len(), 1);
}

#[tokio::test]
async fn foreign_data_in_an_entrys_place_is_a_miss_and_is_replaced() {
    let (redis, db) = (Deployment::server(), Db::new());
    let [first] = redis.replicas(HOUR, |cache| cache).await;
    db.get(&first, 7).await;
    let (node, key) = redis.keys("*:cache:*").remove(0);
    for (command, data) in [("SET", "x"), ("SET", "nothing-that-we-wrote"), ("RPUSH", "x")] {
        node.run(&format!("DEL {key}"));
        node.run(&format!("{command} {key} {data}"));
        let (db, [a, b]) = (Db::new(), redis.replicas(HOUR, |cache| cache).await);
        let got = (db.get(&a, 7).await, db.get(&b, 7).await, db.loads());
        assert_eq!(got, (Some(1), Some(1), 1), "{command} {data}");
    }
}

#[tokio::test]
async fn an_oversized_value_is_an_error_that_names_the_setting() {
    let redis = Deployment::server();
    let cache = Cache::builder("pages", HOUR).redis(&redis.connect().await).max_value_bytes(100);
    let cache = cache.deadline(PATIENCE).build().unwrap();
    let page = |size| async move { io::Result::Ok(Some("x".repeat(size))) };
    let loaded = cache.get_or_load(7_u64, move |_| page(200)).await.unwrap_err();
    for error in [loaded, cache.set(7, "x".repeat(200)).await.unwrap_err()] {
        assert!(matches!(error, CacheError::Value(_)), "{error:?}");
        assert!(error.to_string().contains("max_value_bytes is 100"), "{error}");
    }
    assert!(redis.keys("*:cache:*").is_empty());
    assert_eq!(cache.get_or_load(7, move |_| page(1)).await.unwrap().unwrap(), "x");
}

#[tokio::test]
async fn a_cache_on_redis_takes_only_a_shared_filter() {
    let deployment = Deployment::server();
    let redis = deployment.connect().await;
    for filter in [Filter::bloom(1_000, 0.01), Filter::cuckoo(1_000, 0.01)] {
        let error = shared(&redis, HOUR).filter(filter.unwrap()).build().unwrap_err();
        assert!(error.to_string().contains("filter"), "{error}");
    }
    let filter = Filter::shared_bloom(&redis, "ids", 1_000, 0.01).unwrap();
    shared(&redis, HOUR).filter(filter).build().unwrap();
}

#[tokio::test]
async fn large_and_small_values_that_are_read_together_all_arrive() {
    let redis = Deployment::server();
    let replica = async || {
        let cache = Cache::builder("pages", HOUR).redis(&redis.connect().await);
        cache.deadline(PATIENCE).build().unwrap()
    };
    let page = |id: u64| id.to_string().repeat(if id.is_multiple_of(3) { 100_000 } else { 1 });
    let (writer, reader) = (replica().await, replica().await);
    for id in 0..60 {
        writer.set(id, page(id)).await.unwrap();
    }
    let reads = (0..70).map(|id| reader.get_or_load(id, async |_| io::Result::Ok(None)));
    for (id, found) in (0..).zip(futures_util::future::join_all(reads).await) {
        assert!(found.unwrap() == (id < 60).then(|| page(id)), "page {id}");
    }
}
