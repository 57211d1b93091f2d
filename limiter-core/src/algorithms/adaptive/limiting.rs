//! The limit of a backend that queues.
//!
//! It is set above what the backend can do at once: its throughput times its unloaded latency. That
//! latency cannot be seen under load, so every few seconds the limit dips until it can. Measuring it
//! anew, instead of averaging what is seen, is what keeps the limit from creeping up.

use std::time::Duration;

use super::congestion::{Bounds, Finding, Sample, Stats};
use crate::values::time::Moment;

/// The smallest limit, as a multiple of what the backend can do at once. The queue that this leaves
/// keeps it busy.
const HEADROOM: f64 = 1.5;
/// The limit during a dip, as a multiple of what the backend is thought to do at once. It is below 1,
/// so that each dip lowers an estimate that is too high.
const DIP_DEPTH: f64 = 0.85;
/// A dip is raised when it keeps less than this share of the throughput.
const LEAST_KEPT: f64 = 0.8;
/// The least time between dips, unless eight calls take longer.
const DIP_EVERY: Duration = Duration::from_millis(2_500);
/// A dip that keeps this share of the throughput has not emptied the queue.
const STILL_QUEUEING: f64 = 0.9;
/// The first dip has found no queue if its calls take this share of the time that they did before.
const NO_RELIEF: f64 = 0.75;
/// Below this share, the first dip is proof enough. Otherwise the queue must return after it.
const CLEAR_RELIEF: f64 = 0.55;
/// When more than this share of calls give up, their patience bounds the queue.
const FEW_GIVE_UP: f64 = 0.05;
/// A rise of this much in the share of calls that give up marks a queue.
const MORE_GIVE_UP: f64 = 0.15;

#[derive(Debug)]
pub(super) struct Limiting {
    /// The calls that suggested a queue, until the first dip has tested that.
    suspect: Option<Stats>,
    /// When the queue was shown beyond doubt.
    proven: Option<Moment>,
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
    /// Whether calls have given up, which a longer queue would make more of them do.
    times_out: bool,
    /// How far the next dip goes.
    depth: f64,
}

impl Base {
    /// The limit as a multiple of what the backend can do at once. Uneven latency gets more, because it
    /// is harder to measure and its own tail hides a longer queue.
    fn headroom(self) -> f64 {
        HEADROOM + if self.times_out { 0.0 } else { self.calls.variation().min(1.0) }
    }

    fn limit(self, throughput: f64) -> u32 {
        ((self.headroom() * self.calls.latency * throughput).round() as u32).max(3)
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
    /// The most that its limit may be raised to.
    highest: u32,
    /// The calls that began in the dip.
    calls: Stats,
    /// The best throughput since just before the dip.
    throughput: f64,
    /// The relative error of the throughput before the dip.
    error: f64,
}

impl Dip {
    fn new(highest: f64, throughput: f64, error: f64, now: Moment) -> Self {
        Self { began: now, highest: highest as u32, calls: Stats::default(), throughput, error }
    }
}

/// The backend had no queue with this many calls in flight.
#[derive(Debug)]
pub(super) struct Healthy {
    pub(super) in_flight: u32,
    /// The calls that began in the dip.
    pub(super) calls: Stats,
}

impl Limiting {
    /// Begins with a dip, which tests whether the backend queues. Also returns the dip's limit.
    pub(super) fn test(Finding { top, base, .. }: Finding, now: Moment) -> (Self, u32) {
        let base = Base { calls: base, times_out: top.gave_up > FEW_GIVE_UP, depth: DIP_DEPTH };
        // The base may be from before a slowdown, so the dip goes to a third at most.
        let limit =
            (top.throughput() * base.calls.latency).max(top.in_flight / 3.0).round().max(1.0)
                as u32;
        // Calls that gave up were cut short, which overstates the throughput.
        let throughput = top.throughput() * (1.0 - 0.6 * top.gave_up);
        let limiting = Self {
            suspect: Some(top),
            proven: None,
            base,
            window: Stats::default(),
            window_start: now,
            unsettled: limit,
            next_dip: now,
            dip: Some(Dip::new(0.65 * top.in_flight, throughput, base.error(&top), now)),
        };
        (limiting, limit)
    }

    /// The calls that had no queue, as far as is known.
    pub(super) fn unloaded(&self) -> Stats {
        self.base.calls
    }

    /// Whether the first dip is still on.
    pub(super) fn is_testing(&self) -> bool {
        self.suspect.is_some()
    }

    /// When the queue was shown beyond doubt.
    pub(super) fn proven(&self) -> Option<Moment> {
        self.proven
    }

