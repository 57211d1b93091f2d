//! The traffic, and the most that each greedy client may pass.

use crate::load::{Client, Flow};
use crate::service::{BURST, LEASED_BURST, LEASED_RATE, RATE, REPLICAS, WINDOW_SECONDS};

/// What the manual promises of one key under one limit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Bound {
    /// A bucket with this burst on each replica.
    EachReplica(u64),
    /// A bucket in Redis that refuses in an outage.
    Bucket {
        rate: u64,
        burst: u64,
    },
    /// A bucket in Redis of which each replica enforces its share in an outage.
    Shares,
    Window,
    Calendar,
}

impl Bound {
    /// The most that passes in this time. Redis has lost its counts `losses` times meanwhile.
    pub(crate) fn over(self, seconds: f64, losses: u64) -> f64 {
        let bucket = |rate: u64, at_once: u64| at_once as f64 + rate as f64 * seconds;
        let periods = |length: u64, more: u64| {
            ((seconds / length as f64).ceil() + (losses + more) as f64) * (RATE * length) as f64
        };
        match self {
            Self::EachReplica(burst) => REPLICAS as f64 * bucket(RATE, burst),
            Self::Bucket { rate, burst } => bucket(rate, burst * (1 + losses)),
            // The shares have one more burst, and for 2 s after an outage Redis has yet to hear of them.
            Self::Shares => bucket(RATE, BURST * (2 + losses) + 2 * RATE),
            Self::Window => periods(WINDOW_SECONDS, 0),
            Self::Calendar => periods(60, 1),
        }
    }
}

pub(crate) fn all() -> Vec<Flow> {
    use Client::{Abuser, Flooder, Greedy, Leaver, Stranger};
    let strict = Greedy(Bound::Bucket { rate: RATE, burst: BURST });
    vec![
        Flow::new("/memory", Greedy(Bound::EachReplica(BURST)), 160),
        Flow::new("/crowded", Greedy(Bound::EachReplica(BURST)), 160),
        Flow::new("/leaky", Greedy(Bound::EachReplica(1)), 160),
        Flow::new("/local", Greedy(Bound::Shares), 80),
        Flow::new("/metered", Greedy(Bound::Shares), 80),
        Flow::new("/refuse", strict, 80),
        Flow::new("/banning", strict, 80),
        Flow::new("/vendor", strict, 80),
        Flow::new(
            "/leased",
            Greedy(Bound::Bucket { rate: LEASED_RATE, burst: LEASED_BURST }),
            1_200,
        ),
        Flow::new("/window", Greedy(Bound::Window), 80),
        Flow::new("/calendar", Greedy(Bound::Calendar), 80),
        Flow::new("/crowded/dear", Stranger, 1_200),
        Flow::new("/local", Stranger, 400),
        Flow::new("/window", Stranger, 100),
        Flow::new("/flooded", Stranger, 200),
        Flow::new("/flooded", Flooder, 6_000),
        Flow::new("/work/brief", Stranger, 160),
        Flow::new("/work/hang", Leaver, 30),
        Flow::new("/work/stream", Leaver, 30),
        Flow::new("/work/hang", Abuser, 120),
        // A connection holds one place at most, so it takes several flows to ask for more than the bounds.
        Flow::new("/export/stream", Abuser, 200),
        Flow::new("/export/stream", Abuser, 200),
        Flow::new("/export/stream", Abuser, 200),
        Flow::new("/strict/stream", Abuser, 200),
        Flow::new("/strict/stream", Abuser, 200),
    ]
}
