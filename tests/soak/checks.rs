//! What is sampled during the run, and what must hold of it.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use limiter_tower::Load;
use parking_lot::Mutex;

use crate::Error;
use crate::faults::Faults;
use crate::flows::Bound;
use crate::load::{ABUSER, Client, FLOOD, Flow, Tally};
use crate::service::{MAX_KEYS, PLACES, Places, Replica, SLOTS};

/// How far the heap may stay above its level before the flood, in KiB.
const MEMORY_SLACK: u64 = 2048;

/// Everything in it was read between `from` and `to`.
pub(crate) struct Sample {
    from: Instant,
    to: Instant,
    tallies: Vec<Tally>,
    faults: Faults,
    heap_kib: u64,
    /// On the replica that has most.
    crowded_keys: usize,
    leases: usize,
    store_up: bool,
}

impl Sample {
    pub(crate) fn take(
        fleet: &[Replica],
        flows: &[Flow],
        faults: &Mutex<Faults>,
        heap_kib: u64,
    ) -> Self {
        let snapshots = Vec::from_iter(fleet.iter().map(|replica| replica.gate.snapshot()));
        let limits = || snapshots.iter().flat_map(|snapshot| &snapshot.limits);
        let crowded = limits().filter(|limit| limit.name == "crowded").map(|limit| limit.keys);
        let from = Instant::now();
        let tallies = flows.iter().map(|flow| *flow.tally.lock()).collect();
        let faults = *faults.lock();
        Self {
            from,
            to: Instant::now(),
            tallies,
            faults,
            heap_kib,
            crowded_keys: crowded.max().unwrap_or(0),
            leases: limits().map(|limit| limit.leases).sum(),
            store_up: snapshots.iter().flat_map(|snapshot| &snapshot.store).all(|store| store.up),
        }
    }
}

pub(crate) struct Check {
    pub(crate) holds: bool,
    pub(crate) figures: String,
}

pub(crate) fn memory(samples: &[Sample]) -> Check {
    let peak = |part: Range<f64>| {
        let [from, to] = [part.start, part.end].map(|own| (own * samples.len() as f64) as usize);
        samples[from..to].iter().map(|sample| sample.heap_kib).max().unwrap_or(0)
    };
    let [before, during, after] = [0.0..FLOOD.start - 0.01, FLOOD, 0.8..1.0].map(peak);
    let tenths =
        Vec::from_iter((0..10).map(|n| peak(f64::from(n) / 10.0..f64::from(n + 1) / 10.0)));
    Check {
        // A flood that took no memory would prove nothing.
        holds: during > before + MEMORY_SLACK && after <= before + MEMORY_SLACK,
        figures: format!(
            "heap: {before} KiB before the flood, {during} in it, {after} at the end; by tenth {tenths:?}"
        ),
    }
}

pub(crate) fn keys(samples: &[Sample]) -> Check {
    let most = samples.iter().map(|sample| sample.crowded_keys).max().unwrap_or(0);
    let leased = samples.iter().filter(|sample| sample.leases > 0).count();
    Check {
        // A table that never filled would prove nothing, nor would a key that was never leased.
        holds: most == MAX_KEYS && leased > 0,
        figures: format!("keys: at most {most} of {MAX_KEYS}; leases in {leased} samples"),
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

/// Once the clients have gone, a replica holds no slot and no place.
pub(crate) async fn released(Replica { gate, work, .. }: &Replica) -> Result<Check, Error> {
    let backend = gate.backend("work").ok_or("a backend is missing")?;
    let limits = ["places", "strict_places"].map(|name| gate.limit(name));
    // Well short of the times after which a leaked slot or place would be freed.
    let deadline = Instant::now() + Duration::from_secs(2);
    let mut held = u64::MAX;
    while held > 0 && Instant::now() < deadline {
        tokio::time::sleep(Duration::from_millis(10)).await;
        held = u64::from(backend.load().in_flight);
        for limit in &limits {
            let limit = limit.as_ref().ok_or("a limit is missing")?;
            held += u64::from(PLACES) - limit.peek(ABUSER).await?.remaining();
        }
    }
    let Load { expired, .. } = backend.load();
    let (running, peak) = (work.running.now(), work.running.peak());
    let [hangs, streams] = [&work.hangs, &work.streams].map(|count| count.load(SeqCst));
    Ok(Check {
        // Beside hung calls, light callers may have as many slots again.
        holds: held + expired + u64::from(running) == 0
            && peak <= 2 * SLOTS
            && hangs > 0
            && streams > 0,
        figures: format!(
            "slots and places: {held} held and {running} handlers running at the end, {expired} expired, at most \
             {peak} for {SLOTS} slots; {hangs} clients left mid-handler, {streams} mid-stream"
        ),
    })
}

/// Holds the abuser's peak of requests in flight on the whole fleet to its limit.
pub(crate) fn places(Places { with_shares, strict }: &Places) -> [Check; 2] {
    // In an outage each of n replicas grants 1/n of the places. Redis learns of those only once it is back, and
    // until then can grant all of its own beside them.
    [("places", with_shares, 2 * PLACES), ("strict_places", strict, PLACES)].map(
        |(name, in_flight, bound)| {
            let peak = in_flight.peak();
            Check {
                // A limit that never filled would prove nothing.
                holds: (PLACES..=bound).contains(&peak),
                figures: format!("peak of {name}: {peak} in flight, of at most {bound}"),
            }
        },
    )
}

/// Holds each greedy client to its bound between any two samples.
pub(crate) fn bounds(samples: &[Sample], flows: &[Flow]) -> impl Iterator<Item = Check> {
    let greedy = flows.iter().enumerate().filter_map(|(index, flow)| match flow.client {
        Client::Greedy(bound) => Some((index, flow, bound)),
        _ => None,
    });
    greedy.map(move |(index, flow, bound)| {
        let window = |start, end| Window::between(start, end, index, bound);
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
    fn between(start: &Sample, end: &Sample, flow: usize, bound: Bound) -> Self {
        let seconds = (end.to - start.from).as_secs_f64();
        // Requests in flight at the start may have been charged before it, so they do not count.
        let earlier = start.tallies[flow].sent - start.tallies[flow].refused;
        Self {
            seconds,
            passed: end.tallies[flow].passed.saturating_sub(earlier),
            bound: bound.over(seconds, end.faults.kills - start.faults.restarts),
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
