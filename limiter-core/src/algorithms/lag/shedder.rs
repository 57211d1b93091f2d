//! Decides on each request while a runtime is overloaded.
//!
//! Requests pass until the lag reaches an *allowance*. The rest of the round is then refused, which is
//! quick, so the next beat comes soon and requests pass again. Handlers that wait may compute later, when
//! refusing is too late. So those are also *paced*, to about the rate at which they were finished.

use std::time::Duration;

use super::onset::{ON_TIME, deep_round};
use crate::algorithms::slots::Priority;
use crate::values::time::Moment;

/// The allowance of the lowest rank that is being served. A request waits for about two rounds.
const LEAST_ALLOWANCE: Duration = Duration::from_millis(6);
/// The further allowance of a rank above one that is being served.
const FOR_RANK: Duration = Duration::from_millis(40);
/// The further allowance of high priority.
const FOR_HIGH: Duration = Duration::from_millis(100);
/// The queue that built up before the shedding began is not of high priority's making. So for this long,
/// high priority is allowed this much.
const ONSET: Duration = Duration::from_secs(1);
/// A rank counts as being served for this long after one of its requests passed.
const SERVED_FOR: Duration = Duration::from_millis(300);
/// After a request is shed for lack of time, all lower ranks are refused for this long.
const YIELD_FOR: Duration = Duration::from_millis(100);
/// The allowance grows while the runtime idles, and falls back in about this time while lag sheds.
const FALLS_IN: Duration = Duration::from_millis(100);
/// Shedding ends when the allowance is a deep round, and nothing has been shed for this long.
const QUIET: Duration = Duration::from_millis(250);
/// The cost of a request is averaged over about this long.
const COST_MEMORY: Duration = Duration::from_secs(1);
const MAX_COST: Duration = Duration::from_millis(250);
/// Work is admitted this much faster than it was done, so that a rise in capacity is found.
const HEADROOM: f32 = 1.1;

/// Work is paced only while this many times the capacity is offered. Below that, pacing would refuse
/// bursts that the runtime can take.
const PACED_FROM: f32 = 1.3;

/// The refusal of a request for lag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shed {
    pub(crate) is_over_share: bool,
}

/// When the requests of one rank last passed, and were last shed for lack of time.
#[derive(Debug, Default, Clone, Copy)]
struct RankHistory {
    passed: Option<Moment>,
    shed: Option<Moment>,
}

#[derive(Debug)]
pub(super) struct Shedder {
    began: Moment,
    /// What the allowance for lag has above [`LEAST_ALLOWANCE`].
    slack: Duration,
    /// The requests, shed or not, of this round and of about [`QUIET`] before it.
    offered_now: f32,
    offered: f32,
    /// From the lowest rank: each priority has its heavy callers, and then the others.
    ranks: [RankHistory; 6],
    last_shed: Moment,
    last_shed_for_lag: Moment,
    /// When a rank that was being served last had to yield. The idle time after that is no spare capacity.
    last_yielded: Option<Moment>,
    /// The longest silence of late, which a request of a lower rank may cause again.
    longest_request: Duration,
    /// When the work that has been admitted should be done.
    busy_until: Moment,
    /// The time at work and the requests admitted in it, both fading.
    work: Duration,
    admitted: f32,
    /// Those of them whose handlers have waited.
    waited: f32,
}

impl Shedder {
    /// `cost` is a first estimate of the runtime's time for each request.
    pub(super) fn new(cost: Duration, now: Moment) -> Self {
        let work = COST_MEMORY / 8;
        Self {
            began: now,
            slack: Duration::ZERO,
            offered_now: 0.0,
            offered: 0.0,
            waited: 0.0,
            ranks: Default::default(),
            last_shed: now,
            last_shed_for_lag: now,
            last_yielded: None,
            longest_request: cost,
            busy_until: now,
            work,
            admitted: work.div_duration_f32(cost.max(Duration::from_micros(1))),
        }
    }

