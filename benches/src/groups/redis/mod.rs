//! Decisions made by a real Redis on loopback.

pub(super) mod clients;
pub(super) mod drive;
mod leases;

use limiter_testkit::RedisServer;

use self::clients::{FIXED_WINDOW, RATE_TIER, RATE_TIER_PLAIN};
use self::drive::{Contender, Work};
use super::{Load, policy};
use crate::row::{OURS, Row, Target, Unit};

type Contenders = fn(&RedisServer, Work) -> Vec<Contender>;

pub(super) fn rows() -> Vec<Row> {
    let row = |name, target, work: Work, contenders: Contenders| {
        Row::new(format!("redis: {name}"), Unit::Nanoseconds, target, move || {
            let server = RedisServer::start();
            drive::measure(&server, contenders(&server, work))
        })
    };
    let many = Work { in_flight: 256, keys: 10_000, is_zipf: false, load: Load::ADMIT, threads: 1 };
    let hot = Work { keys: 1, load: Load::ADMIT_ONE_KEY, ..many };
    let half = Target::Ratio(0.5);
    let flood = Work { keys: 1, load: Load::REFUSE, ..many };
    [
        row("256 in flight", Target::Ratio(3.0), many, buckets),
        row("256 in flight, against a fixed window", Target::Ratio(2.0), many, fixed_window),
        row("32 in flight", Target::Ratio(2.5), Work { in_flight: 32, ..many }, buckets),
        row("one in flight", Target::Ratio(1.0 / 1.2), Work { in_flight: 1, ..many }, buckets),
        row("one hot key, 256 in flight", Target::Ratio(5.0), hot, buckets),
        row("a flood from a refused client", Target::Ratio(20.0), flood, buckets),
        row("256 in flight, 2 threads", Target::None, Work { threads: 2, ..many }, buckets),
        row(
            "tower layer, three limits, 100 in flight",
            Target::None,
            Work { in_flight: 100, keys: 3_000, load: Load::ADMIT_ONE_KEY, ..many },
            layers,
        ),
        row("a sliding window, 256 in flight", half, many, |server, work| {
            beside_bucket(server, work, policy::WINDOW)
        }),
        row("a calendar quota, 256 in flight", half, many, |server, work| {
            beside_bucket(server, work, policy::CALENDAR)
        }),
        row("a place taken and freed, 256 in flight", half, many, |server, work| {
            beside_bucket(server, work, policy::PLACES)
        }),
        row(
            "a place taken and freed, one hot key",
            Target::None,
            Work { keys: 1, in_flight: 64, ..many },
            |server, work| beside_bucket(server, work, policy::PLACES),
        ),
        row(
            "a sliding window with 128 entries",
            Target::None,
            Work { keys: 300, ..many },
            full_windows,
        ),
    ]
    .into_iter()
    .chain(leases::rows())
    .collect()
}

fn beside_bucket(server: &RedisServer, work: Work, quota: &str) -> Vec<Contender> {
    let limiter = |quota| clients::permits(server, policy::quota(quota));
    vec![
        Contender::new(OURS, work, limiter(quota)),
        Contender::new("our token bucket", work, limiter("1000000000/year")),
    ]
}

/// Each key's value is as long as a window's gets.
fn full_windows(server: &RedisServer, work: Work) -> Vec<Contender> {
    let filled = async {
        let limiter = clients::permits(server, policy::quota("128000000/year sliding")).await;
        for key in work.keys().iter() {
            for _ in 0..127 {
                assert!(
                    limiter.0.check_cost(key, 1_000_000).await.expect("Redis answers").is_allowed()
                );
            }
        }
        limiter
    };
    vec![
        Contender::new(OURS, work, filled),
        Contender::new("our token bucket", work, clients::limiter(server, work.load)),
    ]
}

fn ours(server: &RedisServer, work: Work) -> Contender {
    Contender::new(OURS, work, clients::limiter(server, work.load))
}

fn buckets(server: &RedisServer, work: Work) -> Vec<Contender> {
    vec![
        ours(server, work),
        Contender::new(RATE_TIER, work, clients::rate_tier(server, work.load)),
        Contender::new(RATE_TIER_PLAIN, work, clients::rate_tier_plain(server, work.load)),
    ]
}

fn fixed_window(server: &RedisServer, work: Work) -> Vec<Contender> {
    let peer = Contender::new(FIXED_WINDOW, work, clients::fixed_window(server, work.load));
    vec![ours(server, work), peer]
}

fn layers(server: &RedisServer, work: Work) -> Vec<Contender> {
    vec![
        Contender::new(OURS, work, clients::gate_layer(server, work.load)),
        Contender::new(RATE_TIER_PLAIN, work, clients::rate_tier_layers(server, work.load)),
    ]
}
