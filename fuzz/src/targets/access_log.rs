//! Any log is replayed in the order of time, and has no more requests than lines.

use std::time::SystemTime;

use limiter_core::Config;
use limiter_core::offline::Replay;
use tempfile::NamedTempFile;

use crate::logs;
use crate::support::Target;

pub(super) const TARGET: Target = Target {
    name: "access_log",
    seeds: &[
        "192.0.2.1 - ann [01/Jan/2024:10:00:01 +0100] \"GET /a?id=1 HTTP/1.1\" 200 5 \"-\" \"a \\\"b\\x22\"\r\n\
         ::1 - - [31/Dec/2023:23:59:59.5 -08:00] \"POST /login HTTP/2.0\" 401 -",
        r#"{"time":"2024-01-01T10:00:00+01:00","remote_addr":"192.0.2.1","request":"GET /a HTTP/1.1","status":200}"#,
        r#"{"ts":1704100000.25,"request":{"remote_ip":"::1","method":"GET","uri":"/a","host":"a"},"status":404}"#,
    ],
    check,
};

const RULES: &str = r#"
    client.trusted_proxies = "::1"
    limits.a = { rate = "1/s", ban.for = "1min" }
    limits.b = { algorithm = "sliding_window", rate = "2/min", key = "user", charge_on = ["4xx"] }
    limits.c = { algorithm = "calendar", rate = "2/month", key = "query:id", time_zone = "Europe/Berlin" }
    limits.d = { algorithm = "leaky_bucket", rate = "1/s", key = "host", queue = 1 }
    routes."*".limits = ["a", "b", "c", "d"]
"#;

fn check(input: &[u8]) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let mut replay = Replay::new(&Config::from_toml(RULES).unwrap()).unwrap();
    let mut latest = SystemTime::UNIX_EPOCH;
    let read = logs::read(&[file.path().to_owned()], |request| {
        assert!(std::mem::replace(&mut latest, request.time) <= request.time);
        replay.run(request);
    });
    let (report, is_zipped) = (replay.finish(), input.starts_with(&[0x1f, 0x8b]));
    let lines = input.split(|byte| *byte == b'\n').count() as u64;
    assert!(report.refused <= report.requests);
    assert!(is_zipped || report.requests + read.unwrap().skipped <= lines);
}
