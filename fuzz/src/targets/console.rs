//! A call to the console is answered in JSON. A change that is refused leaves nothing, and one that is taken can be
//! served under and undone.

use std::sync::LazyLock;

use axum::Router;
use axum::http::Request;
use limiter_tower::{Console, GateLayer};
use serde_json::{Value, json};

use crate::support::{Target, gate_of, get, lines, send, status};

pub(super) const TARGET: Target = Target {
    name: "console",
    seeds: &[
        "changes\n{\"action\":\"block\",\"who\":\"10.0.0.0/24\",\"for\":\"2h\",\"reason\":\"a\"}",
        "changes\n{\"action\":\"allow\",\"who\":\"user:ann\"}",
        "changes\n{\"action\":\"quota\",\"limit\":\"a\",\"rate\":\"99/s\",\"burst\":5,\"key\":\"10.0.0.1\"}",
        "changes\n{\"action\":\"quota\",\"limit\":\"b\",\"rate\":\"3/week\",\"yes\":true}",
        "preview\n{\"action\":\"quota\",\"limit\":\"c\",\"rate\":\"blocked\",\"key\":\"@0123456789abcdef\"}",
        "preview\n{\"action\":\"degrade\",\"route\":\"GET /a/{id}\"}",
        "changes\n{\"action\":\"breaker\",\"backend\":\"db\",\"state\":\"open\"}",
        "show\n{\"limit\":\"a\",\"key\":\"2001:db8::/64\",\"plan\":\"pro\"}",
        "undo\n{\"id\":\"0123\"}",
    ],
    check,
};

const TOKEN: &str = "a-token-of-enough-length";
const RULES: &str = r#"
    limits.a = { rate = "9/s", plans.pro = "99/s" }
    limits.b = { algorithm = "calendar", rate = "9/month", key = "user" }
    limits.c = { algorithm = "concurrency", in_flight = 9, key = ["header:a", "route"] }
    backends.db = {}
    routes."GET /a/{id}" = { limits = ["a", "b", "c"], backend = "db" }
"#;

fn call(app: &Router, method: &str, name: &[u8], body: &[u8]) -> Option<(u16, Value)> {
    let head = Request::builder().method(method).uri([b"/ops/api/", name].concat());
    let response = send(app, head.header("authorization", format!("Bearer {TOKEN}")), body)?;
    Some((response.status().as_u16(), serde_json::from_slice(response.body()).unwrap()))
}

fn check(input: &[u8]) {
    static APP: LazyLock<Router> = LazyLock::new(|| {
        let gate = gate_of(RULES);
        let console = limiter_tower::console("/ops", &Console::new(&gate, TOKEN).unwrap());
        console.fallback(async || "{}").layer(GateLayer::new(&gate))
    });
    let [name, body] = lines(input);
    // A reset stays listed until it expires, which on this clock is never.
    if name.starts_with(b"reset") {
        return;
    }
    let Some((code, answer)) = call(&APP, "POST", name, body) else { return };
    assert!(code < 500 || answer["code"].is_string(), "{code} {answer}");
    assert!(status(&APP, get(b"/a/1")).is_some_and(|own| [200, 403, 429, 503].contains(&own)));
    if code == 200 && answer["id"].is_string() {
        let undo = json!({ "id": answer["id"] }).to_string();
        assert_eq!(call(&APP, "POST", b"undo", undo.as_bytes()).unwrap().0, 200);
    }
    assert_eq!(call(&APP, "GET", b"changes", b"").unwrap().1["changes"], json!([]));
}
