//! The slots in use, grouped by when they were taken, so that taking them back at `max_hold` needs
//! neither a timer nor memory per request.

use std::collections::VecDeque;
use std::time::Duration;

use crate::values::time::Moment;

/// The cohorts per `max_hold`. A hold may last one cohort's span longer than `max_hold`.
const COHORTS: u32 = 64;

#[derive(Debug, Clone, Copy)]
pub(super) struct CohortId(u64);

#[derive(Debug)]
struct Cohort {
    first: Moment,
    latest: Moment,
    holds: u32,
}

#[derive(Debug)]
pub(super) struct Cohorts {
    /// Oldest first; the first is number `first`.
    cohorts: VecDeque<Cohort>,
    first: u64,
    pub(super) in_flight: u32,
    /// Holds that were taken back.
    pub(super) expired: u64,
}

impl Cohorts {
    pub(super) fn new() -> Self {
        let cohorts = VecDeque::with_capacity(COHORTS as usize + 2);
        Self { cohorts, first: 0, in_flight: 0, expired: 0 }
    }

    pub(super) fn take(&mut self, max_hold: Duration, now: Moment) -> CohortId {
        match self.cohorts.back_mut() {
            Some(open) if now.since(open.first) < max_hold / COHORTS => {
                (open.latest, open.holds) = (open.latest.max(now), open.holds + 1);
            }
            _ => self.cohorts.push_back(Cohort { first: now, latest: now, holds: 1 }),
        }
        self.in_flight += 1;
        CohortId(self.first + self.cohorts.len() as u64 - 1)
    }

    /// False if the hold has been taken back already.
    pub(super) fn release(&mut self, id: CohortId) -> bool {
        let index = id.0.checked_sub(self.first);
        let Some(cohort) = index.and_then(|index| self.cohorts.get_mut(index as usize)) else {
            return false;
        };
        cohort.holds -= 1;
        self.in_flight -= 1;
        true
    }

    pub(super) fn next_expiry(&self, max_hold: Duration) -> Option<Moment> {
        self.cohorts.front().map(|oldest| oldest.latest + max_hold)
    }

    /// Takes back the holds that have reached `max_hold`.
    pub(super) fn expire(&mut self, max_hold: Duration, now: Moment) {
        let over = |cohort: &Cohort| cohort.holds == 0 || now.since(cohort.latest) >= max_hold;
        while self.cohorts.front().is_some_and(over)
            && let Some(cohort) = self.cohorts.pop_front()
        {
            self.first += 1;
            self.in_flight -= cohort.holds;
            self.expired += u64::from(cohort.holds);
        }
    }
}
