//! The limit behind `concurrency = "auto"`.
//!
//! A healthy backend is only watched, under a ceiling far above its use. Once it queues, the limit
//! is set well above what it can do at once: its throughput times its unloaded latency. That latency
//! cannot be seen under load, so every few seconds the limit dips until it can. Measuring it anew,
//! instead of averaging what is seen, is what keeps the limit from creeping up.

use std::time::Duration;

use super::congestion::{Bands, Finding, Sample, Stats};
use crate::values::time::Moment;

/// The calls that a backend may have in flight while nothing is known of it.
const MIN_CEILING: u32 = 256;
pub(crate) const MAX_SLOTS: u32 = 1_000_000;
const CEILING_HALVES_EVERY: Duration = Duration::from_secs(10);
/// The smallest limit, as a multiple of what the backend can do at once. The queue that this leaves
/// keeps it busy.
const HEADROOM: f64 = 1.5;
/// The limit during a dip, as a multiple of what the backend is thought to do at once. It is below 1,
/// so that each dip lowers an estimate that is too high.
const DIP_DEPTH: f64 = 0.8;
/// After this long with nothing refused, the overload is over.
const QUIET: Duration = Duration::from_secs(5);
const DIP_EVERY: Duration = Duration::from_millis(2_500);
/// A dip that keeps this share of the throughput has not emptied the queue.
const STILL_QUEUEING: f64 = 0.9;

#[derive(Debug)]
pub(crate) struct Controller {
    limit: u32,
    last_full: Moment,
    mode: Mode,
}

#[derive(Debug)]
enum Mode {
    Watching { bands: Box<Bands>, next_halving: Moment },
    Limiting(Limiting),
}

#[derive(Debug)]
struct Limiting {
    base: Base,
    window: Stats,
    window_start: Moment,
    /// Calls still to finish that began under another limit.
    unsettled: u32,
    next_dip: Moment,
    dip: Option<Dip>,
}

/// What is known of the backend when it has no queue.
#[derive(Debug, Clone, Copy)]
struct Base {
    calls: Stats,
    /// How far the next dip goes.
    depth: f64,
}

impl Base {
    fn of(calls: &Stats) -> Self {
        Self { calls: *calls, depth: DIP_DEPTH }
    }

    /// A first estimate. The foot of a staircase may have queued a little already, so the first dip goes deeper.
    fn guess(foot: &Stats) -> Self {
        Self { calls: *foot, depth: DIP_DEPTH * DIP_DEPTH }
    }

    /// The limit as a multiple of what the backend can do at once. Uneven latency gets more, because it
    /// is harder to measure and its own tail hides a longer queue.
    fn headroom(self) -> f64 {
        HEADROOM + self.calls.variation().min(1.0)
    }

    fn limit(self, throughput: f64) -> u32 {
        ((self.headroom() * self.calls.latency * throughput).round() as u32).max(2)
    }

    fn dip_from(self, limit: u32) -> u32 {
        ((f64::from(limit) / self.headroom() * self.depth).round() as u32).max(1)
    }

    /// The relative error of a window's latency and throughput. Calls that queue together look
    /// alike, so their own spread understates it.
    fn error(self, window: &Stats) -> f64 {
        window.variation().max(self.calls.variation()) / window.count.sqrt()
    }
}

#[derive(Debug, Clone, Copy)]
struct Dip {
    began: Moment,
    /// The best throughput since just before the dip.
    throughput: f64,
    /// The relative error of the throughput before the dip.
    error: f64,
}

