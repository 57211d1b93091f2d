//! The circuit breaker's state machine.

use std::time::Duration;

use super::config::BreakerConfig;
use super::evidence::{Counts, Streak, Window};
use super::suspects::{CallerBits, Fault, Suspects};
use crate::algorithms::fair::CallerId;
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

/// A breaker that keeps reopening stays open for up to 2^4 times `open_for`.
const MAX_DOUBLINGS: u32 = 4;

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

/// What became of a call. A stream reports twice: when it begins, and when it ends or breaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Report {
    Judged(Outcome),
    /// Its client left when the answer was overdue.
    Abandoned,
    StreamBegan,
    StreamEnded,
    StreamBroke,
}

/// The number of a breaker's latest change of state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(pub(crate) u64);

/// Permission for one call. Its result is void in any other generation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Permit {
    pub(crate) generation: Generation,
    pub(crate) caller: CallerId,
    pub(crate) started: Moment,
    /// Whether the call holds one of the places for probes.
    pub(crate) probing: bool,
    /// Whether the caller is cut off or blamed. The call can then clear that caller, but cannot open the breaker.
    pub(crate) is_trial: bool,
}

impl Permit {
    /// An ordinary permit of a closed breaker.
    #[inline]
    pub(crate) fn new(generation: Generation, caller: CallerId, started: Moment) -> Self {
        Self { generation, caller, started, probing: false, is_trial: false }
    }
}

#[derive(Debug)]
pub(crate) struct Breaker {
    config: BreakerConfig,
    generation: Generation,
    phase: Phase,
    pub(super) window: Window,
    streak: Streak,
    suspects: Suspects,
    /// The least blame of any caller that has asked since it opened. Probes are kept for such callers.
    least_blame: u32,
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
        /// After this, callers with more blame may probe too, as the others have not come.
        kept_until: Moment,
    },
    /// An operator holds it open or closed.
    Forced {
        open: bool,
    },
}

