//! What is sampled during the run, and what must hold of it.

use std::fs;
use std::time::Instant;

use limiter_tower::Gate;
use parking_lot::Mutex;

use crate::Error;
use crate::faults::Faults;
use crate::load::{Client, Flow, Tally};
use crate::service::{BURST, MAX_KEYS, RATE};

/// How far the peak of the run's last third may lie above that of the third before, in KiB.
const MEMORY_SLACK: u64 = 2048;

/// Everything in it was read between `from` and `to`.
pub(crate) struct Sample {
    from: Instant,
    to: Instant,
    tallies: Vec<Tally>,
    faults: Faults,
    resident_kib: u64,
    crowded_keys: usize,
    store_up: bool,
}

impl Sample {
    pub(crate) fn take(gate: &Gate, flows: &[Flow], faults: &Mutex<Faults>) -> Result<Self, Error> {
        let snapshot = gate.snapshot();
        let crowded = snapshot.limits.iter().find(|limit| limit.name == "crowded");
        let resident_kib = resident_kib().ok_or("found no VmRSS in /proc/self/status")?;
        let from = Instant::now();
        let tallies = flows.iter().map(|flow| *flow.tally.lock()).collect();
        let faults = *faults.lock();
        Ok(Self {
            from,
            to: Instant::now(),
            tallies,
            faults,
            resident_kib,
            crowded_keys: crowded.ok_or("a limit is missing")?.keys,
            store_up: snapshot.store.is_some_and(|store| store.up),
        })
    }
}

fn resident_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    line.split_whitespace().next()?.parse().ok()
}

pub(crate) struct Check {
    pub(crate) holds: bool,
    pub(crate) figures: String,
}

pub(crate) fn memory(samples: &[Sample]) -> Check {
    let peaks = |parts: usize| -> Vec<u64> {
        let part = |n: usize| &samples[n * samples.len() / parts..(n + 1) * samples.len() / parts];
        (0..parts).map(|n| part(n).iter().map(|s| s.resident_kib).max().unwrap_or(0)).collect()
    };
    let thirds = peaks(3);
    Check {
        holds: thirds[2] <= thirds[1] + MEMORY_SLACK,
        figures: format!(
            "memory levels off: peak KiB by third {thirds:?}, by tenth {:?}",
            peaks(10)
        ),
    }
}

pub(crate) fn keys(samples: &[Sample], gate: &Gate) -> Check {
    let most = samples.iter().map(|sample| sample.crowded_keys).max().unwrap_or(0);
    let overflowed: u64 = gate.snapshot().limits.iter().map(|limit| limit.overflowed).sum();
    Check {
        // A table that never filled would prove nothing.
        holds: most == MAX_KEYS,
        figures: format!("keys: at most {most} of {MAX_KEYS}; {overflowed} charges overflowed"),
    }
}

pub(crate) fn outages(samples: &[Sample]) -> Check {
    let returns = samples.windows(2).filter(|pair| !pair[0].store_up && pair[1].store_up).count();
    let last = &samples[samples.len() - 1];
    let Faults { kills, freezes, .. } = last.faults;
    Check {
        holds: returns > 0 && last.store_up,
        figures: format!(
            "Redis: {kills} kills, {freezes} freezes, seen back in use {returns} times, up at the end: {}",
            last.store_up
        ),
    }
}

/// Holds each greedy client to its bound between any two samples.
pub(crate) fn bounds(samples: &[Sample], flows: &[Flow]) -> impl Iterator<Item = Check> {
    let greedy = flows.iter().enumerate().filter(|(_, flow)| flow.client == Client::Greedy);
    greedy.map(move |(index, flow)| {
        let window = |start, end| Window::between(start, end, index, flow.path);
        let whole = window(&samples[0], &samples[samples.len() - 1]);
        let tightest = (0..samples.len())
            .flat_map(|n| samples[n + 1..].iter().map(move |end| window(&samples[n], end)))
            .fold(whole, |a, b| if b.headroom() < a.headroom() { b } else { a });
        Check {
            // A limit that passes next to nothing would keep any bound.
            holds: tightest.headroom() >= 0.0 && whole.passed as f64 > whole.bound / 10.0,
            figures: format!("bound of {}: {whole}; tightest {tightest}", flow.path),
        }
    })
}

#[derive(Clone, Copy)]
struct Window {
    seconds: f64,
    passed: u64,
    bound: f64,
}

impl Window {
    fn between(start: &Sample, end: &Sample, flow: usize, path: &str) -> Self {
        let seconds = (end.to - start.from).as_secs_f64();
        // Requests in flight at the start may have been charged before it, so they do not count.
        let earlier = start.tallies[flow].sent - start.tallies[flow].refused;
        let at_once = match path {
            "/leaky" => 1,
            // An empty server gives one fresh burst.
            _ if path.starts_with("/redis") => {
                BURST * (1 + end.faults.kills - start.faults.restarts)
            }
            _ => BURST,
        };
        Self {
            seconds,
            passed: end.tallies[flow].passed.saturating_sub(earlier),
            bound: at_once as f64 + RATE as f64 * seconds,
        }
    }

    fn headroom(self) -> f64 {
        self.bound - self.passed as f64
    }
}

impl std::fmt::Display for Window {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of {:.1} in {:.1} s", self.passed, self.bound, self.seconds)
    }
}
