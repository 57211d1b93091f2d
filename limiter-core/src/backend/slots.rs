//! A backend's slots, shared between threads, and the short queue for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::algorithms::slots::{Concurrency, Ending, Pool, Priority, SlotHold};
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Clock, Moment};

const UNLIMITED: Concurrency = Concurrency::Fixed(u32::MAX);

/// How busy a backend is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Load {
    /// The slots in use.
    pub in_flight: u32,
    /// The slots that there are now; `None` if concurrency is not limited.
    pub limit: Option<u32>,
    /// The slots that were ever taken back at `max_hold`.
    pub expired: u64,
}

#[derive(Debug)]
pub(super) struct Slots {
    name: Arc<str>,
    clock: Clock,
    are_limited: AtomicBool,
    state: Mutex<State>,
    in_flight: Gauge,
    limit: Gauge,
    expired: Counter,
}

#[derive(Debug)]
struct State {
    pool: Pool,
    high: VecDeque<oneshot::Sender<Slot>>,
    normal: VecDeque<oneshot::Sender<Slot>>,
}

impl State {
    fn queue(&mut self, priority: Priority) -> &mut VecDeque<oneshot::Sender<Slot>> {
        if priority == Priority::High { &mut self.high } else { &mut self.normal }
    }

    /// `Ok(None)` if a slot is free, `Ok(Some(_))` with how long the request may wait for one.
    fn prospect(&mut self, priority: Priority, now: Moment) -> Result<Option<Duration>, Full> {
        if self.pool.ask(priority, now) {
            return Ok(None);
        }
        // The oldest are the ones that have given up.
        while self.queue(priority).pop_front_if(|waiter| waiter.is_closed()).is_some() {}
        let queued = self.queue(priority).len();
        self.pool.patience(priority, queued, now).map(Some).ok_or(Full)
    }
}

struct Full;

/// The answer to a request for a slot.
pub(crate) enum SlotOffer {
    Now(Slot),
    Queued(Queued),
}

impl Slots {
    /// Slots without a limit.
    pub(super) fn new(name: Arc<str>, labels: &Labels, clock: Clock) -> Arc<Self> {
        let (pool, (high, normal)) = (Pool::new(UNLIMITED, Duration::MAX), Default::default());
        Arc::new(Self {
            name,
            clock,
            are_limited: false.into(),
            state: Mutex::new(State { pool, high, normal }),
            in_flight: metrics::SLOTS_IN_FLIGHT.with(labels),
            limit: metrics::SLOTS_LIMIT.with(labels),
            expired: metrics::SLOTS_EXPIRED.with(labels),
        })
    }

    /// Lifting the limit lets every waiter through.
    pub(super) fn configure(
        self: &Arc<Self>,
        concurrency: Option<Concurrency>,
        max_hold: Duration,
    ) {
        if self.are_limited.swap(concurrency.is_some(), Relaxed) || concurrency.is_some() {
            let concurrency = concurrency.unwrap_or(UNLIMITED);
            self.locked(self.clock.now(), |pool| pool.configure(concurrency, max_hold), |_| ());
        }
    }

    #[inline]
    pub(super) fn are_limited(&self) -> bool {
        self.are_limited.load(Relaxed)
    }

    pub(super) fn load(self: &Arc<Self>) -> Load {
        if !self.are_limited() {
            return Load::default();
        }
        self.locked(
            self.clock.now(),
            |_| (),
            |State { pool, .. }| Load {
                in_flight: pool.in_flight(),
                limit: Some(pool.limit()),
                expired: pool.expired(),
            },
        )
    }

    pub(super) fn check(self: &Arc<Self>, priority: Priority, now: Moment) -> Result<(), Refusal> {
        if !self.are_limited() {
            return Ok(());
        }
        self.locked(now, |_| (), |state| state.prospect(priority, now).map(drop))
            .map_err(|Full| self.full())
    }

    pub(super) fn enter(
        self: &Arc<Self>,
        priority: Priority,
        now: Moment,
    ) -> Result<SlotOffer, Refusal> {
        self.locked(
            now,
            |_| (),
            |state| {
                let Some(patience) = state.prospect(priority, now).map_err(|Full| self.full())?
                else {
                    return Ok(SlotOffer::Now(self.slot(state.pool.take(now))));
                };
                let (waiter, granted) = oneshot::channel();
                state.queue(priority).push_back(waiter);
                Ok(SlotOffer::Queued(Queued {
                    granted,
                    slots: self.clone(),
                    expiry: state.pool.next_expiry(),
                    deadline: now + patience,
                }))
            },
        )
    }

    fn full(&self) -> Refusal {
        Refusal::new(Reason::Overloaded).by(&self.name).retry_in(Refusal::SOON)
    }

    fn slot(self: &Arc<Self>, hold: SlotHold) -> Slot {
        Slot { slots: self.clone(), hold, ending: Ending::Unused }
    }

    /// Runs `before`, gives free slots to those who wait, then runs `after`.
    fn locked<R>(
        self: &Arc<Self>,
        now: Moment,
        before: impl FnOnce(&mut Pool),
        after: impl FnOnce(&mut State) -> R,
    ) -> R {
        let mut grants = SmallVec::<[_; 2]>::new();
        let mut state = self.state.lock();
        let expired = state.pool.expired();
        before(&mut state.pool);
        state.pool.expire(now);
        // Normal requests go newest first: when they cannot all be served, those that are wait least.
        while state.pool.has_room()
            && let Some(waiter) = state.high.pop_front().or_else(|| state.normal.pop_back())
        {
            if !waiter.is_closed() {
                grants.push((waiter, state.pool.take(now)));
            }
        }
        let result = after(&mut state);
        self.in_flight.set(state.pool.in_flight().into());
        self.limit.set(if self.are_limited() { state.pool.limit().into() } else { f64::NAN });
        self.expired.increment(state.pool.expired() - expired);
        // A slot whose waiter has just left is dropped, which takes the lock.
        drop(state);
        grants.into_iter().for_each(|(waiter, hold)| drop(waiter.send(self.slot(hold))));
        result
    }
}

/// One slot, which dropping frees.
#[derive(Debug)]
pub(crate) struct Slot {
    slots: Arc<Slots>,
    hold: SlotHold,
    pub(crate) ending: Ending,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let now = self.slots.clock.now();
        self.slots.locked(now, |pool| pool.release(self.hold, self.ending, now), |_| ());
    }
}

/// A place in the queue for a slot.
pub(crate) struct Queued {
    granted: oneshot::Receiver<Slot>,
    slots: Arc<Slots>,
    /// When the oldest slot reaches `max_hold`, which nothing else may be there to notice.
    expiry: Option<Moment>,
    deadline: Moment,
}

impl Queued {
    pub(crate) async fn slot(mut self) -> Result<Slot, Refusal> {
        let clock = &self.slots.clock;
        for wake in
            self.expiry.filter(|expiry| *expiry < self.deadline).into_iter().chain([self.deadline])
        {
            if let Either::Left((granted, _)) =
                select(&mut self.granted, std::pin::pin!(clock.timer(wake))).await
            {
                return granted.map_err(|_| self.slots.full());
            }
            self.slots.locked(clock.now().max(wake), |_| (), |_| ());
        }
        self.granted.try_recv().map_err(|_| self.slots.full())
    }
}
