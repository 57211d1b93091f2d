//! The slots of one backend, and the requests that wait for them.

use std::cmp::Reverse;
use std::time::Duration;

use super::cohorts::{CohortId, Cohorts};
use super::holders::{Holders, Rival, Standing};
use super::settings::{Concurrency, PoolSettings, Priority, QueueSize};
use crate::algorithms::adaptive::{Controller, MAX_BURST, Sample};
use crate::algorithms::fair::{CallerId, FairQueue, Place, moving_mean};
use crate::values::time::Moment;

/// How long after a low-priority request the normal ones still outrank somebody.
const RECENT: Duration = Duration::from_secs(1);
/// The waiters, from the first, among which one that may borrow a slot is looked for.
const BORROWERS_TRIED: usize = 64;
/// How often a waiter looks for what only time brings: a warmer pool, or a caller that has stalled.
const RECHECK: Duration = Duration::from_millis(100);
/// The queue of `Auto` until it knows that the backend is overloaded.
const UNDECIDED: QueueSize =
    QueueSize { places: MAX_BURST as usize, max_wait: Duration::from_secs(30) };
/// The slots from which `Auto` counts a warm-up while it has no verdict, if its own limit is lower.
const UNDECIDED_WARM_SLOTS: u32 = 256;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotRequest {
    pub(crate) priority: Priority,
    pub(crate) caller: CallerId,
}

/// One call's hold on a slot.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotHold {
    cohort: CohortId,
    caller: CallerId,
    asked: Moment,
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

/// The order of the waiters of one priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    LightCallers,
    Others,
    /// Those that wait only because they outrank low priority. They go newest first: when they cannot
    /// all be served, those that are wait least.
    Brief,
    /// Those that wait until `Auto` has a verdict, and are below their share. They too go newest first.
    UndecidedBelowShare,
    /// The others that wait for the verdict.
    Undecided,
}

/// The order of the waiters: the highest priority first, and within it by group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlotClass {
    priority: Reverse<Priority>,
    group: Group,
}

impl SlotClass {
    /// The class that is served last of those with this `priority`.
    fn last_of(priority: Priority) -> Self {
        Self { priority: Reverse(priority), group: Group::Undecided }
    }

    fn priority(self) -> Priority {
        self.priority.0
    }

    fn awaits_verdict(self) -> bool {
        matches!(self.group, Group::UndecidedBelowShare | Group::Undecided)
    }
}

pub(crate) type SlotPlace = Place<SlotClass>;

/// What a request can have.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Prospect {
    Slot,
    Wait(Wait),
}

/// A place in the queue that is on offer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Wait {
    pub(crate) place: SlotPlace,
    pub(crate) max_wait: Duration,
    /// The waiter that must make room.
    displaces: Option<SlotPlace>,
    cost: Duration,
}

impl Wait {
    /// Whether the waiter that must make room has the same priority, and so goes for its share.
    pub(crate) fn displaces_an_equal(&self) -> bool {
        self.displaces.is_some_and(|other| other.class.priority == self.place.class.priority)
    }
}

/// A request can have neither a slot nor a place in the queue.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Full {
    pub(crate) is_over_share: bool,
}

#[derive(Debug)]
enum Capacity {
    Fixed(u32),
    Auto(Controller),
}

/// The slots of one backend, and their queue. `W` is what tells a waiter that it has a slot.
#[derive(Debug)]
pub(crate) struct Pool<W> {
    settings: PoolSettings,
    capacity: Capacity,
    /// When the latest warm-up began.
    cold_at: Moment,
    cohorts: Cohorts,
    holders: Holders,
    /// The waiters, each with the time when it began to wait.
    waiters: FairQueue<SlotClass, (W, Moment)>,
    /// The waiters of each priority.
    waiting: [usize; 3],
    /// Whether any of them may be waiting for a verdict.
    awaits_verdict: bool,
    low_last_asked: Option<Moment>,
    typical_hold: Option<Duration>,
}

