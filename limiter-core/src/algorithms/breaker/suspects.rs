//! Whose calls fail, and so whether to blame the backend or a few of its callers.

use std::time::Duration;

use super::config::BreakerConfig;
use crate::algorithms::fair::{CallerId, Callers};
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

/// The latest callers to succeed are remembered, up to this many.
pub(crate) const RECENT_SUCCESSES: usize = 6;
/// At most this many callers can be blamed at once.
const FEW: usize = 8;
/// A few callers are blamed only if this part of the failures is theirs.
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
    /// A few callers, who are now cut off. Another has been served since one of them began to fail.
    Callers,
    /// Only a few callers have failed, but nobody has been served since. Those that failed repeatedly
    /// are cut off, and the next calls of the others will tell.
    Undecided,
}

#[derive(Debug, Default)]
pub(super) struct Suspects {
    /// The callers that have failed lately.
    callers: Callers<Suspect>,
    recent_successes: [Option<Success>; RECENT_SUCCESSES],
    /// Counts all failures, to order them with successes.
    failures: u64,
    pub(super) bits: CallerBits,
}

/// Sets of [bits](CallerId::bit), by which most callers can be ruled out without the breaker's lock.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct CallerBits {
    /// The callers that have failed lately, whose successes must be recorded one by one.
    pub(crate) suspects: u64,
    /// The callers that are cut off, which must ask for a permit even while the breaker is closed.
    pub(crate) cut_off: u64,
}

/// A call that was served.
#[derive(Debug, Clone, Copy)]
struct Success {
    caller: CallerId,
    at: Moment,
    failures_before: u64,
}

#[derive(Debug, Default)]
struct Suspect {
    /// The caller's calls and failures since its first failure. Both fade.
    calls: f32,
    failures: f32,
    in_a_row: u32,
    /// The value of [`Suspects::failures`] after its first failure.
    first_failure: u64,
    last_failed: Moment,
    /// Its latest success since it became a suspect.
    served: Option<Success>,
    /// How far the caller is suspected of having opened the breaker. Callers with less blame get the probes.
    blame: u32,
    /// Whether it has made a trial call since the breaker last opened.
    has_tried: bool,
    cut_off: Option<CutOff>,
}

#[derive(Debug, Clone, Copy)]
struct CutOff {
    until: Moment,
    times: u32,
    /// Whether another caller has been served since this one began to fail.
    is_proven: bool,
}

impl Suspect {
    /// Whether it fails so seldom that its successes speak for the backend.
    fn is_clean(&self, config: &BreakerConfig) -> bool {
        let allowed = config.failure_ratio / 2.0 * f64::from(self.calls);
        self.cut_off.is_none() && self.in_a_row < 3 && f64::from(self.failures) <= allowed
    }

    fn is_failing(&self, config: &BreakerConfig) -> bool {
        self.in_a_row >= 3
            || f64::from(self.failures) >= config.failure_ratio * f64::from(self.calls)
    }
}

impl Suspects {
    fn entry(&mut self, caller: CallerId) -> &mut Suspect {
        self.bits.suspects |= caller.bit();
        let weight = |own: &Suspect| own.failures + own.cut_off.map_or(0.0, |_| 1e6);
        self.callers.entry(caller, weight)
    }

    /// Takes note that `caller` was served, without counting the call. A suspect keeps its own note, so
    /// that it cannot push out those of the others.
    pub(super) fn note_success(&mut self, caller: CallerId, at: Moment) {
        let success = Some(Success { caller, at, failures_before: self.failures });
        if let Some(own) = self.callers.get_mut(caller) {
            own.served = success;
            return;
        }
        let age = |known: &&mut Option<Success>| match known {
            Some(known) if known.caller == caller => None,
            known => Some(known.map(|known| (known.at, known.failures_before))),
        };
        self.recent_successes
            .iter_mut()
            .min_by_key(age)
            .into_iter()
            .for_each(|oldest| *oldest = success);
    }

    pub(super) fn count_success(&mut self, caller: CallerId, now: Moment) {
        self.note_success(caller, now);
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
        self.bits = CallerBits::default();
        for (caller, own) in self.callers.iter() {
            self.bits.suspects |= caller.bit();
            self.bits.cut_off |= own.cut_off.map_or(0, |_| caller.bit());
        }
    }

