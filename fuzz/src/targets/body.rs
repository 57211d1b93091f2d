//! No body reaches its handler with a value that the gate has not charged, however that is spelled.

use std::sync::LazyLock;

use axum::Router;
use axum::http::Request;
use serde_json::Value;

use crate::support::{Target, app, gate_of, lines, send};

pub(super) const TARGET: Target = Target {
    name: "body",
    seeds: &[
        "application/json\n{\"a\":[1,{\"email\":2}],\"e\\u006dail\":\" \\u0041nn\"}",
        "application/ld+json; charset=\"utf-8\"\n{\"email\":\"bob\",\"user\":{\"email\":\"ann\"}}",
        "application/x-www-form-urlencoded\na=1&e%6dail=%41nn+",
        "application/x-www-form-urlencoded; charset=latin1\nemail=bob&b=\"",
        "text/plain\n{\"email\":1e3}",
    ],
    check,
};

const RULES: &str = r#"
    routes."*".limits = ["flat", "nested"]
    [limits]
    flat = { rate = "999999999/day", key = ["json:email", "form:email"], max_keys = 999, overrides.ann = "blocked" }
    nested = { rate = "999999999/day", key = "json:user.email", max_keys = 999, overrides.ann = "blocked" }
"#;

fn check(input: &[u8]) {
    static APP: LazyLock<Router> = LazyLock::new(|| app(&gate_of(RULES)));
    let [content_type, body] = lines(input);
    let head = Request::post("/").header("content-type", content_type);
    let Some(response) = send(&APP, head, body) else { return };
    assert!([200, 400, 403, 413, 415].contains(&response.status().as_u16()));

    let is_ann = |value: &str| value.trim().eq_ignore_ascii_case("ann");
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let in_json =
        [&json["email"], &json["user"]["email"]].iter().any(|own| own.as_str().is_some_and(is_ann));
    let in_form = content_type.starts_with(b"application/x-www-form-urlencoded")
        && form_urlencoded::parse(body).any(|(name, value)| name == "email" && is_ann(&value));
    assert!(response.status() != 200 || !(in_json || in_form));
}
