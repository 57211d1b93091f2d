//! A file is refused, or else survives a round trip through JSON and gives a gate that serves requests.

use limiter_tower::Config;

use crate::support::{Target, app, gate, get, status};

pub(super) const TARGET: Target = Target {
    name: "file",
    seeds: &[
        include_str!("../../../examples/limits.toml"),
        include_str!("../../../examples/examples/api.toml"),
        r#"client = { deny = ["203.0.113.0/24"], except = "::1" }
           routes."GET /a.{format}" = { limits = [{ name = "a", cost = 2 }], backend = "b" }
           backends.b = { limits = "c", retry.attempts = 2, max_pause = "1s", queue = 2, concurrency = 1 }
           limits.c = { algorithm = "calendar", rate = "9/week", time_zone = "Asia/Tokyo" }
           [limits.a]
           rate = "4.5/s"
           when = [{ method = "GET", query.id = true }, { ip = "10.0.0.0/8", param.format = ["json"] }]
           ban = { for = "1min", max = "1h" }
           overrides."10.0.0.2" = "blocked""#,
    ],
    check,
};

fn check(input: &[u8]) {
    let Ok(Ok(config)) = str::from_utf8(input).map(Config::from_toml) else { return };
    let Ok(written) = serde_json::to_value(&config) else { return };
    // A made-up address must never be dialled, nor a made-up path read.
    if written.get("store").is_some() {
        return;
    }
    let Ok(gate) = gate(config) else { return };
    let read: Config = serde_json::from_value(written.clone()).unwrap();
    assert_eq!(serde_json::to_value(&read).unwrap(), written);
    // The clock stands still, so a request that waited for its turn would wait for ever.
    if !gate.to_string().contains("leaky") {
        for path in ["/", "/a.json?id=1", "/api/a", "/search", "/usage"] {
            let status = status(&app(&gate), get(path.as_bytes()));
            assert!(status.is_some_and(|status| (200..600).contains(&status)), "{path}");
        }
    }
}
