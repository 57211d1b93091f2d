//! What simulations and load tests measure, and how they report a miss.

use std::fmt::{Debug, Display};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The 99th percentile of `times`, which must not be empty.
pub fn p99(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    let rank = times.len() * 99 / 100;
    *times.select_nth_unstable(rank).1
}

/// Gathers the cases that miss their target, and panics with all of them when it is dropped.
#[derive(Debug, Default)]
pub struct Misses(Vec<String>);

impl Misses {
    /// Notes `case` and what was `found` in it, unless its target `is_met`.
    pub fn check(&mut self, is_met: bool, case: impl Debug, found: impl Display) {
        if !is_met {
            self.0.push(format!("{case:?}: {found}"));
        }
    }
}

impl Drop for Misses {
    fn drop(&mut self) {
        assert!(self.0.is_empty() || std::thread::panicking(), "\n{}", self.0.join("\n"));
    }
}

/// Counts calls in flight from inside them, independently of whatever limits them. Clones share the count.
#[derive(Debug, Default, Clone)]
pub struct Occupancy(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    now: AtomicU32,
    peak: AtomicU32,
}

impl Occupancy {
    /// Counts one more call until the result is dropped.
    pub fn enter(&self) -> Occupant {
        self.0.peak.fetch_max(self.0.now.fetch_add(1, SeqCst) + 1, SeqCst);
        Occupant(self.0.clone())
    }

    /// The calls in flight.
    pub fn now(&self) -> u32 {
        self.0.now.load(SeqCst)
    }

    /// The most calls that were ever in flight together.
    pub fn peak(&self) -> u32 {
        self.0.peak.load(SeqCst)
    }
}

/// One call of an [`Occupancy`].
#[derive(Debug)]
#[must_use]
pub struct Occupant(Arc<Counts>);

impl Drop for Occupant {
    fn drop(&mut self) {
        self.0.now.fetch_sub(1, SeqCst);
    }
}
