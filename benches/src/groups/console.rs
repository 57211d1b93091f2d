//! What a console costs a request, how soon its changes arrive, and the speed of a replay.

use std::io::{BufWriter, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use limiter_testkit::RedisServer;
use limiter_tower::{Console, Gate, GateLayer};
use tempfile::NamedTempFile;
use tower::{Layer, ServiceExt};

use super::tower::{handler, unquoted};
use crate::keys::{self, Cursor, Keys};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{self, Contender};

const TOKEN: &str = "a-token-of-enough-length";
const RULES: &str = "responses.headers = []
limits.a = { rate = '1/60s', burst = 1000000 }\nroutes.'*'.limits = ['a']";
const REPLICAS: usize = 20;
const LINES: usize = 2_000_000;

pub(super) fn rows() -> Vec<Row> {
    let row = |name, most, measure: fn() -> f64| {
        Row::new(format!("console: {name}"), Unit::Nanoseconds, Target::AtMost(most), move || {
            vec![Score::new(OURS, measure())]
        })
    };
    vec![
        row("top keys and charts, 100 clients", 15.0, || top_keys(100)),
        row("top keys and charts, 1,000,000 clients", 15.0, || top_keys(1_000_000)),
        Row::new("console: with its metrics, 100 clients", Unit::Nanoseconds, Target::None, || {
            vec![Score::new(OURS, with_metrics())]
        }),
        row("a change reaches 20 replicas, at worst", 1e9, slowest_change),
        row("replay of a line, combined format", 1e3, || replay(combined_line)),
        row("replay of a line, JSON", 1e3, || replay(json_line)),
    ]
}

/// A limit by address behind the tower layer, called by `clients` in turn.
fn limited(gate: &Gate, clients: &Keys<IpAddr>) -> Contender {
    let mut clients = Cursor::new(clients.clone(), 0);
    let service = GateLayer::new(gate).layer(handler()).map_request(move |mut request: Request| {
        if let Some(ConnectInfo(peer)) = request.extensions_mut().get_mut() {
            *peer = SocketAddr::new(*clients.advance(), 1);
        }
        request
    });
    Contender::new(OURS, unquoted(service))
}

fn gate() -> Gate {
    Gate::from_toml(RULES).expect("a valid file")
}

fn mount(gate: &Gate) -> Router {
    limiter_tower::console("/_limiter", &Console::new(gate, TOKEN).expect("a valid token"))
}

/// A console's metrics are on for the whole process, and so for both sides.
fn top_keys(clients: u32) -> f64 {
    let (with, without, clients) = (gate(), gate(), keys::addresses(clients));
    let _console = mount(&with);
    let mut sides = [limited(&with, &clients), limited(&without, &clients)];
    let turns = timing::alternate_for(201, &mut sides, Contender::turn);
    timing::median(turns[0].iter().zip(&turns[1]).map(|(with, without)| with - without).collect())
}

/// Each round has a console of its own, whose first turn only warms it up.
fn with_metrics() -> f64 {
    let gate = gate();
    let mut requests = limited(&gate, &keys::addresses(100));
    let mut second_turn = || [requests.turn(), requests.turn()][1];
    let round = |_| {
        let (without, _console) = (second_turn(), mount(&gate));
        second_turn() - without
    };
    timing::median((0..101).map(round).collect())
}

/// The longest that any of 21 blocks takes from the call to the last replica's first refusal.
fn slowest_change() -> f64 {
    let server = RedisServer::start();
    let file =
        format!("store = {{ url = '{}', prefix = 'bench' }}\nroutes.'*' = {{}}", server.url());
    let replica = |_| {
        let gate = Gate::from_toml(&file).expect("a valid file");
        let routes =
            limiter_tower::console("/ops", &Console::new(&gate, TOKEN).expect("a valid token"));
        routes.fallback(async || ()).layer(GateLayer::new(&gate))
    };
    let fleet: Vec<Router> = (0..REPLICAS).map(replica).collect();
    let status = async |replica: &Router, request: Result<Request, _>| {
        let Ok(response) = replica.clone().oneshot(request.expect("a valid request")).await;
        response.status()
    };
    timing::runtime().block_on(async {
        let mut slowest = Duration::ZERO;
        for round in 0..21 {
            tokio::time::sleep(Duration::from_millis(37 * u64::from(round))).await;
            let (client, began) = (Ipv4Addr::new(192, 0, 2, round), Instant::now());
            let order = Body::from(format!(r#"{{"action":"block","who":"{client}"}}"#));
            let call = Request::post("/ops/api/changes")
                .header("authorization", format!("Bearer {TOKEN}"))
                .body(order);
            assert_eq!(status(&fleet[usize::from(round) % REPLICAS], call).await, 200);
            for replica in &fleet {
                let request = || {
                    Request::get("/").extension(SocketAddr::from((client, 1))).body(Body::empty())
                };
                while status(replica, request()).await != 403 {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            slowest = slowest.max(began.elapsed());
        }
        slowest.as_nanos() as f64
    })
}

/// `clock` is `HH:MM:SS`.
fn combined_line(client: IpAddr, clock: &str, path: &str) -> String {
    format!(
        r#"{client} - - [01/Jan/2024:{clock} +0100] "GET {path} HTTP/1.1" 200 5120 "https://shop.example/" "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0""#
    )
}

fn json_line(client: IpAddr, clock: &str, path: &str) -> String {
    format!(
        r#"{{"time":"2024-01-01T{clock}+01:00","remote_addr":"{client}","request":"GET {path} HTTP/1.1","status":200,"bytes":5120,"http_user_agent":"Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"}}"#
    )
}

/// The whole program, on a log of 50,000 clients with Zipf weights and 1,000 requests a second.
fn replay(line: fn(IpAddr, &str, &str) -> String) -> f64 {
    let cargo = |verb| {
        let mut command = Command::new(env!("CARGO"));
        command.args([verb, "--quiet", "--release", "--package", "limiter-cli"]);
        command
    };
    assert!(cargo("build").status().expect("cargo runs").success());
    let [rules, log] = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
    let text = "limits.site.rate = '300/min'
                limits.search = { algorithm = 'sliding_window', rate = '20/min' }
                routes.'*'.limits = ['site']
                routes.'GET /search'.limits = ['search']";
    std::fs::write(&rules, text).expect("a writable file");
    let (mut clients, mut out) =
        (Cursor::new(keys::zipf(&keys::addresses(50_000)), 0), BufWriter::new(&log));
    for number in 0..LINES {
        let clock = format!("10:{:02}:{:02}", number / 60_000, number / 1_000 % 60);
        let path = if number % 10 == 0 { "/search?q=shoes" } else { "/products/4711" };
        writeln!(out, "{}", line(*clients.advance(), &clock, path)).expect("a writable file");
    }
    drop(out);
    let run = |_| {
        let (mut command, began) = (cargo("run"), Instant::now());
        let output =
            command.args(["--", "replay", "--json"]).args([rules.path(), log.path()]).output();
        let report: serde_json::Value =
            serde_json::from_slice(&output.expect("it runs").stdout).expect("JSON");
        assert!(report["requests"] == LINES && report["refused"] != 0, "{report}");
        began.elapsed().as_nanos() as f64 / LINES as f64
    };
    timing::median((0..3).map(run).collect())
}
