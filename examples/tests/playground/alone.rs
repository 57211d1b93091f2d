//! One playground of each framework.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use limiter_testkit::RedisServer;
use serde_json::Value;

use crate::support::*;

#[test]
fn check_lists_the_default_files_routes_from_any_directory() {
    let exit = run(command(None).arg("--check"));
    assert_eq!((exit.code, exit.stderr.as_str()), (Some(0), ""));
    for expected in ["POST /login", "per_ip", "GET /products/{id}", "db", "/healthz", "exempt"] {
        assert!(exit.stdout.contains(expected), "no {expected} in {}", exit.stdout);
    }
}

#[test]
fn check_needs_no_redis() {
    let redis = RedisServer::start();
    redis.kill();
    let exit = run(command(Some(&shared_limit(&redis))).arg("--check"));
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
    assert!(exit.stdout.contains("fleet"), "{}", exit.stdout);
}

#[test]
fn check_exits_with_1_and_names_the_place_and_the_fix() {
    let config = file("[limits.api]\nrate = \"5/s\"\nbrust = 9\n");
    let exit = run(command(Some(&config)).arg("--check"));
    assert_eq!((exit.code, exit.stdout.as_str()), (Some(1), ""));
    let message = exit.stderr.replace(config.path().to_str().unwrap(), "FILE");
    for expected in ["FILE", "3", "brust", "burst"] {
        assert!(message.contains(expected), "no {expected} in {message}");
    }
}

#[test]
fn check_exits_with_1_for_a_missing_file() {
    let directory = tempfile::tempdir().unwrap();
    let exit = run(command(None).args(["--check", "--config"]).arg(directory.path().join("gone")));
    assert_eq!(exit.code, Some(1));
    assert!(exit.stderr.contains("gone") && exit.stderr.contains("cannot read"), "{}", exit.stderr);
}

#[test]
fn a_port_in_use_is_an_error_with_the_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let exit = run(command(None).args(["--listen", &taken.local_addr().unwrap().to_string()]));
    assert_eq!(exit.code, Some(1));
    assert!(exit.stderr.contains("--listen"), "{}", exit.stderr);
}