impl Breaker {
    /// A closed breaker. `seed` must differ between replicas, so that they do not probe in step.
    pub(crate) fn new(config: BreakerConfig, seed: u64) -> Self {
        Self {
            config,
            generation: Generation(1),
            phase: Phase::Closed,
            window: Window::default(),
            streak: Streak::default(),
            suspects: Suspects::default(),
            least_blame: u32::MAX,
            openings: 0,
            jitter: fastrand::Rng::with_seed(seed),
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
        if config != Some(old) {
            self.suspects = Suspects::default();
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
            (Some(open), _) => {
                self.suspects = Suspects::default();
                self.enter(Phase::Forced { open });
            }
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

    /// The number of callers that are cut off.
    pub(crate) fn cut_off(&self) -> usize {
        self.suspects.cut_off_count()
    }

    /// The callers that must not bypass [`Self::admit`] or [`Self::record`].
    pub(crate) fn watched_callers(&self) -> CallerBits {
        self.suspects.bits
    }

    /// Starts to probe if its time open is up.
    pub(crate) fn advance(&mut self, now: Moment) {
        if matches!(self.phase, Phase::Open { until } if now >= until) {
            let kept_until = now + self.config.open_for;
            self.enter(Phase::HalfOpen { running: 0, passed: 0, kept_until });
        }
    }

    /// Whether a call for `caller` would pass; if not, the time until one might.
    pub(crate) fn check(&mut self, caller: CallerId, now: Moment) -> Result<(), Duration> {
        self.advance(now);
        let blame = self.suspects.blame_of(caller);
        self.least_blame = self.least_blame.min(blame);
        match self.phase {
            Phase::Closed => match self.suspects.cut_off_until(caller) {
                Some(until) if now < until => Err(until.since(now)),
                _ => Ok(()),
            },
            Phase::Open { until } => Err(until.since(now)),
            Phase::HalfOpen { running, passed, kept_until } => {
                let passes = match blame > self.least_blame && now < kept_until {
                    true => passed > 0 && self.suspects.may_try(caller),
                    false => running + passed < self.config.probes,
                };
                if passes { Ok(()) } else { Err(Refusal::SOON) }
            }
            Phase::Forced { open: true } => Err(self.config.open_for),
            Phase::Forced { open: false } => Ok(()),
        }
    }

    /// Gives a permit, or the time until one may be given. Every permit must come back
    /// through [`Self::record`], or a probe is lost.
    pub(crate) fn admit(&mut self, caller: CallerId, now: Moment) -> Result<Permit, Duration> {
        self.check(caller, now)?;
        let mut permit = Permit::new(self.generation, caller, now);
        if let Phase::HalfOpen { running, kept_until, .. } = &mut self.phase {
            let is_least_blamed = self.suspects.blame_of(caller) <= self.least_blame;
            if is_least_blamed {
                *kept_until = now + self.config.open_for;
            }
            permit.probing = is_least_blamed || now >= *kept_until;
            (*running, permit.is_trial) = (*running + u64::from(permit.probing), !permit.probing);
        } else {
            permit.is_trial = self.suspects.cut_off_until(caller).is_some();
        }
        if permit.is_trial {
            self.suspects.begin_trial(caller, now);
        }
        Ok(permit)
    }

    /// Frees a probe's place for another call. Its result still counts.
    pub(crate) fn release_probe(&mut self, permit: &mut Permit) {
        if let Phase::HalfOpen { running, .. } = &mut self.phase
            && std::mem::take(&mut permit.probing)
            && permit.generation == self.generation
        {
            *running = running.saturating_sub(1);
        }
    }

    pub(crate) fn record(&mut self, mut permit: Permit, report: Report, now: Moment) {
        if permit.generation != self.generation {
            return;
        }
        self.release_probe(&mut permit);
        let opens = match self.phase {
            _ if report == Report::Judged(Outcome::Ignore) => {
                if permit.is_trial {
                    self.suspects.void_trial(permit.caller, now);
                }
                false
            }
            Phase::Open { .. } | Phase::Forced { .. } => false,
            Phase::HalfOpen { .. } => self.record_probe(permit, report, now),
            Phase::Closed if self.suspects.cut_off_until(permit.caller).is_some() => {
                self.record_cut_off(permit, report, now)
            }
            Phase::Closed => self.record_closed(permit, report, now),
        };
        if opens {
            self.openings = self.openings.saturating_add(1);
            let until = now + wait(&self.config, &mut self.jitter, self.openings);
            self.enter(Phase::Open { until });
        }
    }

    /// Returns whether the breaker opens again.
    fn record_probe(&mut self, permit: Permit, report: Report, now: Moment) -> bool {
        let Phase::HalfOpen { passed, .. } = &mut self.phase else { return false };
        if let Report::Judged(Outcome::Failure) | Report::Abandoned = report {
            self.suspects.blame(permit.caller, self.openings.saturating_add(1));
            if report == Report::Abandoned && !permit.is_trial {
                // The next to ask says who else there is.
                self.least_blame = u32::MAX;
            }
            return report != Report::Abandoned && !permit.is_trial;
        }
        if permit.is_trial {
            self.suspects.pass_trial(permit.caller, now);
        }
        self.suspects.note_success(permit.caller, now);
        *passed += 1;
        if *passed >= self.config.probes {
            self.enter(Phase::Closed);
        }
        false
    }

    /// Only the trials of a caller that is cut off count. Returns whether the breaker opens.
    fn record_cut_off(&mut self, permit: Permit, report: Report, now: Moment) -> bool {
        match report {
            _ if !permit.is_trial => false,
            Report::Judged(Outcome::Success) | Report::StreamBegan | Report::StreamEnded => {
                self.suspects.pass_trial(permit.caller, now);
                false
            }
            _ => {
                let wait = |times| wait(&self.config, &mut self.jitter, times);
                self.suspects.fail_trial(permit.caller, wait, &self.config, now) == Fault::Backend
            }
        }
    }

    /// Returns whether the breaker opens.
    fn record_closed(&mut self, permit: Permit, report: Report, now: Moment) -> bool {
        let (Permit { caller, started, .. }, window) = (permit, self.config.window);
        if let slices @ 1.. = self.window.slide(now, window) {
            self.suspects.fade(slices, window, now);
        }
        match report {
            Report::Judged(Outcome::Failure) | Report::StreamBroke => {
                // A stream was counted among the calls when it began.
                let calls = u64::from(report != Report::StreamBroke);
                self.window.count(Counts { calls, failures: 1 });
                self.suspects.count_failure(caller, calls, now);
                self.streak.count(true, started, window, now);
                self.streak.has_broken_stream |= report == Report::StreamBroke;
            }
            // Clients leave healthy backends too, so this counts only while nobody gets an answer.
            Report::Abandoned => {
                self.streak.count(false, started, window, now);
                if self.streak.unanswered > 1 {
                    self.suspects.count_failure(caller, 1, now);
                }
            }
            Report::StreamEnded => self.streak = Streak::default(),
            Report::StreamBegan | Report::Judged(_) => {
                self.window.count(Counts { calls: 1, failures: 0 });
                self.suspects.count_success(caller, now);
                if report != Report::StreamBegan || !self.streak.has_broken_stream {
                    self.streak = Streak::default();
                }
            }
        }
        if !self.window.is_outage(&self.config) && !self.streak.is_outage(&self.config) {
            return false;
        }
        let fault = self.suspects.judge(&self.config, now);
        if fault == Fault::Callers {
            self.window.clear();
            self.streak = Streak::default();
        }
        fault == Fault::Backend
    }

    /// Until when successes cannot open the breaker, and so may be summed elsewhere and handed to
    /// [`Self::add_successes`]. A success can open it only by being the call that reaches `min_calls`.
    pub(crate) fn successes_are_harmless_until(&self) -> Option<Moment> {
        let harmless =
            !self.window.total().is_too_many(&self.config) && !self.streak.has_broken_stream;
        (harmless && self.state() == BreakerState::Closed).then_some(self.window.slice_end)
    }

    /// Counts `calls` that have succeeded, and the latest of their `callers`.
    pub(crate) fn add_successes(&mut self, calls: u64, callers: impl Iterator<Item = CallerId>) {
        if calls > 0 {
            self.window.count(Counts { calls, failures: 0 });
            self.streak = Streak::default();
            callers.for_each(|caller| self.suspects.note_success(caller, self.window.slice_end));
        }
    }

    fn enter(&mut self, phase: Phase) {
        match phase {
            Phase::Closed => {
                self.openings = 0;
                self.suspects.forget_failures();
            }
            Phase::Open { .. } => {
                self.least_blame = u32::MAX;
                self.suspects.open();
            }
            Phase::HalfOpen { .. } | Phase::Forced { .. } => {}
        }
        self.phase = phase;
        self.generation.0 += 1;
        (self.window, self.streak) = Default::default();
    }
}

/// How long to refuse for the `times`th time in a row. One failed probe may be bad luck; from the
/// second, the wait doubles, less up to a quarter.
fn wait(config: &BreakerConfig, jitter: &mut fastrand::Rng, times: u32) -> Duration {
    match times.saturating_sub(2).min(MAX_DOUBLINGS) {
        0 => config.open_for,
        doublings => (config.open_for * (1 << doublings)).mul_f64(1.0 - jitter.f64() / 4.0),
    }
}
