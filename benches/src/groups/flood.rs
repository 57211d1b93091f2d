//! Addresses that are each seen once, from an empty table to twice our default cap on keys.

use std::net::IpAddr;
use std::time::Instant;

use super::Load;
use super::keyed::{self, Check};
use crate::keys;
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing;

const KEYS: u32 = 2_000_000;
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
enum Figure {
    Mean,
    Slowest,
}

/// Floods a new limiter.
type Pass = fn(Figure, &[IpAddr]) -> f64;

pub(super) fn rows() -> Vec<Row> {
    let row = |name, figure| {
        let name = format!("new keys: 2,000,000 addresses, {name}");
        Row::new(name, Unit::Nanoseconds, Target::None, move || measure(figure))
    };
    vec![row("the mean", Figure::Mean), row("the slowest check", Figure::Slowest)]
}

fn measure(figure: Figure) -> Vec<Score> {
    let keys = keys::addresses(KEYS);
    let mut passes: [(&str, Pass); 3] = [
        (OURS, |figure, keys| figure.of(keys, keyed::ours(Load::ADMIT))),
        ("governor", |figure, keys| figure.of(keys, keyed::governor(Load::ADMIT))),
        ("governor with ahash", |figure, keys| {
            figure.of(keys, keyed::governor_with_ahash(Load::ADMIT))
        }),
    ];
    let turns = timing::alternate_for(ROUNDS, &mut passes, |(_, pass)| pass(figure, &keys));
    passes
        .iter()
        .zip(turns)
        .map(|((name, _), turns)| Score::new(name, timing::median(turns)))
        .collect()
}

impl Figure {
    /// In nanoseconds. The mean is taken without a look at the clock between checks.
    fn of(self, keys: &[IpAddr], check: impl Check<IpAddr>) -> f64 {
        let time = |keys: &[IpAddr]| {
            let start = Instant::now();
            assert!(keys.iter().all(&check), "a new key was refused");
            start.elapsed().as_nanos() as f64
        };
        match self {
            Self::Mean => time(keys) / keys.len() as f64,
            Self::Slowest => keys.chunks(1).map(time).fold(0.0, f64::max),
        }
    }
}
