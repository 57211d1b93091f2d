//! `replay`, on logs as people have them.

use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::{Extension, Router};
use flate2::write::GzEncoder;
use jiff::Timestamp;
use limiter_tower::{Config, Gate, GateLayer, Identity, ManualClock};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::support::*;

/// Shortly before a midnight in UTC.
const START: i64 = 1_704_067_200 - 300;
const TWO_A_MINUTE: &str = "limits.site.rate = '2/min'\nroutes.'*'.limits = ['site']";

fn line(second: i64, client: &str, user: &str, request: &str, status: u16) -> String {
    let time = Timestamp::from_second(START + second).unwrap().strftime("%d/%b/%Y:%H:%M:%S %z");
    format!("{client} - {user} [{time}] \"{request} HTTP/1.1\" {status} 5 \"-\" \"curl\"\n")
}

fn get(second: i64, client: &str) -> String {
    line(second, client, "-", "GET /", 200)
}

fn replay(rules: &str, logs: &[&[u8]]) -> Value {
    let files = Vec::from_iter([rules.as_bytes()].iter().chain(logs).map(File::new));
    run(&Vec::from_iter(["replay", "--json"].into_iter().chain(files.iter().map(File::path))))
        .json()
}

fn totals(report: &Value) -> [u64; 3] {
    ["requests", "refused", "skipped"].map(|field| report[field].as_u64().unwrap())
}

#[tokio::test]
async fn the_verdicts_are_those_of_a_live_gate() {
    let rules = "client.deny = ['192.0.2.9']
                 limits.site = { rate = '15/min', burst = 4 }
                 limits.login = { algorithm = 'sliding_window', rate = '3/min', charge_on = [401], ban = { for = '20s', max = '2min' } }
                 limits.daily = { algorithm = 'calendar', rate = '25/day', key = 'user' }
                 routes.'*'.limits = ['site']
                 routes.'POST /login'.limits = ['login']
                 routes.'/api/{*rest}'.limits = [{ name = 'daily', cost = 2 }]
                 routes.'/healthz'.exempt = true";
    let time = ManualClock::starting_at(SystemTime::UNIX_EPOCH + Duration::from_secs(START as u64));
    let gate = Gate::builder()
        .config(Config::from_toml(rules).unwrap())
        .clock(time.clock())
        .build()
        .unwrap();
    let app = Router::new()
        .fallback(async |Extension(status): Extension<StatusCode>| status)
        .layer(GateLayer::new(&gate));
    let (mut rng, mut log, mut refused) = (fastrand::Rng::with_seed(1), String::new(), 0);
    for second in 0..600 {
        for _ in 0..rng.usize(..12) {
            let (client, user) =
                (format!("192.0.2.{}", rng.u8(1..10)), rng.choice(["-", "ann", "bob"]).unwrap());
            let target =
                rng.choice(["GET /", "POST /login", "GET /api/a?b=c", "GET /healthz"]).unwrap();
            let status = rng.choice([StatusCode::OK, StatusCode::UNAUTHORIZED]).unwrap();
            log += &line(second, &client, user, target, status.as_u16());
            let ((method, uri), peer) =
                (target.split_once(' ').unwrap(), SocketAddr::new(client.parse().unwrap(), 1));
            let mut request =
                Request::builder().method(method).uri(uri).extension(peer).extension(status);
            if user != "-" {
                request = request.extension(Identity::new(user));
            }
            refused += u64::from(
                app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap().status()
                    != status,
            );
        }
        time.advance(Duration::from_secs(1));
    }
    let report = replay(rules, &[log.as_bytes()]);
    assert_eq!(totals(&report), [log.lines().count() as u64, refused, 0]);
    assert!(
        report["limits"]
            .as_array()
            .unwrap()
            .iter()
            .all(|limit| limit["refused"].as_u64() > Some(10)),
        "{report}"
    );
}

