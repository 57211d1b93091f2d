//! Passwords, ACL users and Unix sockets.

use limiter_testkit::redis::Value;
use limiter_testkit::{Cluster, Logs, RedisServer, eventually_async};
use limiter_tower::{Gate, Limit, Redis, Route, StoreConfig, StoreErrorKind};
use tempfile::TempDir;

use crate::support::*;

fn as_app(server: &RedisServer, password: &str) -> StoreConfig {
    StoreConfig::url(with_login(&server.url(), "app", password), PREFIX)
}

/// Also sees a denied command whose error the store would ignore.
#[track_caller]
fn assert_nothing_was_denied(server: &RedisServer) {
    assert_eq!(server.query::<Value>("ACL LOG"), Value::Array(Vec::new()));
}

#[test]
fn the_permissions_of_these_tests_are_the_documented_ones() {
    let words = include_str!("../../docs/redis.md").split_whitespace();
    let page = Vec::from_iter(words).join(" ").replace("~PREFIX:", &format!("~{PREFIX}:"));
    assert!(page.contains(&format!("{ACL}`")) && page.contains(&format!("`{CLUSTER_ACL}`")));
}

#[tokio::test]
async fn the_documented_permissions_are_enough() {
    let server = RedisServer::start();
    server.set_user("app", "opensesame", ACL);
    let url = format!("{}/3", with_login(&server.url(), "app", "opensesame"));
    assert_shares(StoreConfig::url(&url, PREFIX)).await;

    let redis = store(StoreConfig::url(url, PREFIX));
    let limiter = limiter(&redis, 5);
    redis.ready().await.unwrap();
    server.run("SCRIPT FLUSH");
    assert_eq!(passes(&limiter, "bob", 6).await, 5);
    redis.ready().await.unwrap();

    assert!(server.query::<String>("CLIENT LIST").contains("user=app"));
    let databases: String = server.query("INFO keyspace");
    assert!(databases.contains("db3:") && !databases.contains("db0:"), "{databases}");
    assert_nothing_was_denied(&server);
}

#[tokio::test]
async fn the_documented_permissions_are_enough_on_a_cluster() {
    let cluster = Cluster::start();
    for node in cluster.nodes() {
        node.set_user("app", "opensesame", &format!("{ACL} {CLUSTER_ACL}"));
    }
    let config =
        StoreConfig::cluster([with_login(&cluster.urls()[0], "app", "opensesame")], PREFIX);
    assert_shares(config.clone()).await;

    let redis = store(config);
    let limiter = limiter(&redis, 5);
    let moving = cluster.begin_move(cluster.slot_of(&cluster.keys("*:bucket:*")[0]));
    while moving.move_one_key() {}
    limiter.reset("ann").await.unwrap();
    assert_eq!(passes(&limiter, "ann", 6).await, 5);
    moving.finish();
    redis.ready().await.unwrap();
    for node in cluster.nodes() {
        assert!(node.query::<String>("CLIENT LIST").contains("user=app"));
        assert_nothing_was_denied(node);
    }
}

#[tokio::test]
async fn a_wrong_password_is_reported_and_retried() {
    let (server, logs) = (RedisServer::start(), Logs::all_threads());
    let address = server.addr().to_string();
    server.set_user("app", "the-old-one", ACL);
    let redis = store(as_app(&server, "the-new-one"));
    let limiter = limiter(&redis, 5);
    for error in [redis.ready().await.unwrap_err(), limiter.check("ann").await.unwrap_err()] {
        assert_eq!(error.kind(), StoreErrorKind::Authentication, "{error}");
        assert_hides(&error, "the-new-one");
    }
    until_logged(&logs, &[&address, "authentication failed"]).await;

    server.set_user("app", "the-new-one", ACL);
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 6).await, 5);
    until_logged(&logs, &[&address, "Redis is back"]).await;
    assert!(!logs.contains("the-new-one"), "{}", logs.text());
}

#[tokio::test]
async fn a_password_that_is_missing_or_unwanted_is_reported() {
    let guarded = RedisServer::start_with(&["--requirepass", "opensesame"]);
    let open = RedisServer::start();
    for url in [guarded.url(), with_login(&open.url(), "", "opensesame")] {
        let error = store(StoreConfig::url(url, PREFIX)).ready().await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Authentication, "{error}");
        assert_hides(&error, "opensesame");
    }
}

#[tokio::test]
async fn a_cluster_reports_a_wrong_password_and_a_missing_permission() {
    let (cluster, logs) = (Cluster::start(), Logs::all_threads());
    let allow = |rules: &str| cluster.nodes().iter().for_each(|n| n.set_user("app", "k3y", rules));
    let urls = cluster.urls().into_iter().map(|url| with_login(&url, "app", "k3y"));
    let redis = store(StoreConfig::cluster(urls, PREFIX));
    assert_eq!(redis.ready().await.unwrap_err().kind(), StoreErrorKind::Authentication);
    until_logged(&logs, &["cannot find the Redis masters", "authentication failed"]).await;
    allow(ACL);
    assert_eq!(redis.ready().await.unwrap_err().kind(), StoreErrorKind::Permission);
    allow(&format!("{ACL} {CLUSTER_ACL}"));
    recovers(&limiter(&redis, 5), "ann").await;
}

