//! The `limiter_store_up` series. Background tasks set it, so the recorder is the process's.

#![cfg(feature = "redis")]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use limiter_core::{Redis, StoreConfig};
use limiter_testkit::{Cluster, RedisServer, Sentinel, eventually_async};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};

const PATIENCE: Duration = Duration::from_secs(40);

/// The bits of each value, by server.
struct Series(Mutex<BTreeMap<String, Arc<AtomicU64>>>);

static SERIES: Series = Series(Mutex::new(BTreeMap::new()));

impl Recorder for Series {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        let server = key.labels().next().filter(|_| key.name() == "limiter_store_up");
        server.map_or_else(Gauge::noop, |server| {
            Gauge::from_arc(
                self.0.lock().unwrap().entry(server.value().into()).or_default().clone(),
            )
        })
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}

/// Waits until exactly these series exist.
async fn until_series(expected: &[(&RedisServer, &str)]) {
    let expected =
        expected.iter().map(|(server, value)| (server.addr().to_string(), value.to_string()));
    let expected = BTreeMap::from_iter(expected);
    let are_there = async || {
        let series = SERIES.0.lock().unwrap().clone().into_iter();
        series
            .map(|(server, bits)| (server, f64::from_bits(bits.load(Relaxed)).to_string()))
            .eq(expected.clone())
    };
    eventually_async(&format!("the series are {expected:?}"), PATIENCE, are_there).await;
}

/// Does what an exporter's idle timeout does.
fn delete_series() {
    SERIES.0.lock().unwrap().clear();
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
    delete_series();
    until_series(&[(&server, "0")]).await;
    drop(redis);
    until_series(&[(&server, "NaN")]).await;

    delete_series();
    let sentinel = Sentinel::start();
    let config = StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), "shop");
    let redis = Redis::new(config.timeout(PATIENCE)).unwrap();
    until_series(&[(sentinel.master(), "1")]).await;
    sentinel.master().kill();
    until_series(&[(sentinel.master(), "NaN"), (sentinel.replica(), "1")]).await;
    drop(redis);
    until_series(&[(sentinel.master(), "NaN"), (sentinel.replica(), "NaN")]).await;

    delete_series();
    let cluster = Cluster::start();
    let seed = cluster.urls()[0].replace("127.0.0.1", "localhost");
    let _redis = Redis::new(StoreConfig::cluster([seed], "shop").timeout(PATIENCE)).unwrap();
    until_series(&Vec::from_iter(cluster.masters().iter().map(|master| (master, "1")))).await;
}
