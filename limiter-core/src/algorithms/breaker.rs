//! The circuit breaker's state machine.

use std::time::Duration;

use crate::values::error::{ConfigError, require, require_span};
use crate::values::refusal::Refusal;
use crate::values::time::{Moment, nanos};

/// The window slides in this many steps.
const SLICES: usize = 10;
/// A breaker that keeps reopening stays open for up to 2^4 times `open_for`.
const MAX_DOUBLINGS: u32 = 4;

/// When a breaker opens and how it closes again.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct BreakerConfig {
    pub(crate) failure_ratio: f64,
    pub(crate) min_calls: u64,
    pub(crate) window: Duration,
    pub(crate) open_for: Duration,
    pub(crate) probes: u64,
    pub(crate) slow_call: Duration,
}

impl BreakerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            failure_ratio: 0.5,
            min_calls: 20,
            window: Duration::from_secs(10),
            open_for: Duration::from_secs(5),
            probes: 3,
            slow_call: Duration::from_secs(30),
        }
    }

    /// The share of failed calls at which it opens. Default 0.5.
    pub fn failure_ratio(self, failure_ratio: f64) -> Self {
        Self { failure_ratio, ..self }
    }

    /// It stays closed with fewer calls than this in the window. Default 20.
    pub fn min_calls(self, min_calls: u64) -> Self {
        Self { min_calls, ..self }
    }

    /// How far back calls count. Default 10 s.
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// How long it refuses everything before it probes. Default 5 s.
    pub fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    /// The trial calls that must all succeed for it to close. Default 3.
    pub fn probes(self, probes: u64) -> Self {
        Self { probes, ..self }
    }

    /// A call with no answer after this long is a failure, though it runs on. Default 30 s.
    pub fn slow_call(self, slow_call: Duration) -> Self {
        Self { slow_call, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let ratio = self.failure_ratio > 0.0 && self.failure_ratio <= 1.0;
        require(ratio, "failure_ratio", "must be above 0 and at most 1; half is 0.5")?;
        require(self.min_calls > 0, "min_calls", "must be at least 1")?;
        require(self.probes > 0, "probes", "must be at least 1")?;
        require_span(self.window, "window")?;
        require_span(self.open_for, "open_for")?;
        require_span(self.slow_call, "slow_call")
    }
}

impl Default for BreakerConfig {
    fn default() -> Self {
        Self::new()
    }
}

/// What a breaker does with calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakerState {
    /// All calls pass.
    Closed,
    /// All calls are refused.
    Open,
    /// A few calls pass as probes.
    HalfOpen,
}

/// What a finished call says about the backend.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The backend is healthy.
    Success,
    /// The backend has failed.
    Failure,
    /// The call says nothing about the backend.
    Ignore,
}

/// The number of a breaker's latest change of state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(pub(crate) u64);

/// Permission for one call. Its result is void in any other generation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Permit {
    pub(crate) generation: Generation,
    /// It holds one of the places for probes.
    pub(crate) probing: bool,
}

#[derive(Debug)]
pub(crate) struct Breaker {
    config: BreakerConfig,

    generation: Generation,
    phase: Phase,
    window: Window,
    /// The openings since it was last closed.
    openings: u32,
    jitter: fastrand::Rng,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Closed,
    Open {
        until: Moment,
    },
    HalfOpen {
        running: u64,
        passed: u64,
    },
    /// An operator holds it open or closed.
    Forced {
        open: bool,
    },
}

impl Breaker {
    /// A closed breaker. `seed` must differ between replicas, so that they do not probe in step.
    pub(crate) fn new(config: BreakerConfig, seed: u64) -> Self {
        let (generation, jitter) = (Generation(1), fastrand::Rng::with_seed(seed));
        Self {
            config,

            generation,
            phase: Phase::Closed,
            window: Window::default(),
            openings: 0,
            jitter,
        }
    }

    /// Puts other settings in force, and restates the phase under them. `None` turns the breaker
    /// off, which closes it unless it is forced.
    pub(crate) fn configure(&mut self, config: Option<BreakerConfig>, now: Moment) {
        let old = self.config;
        self.config = config.unwrap_or(old);
        if self.config.window != old.window {
            self.window = Window::default();
        }
        match self.phase {
            Phase::Forced { .. } => {}
            _ if config.is_none() => self.enter(Phase::Closed),
            Phase::HalfOpen { passed, .. } if passed >= self.config.probes => {
                self.enter(Phase::Closed)
            }
            Phase::Open { until } if self.config != old => {
                self.phase = Phase::Open { until: until.min(now + self.config.open_for) };
            }
            Phase::Closed | Phase::Open { .. } | Phase::HalfOpen { .. } => {}
        }
    }

    /// Holds it open or closed; `None` lets it start afresh, closed.
    pub(crate) fn force(&mut self, open: Option<bool>) {
        match (open, self.phase) {
            (Some(open), _) => self.enter(Phase::Forced { open }),
            (None, Phase::Forced { .. }) => self.enter(Phase::Closed),
            (None, _) => {}
        }
    }

    pub(crate) fn generation(&self) -> Generation {
        self.generation
    }

