//! Whose calls fail, and so whether to blame the backend or a few of its callers.

use std::time::Duration;

use super::config::BreakerConfig;
use crate::algorithms::fair::{CallerId, Callers};
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

/// The latest callers to succeed are remembered in this many places, by their ids.
pub(crate) const WITNESSES: usize = 6;
/// At most this many callers can be blamed at once,
const FEW: usize = 8;
/// and only if this part of the failures is theirs.
const THEIR_PART: f32 = 0.75;
/// What is left of a caller's counts after each slice of the window.
const FADE: f32 = 0.8;
/// A caller is cut off only for more than one failure.
const REPEATED: f32 = 1.5;
/// A caller that is cut off and stays away for this many windows is forgotten.
const FORGET_AFTER: u32 = 30;

/// Who is at fault when there are enough failures to open the breaker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Backend,
    /// A few callers, who are now cut off. Another has been served since they began to fail.
    Callers,
    /// Only a few callers have failed, but nobody has been served since. Those that failed repeatedly
    /// are cut off, and the next calls of the others will tell.
    Undecided,
}

#[derive(Debug, Default)]
pub(super) struct Suspects {
    /// The callers that have failed lately.
    callers: Callers<Suspect>,
    witnesses: [Option<Witness>; WITNESSES],
    /// Counts all failures, to order them with successes.
    failures: u64,
    /// The [bits](CallerId::bit) of all `callers`, and of those that are cut off.
    pub(super) suspect_bits: u64,
    pub(super) cut_off_bits: u64,
}

/// A caller that was served.
#[derive(Debug, Clone, Copy)]
struct Witness {
    caller: CallerId,
    at: Moment,
    failures_before: u64,
}

#[derive(Debug, Default)]
struct Suspect {
    /// Since its first failure.
    calls: f32,
    failures: f32,
    in_a_row: u32,
    /// The value of [`Suspects::failures`] after its first failure.
    first_failure: u64,
    last_failed: Moment,
    /// Callers with less of it get the probes.
    blame: u32,
    /// Whether it has made a trial call since the breaker last opened.
    has_tried: bool,
    cut_off: Option<CutOff>,
}

#[derive(Debug, Clone, Copy)]
struct CutOff {
    until: Moment,
    times: u32,
}

impl Suspect {
    fn is_failing(&self, config: &BreakerConfig) -> bool {
        self.in_a_row >= 3
            || f64::from(self.failures) >= config.failure_ratio * f64::from(self.calls)
    }
}

impl Suspects {
    fn entry(&mut self, caller: CallerId) -> &mut Suspect {
        self.suspect_bits |= caller.bit();
        let weight = |own: &Suspect| own.failures + own.cut_off.map_or(0.0, |_| 1e6);
        self.callers.entry(caller, weight)
    }

    /// Takes note that `caller` was served, without counting the call.
    pub(super) fn witness(&mut self, caller: CallerId, at: Moment) {
        let witness = Witness { caller, at, failures_before: self.failures };
        self.witnesses[(caller.0 % WITNESSES as u64) as usize] = Some(witness);
    }

    pub(super) fn count_success(&mut self, caller: CallerId, now: Moment) {
        self.witness(caller, now);
        if let Some(own) = self.callers.get_mut(caller) {
            (own.calls, own.in_a_row) = (own.calls + 1.0, 0);
        }
    }

    /// `calls` is 0 for a call that has been counted as a success before.
    pub(super) fn count_failure(&mut self, caller: CallerId, calls: u64, now: Moment) {
        self.failures += 1;
        let (number, own) = (self.failures, self.entry(caller));
        if own.failures == 0.0 {
            own.first_failure = number;
        }
        (own.calls, own.failures) = (own.calls + calls as f32, own.failures + 1.0);
        (own.in_a_row, own.last_failed) = (own.in_a_row.saturating_add(1), now);
    }

    /// Lets the counts fade over `slices` of the window, and forgets who has stopped failing.
    pub(super) fn fade(&mut self, slices: u64, window: Duration, now: Moment) {
        let left = FADE.powf(slices as f32);
        self.callers.retain(|own| {
            (own.calls, own.failures) = (own.calls * left, own.failures * left);
            own.cut_off.map_or(now.since(own.last_failed) < window, |cut_off| {
                now.since(cut_off.until) < window * FORGET_AFTER
            })
        });
        self.update_bits();
    }

    fn update_bits(&mut self) {
        (self.suspect_bits, self.cut_off_bits) = (0, 0);
        for (caller, own) in self.callers.iter() {
            self.suspect_bits |= caller.bit();
            self.cut_off_bits |= own.cut_off.map_or(0, |_| caller.bit());
        }
    }