#[test]
fn every_format_and_zone_gives_the_same_result() {
    let forms = [
        r#"2001:db8::1 - a[1] [01/Jan/2024:00:00:00] "GET /a HTTP/1.1" 200 5"#,
        r#"2001:db8::2 - ann smith [01/Jan/2024:05:30:00 +0530] "GET /a?q=\"x HTTP/2.0" 200 - "-" "say \"hi\"" "-""#,
        r#"shop.example:443 2001:db8::3 - - [31/Dec/2023:16:00:00 -08:00] "GET http://shop.example/a HTTP/1.0" 304 0"#,
        r#"{"time_iso8601":"2024-01-01T01:00:00+01:00","remote_addr":"2001:db8::4","request":"GET /a HTTP/1.1","status":"200"}"#,
        r#"{"ts":1704067200.5,"request":{"remote_ip":"2001:db8::5","method":"GET","uri":"/a","headers":{"User-Agent":["x"]}},"status":200}"#,
        r#"{"StartUTC":"2024-01-01T00:00:00.25Z","ClientAddr":"[2001:db8::6]:4711","RequestMethod":"GET","RequestPath":"/a","DownstreamStatus":200}"#,
        r#"{"@timestamp":1704067200000,"ip":"2001:db8::7","path":"/a","user_id":7,"extra":[1,{"a":null}]}"#,
    ];
    let log = format!("\u{feff}{}\r\n\r\n", forms.join("\r\n"));
    let rules = TWO_A_MINUTE.replace("'*'", "'GET /a'");
    let report = replay(&rules, &[log.as_bytes()]);
    assert_eq!(totals(&report), [7, 5, 0], "{report}");
    assert_eq!(
        report["limits"][0]["clients"],
        json!([{ "client": "2001:db8::/64", "refused": 5 }])
    );

    let mut zipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(log.as_bytes()).unwrap();
    let (zipped, rules) = (zipped.finish().unwrap(), File::new(rules));
    assert_eq!(run_with(&["replay", rules.path(), "-", "--json"], &[], &zipped).json(), report);
    let cut_short = File::new(&zipped[..zipped.len() - 4]);
    assert_eq!(
        totals(&run(&["replay", rules.path(), cut_short.path(), "--json"]).json()),
        [7, 5, 1]
    );
}

#[test]
fn a_gzip_file_that_ends_within_a_long_line_is_replayed_up_to_there() {
    let mut zipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all((get(0, "192.0.2.1") + &"x".repeat(200_000)).as_bytes()).unwrap();
    let zipped = zipped.finish().unwrap();
    assert_eq!(totals(&replay(TWO_A_MINUTE, &[&zipped[..zipped.len() - 4]])), [1, 0, 1]);
}

