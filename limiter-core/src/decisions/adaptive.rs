//! The limit behind `concurrency = "auto"`.
//!
//! A healthy backend is only watched, under a ceiling far above its use. Once it queues, the limit
//! is set half above what it can do at once: its throughput times its unloaded latency. That latency
//! cannot be seen under load, so every few seconds the limit dips until it can. Measuring it anew,
//! instead of averaging what is seen, is what keeps the limit from creeping up.

use std::time::Duration;

use super::congestion::{Bands, Finding, Sample, Stats};
use crate::values::time::Moment;

/// What a backend of which nothing is known may have in flight.
const LEAST_CEILING: u32 = 256;
pub(crate) const MOST_SLOTS: u32 = 1_000_000;
const CEILING_HALVES_EVERY: Duration = Duration::from_secs(10);
/// The limit, over what the backend can do at once. The queue that this leaves keeps it busy.
const HEADROOM: f64 = 1.5;
/// After this long with nothing refused, the overload is over.
const QUIET: Duration = Duration::from_secs(5);
const DIP_EVERY: Duration = Duration::from_millis(2_500);
/// Halving the limit halves latency while there is a queue, and from `HEADROOM` takes off a third.
const STILL_QUEUEING: f64 = 0.58;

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
    /// The unloaded latency, in seconds.
    base: f64,
    window: Stats,
    window_start: Moment,
    /// Calls still to finish that began under another limit.
    unsettled: u32,
    next_dip: Moment,
    dip: Option<Dip>,
}

#[derive(Debug, Clone, Copy)]
struct Dip {
    began: Moment,
    /// At twice the present limit.
    latency_above: f64,
    /// The best seen since before the dip.
    throughput: f64,
}

impl Controller {
    pub(crate) fn new() -> Self {
        let mode = Mode::Watching { bands: Box::default(), next_halving: Moment::default() };
        Self { limit: LEAST_CEILING, last_full: Moment::default(), mode }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    /// Takes note of a request, and of whether it found the slots `full`.
    pub(crate) fn on_request(&mut self, full: bool, now: Moment) {
        if matches!(self.mode, Mode::Limiting(_)) && now.since(self.last_full) > QUIET {
            *self =
                Self { limit: (self.limit * 4).clamp(LEAST_CEILING, MOST_SLOTS), ..Self::new() };
        } else if full {
            self.last_full = now;
        }
    }

    /// `in_flight` no longer includes the sample's call.
    pub(crate) fn on_sample(&mut self, sample: &Sample, in_flight: u32, now: Moment) {
        let limit = match &mut self.mode {
            Mode::Watching { bands, next_halving } => {
                if now >= *next_halving {
                    *next_halving = now + CEILING_HALVES_EVERY;
                    self.limit = (self.limit / 2).max(in_flight * 2).max(LEAST_CEILING);
                }
                match bands.add(sample) {
                    // Room for a staircase to show, should one begin here.
                    Finding::Flat => self.limit.max(sample.in_flight * 16),
                    Finding::Unclear => self.limit.max(sample.in_flight * 2),
                    Finding::Congested { base, throughput } => {
                        let limit = target(base, throughput).min(sample.in_flight);
                        self.last_full = now;
                        self.mode = Mode::Limiting(Limiting::new(base, limit, now));
                        limit
                    }
                }
            }
            Mode::Limiting(_) if in_flight >= self.limit => self.limit,
            Mode::Limiting(limiting) => limiting.on_sample(sample, self.limit, self.last_full, now),
        };
        self.limit = limit.min(MOST_SLOTS);
    }
}

fn target(base: f64, throughput: f64) -> u32 {
    ((HEADROOM * base * throughput).round() as u32).max(2)
}

impl Limiting {
    fn new(base: f64, limit: u32, now: Moment) -> Self {
        Self {
            base,
            window: Stats::default(),
            window_start: now,
            unsettled: limit,
            next_dip: now,
            dip: None,
        }
    }

    /// Returns the new limit.
    fn on_sample(&mut self, sample: &Sample, limit: u32, last_full: Moment, now: Moment) -> u32 {
        if self.unsettled > 0 {
            (self.unsettled, self.window_start) = (self.unsettled - 1, now);
            return limit;
        }
        self.window.add(sample, f64::INFINITY);
        let (window, elapsed) = (self.window, now.since(self.window_start).as_secs_f64());
        let sure =
            window.error() < 0.08 * window.latency || elapsed >= (4.0 * window.latency).max(1.0);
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
        let (latency, throughput) = (window.latency, window.throughput());
        if let Some(dip) = self.dip.take() {
            let throughput = throughput.max(dip.throughput);
            self.base = latency;
            if was_full && limit > 1 && latency < STILL_QUEUEING * dip.latency_above {
                self.dip = Some(Dip { latency_above: latency, throughput, ..dip });
                return limit / 2;
            }
            // Dips cost throughput, so they take a small part of the time.
            self.next_dip = now + (now.since(dip.began) * 6).clamp(DIP_EVERY, 3 * DIP_EVERY);
            return target(latency, throughput).min(limit * 4);
        }
        if latency < 0.8 * self.base {
            (self.base, self.next_dip) = (latency, now);
        }
        if !was_full {
            limit
        } else if now >= self.next_dip || latency > 1.5 * HEADROOM * self.base {
            // A smaller pool and a slower one look alike from here; only a dip tells them apart.
            self.dip = Some(Dip { began: now, latency_above: latency, throughput });
            (limit / 2).max(1)
        } else {
            target(self.base, throughput).min(limit * 2)
        }
    }
}
