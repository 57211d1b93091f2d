//! The `limiter_store_up` series. Background tasks set it, so the recorder is the process's.

#![cfg(feature = "redis")]

use std::collections::BTreeMap;
use std::time::Duration;

use limiter_core::{Redis, StoreConfig};
use limiter_testkit::{Cluster, Gauges, RedisServer, Sentinel, eventually_async};

const PATIENCE: Duration = Duration::from_secs(40);

static SERIES: Gauges = Gauges::named("limiter_store_up");

/// Waits until exactly these series exist.
async fn until_series(expected: &[(&RedisServer, &str)]) {
    let expected =
        expected.iter().map(|(server, value)| (server.addr().to_string(), value.to_string()));
    let expected = BTreeMap::from_iter(expected);
    let are_there = async || {
        let series = SERIES.values().into_iter();
        series.map(|(server, value)| (server, value.to_string())).eq(expected.clone())
    };
    eventually_async(&format!("the series are {expected:?}"), PATIENCE, are_there).await;
}

#[tokio::test]
async fn only_servers_in_use_have_a_value() {
    let server = RedisServer::start();
    let redis = Redis::new(StoreConfig::url(server.url(), "shop").timeout(PATIENCE)).unwrap();
    redis.ready().await.unwrap();
    metrics::set_global_recorder(&SERIES).unwrap();
    until_series(&[(&server, "1")]).await;
    server.kill();
    until_series(&[(&server, "0")]).await;
    SERIES.clear();
    until_series(&[(&server, "0")]).await;
    drop(redis);
    until_series(&[(&server, "NaN")]).await;

    SERIES.clear();
    let sentinel = Sentinel::start();
    let config = StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), "shop");
    let redis = Redis::new(config.timeout(PATIENCE)).unwrap();
    until_series(&[(sentinel.master(), "1")]).await;
    sentinel.master().kill();
    until_series(&[(sentinel.master(), "NaN"), (sentinel.replica(), "1")]).await;
    drop(redis);
    until_series(&[(sentinel.master(), "NaN"), (sentinel.replica(), "NaN")]).await;

    SERIES.clear();
    let cluster = Cluster::start();
    let seed = cluster.urls()[0].replace("127.0.0.1", "localhost");
    let _redis = Redis::new(StoreConfig::cluster([seed], "shop").timeout(PATIENCE)).unwrap();
    until_series(&Vec::from_iter(cluster.masters().iter().map(|master| (master, "1")))).await;
}
