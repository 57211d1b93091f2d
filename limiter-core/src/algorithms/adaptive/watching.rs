//! The limit of a backend that has shown no queue.
//!
//! Calls that have been let in cannot be taken back, so the limit stays near what the backend has
//! been seen to do at once. But a slow backend shows nothing for seconds, and a burst should not
//! wait for that. A burst is told from an overload by its arrivals: they come together, and they stop.

use std::time::Duration;

use super::congestion::{Bands, Finding, MAX_LOST, Sample};
use crate::values::time::Moment;

/// The calls that a backend may have in flight while nothing is known of it.
pub(super) const MIN_LIMIT: u32 = 16;
/// The limit, as a multiple of what the backend has done at once. One that has just slowed gets half.
const ROOM: f64 = 4.0;
const HALVES_EVERY: Duration = Duration::from_secs(10);
/// The most requests that wait for a verdict, and the most that are let in without one.
pub(crate) const MAX_BURST: u32 = 16_384;
/// The burst that is let in whatever the backend has done at once.
const FIRST_BURST: u32 = 1_024;
/// The largest burst, as a multiple of what the backend has done at once.
const BURST_ROOM: u32 = 16;
/// Requests that arrive within this time have come together.
const TOGETHER: Duration = Duration::from_millis(10);
/// A burst has stopped when the arrivals in this time fall to a quarter of their peak.
const SPAN: Duration = Duration::from_millis(200);
/// A lower peak than this can fall so far by chance.
const MIN_PEAK: u32 = 40;
/// When no call has ended for this long, the calls may be long by design, so the limit doubles.
const SILENCE: Duration = Duration::from_secs(6);
/// The least limit after such a silence.
const SILENT_LIMIT: u32 = 256;

#[derive(Debug)]
pub(super) struct Watching {
    bands: Bands,
    /// The most that the backend has lately done at once.
    parallelism: u32,
    /// Whether the latest calls were slower than those with fewer in flight.
    is_climbing: bool,
    together: Arrivals,
    span: Arrivals,
    /// The most arrivals in a span since requests began to wait.
    peak: u32,
    silent_since: Moment,
    halved: Moment,
}

#[derive(Debug, Clone, Copy)]
struct Arrivals {
    since: Moment,
    count: u32,
}

/// The limit that a finding justifies.
pub(super) fn room_for(finding: &Finding) -> u32 {
    if finding.lost > MAX_LOST {
        return 0;
    }
    let room = if finding.has_slowed { ROOM / 2.0 } else { ROOM };
    // A finding that is too weak for a dip still raises the limit, until a clearer one comes.
    (room * finding.parallelism()).max(1.25 * finding.top.in_flight) as u32
}

impl Watching {
    pub(super) fn new(bands: Bands, now: Moment) -> Self {
        let none = Arrivals { since: now, count: 0 };
        Self {
            bands,
            parallelism: 0,
            is_climbing: false,
            together: none,
            span: none,
            peak: 0,
            silent_since: now,
            halved: now,
        }
    }

    /// The calls in flight up to which a burst is let in.
    fn burst_limit(&self) -> u32 {
        let proven = self.parallelism.saturating_mul(BURST_ROOM);
        if self.is_climbing { 0 } else { proven.clamp(FIRST_BURST, MAX_BURST) }
    }

    /// Returns the least limit, which keeps ahead of requests that come together.
    pub(super) fn on_arrival(&mut self, now: Moment) -> u32 {
        if now.since(self.together.since) >= TOGETHER {
            self.together = Arrivals { since: now, count: 0 };
        }
        self.together.count = self.together.count.saturating_add(1);
        self.span.count = self.span.count.saturating_add(1);
        self.together.count.saturating_mul(2).min(self.burst_limit())
    }

    /// Raises `limit` for a burst that has stopped or for calls that are long, and lowers it while unused.
    pub(super) fn on_time(
        &mut self,
        mut limit: u32,
        in_flight: u32,
        waiting: u32,
        now: Moment,
    ) -> u32 {
        if in_flight == 0 {
            (self.silent_since, self.is_climbing) = (now, false);
        }
        let elapsed = now.since(self.span.since);
        if elapsed >= SPAN {
            let count = (f64::from(self.span.count) * SPAN.div_duration_f64(elapsed)) as u32;
            self.peak = if waiting == 0 { 0 } else { self.peak.max(self.span.count) };
            self.span = Arrivals { since: now, count: 0 };
            if self.peak >= MIN_PEAK && count < self.peak / 4 {
                limit = limit.max((in_flight + waiting).min(self.burst_limit()));
            }
        }
        if waiting > 0 && now.since(self.silent_since) >= SILENCE {
            self.silent_since = now;
            limit = limit.max((limit * 2).clamp(SILENT_LIMIT, MAX_BURST));
        }
        let halvings = now.since(self.halved).div_duration_f64(HALVES_EVERY) as u32;
        if waiting == 0 && halvings > 0 {
            (self.halved, self.parallelism) = (now, self.parallelism.unbounded_shr(halvings));
            let needed = in_flight.saturating_mul(3).max(MIN_LIMIT);
            limit = limit.unbounded_shr(halvings).max(needed.min(limit));
        }
        limit
    }

    pub(super) fn on_sample(&mut self, sample: &Sample, now: Moment) -> Option<Finding> {
        self.silent_since = now;
        let finding = self.bands.add(sample)?;
        self.parallelism = self.parallelism.max(finding.parallelism() as u32);
        self.is_climbing = finding.height() > 1.5;
        Some(finding)
    }
}
