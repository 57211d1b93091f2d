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

#[cfg(test)]
mod tests {
    use super::*;

    /// A cohort spans 10 ms.
    const MAX_HOLD: Duration = Duration::from_millis(640);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    fn taken_at<const N: usize>(times: [u64; N]) -> (Cohorts, [CohortId; N]) {
        let mut cohorts = Cohorts::new();
        let ids = times.map(|now| cohorts.take(MAX_HOLD, at(now)));
        (cohorts, ids)
    }

    #[test]
    fn holds_are_taken_back_together_when_the_latest_of_their_cohort_reaches_max_hold() {
        let (mut cohorts, _) = taken_at([0, 9, 5, 10]);
        for (now, in_flight, expired, next) in
            [(648, 4, 0, Some(649)), (649, 1, 3, Some(650)), (650, 0, 4, None)]
        {
            cohorts.expire(MAX_HOLD, at(now));
            let found = (cohorts.in_flight, cohorts.expired, cohorts.next_expiry(MAX_HOLD));
            assert_eq!(found, (in_flight, expired, next.map(at)), "at {now}");
        }
    }

    #[test]
    fn a_hold_that_was_taken_back_frees_no_slot_when_it_ends() {
        let (mut cohorts, [first, second, third]) = taken_at([0, 10, 20]);
        cohorts.expire(MAX_HOLD, at(650));
        let fourth = cohorts.take(MAX_HOLD, at(650));
        let found =
            [first, second, fourth, third].map(|id| (cohorts.release(id), cohorts.in_flight));
        assert_eq!(found, [(false, 2), (false, 2), (true, 1), (true, 0)]);
    }

    #[test]
    fn a_cohort_whose_holds_have_all_ended_is_dropped_at_once() {
        let (mut cohorts, [first, second, _]) = taken_at([0, 1, 10]);
        for (id, next) in [(first, 641), (second, 650)] {
            assert!(cohorts.release(id));
            cohorts.expire(MAX_HOLD, at(10));
            assert_eq!((cohorts.next_expiry(MAX_HOLD), cohorts.expired), (Some(at(next)), 0));
        }
    }

    #[test]
    fn steady_traffic_needs_no_more_memory_than_at_first() {
        let mut cohorts = Cohorts::new();
        let capacity = cohorts.cohorts.capacity();
        for now in 0..2_000 {
            cohorts.take(MAX_HOLD, at(now));
            cohorts.expire(MAX_HOLD, at(now));
        }
        assert_eq!((cohorts.cohorts.capacity(), cohorts.in_flight), (capacity, 640));
    }
}
