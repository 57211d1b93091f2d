//! A gate with a console, and calls of its API.

use axum::Router;
use axum::http::Request;
use limiter_testkit::RedisServer;
use limiter_tower::{Config, ConfigError, Console, Gate, GateLayer};
use serde_json::Value;

use crate::support::{gate, get, send, status, store};

const TOKEN: &str = "a-token-of-enough-length";
pub(crate) const RULES: &str = r#"
    limits.a = { rate = "9/s", plans.pro = "99/s" }
    limits.b = { algorithm = "calendar", rate = "9/month", key = "user" }
    limits.c = { algorithm = "concurrency", in_flight = 9, key = ["header:a", "route"] }
    backends.db = {}
    routes."GET /a/{id}" = { limits = ["a", "b", "c"], backend = "db" }
"#;

pub(crate) fn gate_on(server: &RedisServer) -> Gate {
    gate(Config::from_toml(RULES).unwrap().store(store(server))).unwrap()
}

/// A new console and a handler behind `gate`. It is an error while an earlier console of that gate lives.
pub(crate) fn app(gate: &Gate) -> Result<Router, ConfigError> {
    let console = limiter_tower::console("/ops", &Console::new(gate, TOKEN)?);
    Ok(console.fallback(async || "{}").layer(GateLayer::new(gate)))
}

/// The status and the JSON of the answer. `None` if no server would let the request through.
pub(crate) fn call(app: &Router, method: &str, name: &[u8], body: &[u8]) -> Option<(u16, Value)> {
    let head = Request::builder().method(method).uri([b"/ops/api/", name].concat());
    let response = send(app, head.header("authorization", format!("Bearer {TOKEN}")), body)?;
    Some((response.status().as_u16(), serde_json::from_slice(response.body()).unwrap()))
}

/// Makes a call that must succeed and reach Redis. It is a GET if `body` is null.
#[track_caller]
pub(crate) fn call_fleet(app: &Router, name: &str, body: &Value) -> Value {
    let (method, body) =
        if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
    let (code, answer) = call(app, method, name.as_bytes(), body.as_bytes()).unwrap();
    assert!(code == 200 && answer["scope"] == "fleet", "{name}: {code} {answer}");
    answer
}

/// Asserts that a request to the route gets an answer that some change can explain.
#[track_caller]
pub(crate) fn assert_serves(app: &Router) {
    let status = status(app, get(b"/a/1"));
    assert!(matches!(status, Some(200 | 403 | 429 | 503)), "{status:?}");
}
