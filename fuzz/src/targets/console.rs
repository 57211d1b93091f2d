//! A call to the console is answered in JSON. A change that is refused leaves nothing, and one that is taken can be
//! served under and undone. A key that is reset has its whole quota.

use std::sync::LazyLock;
use std::time::Duration;

use axum::Router;
use limiter_tower::{Config, Gate, ManualClock};
use serde_json::json;

use crate::operator::{RULES, app, assert_serves, call};
use crate::support::{Target, lines};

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
        "reset\n{\"limit\":\"a\",\"key\":\"10.0.0.1\"}",
        "reset\n{\"limit\":\"b\",\"key\":\"user:ann\",\"plan\":\"pro\"}",
        "reset\n{\"limit\":\"c\",\"key\":\"@0123456789abcdef\"}",
        "undo\n{\"id\":\"0123\"}",
    ],
    check,
};

fn check(input: &[u8]) {
    static RIG: LazyLock<(Router, ManualClock)> = LazyLock::new(|| {
        let (config, time) = (Config::from_toml(RULES).unwrap(), ManualClock::new());
        let gate = Gate::builder().config(config).clock(time.clock()).build().unwrap();
        (app(&gate).unwrap(), time)
    });
    let ((app, time), [name, body]) = (&*RIG, lines(input));
    let Some((code, answer)) = call(app, "POST", name, body) else { return };
    assert!(code < 500 || answer["code"].is_string(), "{code} {answer}");
    if code == 200 && name.starts_with(b"reset") && answer["text"].is_string() {
        let (code, shown) = call(app, "POST", b"show", body).unwrap();
        // A key that is too long to keep can be reset by its handle, but not shown.
        assert!(
            code == 404 || (code == 200 && shown["remaining"] == shown["limit"]),
            "{code} {shown}"
        );
        // A reset cannot be undone. It has to expire, or the console's ledger would fill with them.
        time.advance(Duration::from_secs(10));
    }
    assert_serves(app);
    if code == 200 && answer["id"].is_string() {
        let undo = json!({ "id": answer["id"] }).to_string();
        assert_eq!(call(app, "POST", b"undo", undo.as_bytes()).unwrap().0, 200);
    }
    assert_eq!(call(app, "GET", b"changes", b"").unwrap().1["changes"], json!([]));
}
