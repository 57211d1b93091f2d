//! A breaker that threads share. While it is closed and healthy, calls take no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::slots::Slots;
use crate::algorithms::breaker::{
    Breaker, BreakerConfig, BreakerState, CallerBits, Generation, Outcome, Permit,
    RECENT_SUCCESSES, Report,
};
use crate::algorithms::fair::CallerId;
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Moment;

const NOT_CLOSED: u64 = 0;
/// A client that leaves sooner than this says nothing about the backend.
const MIN_OVERDUE: Duration = Duration::from_millis(750);

#[derive(Debug)]
pub(super) struct Circuit {
    name: Arc<str>,
    gauge: Gauge,
    opened: Counter,
    cut_off: Gauge,
    breaker: Mutex<Breaker>,
    /// The backend's slots, which warm up again whenever the breaker closes.
    slots: Arc<Slots>,
    /// The breaker's generation while it is closed, and otherwise [`NOT_CLOSED`].
    closed: AtomicU64,
    /// Until this moment a success is only added to `successes`.
    harmless_until: AtomicU64,
    /// The two sets of [`Breaker::watched_callers`].
    cut_off_bits: AtomicU64,
    suspect_bits: AtomicU64,
    successes: Box<Successes>,
}

/// What successes write without the lock, in a cache line of its own.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Successes {
    count: AtomicU64,
    /// How long the latest took, in nanoseconds.
    latency: AtomicU64,
    /// Their latest callers; zero where there is none.
    callers: [AtomicU64; RECENT_SUCCESSES],
}

impl Circuit {
    pub(super) fn new(name: Arc<str>, labels: &Labels, slots: Arc<Slots>) -> Self {
        let breaker = Breaker::new(BreakerConfig::new(), fastrand::u64(..));
        Self {
            name,
            gauge: metrics::BREAKER_STATE.with(labels),
            opened: metrics::BREAKER_OPENED.with(labels),
            cut_off: metrics::BREAKER_CUT_OFF.with(labels),
            closed: breaker.generation().0.into(),
            breaker: Mutex::new(breaker),
            slots,
            harmless_until: 0.into(),
            cut_off_bits: 0.into(),
            suspect_bits: 0.into(),
            successes: Box::default(),
        }
    }

    pub(super) fn state(&self, now: Moment) -> BreakerState {
        self.locked(|breaker| {
            breaker.advance(now);
            breaker.state()
        })
    }

    pub(super) fn cut_off(&self) -> usize {
        self.breaker.lock().cut_off()
    }

    /// The generation, if the breaker is closed and certainly has not cut off `caller`.
    #[inline]
    fn closed_for(&self, caller: CallerId) -> Option<Generation> {
        let closed = self.closed.load(Acquire);
        (closed != NOT_CLOSED && self.cut_off_bits.load(Relaxed) & caller.bit() == 0)
            .then_some(Generation(closed))
    }

    #[inline]
    pub(super) fn check(&self, caller: CallerId, now: Moment) -> Result<(), Refusal> {
        match self.closed_for(caller) {
            Some(_) => Ok(()),
            None => self.ask(|breaker| breaker.check(caller, now)),
        }
    }

    #[inline(always)]
    pub(super) fn admit(&self, caller: CallerId, now: Moment) -> Result<Permit, Refusal> {
        match self.closed_for(caller) {
            Some(generation) => Ok(Permit::new(generation, caller, now)),
            None => self.ask(|breaker| breaker.admit(caller, now)),
        }
    }

    #[inline(never)]
    fn ask<T>(&self, ask: impl FnOnce(&mut Breaker) -> Result<T, Duration>) -> Result<T, Refusal> {
        self.locked(|breaker| {
            ask(breaker).map_err(|wait| {
                let refusal = Refusal::new(Reason::BreakerOpen).by(&self.name).retry_in(wait);
                refusal.over_share(breaker.state() == BreakerState::Closed)
            })
        })
    }

