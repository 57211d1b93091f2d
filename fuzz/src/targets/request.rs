//! No path, key or condition lets a request slip past a limit on everything, or meet a condition and its opposite.

use std::sync::LazyLock;

use axum::Router;

use crate::support::{Target, app, gate_of, get, lines, status};

pub(super) const TARGET: Target = Target {
    name: "request",
    seeds: &[
        "/healthz/../a?id=+07&id=7\nid=7; theme=dark\nShop.example:80\nen-GB, de;q=0.5",
        "/healthz\nid=\"%41\"; id=A\n[::1]:443\nBearer  abc",
        "/a/%C3%A9?id=a\nid=a\nshop.example.\nhttps://Shop.example:443",
    ],
    check,
};

const RULES: &str = r#"
    routes."*".limits = ["met", "unmet", "keyed", "spelled"]
    routes."/healthz".exempt = true
    [limits]
    met = { rate = "1/day", key = "global", when = CONDITION }
    unmet = { rate = "1/day", key = "global", unless = CONDITION }
    keyed = { rate = "9/day", key = ["query:id", "cookie:id", "host"] }
    spelled = { rate = "9/day", key = ["header:accept-language", "header:authorization", "header:origin"] }
"#;
const CONDITION: &str =
    r#"[{ query.id = "a", cookie.id = true }, { host = "shop.example", header.origin = false }]"#;

fn check(input: &[u8]) {
    static SPENT: LazyLock<Router> = LazyLock::new(|| {
        let app = app(&gate_of(&RULES.replace("CONDITION", CONDITION)));
        assert_eq!(status(&app, get(b"/")), Some(200));
        assert_eq!(status(&app, get(b"/").header("host", "shop.example")), Some(200));
        app
    });
    let [target, cookie, host, other] = lines(input);
    let head = get(target).header("cookie", cookie).header("host", host);
    let names =
        ["accept-language", "authorization", "origin"].into_iter().filter(|_| !other.is_empty());
    let head = names.fold(head, |head, name| head.header(name, other));
    let is_exempt = head.uri_ref().is_some_and(|uri| uri.path() == "/healthz");
    let expected: &[_] = if is_exempt { &[200] } else { &[400, 429] };
    assert!(status(&SPENT, head).is_none_or(|status| expected.contains(&status)));
}