    /// The latest success of a caller that hardly fails, other than `worst`.
    fn latest_clean_success(
        &self,
        worst: CallerId,
        config: &BreakerConfig,
        now: Moment,
    ) -> Option<Success> {
        let is_clean = |success: &Success| {
            success.caller != worst
                && now.since(success.at) < config.window
                && self.callers.get(success.caller).is_none_or(|own| own.is_clean(config))
        };
        let of_suspects = self.callers.iter().filter_map(|(_, own)| own.served);
        let all = self.recent_successes.into_iter().flatten().chain(of_suspects);
        all.filter(is_clean).max_by_key(|success| success.failures_before)
    }

    /// Finds who is at fault, and cuts off or blames the callers that are.
    pub(super) fn judge(&mut self, config: &BreakerConfig, now: Moment) -> Fault {
        let failed = self.callers.iter().filter(|(_, own)| own.failures > 0.0);
        let mut failed: Vec<_> = failed.map(|(caller, own)| (caller, own.failures)).collect();
        failed.sort_unstable_by(|(_, a), (_, b)| b.total_cmp(a));
        let Some(&(worst, most)) = failed.first() else { return Fault::Backend };
        let sum = |callers: &[(CallerId, f32)]| callers.iter().map(|(_, own)| own).sum::<f32>();
        let all = sum(&failed);
        let is_repeated = |failures: f32| failures >= REPEATED.max(all / 32.0);
        let are_many =
            failed.get(FEW).is_some_and(|(_, next)| is_repeated(*next) || !is_repeated(most));
        failed.truncate(FEW);
        let are_few = !are_many && sum(&failed) >= THEIR_PART * all;

        let Some(success) = self.latest_clean_success(worst, config, now).filter(|_| are_few)
        else {
            // Who was being served until the outage has as good a claim to a probe as anyone.
            for (caller, _) in failed {
                let was_served =
                    |own: &Success| own.caller == caller && now.since(own.at) < config.window;
                let was_served = self.recent_successes.iter().flatten().any(was_served);
                self.blame(caller, u32::from(!was_served));
            }
            return Fault::Backend;
        };
        let mut fault = Fault::Undecided;
        for (caller, _) in failed.into_iter().filter(|(_, failures)| is_repeated(*failures)) {
            let own = self.entry(caller);
            if !own.is_failing(config) {
                continue;
            }
            let until = now + config.open_for;
            let cut_off = own.cut_off.get_or_insert(CutOff { until, times: 1, is_proven: false });
            if success.failures_before >= own.first_failure {
                (cut_off.is_proven, own.calls, own.failures) = (true, 0.0, 0.0);
                fault = Fault::Callers;
            }
            self.bits.cut_off |= caller.bit();
        }
        fault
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

    /// Takes note that the breaker opens. That clears those who were cut off without proof.
    pub(super) fn open(&mut self) {
        self.callers.retain(|own| {
            own.has_tried = false;
            own.cut_off.take_if(|cut_off| !cut_off.is_proven);
            true
        });
        self.update_bits();
    }

    /// Lets the caller try again at once, after a trial that has shown nothing.
    pub(super) fn void_trial(&mut self, caller: CallerId, now: Moment) {
        let own = self.entry(caller);
        own.has_tried = false;
        own.cut_off.iter_mut().for_each(|cut_off| cut_off.until = now);
    }

    /// Cuts the caller off again, for as long as `wait` says of the number of times. The backend is at
    /// fault if nobody has been served since the caller began to fail, nor within the window.
    pub(super) fn fail_trial(
        &mut self,
        caller: CallerId,
        wait: impl FnOnce(u32) -> Duration,
        config: &BreakerConfig,
        now: Moment,
    ) -> Fault {
        let success = self.latest_clean_success(caller, config, now);
        let own = self.entry(caller);
        let Some(cut_off) = &mut own.cut_off else { return Fault::Undecided };
        cut_off.times = cut_off.times.saturating_add(1);
        cut_off.until = now + wait(cut_off.times);
        cut_off.is_proven |= success.is_some_and(|seen| seen.failures_before >= own.first_failure);
        match (cut_off.is_proven, success) {
            (true, _) => Fault::Callers,
            (false, Some(_)) => Fault::Undecided,
            (false, None) => Fault::Backend,
        }
    }

    pub(super) fn pass_trial(&mut self, caller: CallerId, now: Moment) {
        *self.entry(caller) = Suspect { calls: 1.0, last_failed: now, ..Suspect::default() };
        self.update_bits();
    }

    /// Forgets the failures, but not who is cut off. It is for a breaker that has just closed.
    pub(super) fn forget_failures(&mut self) {
        self.callers.retain(|own| {
            *own = Suspect { cut_off: own.cut_off, ..Suspect::default() };
            own.cut_off.is_some()
        });
        self.update_bits();
    }
}

#[cfg(test)]
mod tests;