    /// Finds who is at fault, and cuts off or blames the callers that are.
    pub(super) fn judge(&mut self, config: &BreakerConfig, now: Moment) -> Fault {
        let all: f32 = self.callers.iter().map(|(_, own)| own.failures).sum();
        let failing =
            self.callers.iter().filter(|(_, own)| own.failures > 0.0 && own.is_failing(config));
        let mut failing: Vec<_> =
            failing.map(|(caller, own)| (caller, own.failures, own.first_failure)).collect();
        failing.sort_unstable_by(|(_, a, _), (_, b, _)| b.total_cmp(a));
        let is_repeated = |failures: f32| failures >= REPEATED.max(all / 32.0);
        let are_many = failing.get(FEW).is_some_and(|(_, failures, _)| is_repeated(*failures));
        failing.truncate(FEW);
        let theirs: f32 = failing.iter().map(|(_, failures, _)| failures).sum();
        if are_many || theirs < THEIR_PART * all || failing.is_empty() {
            return Fault::Backend;
        }

        let recent = self.witnesses.map(|own| own.filter(|own| now.since(own.at) < config.window));
        let is_healthy = |witness: &&Witness| {
            let own = self.callers.get(witness.caller);
            own.is_none_or(|own| own.cut_off.is_none() && !own.is_failing(config))
        };
        let healthy = recent.iter().flatten().filter(is_healthy);
        let Some(latest) = healthy.map(|witness| witness.failures_before).max() else {
            // Who was being served until the outage has as good a claim to a probe as anyone.
            let was_served = |caller| recent.iter().flatten().any(|own| own.caller == caller);
            for &(caller, ..) in failing.iter().filter(|(caller, ..)| !was_served(*caller)) {
                self.blame(caller, 1);
            }
            return Fault::Backend;
        };
        failing.retain(|(_, failures, _)| is_repeated(*failures));
        let is_proven = failing.iter().any(|(.., first_failure)| latest >= *first_failure);
        for (caller, ..) in failing {
            self.cut_off_bits |= caller.bit();
            let own = self.entry(caller);
            own.cut_off.get_or_insert(CutOff { until: now + config.open_for, times: 1 });
            if is_proven {
                (own.calls, own.failures) = (0.0, 0.0);
            }
        }
        if is_proven { Fault::Callers } else { Fault::Undecided }
    }

    pub(super) fn blame(&mut self, caller: CallerId, blame: u32) {
        self.entry(caller).blame = blame;
    }

    pub(super) fn blame_of(&self, caller: CallerId) -> u32 {
        self.callers.get(caller).map_or(0, |own| own.cut_off.map_or(own.blame, |_| u32::MAX))
    }

    /// When a caller that is cut off may make a trial call; `None` if it is not cut off.
    pub(super) fn cut_off_until(&self, caller: CallerId) -> Option<Moment> {
        Some(self.callers.get(caller)?.cut_off?.until)
    }

    pub(super) fn cut_off_count(&self) -> usize {
        self.callers.iter().filter(|(_, own)| own.cut_off.is_some()).count()
    }

    /// Takes note that a trial call begins. If it never ends, a caller that is cut off gets another.
    pub(super) fn begin_trial(&mut self, caller: CallerId, now: Moment) {
        let own = self.entry(caller);
        own.has_tried = true;
        own.cut_off.iter_mut().for_each(|cut_off| cut_off.until = now + Refusal::SOON);
    }

    /// Whether a caller that is kept from the probes may make its one trial call.
    pub(super) fn may_try(&self, caller: CallerId) -> bool {
        self.callers.get(caller).is_some_and(|own| !own.has_tried && own.cut_off.is_none())
    }

    pub(super) fn allow_trials(&mut self) {
        self.callers.retain(|own| {
            own.has_tried = false;
            true
        });
    }

    /// Cuts the caller off again, for as long as `wait` says of the number of times.
    pub(super) fn fail_trial(
        &mut self,
        caller: CallerId,
        wait: impl FnOnce(u32) -> Duration,
        now: Moment,
    ) {
        if let Some(own) = &mut self.entry(caller).cut_off {
            own.times = own.times.saturating_add(1);
            own.until = now + wait(own.times);
        }
    }

    pub(super) fn pass_trial(&mut self, caller: CallerId, now: Moment) {
        *self.entry(caller) = Suspect { calls: 1.0, last_failed: now, ..Suspect::default() };
        self.update_bits();
    }

    /// Forgets the failures, but not who is cut off. It is for a breaker that has just closed.
    pub(super) fn acquit(&mut self) {
        self.callers.retain(|own| {
            *own = Suspect { cut_off: own.cut_off, ..Suspect::default() };
            own.cut_off.is_some()
        });
        self.update_bits();
    }
}