    /// Whether a call that has had no answer for this long is late, going by the latest success.
    pub(super) fn is_overdue(&self, waited: Duration) -> bool {
        let usual = Duration::from_nanos(self.successes.latency.load(Relaxed));
        waited >= MIN_OVERDUE.max(2 * usual)
    }

    #[inline(always)]
    pub(super) fn record(&self, permit: Permit, report: Report, now: Moment) {
        if let Report::Judged(Outcome::Success) | Report::StreamBegan = report {
            let Successes { count, latency, callers } = &*self.successes;
            latency.store(now.0.saturating_sub(permit.started.0), Relaxed);
            if permit.generation.0 == self.closed.load(Acquire)
                && now.0 < self.harmless_until.load(Acquire)
                && self.suspect_bits.load(Relaxed) & permit.caller.bit() == 0
            {
                callers[(permit.caller.0 % RECENT_SUCCESSES as u64) as usize]
                    .store(permit.caller.0, Relaxed);
                count.fetch_add(1, Release);
                return;
            }
        }
        self.locked(|breaker| breaker.record(permit, report, now));
    }

    pub(super) fn configure(&self, config: Option<BreakerConfig>, now: Moment) {
        self.locked(|breaker| breaker.configure(config, now));
    }

    pub(super) fn force(&self, open: Option<bool>) {
        self.locked(|breaker| breaker.force(open));
    }

    pub(super) fn release_probe(&self, permit: &mut Permit) {
        self.locked(|breaker| breaker.release_probe(permit));
    }

    #[inline(never)]
    fn locked<R>(&self, step: impl FnOnce(&mut Breaker) -> R) -> R {
        let mut breaker = self.breaker.lock();
        let callers = self.successes.callers.iter().filter(|caller| caller.load(Relaxed) != 0);
        let callers = callers.map(|caller| CallerId(caller.swap(0, Relaxed)));
        breaker.add_successes(self.successes.count.swap(0, Acquire), callers);
        let before = breaker.state();
        let result = step(&mut breaker);
        let after = breaker.state();
        let closed = Some(breaker.generation().0).filter(|_| after == BreakerState::Closed);
        if closed.is_some() && after != before {
            self.slots.restart_warm_up();
        }
        let CallerBits { cut_off: cut_off_bits, suspects: suspect_bits } =
            breaker.watched_callers();
        let old_bits = self.cut_off_bits.swap(cut_off_bits, Relaxed);
        self.suspect_bits.store(suspect_bits, Relaxed);
        let harmless_until = breaker.successes_are_harmless_until().unwrap_or_default();
        self.harmless_until.store(harmless_until.0, Release);
        self.closed.store(closed.unwrap_or(NOT_CLOSED), Release);
        self.gauge.set(match after {
            BreakerState::Closed => 0.0,
            BreakerState::HalfOpen => 1.0,
            BreakerState::Open => 2.0,
        });
        if old_bits | cut_off_bits != 0 && metrics::is_recorded() {
            self.cut_off.set(breaker.cut_off() as f64);
        }
        // A subscriber may be slow, so it is told outside the lock.
        drop(breaker);
        let backend = &*self.name;
        if old_bits == 0 && cut_off_bits != 0 {
            tracing::warn!(backend, "breaker cut off callers that fail while others succeed");
        }
        match after {
            _ if after == before => {}
            BreakerState::Open => {
                self.opened.increment(1);
                tracing::warn!(backend, "breaker opened");
            }
            BreakerState::HalfOpen => tracing::info!(backend, "breaker is probing"),
            BreakerState::Closed => tracing::info!(backend, "breaker closed"),
        }
        result
    }
}

impl Drop for Circuit {
    fn drop(&mut self) {
        // A series cannot be removed, and must not show a backend that is gone as open.
        self.gauge.set(0.0);
        if *self.cut_off_bits.get_mut() != 0 {
            self.cut_off.set(0.0);
        }
    }
}
