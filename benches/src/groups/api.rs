//! Plans, metered costs, reloads and metrics, through the tower layer.

use std::hint::black_box;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use axum::extract::Request;
use axum::http::HeaderMap;
use limiter_tower::{Config, Gate, GateLayer, Identity, KeyPart, Limit, Plan, Route, Usage};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::{Layer, ServiceExt};
use tower_rate_tier::{RateTier, TierIdentity, TierLimitLayer};

use super::Load;
use super::tower::{CLIENT, bare, handler, quoted, tower_governor_with_headers};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{self, BATCH, Contender};

const LOAD: Load = Load::ADMIT;
/// Another quota, so that a reload has to convert every bucket.
const SLOWER: Load = Load { refill: Duration::from_secs(120), ..LOAD };
const RELOAD_EVERY: Duration = Duration::from_millis(10);

pub(super) fn rows() -> Vec<Row> {
    let row = |name, measure: fn() -> Vec<Score>| {
        Row::new(name, Unit::Nanoseconds, Target::None, measure)
    };
    vec![
        row("api: time added, a plain limit", || beside_governor(ours(&gate(limit(LOAD))))),
        row("api: time added, on a plan", on_a_plan),
        Row::new("api: time added, metered", Unit::Nanoseconds, Target::Ratio(0.7), metered),
        row("api: time added, with a metrics recorder", recorded),
        row("api: time added, a reload every 10 ms", while_reloading),
        row("api: one reload, same quota", || one_reload(LOAD)),
        row("api: one reload, new quota for 10,000 keys", || one_reload(SLOWER)),
    ]
}

/// The base quota admits one request, so a contender that missed the plan would fail the run.
fn on_a_plan() -> Vec<Score> {
    fn user(headers: &HeaderMap) -> &str {
        headers[CLIENT].to_str().expect("a number")
    }
    let pro = Plan::rate(rate(LOAD)).burst(LOAD.burst.into());
    let gate = gate(limit(Load::REFUSE).key([KeyPart::User]).plan("pro", pro));
    let ours = GateLayer::new(&gate).layer(handler()).map_request(|mut request: Request| {
        let identity = Identity::new(user(request.headers())).with_plan("pro");
        request.extensions_mut().insert(identity);
        request
    });
    let tiers = RateTier::builder()
        .tier("free", Load::REFUSE.rate_tier_quota())
        .tier("pro", LOAD.rate_tier_quota());
    let peer = TierLimitLayer::new(tiers.build())
        .identifier_fn(|headers: &HeaderMap| Some(TierIdentity::new(user(headers), "pro")));
    let contenders =
        vec![quoted(OURS, LOAD, ours), quoted("tower-rate-tier", LOAD, peer.layer(handler()))];
    timing::added(bare(handler()), contenders)
}

/// The report differs from the estimate of 1, so every request changes its bucket twice.
fn metered() -> Vec<Score> {
    let reporting = handler().map_request(|request: Request| {
        request.extensions().get::<Usage>().expect("a metered route").report(2);
        request
    });
    let layer = GateLayer::new(&gate(limit(LOAD).metered()));
    beside_governor(quoted(OURS, LOAD, layer.layer(reporting)))
}

/// A recorder on this thread leaves other rows alone.
fn recorded() -> Vec<Score> {
    let recorder = PrometheusBuilder::new().build_recorder();
    let scores =
        metrics::with_local_recorder(&recorder, || beside_governor(ours(&gate(limit(LOAD)))));
    let page = recorder.handle().render();
    let counted = |line: &str| line.starts_with("limiter_admitted_total") && !line.ends_with(" 0");
    assert!(page.lines().any(counted), "the recorder saw no request");
    scores
}

fn while_reloading() -> Vec<Score> {
    let gate = gate(limit(LOAD));
    let (ours, mut reload) = (ours(&gate), reloader(gate, SLOWER));
    thread::scope(|scope| {
        // Dropping the sender stops the thread, also after a panic.
        let (_running, stop) = mpsc::channel::<()>();
        scope.spawn(move || {
            while stop.recv_timeout(RELOAD_EVERY) == Err(RecvTimeoutError::Timeout) {
                assert!(reload(), "a reload failed");
            }
        });
        beside_governor(ours)
    })
}

/// tower_governor cannot reload. The nearest thing is a new layer, which forgets every bucket.
fn one_reload(other: Load) -> Vec<Score> {
    let gate = gate(limit(LOAD));
    // Making a contender sends each client's first request, which fills the table.
    drop(ours(&gate));
    let mut reload = reloader(gate, other);
    let rebuild = || (0..BATCH).map(|_| tower_governor_with_headers(LOAD)).map(black_box).count();
    timing::whole(vec![
        Contender::new(OURS, move || (0..BATCH).filter(|_| reload()).count()),
        Contender::new("tower_governor, a new layer", rebuild),
    ])
}

/// Each call switches between `other` and [`LOAD`], and returns whether that worked.
fn reloader(gate: Gate, other: Load) -> impl FnMut() -> bool + Send {
    let mut loads = [LOAD, other];
    move || {
        loads.reverse();
        gate.reload(config(limit(loads[0]))).is_ok()
    }
}

fn beside_governor(ours: Contender) -> Vec<Score> {
    let peer = quoted("tower_governor", LOAD, tower_governor_with_headers(LOAD).layer(handler()));
    timing::added(bare(handler()), vec![ours, peer])
}

fn ours(gate: &Gate) -> Contender {
    quoted(OURS, LOAD, GateLayer::new(gate).layer(handler()))
}

fn gate(limit: Limit) -> Gate {
    Gate::builder().config(config(limit)).build().expect("a valid configuration")
}

fn config(limit: Limit) -> Config {
    Config::new().limit("api", limit).route("*", Route::new().limit("api"))
}

fn limit(load: Load) -> Limit {
    Limit::token_bucket(rate(load)).burst(load.burst.into())
}

fn rate(load: Load) -> String {
    format!("1/{}s", load.refill.as_secs())
}
