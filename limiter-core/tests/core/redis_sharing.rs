//! Handles with equal settings are one store.

use std::time::Instant;

use limiter_core::StoreErrorKind;
use limiter_testkit::{Fault, Logs, RedisServer, eventually_async};

use crate::support::shared::*;
use crate::support::{HOUR, SECOND, token};

#[tokio::test]
async fn equal_settings_share_connections_and_log_an_outage_once() {
    let ((server, proxy), logs) = (behind_proxy(Fault::None), Logs::all_threads());
    let limiters = [(); 3].map(|()| replica(strict(proxy.url()), token(1, HOUR, 5)));
    for limiter in &limiters {
        until_reachable(limiter).await;
        eventually_async("each is a replica", PATIENCE, async || limiter.replicas() == 3).await;
    }
    // The server's trial takes two more for a moment.
    let open = || server.query::<String>("CLIENT LIST").matches("cmd=eval").count();
    eventually_async("one is for requests and one for upkeep", PATIENCE, async || open() == 2)
        .await;

    // An earlier test may have had the same port.
    let lines = |what: &str| {
        let server = format!("server={}", proxy.addr());
        logs.text().lines().filter(|line| line.contains(what) && line.contains(&server)).count()
    };
    let before = [lines("unavailable"), lines("is back")];
    proxy.set(Fault::Refuse);
    eventually_async("one has noticed", PATIENCE, async || {
        limiters[0].peek("ann").await.is_err() && skips_redis(&limiters[0])
    })
    .await;
    assert!(limiters.iter().all(skips_redis));
    proxy.set(Fault::None);
    eventually_async("Redis is back", PATIENCE, async || lines("is back") > before[1]).await;
    assert_eq!([lines("unavailable"), lines("is back")], before.map(|count| count + 1));
}

#[tokio::test]
async fn two_limiters_in_a_row_wait_for_a_frozen_redis_once() {
    let server = RedisServer::start();
    let [outer, inner] =
        [(); 2].map(|()| replica(strict(server.url()).timeout(SECOND), token(1, HOUR, 5)));
    until_reachable(&inner).await;
    server.freeze();
    assert!(outer.check("ann").await.unwrap_err().may_have_run());
    let began = Instant::now();
    let error = inner.check("bob").await.unwrap_err();
    println!("the second limiter waited {:?}", began.elapsed());
    assert!(began.elapsed() < SECOND / 2);
    assert_eq!((error.kind(), error.may_have_run()), (StoreErrorKind::Timeout, false));

    server.thaw();
    let began = Instant::now();
    until_reachable(&inner).await;
    println!("Redis was in use again after {:?}", began.elapsed());
    assert!(began.elapsed() < SECOND / 2);
}

#[tokio::test]
async fn a_call_just_after_a_stall_is_decided_by_redis() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()).timeout(4 * SECOND), token(1, HOUR, 5));
    until_reachable(&limiter).await;
    server.freeze();
    limiter.peek("ann").await.unwrap_err();
    server.thaw();
    assert_eq!(passes(&limiter, "ann", 9).await, 5);
}