    /// Acts on the calls of a dip before it ends, and returns the new limit.
    fn follow_dip(&mut self, sample: &Sample, limit: u32, now: Moment) -> Result<u32, Healthy> {
        let began_in = |dip: &&mut Dip| sample.started >= dip.began && sample.in_flight <= limit;
        let Some(dip) = self.dip.as_mut().filter(began_in) else { return Ok(limit) };
        dip.calls.add(sample, f64::INFINITY);
        let Dip { calls, throughput, highest, .. } = *dip;
        let Bounds { low, high } = calls.bounds(calls.variation().max(self.base.calls.variation()));
        let needed = if calls.count < 2.0 { 0 } else { (LEAST_KEPT * throughput * low) as u32 };
        let limit = limit.max(needed.min(highest));
        if let Some(suspect) = self.suspect.filter(|_| calls.count >= 4.0) {
            if low >= 0.85 * suspect.latency && calls.gave_up < 0.5 {
                return Err(Healthy { in_flight: suspect.in_flight as u32, calls });
            }
            // The quickest calls finish first, so one round of them proves nothing.
            if calls.count >= f64::from(2 * limit) && high < CLEAR_RELIEF * suspect.latency {
                self.proven.get_or_insert(now);
            }
        }
        Ok(limit)
    }

    /// Takes note of a finished call, and returns the new limit.
    pub(super) fn on_sample(
        &mut self,
        sample: &Sample,
        limit: u32,
        last_full: Moment,
        now: Moment,
    ) -> Result<u32, Healthy> {
        let limit = self.follow_dip(sample, limit, now)?;
        if self.unsettled > 0 {
            (self.unsettled, self.window_start) = (self.unsettled - 1, now);
            return Ok(limit);
        }
        if self.dip.is_some_and(|dip| sample.started <= dip.began) {
            return Ok(limit);
        }
        self.window.add(sample, f64::INFINITY);
        let (window, elapsed) = (self.window, now.since(self.window_start).as_secs_f64());
        let sure = self.base.error(&window) < 0.08 || elapsed >= (4.0 * window.latency).max(1.0);
        if window.count < f64::from(limit.max(12)) || elapsed < 0.05 || !sure {
            return Ok(limit);
        }
        if let Some(suspect) = self.suspect.take()
            && window.latency > NO_RELIEF * suspect.latency
            && window.gave_up > suspect.gave_up - MORE_GIVE_UP
        {
            return Err(Healthy { in_flight: suspect.in_flight as u32, calls: window });
        }
        self.base.times_out |= window.gave_up > FEW_GIVE_UP;
        let next = self.decide(&window, limit, last_full >= self.window_start, now);
        (self.window, self.window_start) = (Stats::default(), now);
        self.unsettled =
            if next.abs_diff(limit) * 5 > limit { next.max(limit.min(next * 2)) } else { 0 };
        Ok(next)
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
        let times_out = window.gave_up > self.base.calls.gave_up + MORE_GIVE_UP;
        let is_queueing = times_out || window.latency >= unloaded * headroom.midpoint(1.0);
        if is_queueing {
            self.proven.get_or_insert(now);
        }
        if !was_full {
            limit
        } else if !is_queueing {
            // With so little queue, the throughput shows the demand and not the capacity.
            target.clamp(limit + limit.div_ceil(4), limit * 2)
        } else if times_out
            || now >= self.next_dip
            || window.latency / doubt > 1.2 * headroom * unloaded
        {
            // A smaller pool and a slower one look alike from here; only a dip tells them apart.
            self.dip = Some(Dip::new(f64::from(limit) / headroom, throughput, error, now));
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
        self.base.calls = *window;
        let is_queueing =
            kept > (STILL_QUEUEING * doubt).min(0.98) || (window.gave_up > 0.4 && limit > 8);
        if was_full && limit > 1 && is_queueing {
            self.dip = Some(Dip { throughput, highest: limit - 1, calls: Stats::default(), ..dip });
            return (limit * 2 + 1) / 3;
        }
        // Dips cost throughput, so they take a small part of the time. One that cost none may
        // have left a queue.
        self.base.depth = if kept > STILL_QUEUEING { 0.7 } else { DIP_DEPTH };
        let pause = if kept > STILL_QUEUEING { DIP_EVERY } else { now.since(dip.began) * 12 };
        let every = DIP_EVERY.max(Duration::from_secs_f64(window.latency * 8.0));
        self.next_dip = now + pause.clamp(every, 3 * every);
        self.base.limit(throughput).min(limit * 4)
    }
}
