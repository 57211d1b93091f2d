//! A backend's slots and their queue, shared between threads.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use crate::algorithms::slots::{
    Ending, Full, Pool, PoolSettings, Prospect, SlotHold, SlotPlace, SlotRequest,
};
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Clock, Moment};

/// How busy a backend is.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Load {
    /// The slots in use.
    pub in_flight: u32,
    /// The slots that there are now; `None` if concurrency is not limited.
    pub limit: Option<u32>,
    /// The calls that are waiting for a slot.
    pub queued: usize,
    /// The slots that were ever taken back at `max_hold`.
    pub expired: u64,
}

type Waiter = oneshot::Sender<Result<Slot, Full>>;

#[derive(Debug)]
pub(super) struct Slots {
    name: Arc<str>,
    clock: Clock,
    are_limited: AtomicBool,
    pool: Mutex<Pool<Waiter>>,
    in_flight: Gauge,
    limit: Gauge,
    queued: Gauge,
    expired: Counter,
}

/// The answer to a request for a slot.
pub(crate) enum SlotOffer {
    Now(Slot),
    Queued(Queued),
}

impl Slots {
    /// Slots without a limit.
    pub(super) fn new(name: Arc<str>, labels: &Labels, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            name,
            are_limited: false.into(),
            pool: Mutex::new(Pool::new(clock.now())),
            clock,
            in_flight: metrics::SLOTS_IN_FLIGHT.with(labels),
            limit: metrics::SLOTS_LIMIT.with(labels),
            queued: metrics::SLOTS_QUEUED.with(labels),
            expired: metrics::SLOTS_EXPIRED.with(labels),
        })
    }

    /// Puts `settings` in force. `None` lifts the limit, which lets every waiter through.
    pub(super) fn configure(self: &Arc<Self>, settings: Option<PoolSettings>) {
        if self.are_limited.swap(settings.is_some(), Relaxed) || settings.is_some() {
            let settings = settings.unwrap_or(PoolSettings::UNLIMITED);
            let now = self.clock.now();
            self.locked(now, |pool| pool.configure(settings, now), |_| ());
        }
    }

    /// Starts the warm-up again.
    pub(super) fn restart_warm_up(&self) {
        self.pool.lock().restart_warm_up(self.clock.now());
    }

    #[inline]
    pub(super) fn are_limited(&self) -> bool {
        self.are_limited.load(Relaxed)
    }

    pub(super) fn load(self: &Arc<Self>) -> Load {
        if !self.are_limited() {
            return Load::default();
        }
        let now = self.clock.now();
        let load = |pool: &mut Pool<_>| Load {
            in_flight: pool.in_flight(),
            limit: Some(pool.limit(now)),
            queued: pool.queued(),
            expired: pool.expired(),
        };
        self.locked(now, |_| (), load)
    }

    pub(super) fn check(
        self: &Arc<Self>,
        request: SlotRequest,
        now: Moment,
    ) -> Result<(), Refusal> {
        if !self.are_limited() {
            return Ok(());
        }
        self.locked(now, |_| (), |pool| pool.ask(request, now).map(drop))
            .map_err(|full| self.refusal(full))
    }

    pub(super) fn enter(
        self: &Arc<Self>,
        request: SlotRequest,
        now: Moment,
    ) -> Result<SlotOffer, Refusal> {
        let enter = |pool: &mut Pool<Waiter>| {
            let Prospect::Wait(wait) = pool.ask(request, now)? else {
                return Ok(SlotOffer::Now(self.slot(pool.take(request, now))));
            };
            let (waiter, granted) = oneshot::channel();
            if let Some(displaced) = pool.wait(request, wait, waiter, now) {
                let is_over_share = wait.displaces_an_equal();
                drop(displaced.send(Err(Full { is_over_share })));
            }
            Ok(SlotOffer::Queued(Queued {
                granted,
                slots: self.clone(),
                place: wait.place,
                next_check: pool.next_check(now),
                deadline: now + wait.max_wait,
            }))
        };
        self.locked(now, |_| (), enter).map_err(|full| self.refusal(full))
    }

    fn refusal(&self, full: Full) -> Refusal {
        let refusal = Refusal::new(Reason::Overloaded).by(&self.name).retry_in(Refusal::SOON);
        refusal.over_share(full.is_over_share)
    }

    fn slot(self: &Arc<Self>, hold: SlotHold) -> Slot {
        Slot {
            slots: self.clone(),
            hold,
            ending: Ending::Unused,
            client_wait: Duration::ZERO,
            awaits_client: None,
        }
    }

    /// Runs `before`, gives free slots to those who wait, then runs `after`.
    fn locked<R>(
        self: &Arc<Self>,
        now: Moment,
        before: impl FnOnce(&mut Pool<Waiter>),
        after: impl FnOnce(&mut Pool<Waiter>) -> R,
    ) -> R {
        let mut pool = self.pool.lock();
        let expired = pool.expired();
        before(&mut pool);
        pool.expire(now);
        let mut grants = SmallVec::<[_; 2]>::new();
        while let Some(grant) = pool.serve_next(now) {
            grants.push(grant);
        }
        while let Some(waiter) = pool.shed_next() {
            drop(waiter.send(Err(Full { is_over_share: false })));
        }
        let result = after(&mut pool);
        if metrics::is_recorded() {
            self.in_flight.set(pool.in_flight().into());
            self.limit.set(if self.are_limited() { pool.limit(now).into() } else { f64::NAN });
            self.queued.set(pool.queued() as f64);
            self.expired.increment(pool.expired() - expired);
        }
        // A slot whose waiter has just left is dropped, which takes the lock.
        drop(pool);
        grants.into_iter().for_each(|(waiter, hold)| drop(waiter.send(Ok(self.slot(hold)))));
        result
    }
}

