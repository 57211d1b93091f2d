//! A runtime with one worker, in seeded simulation.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;

use fastrand::Rng;

use super::*;
use crate::algorithms::slots::Priority::{High, Low, Normal};

const MILLI: f64 = 0.001;
/// What reading a request and writing any answer take.
const OVERHEAD: f64 = 0.000_02;
/// Tokio looks for I/O and timers when it is idle, and after this many tasks.
const EVENT_INTERVAL: u32 = 61;

/// Poisson arrivals. Times are in seconds.
#[derive(Debug, Clone)]
struct Source {
    /// The share of the runtime's time that its requests would take.
    load: f64,
    during: Range<f64>,
    work: f64,
    is_uneven: bool,
    /// The handler waits this long before it computes.
    wait: f64,
    priority: Priority,
    callers: u64,
}

fn crowd(load: f64, work: f64) -> Source {
    let (during, callers) = (0.0..10.0, 100_000);
    Source { load, during, work, is_uneven: false, wait: 0.0, priority: Normal, callers }
}

/// This much work, in requests that come within a millisecond.
fn burst(at: f64, total: f64, work: f64) -> Source {
    Source { during: at..at + MILLI, ..crowd(total / MILLI, work) }
}

#[derive(Debug, Clone, Copy)]
struct Request {
    source: usize,
    caller: CallerId,
    arrived: f64,
    work: f64,
    /// `None` if it was shed.
    latency: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Begin(usize),
    Compute(usize),
    Beat,
}

fn moment(seconds: f64) -> Moment {
    Moment((seconds * 1e9) as u64)
}

fn arrivals(sources: &[Source], seed: u64) -> Vec<Request> {
    let (mut random, mut requests) = (Rng::with_seed(seed), Vec::new());
    for (number, source) in sources.iter().enumerate() {
        let mut arrived = source.during.start;
        loop {
            arrived -= (1.0 - random.f64()).ln() * source.work / source.load;
            if arrived >= source.during.end {
                break;
            }
            let work =
                source.work * if source.is_uneven { -(1.0 - random.f64()).ln() } else { 1.0 };
            let caller = random.u64(..source.callers) * 16 + number as u64;
            let caller = CallerId(Rng::with_seed(caller).u64(..));
            requests.push(Request { source: number, caller, arrived, work, latency: None });
        }
    }
    requests.sort_by(|a, b| a.arrived.total_cmp(&b.arrived));
    requests
}

/// Serves `sources`. The process stands still during `pause`.
fn run(sources: &[Source], pause: Range<f64>, seed: u64) -> Record {
    let (mut requests, mut lag) = (arrivals(sources, seed), Lag::default());
    let (mut queue, mut timers) = (VecDeque::from([Task::Beat]), BinaryHeap::new());
    let (mut now, mut next, mut open, mut ticks) = (0.0, 0, requests.len(), 0);
    let (mut admitted, timer_at) = (None, |at: f64| Reverse((at / MILLI).ceil() as u64));
    while open > 0 {
        now = if pause.contains(&now) { pause.end } else { now };
        ticks += 1;
        if queue.is_empty() || ticks % EVENT_INTERVAL == 0 {
            while requests.get(next).is_some_and(|request| request.arrived <= now) {
                queue.push_back(Task::Begin(next));
                next += 1;
            }
            while timers.peek().is_some_and(|(Reverse(at), _)| *at as f64 * MILLI <= now) {
                queue.extend(timers.pop().map(|(_, task)| task));
            }
        }
        let Some(task) = queue.pop_front() else {
            let timer = timers.peek().map_or(f64::MAX, |(Reverse(at), _)| *at as f64 * MILLI);
            now = requests.get(next).map_or(timer, |request| request.arrived.min(timer));
            continue;
        };
        if let Task::Begin(_) | Task::Beat = task
            && let Some((caller, at)) = admitted.take()
        {
            lag.measure(caller, at, moment(now));
        }
        match task {
            Task::Beat => {
                lag.beat(moment(now));
                let wakes = if lag.is_beat_urgent() { 0.0 } else { now + MILLI };
                timers.push((timer_at(wakes), Task::Beat));
            }
            Task::Begin(at) => {
                let (Request { caller, source, .. }, began) = (requests[at], moment(now));
                now += OVERHEAD;
                if lag.calm_until().is_none_or(|until| began >= until) {
                    if lag.admit(sources[source].priority, caller, began).is_err() {
                        open -= 1;
                        continue;
                    }
                    admitted = Some((caller, began));
                }
                match sources[source].wait {
                    0.0 => queue.push_front(Task::Compute(at)),
                    wait => timers.push((timer_at(now + wait), Task::Compute(at))),
                }
            }
            Task::Compute(at) => {
                now += requests[at].work;
                if sources[requests[at].source].wait > 0.0 {
                    lag.see_answer(moment(now));
                }
                requests[at].latency = Some(now - requests[at].arrived);
                open -= 1;
            }
        }
    }
    Record(requests)
}

