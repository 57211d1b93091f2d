//! Settings from environment variables.
//!
//! A process cannot safely set its own, so a test starts the servers and then runs again in a child.

use std::env;

use limiter_testkit::{Cluster, RedisServer, Sentinel, rerun_this_test};
use limiter_tower::{Redis, StoreConfig, StoreErrorKind};

use crate::support::*;

const URL: &str = "LIMITER_TEST_URL";
const PASSWORD: &str = "LIMITER_TEST_PASSWORD";
const RULES: &str = "limits.site.rate = '3/day'\nroutes.'*'.limits = ['site']";

/// Runs the calling test in a child, in which [`URL`] is set, and expects it to pass.
fn run_child(url: &str, password: &str) {
    let output = rerun_this_test().env(URL, url).env(PASSWORD, password).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

#[tokio::test]
async fn url_env_names_the_server() {
    if env::var(URL).is_err() {
        let server = RedisServer::start_with(&["--requirepass", "p@ss/word"]);
        return run_child(&with_login(&server.url(), "", "p%40ss%2Fword"), "");
    }
    assert_shares(StoreConfig::url_env(URL, PREFIX)).await;
    let site = Site::new(&format!("url_env = '{URL}'"), RULES);
    assert_eq!(site.passes("/", 5).await, 3);
    assert!(!format!("{:?}", site.0).contains("p%40ss"));
}

#[tokio::test]
async fn password_env_is_taken_as_it_is_but_for_a_final_line_break() {
    let Ok(url) = env::var(URL) else {
        let server = RedisServer::start_with(&["--requirepass", "p@ss/w%40rd#"]);
        return run_child(&server.url(), "p@ss/w%40rd#\n");
    };
    let outdated = with_login(&url, "", "outdated");
    assert_shares(StoreConfig::url(outdated, PREFIX).password_env(PASSWORD)).await;
    let site = Site::new(&format!("url = '{url}'\npassword_env = '{PASSWORD}'"), RULES);
    assert_eq!(site.passes("/", 5).await, 3);

    let redis = store(StoreConfig::url(url, PREFIX).username("nobody").password_env(PASSWORD));
    let error = redis.ready().await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Authentication, "{error}");
    assert!(!format!("{error} {error:?} {redis:?} {:?}", site.0).contains("p@ss"));
}

/// The login must be used, and is not if a wrong one works as well.
async fn assert_logs_in(location: &str) {
    let site = |user| {
        Site::new(&format!("{location}\nusername = '{user}'\npassword_env = '{PASSWORD}'"), RULES)
    };
    assert_eq!(site("app").passes("/", 5).await, 3);
    assert_eq!(site("nobody").0.ready().await.unwrap_err().kind(), StoreErrorKind::Authentication);
}

#[tokio::test]
async fn username_and_password_env_log_in_to_a_cluster() {
    let Ok(url) = env::var(URL) else {
        let (cluster, rules) = (Cluster::start(), format!("{ACL} {CLUSTER_ACL}"));
        cluster.nodes().iter().for_each(|node| node.set_user("app", "opensesame", &rules));
        return run_child(&cluster.urls()[0], "opensesame");
    };
    assert_logs_in(&format!("cluster = ['{url}']")).await;
}

#[tokio::test]
async fn username_and_password_env_log_in_to_sentinels_master() {
    let Ok(url) = env::var(URL) else {
        let sentinel = Sentinel::start();
        sentinel.master().set_user("app", "opensesame", ACL);
        return run_child(&sentinel.urls()[0], "opensesame");
    };
    assert_logs_in(&format!("sentinel = {{ master = '{}', nodes = ['{url}'] }}", Sentinel::NAME))
        .await;
}

#[test]
fn an_unset_variable_is_named() {
    const UNSET: &str = "LIMITER_TEST_UNSET";
    let server = RedisServer::start();
    let with_password = StoreConfig::url(server.url(), PREFIX).password_env(UNSET);
    for (config, field) in
        [(StoreConfig::url_env(UNSET, PREFIX), "url_env"), (with_password, "password_env")]
    {
        let error = Redis::new(config).unwrap_err().to_string();
        assert!(error.contains(UNSET) && error.contains(field), "{error}");
    }
}
