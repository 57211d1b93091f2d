//! Feeds damaged input to everything that reads text or bytes from outside.
//!
//! A run is short and always the same, unless `scripts/fuzz` sets `LIMITER_FUZZ_SEED` and
//! `LIMITER_FUZZ_SECONDS`.

mod mutator;
#[cfg(feature = "redis")]
mod redis;
mod sizes;

use limiter_core::{ConfigError, Gate, ManualClock, parse_duration};

use self::mutator::Fuzzer;
use crate::request::Request;

const RATES: [&str; 6] = [
    "100/s",
    "5 / 10 MIN",
    "1,000 requests per day",
    "1 every 2.5 µs",
    "4294967295r/99y",
    "999_999_999_999_999/1h 30m",
];
const PATTERNS: [&str; 6] =
    ["*", "GET /a/{id}", "/a/{*id}", "post /{id}/b%20c/", "/{a}/{b}/{id}/{*rest}", "/a/é"];
const PATHS: [&str; 5] =
    ["/a/7", "//a/%2e%2e/b/", "/x/b%20c/", "/a/%C3%A9?id=+07&id=7", "/1/2/3/4"];

fn gate(toml: &str) -> Result<Gate, ConfigError> {
    let config = limiter_core::Config::from_toml(toml)?;
    Gate::builder().config(config).clock(ManualClock::new().clock()).build()
}

#[test]
fn a_damaged_duration_is_read_or_refused_whatever_the_space_around_it() {
    let mut fuzzer = Fuzzer::new(3_000);
    while fuzzer.goes_on() {
        let text = fuzzer.text(&["200ms", "2.5 s", "1h 30min", "7 Days", "584y", "0.000_1µs"]);
        assert_eq!(parse_duration(&text).ok(), parse_duration(&format!(" {text}\t")).ok());
    }
}

#[test]
fn a_damaged_rate_admits_a_first_request_or_is_refused_by_name() {
    let mut fuzzer = Fuzzer::new(1_000);
    while fuzzer.goes_on() {
        match Gate::per_ip(&fuzzer.text(&RATES)) {
            Ok(gate) => assert_eq!(Request::get("/").send(&gate).status, 200),
            Err(error) => assert!(error.field().ends_with("rate"), "{error}"),
        }
    }
}

#[test]
fn damaged_patterns_are_refused_by_name_or_match_damaged_paths() {
    use limiter_core::{KeyPart, Limit, Route};
    let mut fuzzer = Fuzzer::new(1_000);
    while fuzzer.goes_on() {
        let by_id = Limit::token_bucket("1000/day").key([KeyPart::Param("id".into())]);
        let gate = Gate::builder()
            .limit("by_id", by_id)
            .limit("by_route", Limit::token_bucket("1000/day").key([KeyPart::Route]))
            .route("/{id}/{*rest}", Route::new().limit("by_id"))
            .route(fuzzer.text(&PATTERNS), Route::new().limit("by_route"));
        match gate.build() {
            Ok(gate) => (0..8).for_each(|_| {
                let status = Request::get(&fuzzer.text(&PATHS)).send(&gate).status;
                assert!(matches!(status, 200 | 400), "{status}");
            }),
            Err(error) => assert!(error.field().starts_with("routes"), "{error}"),
        }
    }
}

#[test]
fn no_path_or_key_slips_past_a_limit_on_everything() {
    let gate = gate(
        r#"limits.all = { rate = "1/day", key = "global" }
        limits.keyed = { rate = "9/day", key = ["query:id", "cookie:id", "header:cookie"] }
        routes."*".limits = ["all", "keyed"]
        routes."/healthz".exempt = true"#,
    )
    .unwrap();
    assert_eq!(Request::get("/").send(&gate).status, 200);
    let mut fuzzer = Fuzzer::new(5_000);
    while fuzzer.goes_on() {
        let target = fuzzer.text(&[&PATHS[..], &["/healthz", "/healthz/../a"]].concat());
        let cookie = fuzzer.bytes(&["id=7; theme=dark", "id=\"%41\"; id=A"]);
        let request = Request::get(&target).header("cookie", cookie);
        let expected: &[_] = if request.path == "/healthz" { &[200] } else { &[400, 429] };
        assert!(expected.contains(&request.send(&gate).status));
    }
}

