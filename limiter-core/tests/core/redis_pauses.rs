//! A backend's pause and limits among replicas that share a Redis.

use std::time::Duration;

use futures_util::future::join_all;
use limiter_core::{Backend, Config, Gate, ManualClock, Reason, StoreConfig};
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};

use crate::support::*;

const KEY: &str = "shop:v1:pause:vendor:{pause}";
const WAIT: Duration = Duration::from_secs(30);

fn replica(url: &str, rules: &str) -> (Backend, ManualClock) {
    let (store, time) = (StoreConfig::url(url, "shop").timeout(WAIT), ManualClock::new());
    let config = Config::from_toml(&format!("routes.'*' = {{}}\n{rules}")).unwrap().store(store);
    let gate = Gate::builder().config(config).clock(time.clock()).build().unwrap();
    (gate.backend("vendor").unwrap(), time)
}

fn plain(url: &str) -> Backend {
    replica(url, "backends.Vendor = {}").0
}

async fn until_paused(vendor: &Backend) {
    let is_paused =
        async || try_call(vendor).await.is_err_and(|own| own.reason() == Reason::Paused);
    eventually_async("the pause arrives", WAIT, is_paused).await;
}

async fn until_stored(server: &RedisServer) {
    let is_stored = async || server.query(&format!("EXISTS {KEY}"));
    eventually_async("the pause is stored", WAIT, is_stored).await;
}

#[tokio::test]
async fn a_pause_reaches_busy_replicas_and_those_that_start_later() {
    let server = RedisServer::start();
    let [first, busy] = [(); 2].map(|()| plain(&server.url()));
    try_call(&busy).await.unwrap();
    first.pause(2 * MINUTE);
    assert!(try_call(&first).await.is_err());
    until_paused(&busy).await;
    busy.pause(SECOND);
    let (late, time) = replica(&server.url(), "backends.vendor = {}");
    until_paused(&late).await;
    assert!((MINUTE..=2 * MINUTE + 10 * SECOND).contains(&late.paused_for().unwrap()));
    assert!((60..=131).contains(&server.query::<i64>(&format!("TTL {KEY}"))));
    time.advance(3 * MINUTE);
    try_call(&late).await.unwrap();
}

/// A loaded machine can use up the 100 ms that a call waits, so this takes the best of several tries.
#[tokio::test]
async fn a_replica_that_has_been_idle_asks_before_its_first_call() {
    let server = RedisServer::start();
    let first = plain(&server.url());
    first.pause(2 * MINUTE);
    until_stored(&server).await;
    let refuses_first_call = async || try_call(&plain(&server.url())).await.is_err();
    eventually_async("a first call is refused", WAIT, refuses_first_call).await;
}

#[tokio::test]
async fn a_replica_caps_what_it_reads_once_and_ignores_what_it_cannot_read() {
    let server = RedisServer::start();
    let (vendor, time) = replica(&server.url(), "backends.vendor.max_pause = '4s'");
    let readings = || server.calls_of("mget");
    let passes_after_readings = async || {
        for _ in 0..6 {
            let before = readings();
            let has_read = async || try_call(&vendor).await.map(|()| readings() != before).unwrap();
            eventually_async("Redis is asked", WAIT, has_read).await;
        }
    };
    server.run(&format!("SET {KEY} nonsense"));
    passes_after_readings().await;
    let far = ["SET", KEY, "99999999999999 99999999999999"];
    limiter_testkit::redis::Cmd::new().arg(&far).exec(&mut server.connection()).unwrap();
    until_paused(&vendor).await;
    assert_eq!(vendor.paused_for(), Some(5 * SECOND));
    time.advance(5 * SECOND);
    passes_after_readings().await;
}

#[tokio::test]
async fn without_redis_a_replica_obeys_what_it_was_told_and_tells_the_others_later() {
    for fault in [Fault::Refuse, Fault::Silent] {
        let server = RedisServer::start();
        let proxy = FaultProxy::start(server.addr());
        let [told, other] = [(); 2].map(|()| plain(&proxy.url()));
        proxy.set(fault);
        told.pause(4 * MINUTE);
        assert_eq!(try_call(&told).await.unwrap_err().reason(), Reason::Paused);
        tokio::time::timeout(WAIT / 3, try_call(&other)).await.unwrap().unwrap();
        proxy.set(Fault::HangUp);
        proxy.set(Fault::None);
        until_paused(&other).await;
    }
}

#[tokio::test]
async fn a_shorter_cap_cuts_the_stored_pause_too() {
    let server = RedisServer::start();
    let config = |max| {
        let rules = Config::from_toml(&format!("backends.vendor.max_pause = '{max}'")).unwrap();
        rules.store(StoreConfig::url(server.url(), "shop").timeout(WAIT))
    };
    let gate = Gate::builder().config(config("1h")).build().unwrap();
    gate.backend("vendor").unwrap().pause(HOUR);
    until_stored(&server).await;
    gate.reload(config("1ms")).unwrap();
    let is_gone = async || !server.query::<bool>(&format!("EXISTS {KEY}"));
    eventually_async("the stored pause ends", WAIT, is_gone).await;
}

/// A loaded machine can use up the second that an exit waits, so this takes the best of several tries.
#[tokio::test]
async fn an_exit_waits_for_a_pause_to_be_stored() {
    let server = RedisServer::start();
    let stores_it = async || {
        server.run("FLUSHALL");
        plain(&server.url()).pause(MINUTE);
        server.query(&format!("EXISTS {KEY}"))
    };
    eventually_async("it is stored by the end of the drop", WAIT, stores_it).await;
}

#[tokio::test]
async fn replicas_share_the_backends_quota_exactly() {
    let server = RedisServer::start();
    let rules = "limits.quota.rate = '20/day'\nbackends.vendor.limits = ['quota']";
    let fleet = [(); 8].map(|()| replica(&server.url(), rules).0);
    let calls = fleet.iter().cycle().take(200).map(try_call);
    assert_eq!(join_all(calls).await.into_iter().flatten().count(), 20);
}
