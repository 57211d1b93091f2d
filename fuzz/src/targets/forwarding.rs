//! Junk to the left of the client's entry in a forwarding header never changes the client.

use std::sync::LazyLock;

use axum::Router;

use crate::support::{Target, app, gate_of, get, status};

pub(super) const TARGET: Target = Target {
    name: "forwarding",
    seeds: &[
        "198.51.100.6, 10.0.0.9",
        "[2001:db8::1%eth0]:443",
        r#"for="198.51.100.6:80";host="a\",b";proto=https"#,
        r#"for=10.0.0.9, For="[::1]""#,
    ],
    check,
};

const HONEST: [(&str, &str); 4] = [
    ("x-forwarded-for", "192.0.2.1, 10.0.0.2"),
    ("x-forwarded-for", "[2001:db8:7::1]:80"),
    ("forwarded", r#"for="192.0.2.1:80";host="a,b", for=10.0.0.2"#),
    ("x-real-ip", "192.0.2.1"),
];

fn check(junk: &[u8]) {
    static APPS: LazyLock<[Router; 4]> = LazyLock::new(|| {
        HONEST.map(|(name, _)| {
            let deny = r#"["192.0.2.1", "2001:db8:7::1"]"#;
            app(&gate_of(&format!(
                r#"client = {{ trusted_proxies = "10.0.0.0/8", header = "{name}", deny = {deny} }}"#
            )))
        })
    });
    for ((name, honest), app) in HONEST.into_iter().zip(&*APPS) {
        let alone = || get(b"/").header(name, junk);
        let joined = get(b"/").header(name, [junk, b",", honest.as_bytes()].concat());
        for head in [joined, alone().header(name, honest)] {
            assert!(matches!(status(app, head), None | Some(403)), "{name}");
        }
        assert!(matches!(status(app, alone()), None | Some(200 | 403)), "{name}");
    }
}