#[test]
fn junk_to_the_left_of_the_clients_entry_never_changes_the_client() {
    const BURST: u64 = 1_000_000_000;
    const JUNK: [&str; 4] = [
        "198.51.100.6, 10.0.0.9",
        "[2001:db8::1%eth0]:443",
        r#"for="198.51.100.6:80";host="a\",b";proto=https"#,
        r#"for=10.0.0.9, For="[::1]""#,
    ];
    let mut cases = [
        ("x-forwarded-for", "192.0.2.1, 10.0.0.2"),
        ("x-forwarded-for", "[2001:db8:7::1]:80"),
        ("forwarded", r#"for="192.0.2.1:80";host="a,b", for=10.0.0.2"#),
        ("x-real-ip", "192.0.2.1"),
    ]
    .map(|(name, honest)| {
        let gate = gate(&format!(
            r#"client = {{ trusted_proxies = "10.0.0.0/8", header = "{name}" }}
            limits.all.rate = "{BURST}/day"
            routes."*".limits = "all""#
        ));
        let gate = gate.unwrap();
        let left = Request::get("/").header(name, honest).send(&gate).remaining.unwrap();
        (name, honest, gate, left)
    });
    let mut fuzzer = Fuzzer::new(2_000);
    while fuzzer.goes_on() {
        let junk = fuzzer.bytes(&JUNK);
        for (name, honest, gate, left) in &mut cases {
            let alone = || Request::get("/").header(name, junk.clone());
            let joined =
                Request::get("/").header(name, [&junk, &b","[..], honest.as_bytes()].concat());
            for request in [joined, alone().header(name, *honest)] {
                *left -= 1;
                assert_eq!(request.send(gate).remaining, Some(*left), "{name}");
            }
            assert_eq!(alone().send(gate).status, 200);
            // The junk may by chance have spelled the honest client.
            *left = Request::get("/").header(name, *honest).send(gate).remaining.unwrap();
        }
    }
}

#[tokio::test]
async fn a_damaged_file_builds_a_gate_or_is_refused_with_a_place() {
    // No `[store]`: a damaged URL must never be dialled.
    const FILE: &str = include_str!("../../../examples/limits.toml");
    let lines = FILE.lines().map(|line| line.split('#').next().unwrap().trim_end());
    let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    let values: Vec<_> = lines.iter().filter_map(|line| Some(line.split_once(" = ")?.1)).collect();
    let mut fuzzer = Fuzzer::new(500);
    while fuzzer.goes_on() {
        let mut damaged: Vec<_> = lines.iter().map(|line| (*line).to_owned()).collect();
        let line = &mut damaged[fuzzer.rng.usize(..lines.len())];
        *line = match (line.split_once(" = "), fuzzer.rng.u8(..4)) {
            (Some((key, value)), 0 | 1) => format!("{key} = {}", fuzzer.text(&[value])),
            (Some((key, _)), 2) => format!("{key} = {}", fuzzer.text(&values)),
            _ => fuzzer.text(&[line]),
        };
        match gate(&damaged.join("\n")) {
            Ok(gate) => {
                assert!(gate.to_string().contains("per_ip"));
                for path in ["/api/a", "/search", "/orders", "/thumbnails/1", "/catalog"] {
                    let status = Request::get(path).send(&gate).status;
                    assert!(matches!(status, 200 | 429), "{path}: {status}");
                }
            }
            Err(error) => assert!(error.line().is_some(), "{error}"),
        }
    }
}