impl<W> Pool<W> {
    /// A pool without a limit.
    pub(crate) fn new(now: Moment) -> Self {
        Self {
            settings: PoolSettings::UNLIMITED,
            capacity: Capacity::Fixed(u32::MAX),
            cold_at: now,
            cohorts: Cohorts::new(),
            holders: Holders::default(),
            waiters: FairQueue::default(),
            waiting: [0; 3],
            awaits_verdict: false,
            low_last_asked: None,
            typical_hold: None,
        }
    }

    /// Changes the settings. The holds and the waiters stay, and so does what `Auto` has learnt.
    pub(crate) fn configure(&mut self, settings: PoolSettings, now: Moment) {
        self.settings = settings;
        match (settings.concurrency, &self.capacity) {
            (Concurrency::Auto, Capacity::Auto(_)) => {}
            (Concurrency::Auto, _) => self.capacity = Capacity::Auto(Controller::new(now)),
            (Concurrency::Fixed(slots), _) => self.capacity = Capacity::Fixed(slots),
        }
    }

    /// Starts the warm-up again, if the settings have one.
    pub(crate) fn restart_warm_up(&mut self, now: Moment) {
        self.cold_at = now;
    }

    /// During a warm-up the limit grows evenly, from a tenth of the slots.
    #[inline]
    pub(crate) fn limit(&self, now: Moment) -> u32 {
        let slots = match &self.capacity {
            Capacity::Fixed(slots) => *slots,
            Capacity::Auto(controller) => controller.limit(),
        };
        self.settings.warm_up.map_or(slots, |warm_up| {
            let part = now.since(self.cold_at).div_duration_f64(warm_up).clamp(0.1, 1.0);
            let warm = if self.is_undecided() { slots.max(UNDECIDED_WARM_SLOTS) } else { slots };
            slots.min((f64::from(warm) * part).ceil() as u32)
        })
    }

    fn is_undecided(&self) -> bool {
        matches!(&self.capacity, Capacity::Auto(controller) if !controller.is_shedding())
    }

    #[inline]
    fn controller(&mut self) -> Option<&mut Controller> {
        match &mut self.capacity {
            Capacity::Auto(controller) => Some(controller),
            Capacity::Fixed(_) => None,
        }
    }

    pub(crate) fn in_flight(&self) -> u32 {
        self.cohorts.in_flight
    }

    pub(crate) fn queued(&self) -> usize {
        self.waiters.len()
    }

    /// Holds that were taken back at `max_hold`.
    pub(crate) fn expired(&self) -> u64 {
        self.cohorts.expired
    }

    /// Takes note of a request, and says what it can have. It may be asked twice for one request.
    #[inline]
    pub(crate) fn ask(&mut self, request: SlotRequest, now: Moment) -> Result<Prospect, Full> {
        if request.priority == Priority::Low {
            self.low_last_asked = Some(now);
        }
        if self.in_flight() < self.limit(now) {
            return Ok(Prospect::Slot);
        }
        if let Some(controller) = self.controller() {
            controller.on_full(now);
        }
        self.ask_when_full(request, now)
            .inspect_err(|_| self.holders.count_request(request.caller, now))
    }

    fn ask_when_full(&mut self, request: SlotRequest, now: Moment) -> Result<Prospect, Full> {
        let (SlotRequest { priority, caller }, limit) = (request, self.limit(now));
        self.holders.survey(limit, self.settings.max_hold, now);
        let standing = self.standing(caller, now);
        if self.in_flight() < limit.saturating_add(standing.may_borrow) {
            return Ok(Prospect::Slot);
        }
        let full = Full { is_over_share: standing.is_over_share };
        let (size, group) = self.queue_for(priority, &standing, now).ok_or(full)?;
        let cost = standing.cost.max(Duration::from_millis(1));
        let class = SlotClass { priority: Reverse(priority), group };
        let place = self.waiters.place(class, caller, cost * standing.held);
        let place = if group >= Group::Brief { place.newest_first() } else { place };
        // The places of a configured or undecided queue are for all priorities together.
        let (taken, lowest) = if self.settings.queue.is_some() || self.is_undecided() {
            (self.waiters.len(), Priority::Low)
        } else {
            (self.waiting[priority as usize], priority)
        };
        let mut displaces = None;
        if taken >= size.places {
            let last = self.waiters.last_up_to(SlotClass::last_of(lowest));
            displaces = Some(last.filter(|last| place.outranks(last)).ok_or(full)?);
        }
        Ok(Prospect::Wait(Wait { place, max_wait: size.max_wait, displaces, cost }))
    }

