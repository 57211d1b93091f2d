//! Who gets one of a backend's slots.
//!
//! No slot is kept idle for a higher priority. Instead, when all are taken, a request that outranks
//! others may wait a moment for the next one.

use std::collections::VecDeque;
use std::time::Duration;

use super::adaptive::Controller;
use super::congestion::Sample;
use crate::values::time::Moment;

/// How long after a low-priority request the normal ones still outrank somebody.
const RECENT: Duration = Duration::from_secs(1);
/// Holds are grouped by start into this many cohorts per `max_hold`, so that expiring them takes
/// neither a timer nor memory per request. One may last a cohort's span longer than `max_hold`.
const COHORTS: u32 = 64;

/// How many calls a backend may have in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Concurrency {
    /// A fixed number of calls.
    Fixed(u32),
    /// As many calls as it serves without a long queue, found from its latency.
    Auto,
}

/// Who is shed first when a backend's slots run out.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Shed first.
    Low,
    /// Shed after low priority.
    #[default]
    Normal,
    /// Shed last.
    High,
}

#[derive(Debug)]
enum Capacity {
    Fixed(u32),
    Auto(Controller),
}

/// One call's hold on a slot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotHold {
    cohort: u64,
    started: Moment,
    in_flight: u32,
}

/// How a hold ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    /// The backend answered.
    Served,
    /// The call timed out, or its client left.
    GaveUp,
    Failed,
    /// The call says nothing about the backend.
    Unused,
}

#[derive(Debug)]
struct Cohort {
    first: Moment,
    latest: Moment,
    holds: u32,
}

#[derive(Debug)]
pub(crate) struct Pool {
    capacity: Capacity,
    max_hold: Duration,
    in_flight: u32,
    /// Oldest first; the first is number `first_cohort`.
    cohorts: VecDeque<Cohort>,
    first_cohort: u64,
    expired: u64,
    low_last_asked: Option<Moment>,
    typical_hold: Option<Duration>,
}

impl Pool {
    pub(crate) fn new(concurrency: Concurrency, max_hold: Duration) -> Self {
        Self {
            capacity: match concurrency {
                Concurrency::Fixed(slots) => Capacity::Fixed(slots),
                Concurrency::Auto => Capacity::Auto(Controller::new()),
            },
            max_hold,
            in_flight: 0,
            cohorts: VecDeque::with_capacity(COHORTS as usize + 2),
            first_cohort: 0,
            expired: 0,
            low_last_asked: None,
            typical_hold: None,
        }
    }

    /// Changes the settings. The holds stay, and so does what `Auto` has learnt.
    pub(crate) fn configure(&mut self, concurrency: Concurrency, max_hold: Duration) {
        self.max_hold = max_hold;
        if !matches!((concurrency, &self.capacity), (Concurrency::Auto, Capacity::Auto(_))) {
            self.capacity = Self::new(concurrency, max_hold).capacity;
        }
    }

    pub(crate) fn limit(&self) -> u32 {
        match &self.capacity {
            Capacity::Fixed(slots) => *slots,
            Capacity::Auto(controller) => controller.limit(),
        }
    }

    pub(crate) fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// Holds that were taken back at `max_hold`.
    pub(crate) fn expired(&self) -> u64 {
        self.expired
    }

    pub(crate) fn has_room(&self) -> bool {
        self.in_flight < self.limit()
    }

    /// Takes note of a request, and says whether there is room for it.
    pub(crate) fn ask(&mut self, priority: Priority, now: Moment) -> bool {
        if priority == Priority::Low {
            self.low_last_asked = Some(now);
        }
        let full = !self.has_room();
        if let Capacity::Auto(controller) = &mut self.capacity {
            controller.on_request(full, now);
        }
        self.has_room()
    }

    /// How long a request may wait for a slot behind `queued` of its own priority.
    pub(crate) fn patience(
        &self,
        priority: Priority,
        queued: usize,
        now: Moment,
    ) -> Option<Duration> {
        let outranks = self.low_last_asked.is_some_and(|last| now.since(last) < RECENT);
        let (calls, longest, places) = match priority {
            Priority::High => (6, Duration::from_secs(1), self.limit().saturating_mul(2).max(16)),
            Priority::Normal if outranks => (1, Duration::from_millis(250), self.limit()),
            Priority::Normal | Priority::Low => return None,
        };
        let wait = self.typical_hold.map_or(longest, |typical| typical * calls);
        (queued < places as usize).then(|| wait.clamp(Duration::from_millis(5), longest))
    }

    /// Takes a slot. The caller has checked [`Self::has_room`].
    pub(crate) fn take(&mut self, now: Moment) -> SlotHold {
        match self.cohorts.back_mut() {
            Some(open) if now.since(open.first) < self.max_hold / COHORTS => {
                (open.latest, open.holds) = (open.latest.max(now), open.holds + 1);
            }
            _ => self.cohorts.push_back(Cohort { first: now, latest: now, holds: 1 }),
        }
        self.in_flight += 1;
        let cohort = self.first_cohort + self.cohorts.len() as u64 - 1;
        SlotHold { cohort, started: now, in_flight: self.in_flight }
    }

    pub(crate) fn release(&mut self, hold: SlotHold, ending: Ending, now: Moment) {
        let index = hold.cohort.checked_sub(self.first_cohort);
        // An expired hold has been taken back already.
        let Some(cohort) = index.and_then(|index| self.cohorts.get_mut(index as usize)) else {
            return;
        };
        cohort.holds -= 1;
        self.in_flight -= 1;
        let SlotHold { started, in_flight, .. } = hold;
        let latency = now.since(started);
        // Quick failures would make the backend look fast.
        if ending == Ending::Unused
            || (ending == Ending::Failed && Some(latency) < self.typical_hold)
        {
            return;
        }
        self.typical_hold =
            Some(self.typical_hold.map_or(latency, |typical| (typical * 31 + latency) / 32));
        if let Capacity::Auto(controller) = &mut self.capacity {
            let sample = Sample { in_flight, started, latency, gave_up: ending == Ending::GaveUp };
            controller.on_sample(&sample, self.in_flight, now);
        }
    }

    pub(crate) fn next_expiry(&self) -> Option<Moment> {
        self.cohorts.front().map(|oldest| oldest.latest + self.max_hold)
    }

    /// Takes back the holds that have reached `max_hold`.
    pub(crate) fn expire(&mut self, now: Moment) {
        let over =
            |cohort: &mut Cohort| cohort.holds == 0 || now.since(cohort.latest) >= self.max_hold;
        while let Some(cohort) = self.cohorts.pop_front_if(over) {
            self.first_cohort += 1;
            self.in_flight -= cohort.holds;
            self.expired += u64::from(cohort.holds);
        }
    }
}
