//! The pause of one backend, as this replica knows it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;

use crate::algorithms::pause::{Pause, RampPoint};
use crate::metrics::{self, Counter, Labels};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Clock, Moment};

#[derive(Debug)]
pub(super) struct PauseState {
    name: Arc<str>,
    pub(super) clock: Clock,
    begun: Counter,
    /// The end of the ramp, from which on calls take no lock.
    over_at: AtomicU64,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    pause: Pause,
    /// The backend's `max_pause`.
    max: Duration,
}

impl PauseState {
    pub(super) fn new(name: Arc<str>, labels: &Labels, clock: Clock) -> Arc<Self> {
        let (begun, known) = (metrics::PAUSES.with(labels), Mutex::default());
        Arc::new(Self { name, clock, begun, over_at: 0.into(), known })
    }

    /// Sets the longest pause. That also cuts one that is running, which is how an operator ends it.
    /// Returns whether `max` is shorter than before.
    pub(super) fn set_max(&self, max: Duration) -> bool {
        let before = std::mem::replace(&mut self.known.lock().max, max);
        self.add(Pause::default());
        max < before
    }

    pub(super) fn current(&self) -> Pause {
        self.known.lock().pause
    }

    /// Puts `pause` in force beside any that is running.
    pub(super) fn add(&self, pause: Pause) {
        let (mut known, now) = (self.known.lock(), self.clock.now());
        let (before, after) =
            (known.pause, known.pause.capped(known.max, now).merged(pause.capped(known.max, now)));
        known.pause = after;
        self.over_at.store(after.resumes_at(RampPoint::END).0, Relaxed);
        drop(known);
        if before.until <= now && now < after.until {
            self.begun.increment(1);
            let seconds = after.until.since(now).as_secs_f64();
            tracing::warn!(backend = &*self.name, seconds, "backend paused");
        }
    }

    /// Refuses a call whose `point` on the ramp is still to come. Its wait is the one after which every call
    /// passes.
    #[inline(always)]
    pub(super) fn check(
        &self,
        point: impl FnOnce() -> RampPoint,
        now: Moment,
    ) -> Result<(), Refusal> {
        if now.0 >= self.over_at.load(Relaxed) { Ok(()) } else { self.check_running(point(), now) }
    }

    #[cold]
    fn check_running(&self, point: RampPoint, now: Moment) -> Result<(), Refusal> {
        let pause = self.current();
        if now >= pause.resumes_at(point) {
            return Ok(());
        }
        let wait = pause.resumes_at(RampPoint::END).since(now);
        Err(Refusal::new(Reason::Paused).by(&self.name).retry_in(wait))
    }
}
