//! One call to a backend, from its permit to its verdict.

use std::borrow::Borrow;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::{Backend, Shared, Slot, Upload};
use crate::algorithms::breaker::{Outcome, Permit};
use crate::algorithms::slots::Ending;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Moment, Timer};

/// How long a probe may wait for its client before another call gets its place. Otherwise a few
/// stalled uploads could keep everyone from a backend that is well again.
const PROBE_LEASE: Duration = Duration::from_millis(250);

/// Reports to the breaker exactly once, at the latest when dropped.
pub(crate) struct Call<B: Borrow<Backend>> {
    backend: B,
    /// Taken when the call is judged.
    permit: Option<Permit>,
    slot: Option<Slot>,
    started: Moment,
    /// Set while the user's code runs, so that finding it set on drop means a panic.
    running: bool,
    deferred: bool,
    upload: Option<Upload>,
}

impl<B: Borrow<Backend>> Call<B> {
    #[inline]
    pub(crate) fn start(
        backend: B,
        mut slot: Option<Slot>,
        started: Moment,
    ) -> Result<Self, Refusal> {
        let Shared { circuit, config, .. } = &*backend.borrow().0;
        let permit = circuit.admit(started).map_err(|wait| backend.borrow().open(wait))?;
        let permit = config.breaker.map(|_| permit);
        if let Some(slot) = &mut slot {
            slot.ending = Ending::GaveUp;
        }
        Ok(Self { backend, permit, slot, started, running: false, deferred: false, upload: None })
    }

    /// For a call whose answer has begun well, but can still fail. It no longer holds a probe's
    /// place, and is not slow however long it goes on.
    pub(crate) fn defer(&mut self) {
        self.deferred = true;
        if let Some(slot) = &mut self.slot {
            slot.ending = Ending::Served;
        }
        if let Some(permit) = self.permit.as_mut().filter(|permit| permit.probing) {
            self.backend.borrow().0.circuit.step_aside(permit);
        }
    }

    pub(crate) fn is_unjudged(&self) -> bool {
        self.permit.is_some()
    }

    /// For a call whose work goes on after it is judged.
    pub(crate) fn take_slot(&mut self) -> Option<Slot> {
        self.slot.take()
    }

    pub(crate) fn backend(&self) -> &Backend {
        self.backend.borrow()
    }

    pub(crate) fn watch_upload(&mut self) -> Upload {
        self.upload.insert(Upload::new(self.backend().0.clock.clone())).clone()
    }

    #[inline]
    pub(crate) fn run<R>(&mut self, code: impl FnOnce() -> R) -> R {
        self.running = true;
        let result = code();
        self.running = false;
        result
    }

    /// Drives `future` until it ends or times out. `timer` starts empty, and stays so for a future
    /// that is ready at once.
    #[inline]
    pub(crate) fn poll<F: Future>(
        &mut self,
        future: Pin<&mut F>,
        timer: Pin<&mut Option<Timer>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output, Refusal>> {
        match self.run(|| future.poll(cx)) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => self.poll_deadlines(timer, cx).map(Err),
        }
    }

    /// A hung call is judged at `slow_call` without waiting for it to end, which it may never do.
    fn poll_deadlines(
        &mut self,
        mut timer: Pin<&mut Option<Timer>>,
        cx: &mut Context<'_>,
    ) -> Poll<Refusal> {
        loop {
            if let Some(running) = timer.as_mut().as_pin_mut() {
                ready!(running.poll(cx));
                timer.set(None);
            }
            let Shared { clock, config, circuit, .. } = &*self.backend.borrow().0;
            let (now, timeout, slow_call) =
                (clock.now(), config.timeout, config.breaker.map(|b| b.slow_call));
            let elapsed = now.since(self.started);
            let mut lease = None;
            if let (Some(permit), Some(upload)) = (&mut self.permit, &self.upload)
                && permit.probing
            {
                match PROBE_LEASE.saturating_sub(upload.waited(now)) {
                    Duration::ZERO => circuit.step_aside(permit),
                    left => lease = Some(elapsed + left),
                }
            }
            let slow_call = self.permit.and(slow_call);
            let Some(limit) = [timeout, slow_call, lease].into_iter().flatten().min() else {
                return Poll::Pending;
            };
            if elapsed < limit {
                timer.set(Some(clock.timer(self.started + limit)));
                continue;
            }
            self.report(self.overran(limit, now), now);
            if timeout == Some(limit) {
                return Poll::Ready(self.backend().refusal(Reason::Timeout));
            }
        }
    }

    /// Judges a call that has ended with `outcome`.
    #[inline]
    pub(crate) fn finish(&mut self, outcome: Outcome) {
        if let Some(slot) = &mut self.slot {
            slot.ending = match outcome {
                Outcome::Success => Ending::Served,
                Outcome::Failure => Ending::Failed,
                Outcome::Ignore => Ending::Unused,
            };
        }
        self.judge(outcome);
    }

    #[inline]
    fn judge(&mut self, outcome: Outcome) {
        let (Some(_), Some(breaker)) = (self.permit, &self.backend().0.config.breaker) else {
            return;
        };
        let (now, slow_call) = (self.backend().0.clock.now(), breaker.slow_call);
        let outcome = match outcome {
            _ if self.upload.as_ref().is_some_and(Upload::is_broken) => Outcome::Ignore,
            Outcome::Failure => Outcome::Failure,
            _ if !self.deferred && now >= self.started + slow_call => self.overran(slow_call, now),
            outcome => outcome,
        };
        self.report(outcome, now);
    }

    /// Passing `limit` is the backend's failure unless the client used over a tenth of it.
    fn overran(&self, limit: Duration, now: Moment) -> Outcome {
        match &self.upload {
            Some(upload) if upload.waited(now) > limit / 10 => Outcome::Ignore,
            _ => Outcome::Failure,
        }
    }

    #[inline]
    fn report(&mut self, outcome: Outcome, now: Moment) {
        if let Some(permit) = self.permit.take() {
            self.backend().0.circuit.record(permit, outcome, now);
        }
    }
}

impl<B: Borrow<Backend>> Drop for Call<B> {
    #[inline]
    fn drop(&mut self) {
        self.judge(match (self.running, self.deferred) {
            (true, _) => Outcome::Failure,
            (false, true) => Outcome::Success,
            (false, false) => Outcome::Ignore,
        });
    }
}
