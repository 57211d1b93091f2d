//! The limit behind `concurrency = "auto"`.
//!
//! A backend is watched under a limit of a few times what it has done at once, and requests beyond
//! that wait in the gate. When its latency suggests a queue, a dip in the limit tests that. Only if
//! the dip shortens the calls, and the waiters do not drain, are requests shed.

mod congestion;
mod limiting;
mod watching;

use std::time::Duration;

use self::congestion::Bands;
pub(crate) use self::congestion::Sample;
use self::limiting::Limiting;
pub(crate) use self::watching::MAX_BURST;
use self::watching::Watching;
use crate::values::time::Moment;

pub(crate) const MAX_SLOTS: u32 = 1_000_000;
/// After this long with a slot for every request, and four calls' length, the overload is over.
const QUIET: Duration = Duration::from_secs(5);
/// Waiters that drain within this time were a burst, and no overload.
const BURST_DRAINS_IN: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Controller {
    limit: u32,
    last_full: Moment,
    /// Whether requests are waiting in the gate.
    is_backed_up: bool,
    /// When no request was last waiting.
    last_drained: Moment,
    is_shedding: bool,
    mode: Mode,
}

#[derive(Debug)]
enum Mode {
    Watching(Box<Watching>),
    Limiting(Box<Limiting>),
}

impl Controller {
    pub(crate) fn new(now: Moment) -> Self {
        Self::watching(watching::MIN_LIMIT, Bands::default(), now)
    }

    fn watching(limit: u32, bands: Bands, now: Moment) -> Self {
        Self {
            limit: limit.clamp(watching::MIN_LIMIT, MAX_SLOTS),
            last_full: now,
            is_backed_up: false,
            last_drained: now,
            is_shedding: false,
            mode: Mode::Watching(Box::new(Watching::new(bands, now))),
        }
    }

    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    /// Whether the backend is known to be overloaded. Until it is, requests beyond the limit wait.
    pub(crate) fn is_shedding(&self) -> bool {
        self.is_shedding
    }

    /// Takes note of a request that found no free slot.
    pub(crate) fn on_full(&mut self, now: Moment) {
        self.last_full = now;
    }

    /// Takes note of a request that has taken a slot or a place in the queue.
    pub(crate) fn on_arrival(&mut self, now: Moment) {
        if let Mode::Watching(watching) = &mut self.mode {
            self.limit = self.limit.max(watching.on_arrival(now));
        }
    }

    /// Takes note of the passing of time. It is called before slots are given out.
    pub(crate) fn on_time(&mut self, in_flight: u32, waiting: u32, now: Moment) {
        self.is_backed_up = waiting > 0;
        if waiting == 0 {
            self.last_drained = now;
        } else if !self.is_shedding {
            self.last_full = now;
        }
        match &mut self.mode {
            Mode::Watching(watching) => {
                self.limit = watching.on_time(self.limit, in_flight, waiting, now);
            }
            Mode::Limiting(limiting) => {
                let unloaded = limiting.unloaded();
                let quiet = QUIET.max(Duration::from_secs_f64(4.0 * unloaded.latency));
                let is_absorbed =
                    limiting.is_testing() && !self.is_shedding && in_flight <= self.limit / 2;
                if waiting == 0 && (is_absorbed || now.since(self.last_full) > quiet) {
                    *self = Self::watching(self.limit * 2, Bands::of(unloaded, now), now);
                } else if let Some(proven) = limiting.proven() {
                    self.is_shedding |= now.since(proven.max(self.last_drained)) >= BURST_DRAINS_IN;
                }
            }
        }
    }

    /// Takes note of a finished call. `in_flight` no longer includes the sample's call.
    pub(crate) fn on_sample(&mut self, sample: &Sample, in_flight: u32, now: Moment) {
        let limit = match &mut self.mode {
            Mode::Watching(watching) => {
                let finding = watching.on_sample(sample, now);
                match finding {
                    Some(finding) if finding.suggests_queue(self.is_backed_up) => {
                        let (limiting, limit) = Limiting::test(finding, now);
                        (self.mode, self.last_full) = (Mode::Limiting(Box::new(limiting)), now);
                        limit
                    }
                    Some(finding) => self.limit.max(watching::room_for(&finding)),
                    None => self.limit,
                }
            }
            Mode::Limiting(_) if in_flight >= self.limit => self.limit,
            Mode::Limiting(limiting) => {
                match limiting.on_sample(sample, self.limit, self.last_full, now) {
                    Ok(limit) => limit,
                    Err(healthy) => {
                        *self =
                            Self::watching(healthy.in_flight, Bands::of(healthy.calls, now), now);
                        self.limit
                    }
                }
            }
        };
        self.limit = limit.min(MAX_SLOTS);
    }
}