#[tokio::test]
async fn each_missing_permission_is_reported_and_retried() {
    let commands = ["-eval -evalsha", "-time", "-mget", "-setex", "-zadd", "-zcard", "-expire"];
    for denial in commands.into_iter().chain(["-zremrangebyscore", "resetkeys ~other:*"]) {
        let (server, logs) = (RedisServer::start(), Logs::all_threads());
        server.set_user("app", "opensesame", &format!("{ACL} {denial}"));
        let redis = store(as_app(&server, "opensesame"));
        let limiter = limiter(&redis, 5);
        let error = redis.ready().await.expect_err(denial);
        assert_eq!(error.kind(), StoreErrorKind::Permission, "{denial}: {error}");
        until_logged(&logs, &[&error.to_string()]).await;

        server.set_user("app", "opensesame", ACL);
        recovers(&limiter, "ann").await;
        assert_eq!(passes(&limiter, "ann", 6).await, 5);
        redis.ready().await.unwrap();
        assert!(!logs.contains("opensesame"), "{}", logs.text());
    }
}

#[tokio::test]
async fn a_server_that_echoes_the_login_does_not_leak_it() {
    let server = RedisServer::start_with(&["--rename-command", "AUTH", "OTHER"]);
    let logs = Logs::all_threads();
    let error = store(as_app(&server, "echoed-back")).ready().await.unwrap_err();
    assert_hides(&error, "echoed-back");
    until_logged(&logs, &[&server.addr().to_string(), "unavailable"]).await;
    assert!(!logs.contains("echoed-back"), "{}", logs.text());
}

#[test]
fn debug_output_holds_no_password() {
    let server = RedisServer::start();
    let url = with_login(&server.url(), "app", "opensesame");
    for config in [
        StoreConfig::url(&url, PREFIX),
        StoreConfig::cluster([&url], PREFIX),
        StoreConfig::sentinel("main", [&url], PREFIX),
    ] {
        let redis = store(config.clone());
        let builder =
            Gate::builder().store(config.clone()).limit("api", Limit::token_bucket("5/s"));
        let builder = builder.route("*", Route::new().limit("api"));
        let shown = format!("{config:?} {redis:?} {:?} {builder:?}", limiter(&redis, 5));
        let shown = format!("{shown} {:?}", builder.build().unwrap());
        assert!(!shown.contains("opensesame"), "{shown}");
    }
}

#[test]
fn a_configuration_error_holds_no_password() {
    let server = RedisServer::start();
    let host = server.addr().to_string();
    for url in ["redis://:opensesame@host:port", "http://:opensesame@host", ":opensesame@host"] {
        let url = url.replace("host", &host);
        assert_hides(&Redis::new(StoreConfig::url(url, PREFIX)).unwrap_err(), "opensesame");
    }
    for line in [
        "url = 'redis://:opensesame@host:port'",
        "url = 'redis://:opensesame@host",
        "url = ['redis://:opensesame@host']",
        "url_env = 'redis://:opensesame@host'",
        "cluster = 'redis://:opensesame@host:port'",
        "cluster = ['redis://:opensesame@host:port']",
        "sentinel = 'redis://:opensesame@host'",
        "sentinel = { master = 'main', nodes = ['redis://:opensesame@host:port'] }",
        "url = 'redis://host'\npassword = 'opensesame'",
        "url = 'redis://host'\npassword_env = 'opensesame'",
    ] {
        let line = line.replace("host", &host);
        let error = Gate::from_toml(&format!("[store]\nprefix = 'shop'\n{line}")).expect_err(&line);
        assert_hides(&error, "opensesame");
    }
}

#[tokio::test]
async fn a_unix_socket_works_and_is_reconnected() {
    let dir = TempDir::new().unwrap();
    let socket = dir.path().join("redis.sock").display().to_string();
    let server = RedisServer::start_with(&["--unixsocket", &socket]);
    let config = StoreConfig::url(format!("unix://{socket}"), PREFIX);
    assert_shares(config.clone()).await;

    let redis = store(config);
    let limiter = limiter(&redis, 5);
    redis.ready().await.unwrap();
    server.kill();
    // The first error may be the loss of the old connection.
    let is_named = async || redis.ready().await.unwrap_err().to_string().contains(&socket);
    eventually_async("the error names the socket", PATIENCE, is_named).await;
    server.restart();
    recovers(&limiter, "ann").await;
    assert_eq!(passes(&limiter, "ann", 6).await, 5);
}