#[test]
fn long_numeric_ids_stay_apart() {
    let line = |id| {
        format!(r#"{{"ts":1704067200,"ip":"192.0.2.1","path":"/","user":123456789012345678{id}}}"#)
            + "\n"
    };
    let rules = "limits.a = { rate = '1/min', key = 'user' }\nroutes.'*'.limits = ['a']";
    assert_eq!(
        totals(&replay(rules, &[String::from_iter((0..5).map(line)).as_bytes()])),
        [5, 0, 0]
    );
}

#[test]
fn an_older_log_joined_after_a_newer_one_is_left_out() {
    let minutes =
        |from: i64, to| String::from_iter((from..to).map(|own| get(60 * own, "192.0.2.1")));
    let report =
        replay(TWO_A_MINUTE, &[(minutes(20_000, 40_000) + &minutes(0, 20_000)).as_bytes()]);
    let ([requests, refused, _], late) = (totals(&report), report["late"].as_u64().unwrap());
    assert!(late > 0 && requests + late == 40_000 && refused == 0, "{report}");
}

#[test]
fn lines_out_of_order_and_logs_in_any_order_give_the_result_of_a_sorted_one() {
    let mut rng = fastrand::Rng::with_seed(2);
    let requests = Vec::from_iter(
        (0..30_000)
            .map(|number| (number / 20, get(number / 20, &format!("192.0.2.{}", rng.u8(..))))),
    );
    let text = |requests: &[(i64, String)]| {
        String::from_iter(requests.iter().map(|(_, line)| &**line)).into_bytes()
    };
    let sorted = replay(TWO_A_MINUTE, &[&text(&requests)]);
    assert!(sorted["refused"].as_u64() > Some(10_000));

    let mut jittered = requests.clone();
    jittered.sort_by_cached_key(|(second, _)| second + rng.i64(0..60));
    let (one, other): (Vec<_>, Vec<_>) = jittered.iter().cloned().partition(|_| rng.bool());
    assert_eq!(replay(TWO_A_MINUTE, &[&text(&jittered)]), sorted);
    assert_eq!(replay(TWO_A_MINUTE, &[&text(&one), &text(&other)]), sorted);
    assert_eq!(
        replay(TWO_A_MINUTE, &[&text(&requests[15_000..]), &text(&requests[..15_000])]),
        sorted
    );

    // One wild timestamp must not take the clock with it.
    let wild = [get(90_000_000, "198.51.100.1").into_bytes(), text(&requests)].concat();
    assert_eq!(replay(TWO_A_MINUTE, &[&wild])["refused"], sorted["refused"]);
}

#[test]
fn unreadable_lines_are_counted_and_the_first_is_shown_as_text() {
    let stray = get(0, "192.0.2.1")
        .replace("curl", "cu\0rl")
        .into_bytes()
        .into_iter()
        .map(|byte| if byte == 0 { 0xff } else { byte });
    let deep = format!("{}\n", r#"{"a":"#.repeat(5_000));
    let handshake = line(0, "192.0.2.1", "-", r"\x16\x03\x01", 400);
    let log = [
        &stray.collect::<Vec<_>>()[..],
        b"\x1b[2Jnot a line\n",
        &[b'x'; 200_000],
        b"\n",
        deep.as_bytes(),
        handshake.as_bytes(),
        get(1, "192.0.2.1").trim().as_bytes(),
    ]
    .concat();
    assert_eq!(totals(&replay(TWO_A_MINUTE, &[&log])), [2, 0, 4]);
    let (rules, log) = (File::new(TWO_A_MINUTE), File::new(log));
    let text = run(&["replay", rules.path(), log.path()]).text();
    assert!(text.contains(r":2: \u{1b}[2Jnot a line") && !text.contains('\u{1b}'), "{text}");
    run(&["replay", rules.path(), rules.path()]).assert_fails_with("no line could be read");
    run(&["replay", rules.path(), "no-such.log"]).assert_fails_with("cannot open no-such.log");
}

#[test]
fn the_advised_quota_refuses_under_one_client_in_1000_and_one_less_does_not() {
    // 2,500 clients send 1 to 8 requests in a few seconds, and two send 100.
    let count = |client: i64| if client < 2 { 100 } else { 1 + client % 8 };
    let requests = (0..2_500).flat_map(|client| {
        (0..count(client)).map(move |number| (client / 10 + number % 3, client))
    });
    let log =
        String::from_iter(requests.map(|(second, client)| {
            get(second, &format!("10.0.{}.{}", client / 256, client % 256))
        }));
    for algorithm in ["token_bucket", "sliding_window", "calendar"] {
        let with = |rate: &str| {
            let rules = format!(
                "limits.site = {{ algorithm = '{algorithm}', rate = '{rate}' }}\nroutes.'*'.limits = ['site']"
            );
            replay(&rules, &[log.as_bytes()])["limits"][0].take()
        };
        let first = with("50/h");
        let advice = first["smallest_quota"].as_str().unwrap();
        assert!(advice.starts_with("8/") && first["keys"] == 2_500, "{first}");
        let clients = |rate| with(rate)["clients"].as_array().unwrap().len();
        assert_eq!([clients(advice), clients("7/h")], [2, 10], "{algorithm}");
    }
}

#[test]
fn queues_shadows_proxies_and_unlogged_keys_are_replayed_or_noted() {
    let rules = "client.trusted_proxies = ['10.0.0.1']
                 store = { url_env = 'NO_SUCH_VARIABLE', prefix = 'shop' }
                 limits.a = { algorithm = 'leaky_bucket', rate = '1/s', queue = 2 }
                 limits.b = { rate = '1/day', shadow = true }
                 limits.c = { rate = '1/day', key = 'json:email' }
                 routes.'*'.limits = ['a', 'b']
                 routes.'/other'.limits = ['c']";
    let forwarded = |second| get(second, "10.0.0.1").replace('\n', " \"192.0.2.1\"\n");
    let report = replay(rules, &[String::from_iter([0, 0, 0, 0, 0, 9].map(forwarded)).as_bytes()]);
    assert_eq!(totals(&report), [6, 2, 0], "{report}");
    assert_eq!(report["limits"][0]["clients"], json!([{ "client": "192.0.2.1", "refused": 2 }]));
    assert_eq!(report["limits"][1]["refused"], 3);
    assert!(report["limits"][2]["note"].as_str().unwrap().contains("json:email"));
}