    pub(crate) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed | Phase::Forced { open: false } => BreakerState::Closed,
            Phase::Open { .. } | Phase::Forced { open: true } => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    /// Whether a call would pass; if not, the time until one might.
    pub(crate) fn check(&mut self, now: Moment) -> Result<(), Duration> {
        match self.phase {
            Phase::Open { until } if now < until => return Err(until.since(now)),
            Phase::Open { .. } => self.enter(Phase::HalfOpen { running: 0, passed: 0 }),
            Phase::HalfOpen { running, passed } if running + passed >= self.config.probes => {
                return Err(Refusal::SOON);
            }
            Phase::Forced { open: true } => return Err(self.config.open_for),
            Phase::HalfOpen { .. } | Phase::Closed | Phase::Forced { open: false } => {}
        }
        Ok(())
    }

    /// Gives a permit, or the time until one may be given. Every permit must come back
    /// through [`Self::record`], or a probe is lost.
    pub(crate) fn admit(&mut self, now: Moment) -> Result<Permit, Duration> {
        self.check(now)?;
        if let Phase::HalfOpen { running, .. } = &mut self.phase {
            *running += 1;
        }
        Ok(Permit { generation: self.generation, probing: self.state() == BreakerState::HalfOpen })
    }

    /// Frees a probe's place for another call. Its result still counts.
    pub(crate) fn step_aside(&mut self, permit: &mut Permit) {
        if let Phase::HalfOpen { running, .. } = &mut self.phase
            && std::mem::take(&mut permit.probing)
            && permit.generation == self.generation
        {
            *running = running.saturating_sub(1);
        }
    }

    pub(crate) fn record(&mut self, mut permit: Permit, outcome: Outcome, now: Moment) {
        if permit.generation != self.generation {
            return;
        }
        self.step_aside(&mut permit);
        let failed = outcome == Outcome::Failure;
        let opens = match &mut self.phase {
            Phase::Open { .. } | Phase::Forced { .. } => false,
            Phase::Closed if outcome == Outcome::Ignore => false,
            Phase::Closed => {
                self.window.slide(now, self.config.window / SLICES as u32);
                self.window.count(Tally { calls: 1, failures: failed.into() });
                let Tally { calls, failures } = self.window.total();
                calls >= self.config.min_calls && self.is_too_many(failures, calls)
            }
            Phase::HalfOpen { passed, .. } => {
                *passed += u64::from(outcome == Outcome::Success);
                if !failed && *passed >= self.config.probes {
                    self.enter(Phase::Closed);
                }
                failed
            }
        };
        if opens {
            let until = now + self.next_wait();
            self.enter(Phase::Open { until });
        }
    }

    /// How long to stay open. One failed probe may be bad luck; from the second, the wait doubles,
    /// less up to a quarter.
    fn next_wait(&mut self) -> Duration {
        self.openings = self.openings.saturating_add(1);
        match self.openings.saturating_sub(2).min(MAX_DOUBLINGS) {
            0 => self.config.open_for,
            doublings => {
                (self.config.open_for * (1 << doublings)).mul_f64(1.0 - self.jitter.f64() / 4.0)
            }
        }
    }

    /// Until when successes cannot open the breaker, and so may be summed elsewhere and handed to
    /// [`Self::add_successes`]. A success can open it only by being the call that reaches `min_calls`.
    pub(crate) fn successes_are_harmless_until(&self) -> Option<Moment> {
        let Tally { calls, failures } = self.window.total();
        let harmless = !self.is_too_many(failures, calls.max(self.config.min_calls));
        (harmless && self.state() == BreakerState::Closed).then_some(self.window.slice_end)
    }

    pub(crate) fn add_successes(&mut self, calls: u64) {
        self.window.count(Tally { calls, failures: 0 });
    }

    fn is_too_many(&self, failures: u64, calls: u64) -> bool {
        failures as f64 / calls as f64 >= self.config.failure_ratio
    }

    fn enter(&mut self, phase: Phase) {
        if let Phase::Closed = phase {
            self.openings = 0;
        }
        self.phase = phase;
        self.generation.0 += 1;
        self.window = Window::default();
    }
}

#[derive(Debug, Default, Clone, Copy)]
struct Tally {
    calls: u64,
    failures: u64,
}

impl Tally {
    fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, failures: self.failures + other.failures }
    }
}

#[derive(Debug, Default)]
struct Window {
    /// Newest first.
    slices: [Tally; SLICES],
    slice_end: Moment,
}

impl Window {
    fn slide(&mut self, now: Moment, slice: Duration) {
        if now < self.slice_end {
            return;
        }
        let passed = nanos(now.since(self.slice_end)) / nanos(slice) + 1;
        if passed < SLICES as u64 {
            self.slices.rotate_right(passed as usize);
            self.slices[..passed as usize].fill(Tally::default());
            self.slice_end = self.slice_end + slice * passed as u32;
        } else {
            *self = Self { slice_end: now + slice, ..Self::default() };
        }
    }

    fn count(&mut self, tally: Tally) {
        self.slices[0] = self.slices[0].plus(tally);
    }

    fn total(&self) -> Tally {
        self.slices.into_iter().fold(Tally::default(), Tally::plus)
    }
}

#[cfg(test)]
#[path = "breaker_tests.rs"]
mod tests;