    fn standing(&self, caller: CallerId, now: Moment) -> Standing {
        self.holders.standing(caller, self.waiters.waiting_for(caller), self.limit(now), now)
    }

    /// The queue in which a request may wait, if any.
    fn queue_for(
        &self,
        priority: Priority,
        standing: &Standing,
        now: Moment,
    ) -> Option<(QueueSize, Group)> {
        let limit = self.limit(now) as usize;
        let for_rank = |places, calls, longest| {
            let wait = self.typical_hold.map_or(longest, |typical| typical * calls);
            QueueSize { places, max_wait: wait.clamp(Duration::from_millis(5), longest) }
        };
        let group = if standing.is_light { Group::LightCallers } else { Group::Others };
        let outranks = self.low_last_asked.is_some_and(|last| now.since(last) < RECENT);
        let rival = standing.rival.filter(|rival| rival.priority <= priority);
        Some(match (self.settings.queue, rival, priority) {
            (configured, ..) if self.is_undecided() => {
                let max_wait = configured.map_or(UNDECIDED.max_wait, |own| own.max_wait);
                let group = rival.map_or(Group::Undecided, |_| Group::UndecidedBelowShare);
                (QueueSize { max_wait, ..UNDECIDED }, group)
            }
            (Some(configured), ..) => (configured, group),
            (_, Some(rival), _) => (self.queue_behind(rival, limit), group),
            (.., Priority::High) => (for_rank(limit.max(8) * 2, 6, Duration::from_secs(1)), group),
            (.., Priority::Normal) if outranks => {
                (for_rank(limit, 1, Duration::from_millis(250)), Group::Brief)
            }
            _ => return None,
        })
    }

    /// The queue for callers below their share. It is as long as the pool can serve in the time of two
    /// of the rival's calls, so that it adds little to a wait for the rival itself.
    fn queue_behind(&self, rival: Rival, limit: usize) -> QueueSize {
        let typical = self.typical_hold.unwrap_or_default().max(Duration::from_micros(1));
        let rounds = 2.0 * rival.cost.div_duration_f64(typical).max(1.0);
        QueueSize {
            places: ((limit as f64 * rounds) as usize).clamp(16, 1_024.max(2 * limit)),
            max_wait: (2 * typical).clamp(Duration::from_secs(2), Duration::from_secs(30)),
        }
    }

    /// Takes the place that [`Self::ask`] has just offered. Returns the waiter that it displaces.
    pub(crate) fn wait(
        &mut self,
        request: SlotRequest,
        wait: Wait,
        waiter: W,
        now: Moment,
    ) -> Option<W> {
        self.holders.count_request(request.caller, now);
        self.waiting[request.priority as usize] += 1;
        self.awaits_verdict |= wait.place.class.awaits_verdict();
        if let Some(controller) = self.controller() {
            controller.on_arrival(now);
        }
        self.waiters.push(wait.place, request.caller, wait.cost, (waiter, now));
        self.leave(wait.displaces?)
    }

    /// Takes a waiter out of the queue; `None` if it is out already.
    pub(crate) fn leave(&mut self, place: SlotPlace) -> Option<W> {
        let (waiter, _) = self.waiters.remove(place)?;
        self.waiting[place.class.priority() as usize] -= 1;
        Some(waiter)
    }

    /// Takes out a waiter that must be refused, as `Auto` has found the backend overloaded.
    #[inline]
    pub(crate) fn shed_next(&mut self) -> Option<W> {
        if !self.awaits_verdict || self.is_undecided() {
            return None;
        }
        let last = |priority| self.waiters.last_up_to(SlotClass::last_of(priority));
        let mut lasts =
            [Priority::Low, Priority::Normal, Priority::High].into_iter().filter_map(last);
        let place = lasts.find(|place| place.class.awaits_verdict());
        self.awaits_verdict = place.is_some();
        self.leave(place?)
    }