impl Controller {
    pub(crate) fn new() -> Self {
        let mode = Mode::Watching { bands: Box::default(), next_halving: Moment::default() };
        Self { limit: MIN_CEILING, last_full: Moment::default(), mode }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    /// Takes note of a request, and of whether it found the slots `full`.
    pub(crate) fn on_request(&mut self, full: bool, now: Moment) {
        if matches!(self.mode, Mode::Limiting(_)) && now.since(self.last_full) > QUIET {
            *self = Self { limit: (self.limit * 4).clamp(MIN_CEILING, MAX_SLOTS), ..Self::new() };
        } else if full {
            self.last_full = now;
        }
    }

    /// Takes note of a finished call. `in_flight` no longer includes the sample's call.
    pub(crate) fn on_sample(&mut self, sample: &Sample, in_flight: u32, now: Moment) {
        let limit = match &mut self.mode {
            Mode::Watching { bands, next_halving } => {
                if now >= *next_halving {
                    *next_halving = now + CEILING_HALVES_EVERY;
                    self.limit = (self.limit / 2).max(in_flight * 2).max(MIN_CEILING);
                }
                match bands.add(sample) {
                    // Room for a staircase to show, should one begin here.
                    Finding::Flat => self.limit.max(sample.in_flight * 16),
                    Finding::Unclear => self.limit.max(sample.in_flight * 2),
                    Finding::Congested { base, throughput } => {
                        let base = Base::guess(&base);
                        let limit = base.limit(throughput).min(sample.in_flight);
                        self.last_full = now;
                        self.mode = Mode::Limiting(Limiting::new(base, limit, now));
                        limit
                    }
                }
            }
            Mode::Limiting(_) if in_flight >= self.limit => self.limit,
            Mode::Limiting(limiting) => limiting.on_sample(sample, self.limit, self.last_full, now),
        };
        self.limit = limit.min(MAX_SLOTS);
    }
}

impl Limiting {
    fn new(base: Base, limit: u32, now: Moment) -> Self {
        Self {
            base,
            window: Stats::default(),
            window_start: now,
            unsettled: limit,
            next_dip: now,
            dip: None,
        }
    }

    /// Takes note of a finished call, and returns the new limit.
    fn on_sample(&mut self, sample: &Sample, limit: u32, last_full: Moment, now: Moment) -> u32 {
        if self.unsettled > 0 {
            (self.unsettled, self.window_start) = (self.unsettled - 1, now);
            return limit;
        }
        self.window.add(sample, f64::INFINITY);
        let (window, elapsed) = (self.window, now.since(self.window_start).as_secs_f64());
        let sure = self.base.error(&window) < 0.08 || elapsed >= (4.0 * window.latency).max(1.0);
        if window.count < f64::from(limit.max(12)) || elapsed < 0.05 || !sure {
            return limit;
        }
        let next = self.decide(&window, limit, last_full >= self.window_start, now);
        (self.window, self.window_start) = (Stats::default(), now);
        self.unsettled =
            if next.abs_diff(limit) * 5 > limit { next.max(limit.min(next * 2)) } else { 0 };
        next
    }

    fn decide(&mut self, window: &Stats, limit: u32, was_full: bool, now: Moment) -> u32 {
        if let Some(dip) = self.dip.take() {
            return self.end_dip(dip, window, limit, was_full, now);
        }
        let (throughput, error) = (window.throughput(), self.base.error(window));
        let doubt = 1.0 + 2.0 * error.hypot(self.base.error(&self.base.calls));
        if window.latency * doubt < 0.8 * self.base.calls.latency {
            (self.base.calls.latency, self.next_dip) = (window.latency, now);
        }
        let (unloaded, headroom) = (self.base.calls.latency, self.base.headroom());
        let target = self.base.limit(throughput);
        if !was_full {
            limit
        } else if window.latency < unloaded * headroom.midpoint(1.0) {
            // With so little queue, the throughput shows the demand and not the capacity.
            target.clamp(limit + limit.div_ceil(4), limit * 2)
        } else if now >= self.next_dip || window.latency / doubt > 1.2 * headroom * unloaded {
            // A smaller pool and a slower one look alike from here; only a dip tells them apart.
            self.dip = Some(Dip { began: now, throughput, error });
            self.base.dip_from(limit)
        } else {
            target.min(limit * 2)
        }
    }

    fn end_dip(
        &mut self,
        dip: Dip,
        window: &Stats,
        limit: u32,
        was_full: bool,
        now: Moment,
    ) -> u32 {
        let throughput = window.throughput().max(dip.throughput);
        let kept = window.throughput() / dip.throughput;
        let doubt = 1.0 + 2.0 * self.base.error(window).hypot(dip.error);
        self.base = Base::of(window);
        if was_full && limit > 1 && kept > STILL_QUEUEING * doubt {
            self.dip = Some(Dip { throughput, ..dip });
            return (limit * 2 + 1) / 3;
        }
        // Dips cost throughput, so they take a small part of the time. One that cost none may
        // have left a queue.
        let pause = if kept > STILL_QUEUEING { DIP_EVERY } else { now.since(dip.began) * 12 };
        self.next_dip = now + pause.clamp(DIP_EVERY, 3 * DIP_EVERY);
        self.base.limit(throughput).min(limit * 4)
    }
}