#[test]
fn the_default_file_refuses_paces_times_out_and_falls_back() {
    on_both(None, |playground| {
        let logins =
            [(); 6].map(|()| playground.ask("POST /login", &["x-demo-status: 401"]).status);
        assert_eq!(logins, [401, 401, 401, 401, 401, 429]);

        let start = Instant::now();
        let exports = [(); 3].map(|()| playground.connect().send("GET /export", &[]));
        assert_eq!(exports.map(|export| export.response().status), [200; 3]);
        assert!(start.elapsed() >= Duration::from_millis(900), "two a second were not paced");

        assert_eq!(playground.ask("GET /orders", &["x-demo-sleep: 1min"]).status, 504);

        let fallback = playground.ask("GET /recommendations/7", &["x-demo-status: 500"]);
        assert_eq!((fallback.status, fallback.body.as_str()), (200, r#"{"items":[]}"#));
        assert!(fallback.header("x-degraded").is_some(), "{fallback:?}");
    });
}

#[test]
fn the_default_file_serves_stale_copies_and_sheds_without_a_slot() {
    on_both(None, |playground| {
        let fresh = playground.ask("GET /catalog", &[]);
        let stale = playground.ask("GET /catalog", &["x-demo-status: 500"]);
        assert_eq!((stale.status, &stale.body), (200, &fresh.body));
        assert!(stale.header("x-degraded").is_some(), "{stale:?}");

        let _streams = [(); 4].map(|()| playground.stream("GET /thumbnails/1"));
        assert_eq!(playground.ask("GET /thumbnails/1", &[]).status, 503);
    });
}

#[test]
fn sleeping_handlers_take_turns_on_the_pool() {
    for framework in FRAMEWORKS {
        let playground = Playground::start_with(framework, None, &["--pool", "2"]);
        let start = Instant::now();
        let sent = [(); 6].map(|()| playground.connect().send("GET /", &["x-demo-sleep: 100ms"]));
        assert_eq!(sent.map(|connection| connection.response().status), [200; 6]);
        assert!(start.elapsed() >= Duration::from_millis(300), "{framework} ran more than two");
    }
}

#[test]
fn a_pool_of_none_is_refused() {
    let exit = run(command(None).args(["--check", "--pool", "0"]));
    assert_eq!(exit.code, Some(2));
    assert!(exit.stderr.contains("--pool"), "{}", exit.stderr);
}

#[test]
fn the_handler_counts_its_runs_and_the_gate_sees_the_user() {
    let config = file("limits.a = { rate = '1/day', key = 'user' }\nroutes.'*'.limits = ['a']");
    on_both(Some(&config), |playground| {
        let ann = playground.ask("GET /a", &["x-demo-user: ann"]);
        assert_eq!(ann.body, "path=/a user=ann served=1\n");
        assert_eq!(playground.ask("GET /a", &["x-demo-user: ann"]).status, 429);

        let bob = playground.ask("DELETE /b/c", &["x-demo-user: bob", "x-demo-status: 418"]);
        assert_eq!((bob.status, bob.header("x-served")), (418, Some("2")));
    });
}

#[test]
fn the_handler_sleeps_and_trickles_for_as_long_as_asked() {
    on_both(None, |playground| {
        let start = Instant::now();
        let response = playground.ask("GET /", &["x-demo-sleep: 100ms", "x-demo-stream: 250ms"]);
        assert!(start.elapsed() >= Duration::from_millis(350));
        assert_eq!(response.header("transfer-encoding"), Some("chunked"));
        assert!(response.body.contains("served=1") && response.body.ends_with("0\r\n\r\n"));
    });
}

#[test]
fn computing_handlers_take_turns_on_the_two_workers() {
    on_both(None, |playground| {
        let start = Instant::now();
        let sent = [(); 6].map(|()| playground.connect().send("GET /", &["x-demo-cpu: 100ms"]));
        assert_eq!(sent.map(|connection| connection.response().status), [200; 6]);
        assert!(start.elapsed() >= Duration::from_millis(300), "more than two ran at once");
    });
}

#[test]
fn the_handler_reads_the_whole_upload() {
    // More than the sockets can buffer, so writing it fails unless the handler reads.
    let upload = "x".repeat(32 << 20);
    on_both(None, |playground| {
        let length = format!("content-length: {}", upload.len());
        let response = playground.connect().send("PUT /", &[&length]).write(&upload).response();
        assert_eq!(response.status, 200);
    });
}

#[test]
fn a_bad_demo_header_gets_a_400_that_names_it() {
    on_both(None, |playground| {
        for (name, value) in [
            ("x-demo-sleep", "soon"),
            ("x-demo-sleep", "11min"),
            ("x-demo-sleep", "99999999999999999999999 years"),
            ("x-demo-cpu", "hard"),
            ("x-demo-cpu", "-2ms"),
            ("x-demo-cpu", "11s"),
            ("x-demo-stream", "-1s"),
            ("x-demo-stream", "1 day"),
            ("x-demo-status", "101"),
            ("x-demo-status", "600"),
            ("x-demo-status", "é"),
            ("x-demo-user", ""),
            ("x-demo-plan", ""),
            ("x-demo-used", "-1"),
        ] {
            let response = playground.ask("GET /", &[&format!("{name}: {value}")]);
            assert_eq!(response.status, 400, "{name}: {value}");
            assert!(response.body.starts_with(name), "{response:?}");
        }
    });
}

#[test]
fn the_default_file_does_not_count_successful_logins() {
    on_both(None, |playground| {
        assert_eq!([(); 12].map(|()| playground.ask("POST /login", &[]).status), [200; 12]);
    });
}

#[test]
fn the_quota_follows_the_plan() {
    let config = file(
        "routes.'*'.limits = ['a']
         [limits.a]
         rate = '1/day'
         key = 'user'
         plans = { pro = { rate = '3/day' }, internal = 'unlimited' }",
    );
    on_both(Some(&config), |playground| {
        for (plan, expected) in [("unknown", 1), ("pro", 3), ("internal", 6)] {
            let (user, plan) = (format!("x-demo-user: on-{plan}"), format!("x-demo-plan: {plan}"));
            let passed = (0..6).filter(|_| playground.ask("GET /", &[&user, &plan]).status == 200);
            assert_eq!(passed.count(), expected, "{plan}");
        }
    });
}

#[test]
fn a_metered_route_is_charged_what_was_used_once_the_body_ends() {
    let config = file(
        "limits.a = { rate = '1/day', burst = 1000, key = 'user', metered = true }
         routes.'*'.limits = [{ name = 'a', cost = 100 }]",
    );
    on_both(Some(&config), |playground| {
        let cases: [(&[&str], _); 5] = [
            (&[], "800"),
            (&["x-demo-used: 40"], "860"),
            (&["x-demo-used: 40", "x-demo-status: 204"], "860"),
            (&["x-demo-used: 40", "x-demo-stream: 150ms"], "860"),
            (&["x-demo-used: 700", "x-demo-stream: 150ms"], "200"),
        ];
        for (index, (headers, left)) in cases.into_iter().enumerate() {
            let user = format!("x-demo-user: {index}");
            let first = playground.ask("GET /", &[headers, &[user.as_str()]].concat());
            assert_eq!(first.header("x-ratelimit-remaining"), Some("900"), "{headers:?}");
            let next = playground.ask("GET /", &[&user]);
            assert_eq!(next.header("x-ratelimit-remaining"), Some(left), "{headers:?}");
        }
    });
}

#[test]
fn a_changed_file_applies_and_a_broken_one_is_reported() {
    let rules = |burst| format!("limits.a.rate = '{burst}/day'\nroutes.'*'.limits = ['a']");
    for framework in FRAMEWORKS {
        let config = file(&rules(1));
        let playground = Playground::start(framework, Some(&config));
        let statuses = || [(); 3].map(|()| playground.ask("GET /", &[]).status);
        assert_eq!(statuses(), [200, 429, 429], "{framework}");

        std::fs::write(&config, rules(3)).unwrap();
        eventually("the reload", || playground.status()["reloads"] == 1);
        assert_eq!(statuses(), [200, 200, 429], "{framework}");

        std::fs::write(&config, "limits.a.rtae = '9/s'").unwrap();
        eventually("the report", || playground.log().contains("rtae"));
        assert!(playground.status()["reload_error"].as_str().unwrap().contains("rtae"));
        assert_eq!(statuses(), [429; 3], "{framework}");
    }
}

const OBSERVED: &str = "
    limits.strict = { rate = '2/day' }
    limits.trial = { rate = '1/day', shadow = true }
    limits.keyed = { rate = '9/day', key = ['user', 'param:id'] }
    backends.db.concurrency = 4
    routes.'/a/{id}' = { limits = ['strict'], backend = 'db' }
    routes.'/b/{id}' = { limits = ['trial', 'keyed'] }";

#[test]
fn the_pages_show_refusals_shadows_and_backends() {
    on_both(Some(&file(OBSERVED)), |playground| {
        assert_eq!([(); 3].map(|()| playground.ask("GET /a/1", &[]).status), [200, 200, 429]);
        assert_eq!([(); 3].map(|()| playground.ask("GET /b/1", &[]).status), [200; 3]);

        let metrics = playground.metrics();
        for (series, value) in [
            (r#"decisions_total{limit="strict",route="/a/{id}",outcome="allowed"}"#, 2.0),
            (r#"decisions_total{limit="strict",route="/a/{id}",outcome="refused"}"#, 1.0),
            (r#"decisions_total{limit="trial",route="/b/{id}",outcome="would_refuse"}"#, 2.0),
            (r#"admitted_total{route="/b/{id}"}"#, 3.0),
            (r#"breaker_state{backend="db"}"#, 0.0),
            (r#"slots_limit{backend="db"}"#, 4.0),
            (r#"slots_in_flight{backend="db"}"#, 0.0),
            (r#"overflow_total{limit="strict"}"#, 0.0),
        ] {
            assert_eq!(
                metrics.get(&format!("limiter_{series}")),
                Some(&value),
                "{series} in {metrics:#?}"
            );
        }

        let status = playground.status();
        let limits = status["limits"].as_array().unwrap();
        let refused = |name| &limits.iter().find(|limit| limit["name"] == name).unwrap()["refused"];
        assert_eq!(
            ["strict", "trial", "keyed"].map(refused),
            [1, 2, 0].map(Value::from).each_ref()
        );
        assert_eq!(status["backends"][0]["breaker"], "closed");
    });
}

#[test]
fn waits_and_redis_show_in_the_metrics() {
    let redis = RedisServer::start();
    for framework in FRAMEWORKS {
        let config = file(&format!(
            "store = {{ url = '{}', prefix = '{framework}', timeout = '30s' }}
             limits.a = {{ algorithm = 'leaky_bucket', rate = '5/s', queue = 9 }}
             routes.'*'.limits = ['a']",
            redis.url()
        ));
        let playground = Playground::start(framework, Some(&config));
        for series in [r#"wait_seconds_sum{limit="a"}"#, "store_latency_seconds_count"] {
            eventually(series, || {
                assert_eq!(playground.ask("GET /", &[]).status, 200);
                playground.metrics()[&format!("limiter_{series}")] > 0.0
            });
        }
        assert_eq!(playground.status()["store"]["up"], true);
    }
}

#[test]
fn varied_paths_and_keys_add_no_series() {
    on_both(Some(&file(OBSERVED)), |playground| {
        let series_after = |visitors: std::ops::Range<u32>| {
            for n in visitors {
                for path in ["a", "b", "unrouted"] {
                    let user = format!("x-demo-user: secret{n}");
                    playground.ask(&format!("GET /{path}/secret{n}?q={n}"), &[&user]);
                }
            }
            playground.metrics().into_keys().collect::<BTreeSet<_>>()
        };
        let before = series_after(0..3);
        assert!(before.iter().any(|series| series.starts_with("limiter_refused_total")));
        assert_eq!(series_after(3..100), before);
        assert!(!format!("{before:?}{}", playground.status()).contains("secret"));
    });
}

#[test]
fn a_flood_of_refusals_is_not_logged_and_leaves_the_pages_open() {
    on_both(Some(&file("limits.a.rate = '1/day'\nroutes.'*'.limits = ['a']")), |playground| {
        assert_eq!([(); 2].map(|()| playground.ask("GET /", &[]).status), [200, 429]);
        let before = playground.log();
        assert!((0..300).all(|_| playground.ask("GET /", &[]).status == 429));
        assert_eq!(playground.log(), before);

        for (target, kind) in
            [("GET /_metrics", "text/plain"), ("GET /_status", "application/json")]
        {
            let page = playground.ask(target, &[]);
            assert_eq!((page.status, page.header("x-ratelimit-limit")), (200, None));
            assert!(page.header("content-type").unwrap().starts_with(kind), "{page:?}");
        }
    });
}