    /// Gives a slot to the next waiter that can have one.
    #[inline]
    pub(crate) fn serve_next(&mut self, now: Moment) -> Option<(W, SlotHold)> {
        if self.waiters.len() == 0 {
            return None;
        }
        let limit = self.limit(now);
        let (place, caller, _) = match self.in_flight().checked_sub(limit) {
            None => self.waiters.iter().next()?,
            Some(borrowed) => {
                self.holders.survey(limit, self.settings.max_hold, now);
                let tried = if self.holders.have_stalled() { BORROWERS_TRIED } else { 0 };
                let may_borrow = |caller| self.standing(caller, now).may_borrow > borrowed;
                self.waiters.iter().take(tried).find(|(_, caller, _)| may_borrow(*caller))?
            }
        };
        let ((waiter, asked), priority) = (self.waiters.serve(place)?, place.class.priority());
        self.waiting[priority as usize] -= 1;
        Some((waiter, self.hold(SlotRequest { priority, caller }, asked, now)))
    }

    /// Takes the slot that [`Self::ask`] has just offered.
    #[inline]
    pub(crate) fn take(&mut self, request: SlotRequest, now: Moment) -> SlotHold {
        if let Some(controller) = self.controller() {
            controller.on_arrival(now);
        }
        self.hold(request, now, now)
    }

    #[inline]
    fn hold(&mut self, request: SlotRequest, asked: Moment, now: Moment) -> SlotHold {
        let cohort = self.cohorts.take(self.settings.max_hold, now);
        self.holders.take(request.caller, request.priority, now);
        SlotHold {
            cohort,
            caller: request.caller,
            asked,
            started: now,
            in_flight: self.in_flight(),
        }
    }

    /// `client_wait` is the part of the hold that the call spent waiting for its own client.
    #[inline]
    pub(crate) fn release(
        &mut self,
        hold: SlotHold,
        ending: Ending,
        client_wait: Duration,
        now: Moment,
    ) {
        let SlotHold { cohort, caller, asked, started, in_flight } = hold;
        let latency = now.since(started).saturating_sub(client_wait);
        let ending = if client_wait > latency { Ending::Unused } else { ending };
        let is_telling =
            self.holders.release(caller, started, ending == Ending::Served, self.limit(now), now);
        // Quick failures would make the backend look fast.
        let is_quick_failure = ending == Ending::Failed && Some(latency) < self.typical_hold;
        // A client that spent its patience in the queue would make the backend look slow.
        let was_impatient = ending == Ending::GaveUp && started.since(asked) > latency;
        if !self.cohorts.release(cohort)
            || was_impatient
            || !is_telling
            || is_quick_failure
            || ending == Ending::Unused
        {
            return;
        }
        self.typical_hold = Some(moving_mean(self.typical_hold, latency, 32));
        if let Capacity::Auto(controller) = &mut self.capacity {
            let sample = Sample { in_flight, started, latency, gave_up: ending == Ending::GaveUp };
            controller.on_sample(&sample, self.cohorts.in_flight, now);
        }
    }

    /// When a waiter should next call [`Self::expire`] and [`Self::serve_next`], in case nothing else
    /// does. Any waiter's check serves all, so a long queue checks less often.
    pub(crate) fn next_check(&self, now: Moment) -> Moment {
        let recheck = now + RECHECK * (1 + self.waiters.len() as u32 / 64);
        self.cohorts.next_expiry(self.settings.max_hold).map_or(recheck, |at| at.min(recheck))
    }

    /// Takes back the holds that have reached `max_hold`, and tells `Auto` the time.
    #[inline]
    pub(crate) fn expire(&mut self, now: Moment) {
        self.cohorts.expire(self.settings.max_hold, now);
        if let Capacity::Auto(controller) = &mut self.capacity {
            controller.on_time(self.cohorts.in_flight, self.waiters.len() as u32, now);
        }
    }
}