struct Record(Vec<Request>);

impl Record {
    fn during(&self, span: Range<f64>) -> Self {
        Self(self.0.iter().filter(|own| span.contains(&own.arrived)).copied().collect())
    }

    fn of(&self, source: usize) -> Self {
        Self(self.0.iter().filter(|own| own.source == source).copied().collect())
    }

    fn answered(&self) -> f64 {
        self.0.iter().filter(|own| own.latency.is_some()).count() as f64 / self.0.len() as f64
    }

    /// The share of the time that went into answers, of what the refusals left.
    fn goodput(&self) -> f64 {
        let span = self.0[self.0.len() - 1].arrived - self.0[0].arrived;
        let work: f64 = self.0.iter().filter(|own| own.latency.is_some()).map(|own| own.work).sum();
        work / (span - self.0.len() as f64 * OVERHEAD)
    }

    fn p99(&self) -> f64 {
        let mut latencies: Vec<_> = self.0.iter().filter_map(|own| own.latency).collect();
        latencies.sort_by(f64::total_cmp);
        latencies[latencies.len() * 99 / 100]
    }
}

const WORKS: [f64; 4] = [0.5 * MILLI, 1.3 * MILLI, 2.0 * MILLI, 5.0 * MILLI];
const NO_PAUSE: Range<f64> = 0.0..0.0;

/// Runs `check` for each length of handler and several seeds, and shows every case that fails.
fn for_each_work(check: impl Fn(f64, u64) -> Vec<(bool, String)>) {
    let cases = WORKS.into_iter().flat_map(|work| (1..=3).map(move |seed| (work, seed)));
    let misses = cases.flat_map(|(work, seed)| {
        let misses = check(work, seed).into_iter().filter(|(met, _)| !met);
        misses.map(move |(_, found)| format!("{work} s, seed {seed}: {found}"))
    });
    let misses: Vec<_> = misses.collect();
    assert!(misses.is_empty(), "\n{}", misses.join("\n"));
}

fn at_least(what: &str, found: f64, bound: f64) -> (bool, String) {
    (found >= bound, format!("{what} is {found:.4}, under {bound}"))
}

fn at_most(what: &str, found: f64, bound: f64) -> (bool, String) {
    (found <= bound, format!("{what} is {found:.4}, over {bound}"))
}

#[test]
fn overload_keeps_the_goodput_a_short_queue_and_high_priority() {
    for (load, p99) in [(1.3, 0.1), (2.0, 0.07), (5.0, 0.05), (10.0, 0.05)] {
        for_each_work(|work, seed| {
            let sources = [crowd(load - 0.2, work), Source { priority: High, ..crowd(0.2, work) }];
            let record = run(&sources, NO_PAUSE, seed).during(3.0..10.0);
            vec![
                at_least(&format!("goodput at {load}"), record.goodput(), 0.9),
                at_most(&format!("p99 at {load}"), record.p99(), p99),
                at_least(&format!("high at {load}"), record.of(1).answered(), 0.99),
            ]
        });
    }
}