/// One slot, which dropping frees.
#[derive(Debug)]
pub(crate) struct Slot {
    slots: Arc<Slots>,
    hold: SlotHold,
    pub(crate) ending: Ending,
    /// How long the call has waited for its own client, which says nothing about the backend.
    pub(super) client_wait: Duration,
    awaits_client: Option<Moment>,
}

impl Slot {
    pub(super) fn now(&self) -> Moment {
        self.slots.clock.now()
    }

    /// Takes note that the call waits for its client, until [`Self::resume`].
    pub(crate) fn await_client(&mut self) {
        self.awaits_client = Some(self.now());
    }

    #[inline]
    pub(crate) fn resume(&mut self) {
        if let Some(since) = self.awaits_client.take() {
            self.client_wait += self.now().since(since);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.resume();
        let (Self { hold, ending, client_wait, .. }, now) = (&*self, self.now());
        self.slots.locked(now, |pool| pool.release(*hold, *ending, *client_wait, now), |_| ());
    }
}

/// A place in the queue for a slot, which dropping gives up.
pub(crate) struct Queued {
    granted: oneshot::Receiver<Result<Slot, Full>>,
    slots: Arc<Slots>,
    place: SlotPlace,
    next_check: Moment,
    deadline: Moment,
}

impl Queued {
    pub(crate) async fn slot(mut self) -> Result<Slot, Refusal> {
        let clock = &self.slots.clock;
        let granted = loop {
            let wake = self.next_check.min(self.deadline);
            if let Either::Left((granted, _)) =
                select(&mut self.granted, pin!(clock.timer(wake))).await
            {
                break granted.ok();
            }
            let now = clock.now().max(wake);
            self.next_check = self.slots.locked(now, |_| (), |pool| pool.next_check(now));
            if now >= self.deadline {
                break self.granted.try_recv().ok();
            }
        };
        granted
            .unwrap_or(Err(Full { is_over_share: false }))
            .map_err(|full| self.slots.refusal(full))
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let leave = |pool: &mut Pool<Waiter>| drop(pool.leave(self.place));
        self.slots.locked(self.slots.clock.now(), leave, |_| ());
    }
}
