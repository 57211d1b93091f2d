//! What the other algorithms, conditions and overrides cost beside our own token bucket.

use std::net::IpAddr;

use limiter_core::{Condition, Gate, KeyPart, Limit, Limiter, Plan, Quota, Route};
use limiter_tower::GateLayer;
use tower::Layer;

use super::Load;
use super::http::CLIENTS;
use super::tower::{CLIENT, handler, quoted};
use crate::keys::{self, Cursor};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{self, BATCH, Contender};

/// No key runs out under any of these, and none leaves the table, while a row is measured.
pub(super) const BUCKET: &str = "1000000/year";
pub(super) const WINDOW: &str = "1000000/year sliding";
pub(super) const CALENDAR: &str = "1000000/year calendar in Europe/Berlin";
pub(super) const PLACES: &str = "1000 in flight";

pub(super) fn rows() -> Vec<Row> {
    let row = |name, target, measure: fn() -> Vec<Score>| {
        Row::new(format!("policy: time added by {name}"), Unit::Nanoseconds, target, measure)
    };
    let little = Target::AtMost(30.0);
    vec![
        row("a sliding window, keyed", little, || keyed(10_000, BUCKET, WINDOW)),
        row("a calendar quota, keyed", little, || keyed(10_000, BUCKET, CALENDAR)),
        row("a sliding window, 1,000,000 keys", Target::None, || keyed(1_000_000, BUCKET, WINDOW)),
        row("a sliding window, 30 keys with many entries", Target::None, || {
            keyed(30, "2000000/s", "2000000/s sliding")
        }),
        row("a sliding window, in the layer", little, || {
            layered(bucket(), Limit::sliding_window(BUCKET))
        }),
        row("a calendar quota, in the layer", little, || {
            layered(bucket(), Limit::calendar(BUCKET).time_zone("Europe/Berlin"))
        }),
        row("a condition on the method", little, || {
            layered(bucket(), bucket().when(Condition::new().method("GET")))
        }),
        row("a condition on a header", little, || {
            layered(bucket(), bucket().when(Condition::new().header(CLIENT.as_str(), true)))
        }),
        row("100,000 overrides", little, overrides),
        row("places in flight, in the layer", Target::None, || {
            layered(bucket(), Limit::concurrency(1_000))
        }),
        row("a limit's bans", Target::None, || {
            layered(bucket(), bucket().ban(Load::ADMIT.refill, Load::ADMIT.refill))
        }),
    ]
}

pub(super) fn quota(text: &str) -> Quota {
    text.parse().expect("a valid quota")
}

fn keyed(count: u32, without: &str, with: &str) -> Vec<Score> {
    let contender = |name, text| {
        let (limiter, keys) = (Limiter::new(quota(text)), keys::addresses(count));
        let check = move |key: &IpAddr| limiter.check(*key).is_allowed();
        assert!(keys.iter().all(&check), "{name} refused a new key");
        let mut keys = Cursor::new(keys, 0);
        Contender::new(name, move || (0..BATCH).filter(|_| check(keys.advance())).count())
    };
    timing::added(contender("a token bucket", without), vec![contender(OURS, with)])
}

fn bucket() -> Limit {
    Limit::token_bucket(BUCKET)
}

fn layered(without: Limit, with: Limit) -> Vec<Score> {
    let contender = |name, limit| {
        let gate = Gate::builder().limit("a", limit).route("*", Route::new().limit("a")).build();
        quoted(name, Load::ADMIT, GateLayer::new(&gate.expect("a valid limit")).layer(handler()))
    };
    timing::added(contender("without", without), vec![contender(OURS, with)])
}

/// One client in ten has an override, of 1,000 different ones.
fn overrides() -> Vec<Score> {
    let plain = bucket().key([KeyPart::Header(CLIENT.to_string())]);
    let clients = keys::addresses(CLIENTS);
    let clients = clients.iter().step_by(10).map(|client| match client {
        IpAddr::V4(client) => client.to_bits().to_string(),
        IpAddr::V6(_) => unreachable!("the clients have IPv4 addresses"),
    });
    let values = clients.chain((0..).map(|other| format!("other-{other}"))).take(100_000);
    let overridden = |limit: Limit, (number, value): (usize, String)| {
        let plan = Plan::rate(format!("{}/year", 1_000_001 + number % 1_000));
        limit.override_for(value, plan.burst(1_000_000))
    };
    layered(plain.clone(), values.enumerate().fold(plain, overridden))
}
