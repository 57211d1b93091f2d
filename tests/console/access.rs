//! Who gets what from the console.

use std::thread;
use std::time::Instant;

use limiter_testkit::Logs;
use limiter_tower::{Console, Gate};
use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "limits.site.rate = '3/day'\nroutes.'*'.limits = ['site']";
const CALLS: [(&str, &str); 9] = [
    ("GET", "metrics"),
    ("GET", "api/status"),
    ("GET", "api/top"),
    ("GET", "api/changes"),
    ("POST", "api/changes"),
    ("POST", "api/preview"),
    ("POST", "api/undo"),
    ("POST", "api/show"),
    ("POST", "api/reset"),
];
const BLOCK: &str = r#"{"action":"block","who":"192.0.2.1"}"#;

#[test]
fn without_the_token_nothing_is_shown_or_changed() {
    for framework in BOTH {
        let replica = Replica::start(framework, RULES);
        for (method, path) in CALLS {
            let body = if method == "POST" { BLOCK } else { "" };
            let in_url = format!("/ops/{path}?token={TOKEN}&access_token={TOKEN}");
            let response =
                replica.send(method, &in_url, &[("cookie", &format!("token={TOKEN}"))], body);
            assert_eq!(response.status(), 401, "{framework:?} {path}");
            assert!(!response.body().contains("site"), "{}", response.body());
        }
        assert_eq!((replica.changes().len(), replica.status_of(ANN)), (0, 200));
    }
}

#[test]
fn wrong_guesses_are_throttled_and_never_logged_but_the_right_token_passes() {
    let logs = Logs::all_threads();
    for framework in BOTH {
        let replica = Replica::start(framework, RULES);
        let guess = |token: &str| {
            replica.status("/ops/api/changes", &[("authorization", &format!("Bearer {token}"))])
        };
        assert_eq!(
            [guess(&TOKEN[1..]), guess(&format!("{TOKEN}x")), guess(&TOKEN.to_uppercase())],
            [401; 3]
        );
        assert!((0..100).any(|_| guess("a-wrong-guess") == 429));
        assert_eq!(
            replica.status("/ops/api/changes", &[("authorization", &format!("bearer  {TOKEN}"))]),
            200
        );
    }
    assert!(
        logs.contains("wrong token")
            && !logs.contains(&TOKEN[1..])
            && !logs.contains("a-wrong-guess")
    );
}

#[test]
fn a_weak_token_or_a_second_console_is_refused() {
    let gate = Gate::per_ip("1/s").unwrap();
    for token in ["", "fifteen-letters", "sixteen with spaces", "sixteen-läng-enough"] {
        assert_eq!(Console::new(&gate, token).unwrap_err().field(), "token");
    }
    let first = Console::new(&gate, format!("{TOKEN}\n")).unwrap();
    assert!(Console::new(&gate, TOKEN).unwrap_err().to_string().contains("already"));
    assert!(!format!("{first:?}").contains(TOKEN));
}

#[test]
fn another_site_can_neither_call_the_console_nor_frame_it() {
    for framework in BOTH {
        let replica = Replica::start(framework, RULES);
        let origin = ("origin", "https://other.example");
        let preflight = replica.send(
            "OPTIONS",
            "/ops/api/changes",
            &[origin, ("access-control-request-method", "POST")],
            "",
        );
        assert!(
            preflight.status() == 405
                && !preflight.headers().contains_key("access-control-allow-origin")
        );
        assert_eq!(
            replica
                .send(
                    "POST",
                    "/ops/api/changes",
                    &[BEARER, ("sec-fetch-site", "cross-site")],
                    BLOCK
                )
                .status(),
            403
        );
        assert!(replica.changes().is_empty());

        assert_eq!(replica.send("GET", "/ops", &[], "").headers()["location"], "./ops/");
        let page = replica.send("GET", "/ops/", &[], "");
        let policy = page.headers()["content-security-policy"].to_str().unwrap();
        assert!(
            policy.contains("frame-ancestors 'none'") && policy.contains("default-src 'none'"),
            "{policy}"
        );
    }
}

#[test]
fn no_block_limit_or_switch_locks_the_operator_out() {
    for framework in BOTH {
        let replica = Replica::start(framework, RULES);
        assert_eq!(replica.passes(5, &[]), 3);
        let changes = [
            replica.change(json!({ "action": "degrade", "route": "*", "yes": true })),
            replica.change(json!({ "action": "block", "who": "0.0.0.0/0", "yes": true })),
        ];
        assert_eq!([replica.status("/", &[]), replica.status("/ops/other", &[BEARER])], [403; 2]);
        assert_eq!(replica.status("/ops/", &[]), 200);
        // A stranger uses up what may pass without the token, and that leaves the operator alone.
        assert!(
            (0..5_000).any(|_| replica.status("/ops/icon.svg", &[("x-forwarded-for", BOB)]) == 403)
        );
        assert!((0..20).all(|_| replica.status("/ops/", &[]) == 200));
        changes.iter().for_each(|change| drop(replica.undo(change)));
        assert_eq!(replica.status_of(ANN), 200);
    }
}

#[test]
fn it_answers_while_the_gate_sheds() {
    for framework in BOTH {
        let replica = Replica::start(framework, "overload.shed = true");
        let deadline = Instant::now() + PATIENCE;
        let goes_on = || replica.gate.snapshot().overload.shed < 500 && Instant::now() < deadline;
        thread::scope(|scope| {
            for _ in 0..100 {
                scope.spawn(|| {
                    while goes_on() {
                        replica.status("/busy", &[]);
                    }
                });
            }
            while goes_on() {
                assert_eq!(replica.status("/ops/api/status", &[BEARER]), 200);
            }
        });
        assert!(replica.gate.snapshot().overload.shed >= 500, "{framework:?}");
    }
}

#[test]
fn its_paths_are_no_open_door_on_a_server_that_lacks_the_console() {
    for framework in BOTH {
        let replica = Replica::serving(
            framework,
            Gate::builder().config(config(RULES)).build().unwrap(),
            false,
        );
        assert!((0..5_000).any(|_| replica.status("/ops/api/status", &[]) == 429));
    }
}

#[test]
fn a_huge_or_malformed_body_is_refused() {
    for framework in BOTH {
        let replica = Replica::start(framework, RULES);
        let status = |body: &str| {
            replica.send("POST", "/ops/api/changes", &[BEARER], body).status().as_u16()
        };
        assert_eq!(
            [status("{"), status("[]"), status(&"[".repeat(30_000)), status(&" ".repeat(33_000))],
            [400, 400, 400, 413]
        );
        assert_eq!(replica.try_call("undo", &Value::Null).0, 405);
    }
}

#[test]
fn the_metrics_need_no_recorder_and_hold_no_key() {
    for (framework, name) in BOTH.into_iter().zip(["first", "second"]) {
        let replica = Replica::serving(
            framework,
            Gate::builder().config(config(RULES)).name(name).build().unwrap(),
            true,
        );
        assert_eq!(replica.passes(5, &[("x-forwarded-for", ANN)]), 3);
        let text = replica.send("GET", "/ops/metrics", &[BEARER], "").into_body();
        assert!(
            text.contains(&format!("limiter_admitted_total{{gate=\"{name}\",route=\"*\"}} 3\n")),
            "{text}"
        );
        assert!(text.contains(&format!(
            "limiter_refused_total{{gate=\"{name}\",route=\"*\",reason=\"rate_limited\"}} 2\n"
        )));
        assert!(!text.contains(ANN));
    }
}