#[test]
fn a_step_is_under_control_in_half_a_second_and_shedding_ends_with_it() {
    for_each_work(|work, seed| {
        let high = Source { priority: High, ..crowd(0.2, work) };
        let sources = [crowd(0.4, work), Source { during: 2.0..5.0, ..crowd(5.0, work) }, high];
        let record = run(&sources, NO_PAUSE, seed);
        vec![
            at_most("p99", record.during(2.5..5.0).p99(), 0.1),
            at_least("high", record.of(2).answered(), 0.995),
            at_least("afterwards", record.during(6.0..10.0).answered(), 1.0),
        ]
    });
}

#[test]
fn handlers_that_wait_before_they_compute_are_paced() {
    for wait in [0.02, 0.15] {
        for_each_work(|work, seed| {
            let sources = [Source { wait, ..crowd(5.0, work) }];
            let record = run(&sources, NO_PAUSE, seed).during(5.0..10.0);
            vec![
                at_least("goodput", record.goodput(), 0.85),
                at_most("p99", record.p99(), 2.0 * wait + 0.08),
            ]
        });
    }
}

#[test]
fn slow_and_uneven_handlers_keep_their_goodput() {
    for_each_work(|work, seed| {
        let sources = [Source { is_uneven: true, ..crowd(4.0, 8.0 * work) }];
        let record = run(&sources, NO_PAUSE, seed).during(3.0..10.0);
        vec![
            at_least("goodput", record.goodput(), 0.85),
            at_most("p99", record.p99(), 100.0 * work),
        ]
    });
}

#[test]
fn low_priority_is_shed_before_the_rest() {
    for_each_work(|work, seed| {
        let sources = [Source { priority: Low, ..crowd(5.0, work) }, crowd(0.4, work)];
        let record = run(&sources, NO_PAUSE, seed).during(2.0..10.0);
        vec![
            at_least("normal", record.of(1).answered(), 0.99),
            at_least("goodput", record.goodput(), 0.9),
        ]
    });
}

#[test]
fn an_abuser_is_shed_before_the_others_even_if_its_requests_are_few_and_costly() {
    for (addresses, others, times) in [(1, 1, 1.0), (5, 1_000, 1.0), (5, 1, 1.0), (1, 1, 8.0)] {
        for_each_work(|work, seed| {
            let abuser = Source { callers: addresses, ..crowd(5.0, times * work) };
            let sources = [abuser, Source { callers: others, ..crowd(0.2, work) }];
            let record = run(&sources, NO_PAUSE, seed).during(3.0..10.0);
            vec![at_least(
                &format!("{addresses}, {others}, {times}"),
                record.of(1).answered(),
                0.99,
            )]
        });
    }
}

#[test]
fn one_proxy_is_served_like_a_crowd() {
    for_each_work(|work, seed| {
        let sources = [Source { callers: 1, ..crowd(5.0, work) }];
        let record = run(&sources, NO_PAUSE, seed).during(2.0..10.0);
        vec![at_least("goodput", record.goodput(), 0.9), at_most("p99", record.p99(), 0.05)]
    });
}

#[test]
fn nothing_is_shed_at_70_percent_nor_for_a_burst_a_slow_handler_or_a_pause() {
    for_each_work(|work, seed| {
        let healthy = crowd(0.7, work);
        let slow = Source { during: 0.0..10.0, ..crowd(0.04, 0.2) };
        let cases = [
            ("steady", vec![Source { during: 0.0..60.0, ..healthy.clone() }], NO_PAUSE),
            (
                "slow and steady",
                vec![Source { during: 0.0..60.0, ..crowd(0.7, 6.0 * work) }],
                NO_PAUSE,
            ),
            ("uneven", vec![Source { is_uneven: true, ..healthy.clone() }], NO_PAUSE),
            ("burst", vec![crowd(0.05, work), burst(2.0, 0.25, work)], NO_PAUSE),
            ("slow handler", vec![crowd(0.5, work), slow], NO_PAUSE),
            ("pause", vec![healthy], 2.0..3.0),
        ];
        let check = |(what, sources, pause): (_, Vec<_>, _)| {
            at_least(what, run(&sources, pause, seed).answered(), 1.0)
        };
        cases.map(check).into()
    });
}