    pub(super) fn cost(&self) -> Duration {
        self.work.div_f32(self.admitted.max(0.5)).min(MAX_COST)
    }

    fn is_paced(&self) -> bool {
        let load = (self.offered + self.offered_now) * self.cost().div_duration_f32(QUIET);
        self.waited > self.admitted / 4.0 && load > PACED_FROM
    }

    pub(super) fn admit(
        &mut self,
        priority: Priority,
        is_heavy: bool,
        lag: Duration,
        now: Moment,
    ) -> Result<(), Shed> {
        let rank = 2 * priority as usize + usize::from(!is_heavy);
        let within = |at: Option<Moment>, span| at.is_some_and(|at| now.since(at) < span);
        let outranks = self.ranks[..rank].iter().any(|lower| within(lower.passed, SERVED_FOR));
        let yields = self.ranks[rank + 1..].iter().any(|higher| within(higher.shed, YIELD_FOR));
        let mut allowance = LEAST_ALLOWANCE;
        if priority == Priority::High {
            allowance += if now < self.began + ONSET { ONSET } else { FOR_HIGH };
        }
        if outranks {
            allowance += FOR_RANK + 4 * self.longest_request;
        }
        self.offered_now += 1.0;
        if !self.is_paced() {
            self.busy_until = now;
        }
        let is_lagging = lag > allowance + self.slack;
        if is_lagging {
            self.last_shed_for_lag = now;
        }
        // More slack would let in a burst after each lag, and that would bring the next.
        let is_ahead = self.busy_until.since(now) > allowance + self.slack.min(self.cost());
        let is_late = is_lagging || is_ahead;
        if is_late || yields {
            if is_late {
                self.ranks[rank].shed = Some(now);
            }
            if yields && (now < self.began + ONSET || within(self.ranks[rank].passed, SERVED_FOR)) {
                self.last_yielded = Some(now);
            }
            self.last_shed = now;
            let light = &self.ranks[rank | 1];
            let has_company = within(light.passed.max(light.shed), Duration::from_secs(1));
            return Err(Shed { is_over_share: is_heavy && has_company });
        }
        self.busy_until = self.busy_until.max(now) + self.cost().div_f32(HEADROOM);
        (self.ranks[rank].passed, self.admitted) = (Some(now), self.admitted + 1.0);
        Ok(())
    }

    pub(super) fn count_waited(&mut self, now: Moment) {
        self.waited += 1.0;
        // At first the work is that of handlers which were admitted before the shedding began.
        if now < self.began + 2 * ONSET {
            self.admitted = self.admitted.max(self.waited);
        }
    }

    /// Returns whether the overload is over.
    pub(super) fn end_round(&mut self, round: Duration, silence: Duration, now: Moment) -> bool {
        let cost = self.cost();
        // A silence of many requests' length is a pause, and not their cost.
        let spent = if silence > deep_round(cost) { round.saturating_sub(silence) } else { round };
        if round > ON_TIME {
            self.work += spent;
        } else if self.last_yielded.is_none_or(|at| now.since(at) >= YIELD_FOR) {
            // Slower requests come in coarser steps, and need more slack to keep the runtime busy.
            let gain = (round / 2).max(cost / 16);
            self.slack = (self.slack + gain).min(deep_round(cost));
        }
        if now.since(self.last_shed_for_lag) < round {
            self.slack = self.slack.mul_f32((-round.div_duration_f32(FALLS_IN)).exp());
        }
        let left = (-spent.div_duration_f32(COST_MEMORY)).exp();
        (self.work, self.admitted) = (self.work.mul_f32(left), self.admitted * left);
        self.waited *= left;
        self.longest_request =
            self.longest_request.mul_f32(left).max(silence.min(deep_round(cost)));
        self.offered = self.offered * (-round.div_duration_f32(QUIET)).exp()
            + std::mem::take(&mut self.offered_now);

        self.slack >= deep_round(cost) && now.since(self.last_shed) >= QUIET
    }
}

#[cfg(test)]
mod tests;
