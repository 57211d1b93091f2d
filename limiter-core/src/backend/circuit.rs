//! A breaker that threads share. While it is closed and healthy, calls take no lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use parking_lot::Mutex;

use crate::algorithms::breaker::{
    Breaker, BreakerConfig, BreakerState, Generation, Outcome, Permit,
};
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::time::Moment;

const NOT_CLOSED: u64 = 0;

#[derive(Debug)]
pub(super) struct Circuit {
    name: Arc<str>,
    gauge: Gauge,
    opened: Counter,
    breaker: Mutex<Breaker>,
    /// The generation while closed.
    closed: AtomicU64,
    /// Until this moment a success is only added to `successes`.
    harmless_until: AtomicU64,
    successes: Box<OwnLine>,
}

#[derive(Debug, Default)]
#[repr(align(64))]
struct OwnLine(AtomicU64);

impl Circuit {
    pub(super) fn new(name: Arc<str>, labels: &Labels) -> Self {
        let breaker = Breaker::new(BreakerConfig::new(), fastrand::u64(..));
        Self {
            name,
            gauge: metrics::BREAKER_STATE.with(labels),
            opened: metrics::BREAKER_OPENED.with(labels),
            closed: breaker.generation().0.into(),
            breaker: Mutex::new(breaker),
            harmless_until: 0.into(),
            successes: Box::default(),
        }
    }

    pub(super) fn state(&self, now: Moment) -> BreakerState {
        self.locked(|breaker| {
            // Checking moves an open breaker on once its time is up.
            let _ = breaker.check(now);
            breaker.state()
        })
    }

    #[inline]
    pub(super) fn check(&self, now: Moment) -> Result<(), Duration> {
        match self.closed.load(Acquire) {
            NOT_CLOSED => self.locked(|breaker| breaker.check(now)),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(super) fn admit(&self, now: Moment) -> Result<Permit, Duration> {
        match self.closed.load(Acquire) {
            NOT_CLOSED => self.locked(|breaker| breaker.admit(now)),
            generation => Ok(Permit { generation: Generation(generation), probing: false }),
        }
    }

    #[inline]
    pub(super) fn record(&self, permit: Permit, outcome: Outcome, now: Moment) {
        if outcome == Outcome::Success
            && permit.generation.0 == self.closed.load(Acquire)
            && now.0 < self.harmless_until.load(Acquire)
        {
            self.successes.0.fetch_add(1, Relaxed);
        } else {
            self.locked(|breaker| breaker.record(permit, outcome, now));
        }
    }

    pub(super) fn configure(&self, config: Option<BreakerConfig>, now: Moment) {
        self.locked(|breaker| breaker.configure(config, now));
    }

    pub(super) fn force(&self, open: Option<bool>) {
        self.locked(|breaker| breaker.force(open));
    }

    pub(super) fn step_aside(&self, permit: &mut Permit) {
        self.locked(|breaker| breaker.step_aside(permit));
    }

    #[inline(never)]
    fn locked<R>(&self, step: impl FnOnce(&mut Breaker) -> R) -> R {
        let mut breaker = self.breaker.lock();
        breaker.add_successes(self.successes.0.swap(0, Relaxed));
        let before = breaker.state();
        let result = step(&mut breaker);
        let after = breaker.state();
        let closed = Some(breaker.generation().0).filter(|_| after == BreakerState::Closed);
        let harmless_until = breaker.successes_are_harmless_until().unwrap_or_default();
        self.harmless_until.store(harmless_until.0, Release);
        self.closed.store(closed.unwrap_or(NOT_CLOSED), Release);
        self.gauge.set(match after {
            BreakerState::Closed => 0.0,
            BreakerState::HalfOpen => 1.0,
            BreakerState::Open => 2.0,
        });
        // A subscriber may be slow, so it is told outside the lock.
        drop(breaker);
        let backend = &*self.name;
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
    }
}
