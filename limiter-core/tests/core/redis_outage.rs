//! `RedisLimiter` while the server is absent, silent or cut off.

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{OnOutage, Redis, RedisLimiter, StoreErrorKind};
use limiter_testkit::redis::Commands;
use limiter_testkit::{Fault, RedisServer, eventually_async};
use tokio::time::timeout;

use crate::support::shared::*;
use crate::support::{HOUR, ms, token};

#[tokio::test]
async fn each_outage_mode_does_what_it_says() {
    let (_server, proxy) = behind_proxy(Fault::Refuse);
    let limiter = |mode, replicas| {
        replica(strict(proxy.url()).on_outage(mode).replicas(replicas), token(1, HOUR, 20))
    };
    assert_eq!(passes(&limiter(OnOutage::Allow, 1), "ann", 50).await, 50);
    assert_eq!(passes(&limiter(OnOutage::Local, 1), "ann", 50).await, 20);
    assert_eq!(passes(&limiter(OnOutage::Local, 4), "ann", 50).await, 5);
    let refused = limiter(OnOutage::Refuse, 1).check("ann").await;
    assert_eq!(refused.unwrap_err().kind(), StoreErrorKind::Unreachable);
}

#[tokio::test]
async fn a_server_that_is_absent_at_the_start_is_used_once_it_comes() {
    let (server, proxy) = behind_proxy(Fault::Refuse);
    let redis = Redis::new(strict(proxy.url()).on_outage(OnOutage::Local)).unwrap();
    let limiter = RedisLimiter::new(&redis, "api", token(1, HOUR, 5)).unwrap();
    let error = redis.ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unreachable);
    assert!(error.to_string().contains(&proxy.addr().to_string()), "{error}");
    assert!(limiter.check("ann").await.unwrap().is_allowed());

    proxy.set(Fault::None);
    until_reachable(&limiter).await;
    redis.ready().await.unwrap();
    assert!(limiter.check("ann").await.unwrap().is_allowed());
    assert_eq!(bucket_keys(&server).len(), 1);
}

#[tokio::test]
async fn ready_tells_a_wrong_password_without_showing_it() {
    let server = RedisServer::start_with(&["--requirepass", "right"]);
    let store = |password| Redis::new(strict(format!("redis://:{password}@{}", server.addr())));
    store("right").unwrap().ready().await.unwrap();
    let error = store("hunter2").unwrap().ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Authentication);
    assert!(!format!("{error} {error:?}").contains("hunter2"));
}

#[tokio::test]
async fn a_silent_server_costs_the_deadline_at_first_and_soon_nothing() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()).timeout(ms(50)), token(1, HOUR, 5));
    until_reachable(&limiter).await;

    proxy.set(Fault::Silent);
    let checks = join_all((0..1_000).map(|key| limiter.check(key)));
    let checks = timeout(PATIENCE, checks).await.expect("no check hangs");
    let kinds = Vec::from_iter(checks.into_iter().map(|check| check.unwrap_err().kind()));
    assert!(kinds.contains(&StoreErrorKind::Timeout), "{kinds:?}");
    let fails_at_once = async || {
        assert!(limiter.check("ann").await.is_err());
        limiter.check("ann").now_or_never().is_some()
    };
    eventually_async("checks no longer wait", PATIENCE, fails_at_once).await;

    proxy.set(Fault::None);
    until_reachable(&limiter).await;
}

#[tokio::test]
async fn a_cut_connection_charges_nothing_twice_and_leaves_no_key_without_an_expiry() {
    let (server, proxy) = behind_proxy(Fault::None);
    let limiter = replica(strict(proxy.url()), token(1, HOUR, 10));
    for key in 0..4 {
        until_reachable(&limiter).await;
        proxy.set(Fault::CutBeforeReply);
        assert_eq!(limiter.check(key).await.unwrap_err().kind(), StoreErrorKind::Disconnected);
        proxy.set(Fault::None);
        until_reachable(&limiter).await;
        assert_eq!(limiter.peek(key).await.unwrap().remaining(), 9);
    }
    let keys = bucket_keys(&server);
    assert_eq!(keys.len(), 4);
    assert!(keys.iter().all(|key| server.connection().pttl::<_, i64>(key).unwrap() > 0));
}

#[tokio::test]
async fn a_restarted_server_is_used_again() {
    let server = RedisServer::start();
    let limiter = replica(strict(server.url()), token(1, HOUR, 5));
    assert_eq!(passes(&limiter, "ann", 9).await, 5);
    server.restart();
    let forgiven = async || limiter.check("ann").await.is_ok_and(|check| check.is_allowed());
    eventually_async("the empty server decides", PATIENCE, forgiven).await;
    assert_eq!(passes(&limiter, "ann", 9).await, 4);
}
