//! One call to a backend, from its permit to its verdict.

use std::borrow::Borrow;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::slots::Slot;
use super::state::BackendState;
use super::upload::Upload;
use crate::algorithms::breaker::{Outcome, Permit};
use crate::algorithms::slots::Ending;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Moment, Timer};

/// How long a probe may wait for its client before another call gets its place. Otherwise a few
/// stalled uploads could keep everyone from a backend that has recovered.
const PROBE_PATIENCE: Duration = Duration::from_millis(250);

/// A call in progress. It reports to the breaker exactly once, at the latest when it is dropped.
pub(crate) struct Call<B: Borrow<BackendState>> {
    backend: B,
    /// Taken when the call is judged.
    permit: Option<Permit>,
    slot: Option<Slot>,
    started: Moment,
    /// The deadlines follow the backend's settings as they were when the call started.
    timeout_at: Option<Moment>,
    slow_at: Option<Moment>,
    /// Set while the user's code runs, so that finding it set on drop means a panic.
    running: bool,
    /// Set by [`Self::defer`].
    deferred: bool,
    upload: Option<Upload>,
}

impl<B: Borrow<BackendState>> Call<B> {
    #[inline]
    pub(crate) fn start(
        backend: B,
        mut slot: Option<Slot>,
        started: Moment,
    ) -> Result<Self, Refusal> {
        let state = backend.borrow();
        let (timeout_at, slow_at) = (state.timeout.after(started), state.slow_call.after(started));
        let permit = state.circuit.admit(started).map_err(|wait| state.open(wait))?;
        let permit = Some(permit).filter(|permit| permit.probing || slow_at.is_some());
        if let Some(slot) = &mut slot {
            slot.ending = Ending::GaveUp;
        }
        Ok(Self {
            backend,
            permit,
            slot,
            started,
            timeout_at,
            slow_at,
            running: false,
            deferred: false,
            upload: None,
        })
    }

    /// Puts off the verdict on a call whose answer has begun, but can still fail. The call no longer
    /// holds a probe's place, and is not slow however long it goes on.
    pub(crate) fn defer(&mut self) {
        self.deferred = true;
        if let Some(slot) = &mut self.slot {
            slot.ending = Ending::Served;
        }
        if let Some(permit) = self.permit.as_mut().filter(|permit| permit.probing) {
            self.backend.borrow().circuit.step_aside(permit);
        }
    }

    pub(crate) fn is_unjudged(&self) -> bool {
        self.permit.is_some()
    }

    /// Takes the slot out, for a call whose work goes on after it is judged.
    pub(crate) fn take_slot(&mut self) -> Option<Slot> {
        self.slot.take()
    }

    pub(crate) fn backend(&self) -> &BackendState {
        self.backend.borrow()
    }

    pub(crate) fn watch_upload(&mut self) -> Upload {
        self.upload.insert(Upload::new(self.backend().clock.clone())).clone()
    }

    /// Drives `future` until it ends or times out. One that is ready at once needs no timer.
    #[inline]
    pub(crate) async fn guard<F: Future>(
        &mut self,
        mut future: Pin<&mut F>,
    ) -> Result<F::Output, Refusal> {
        let mut timer = std::pin::pin!(None);
        poll_fn(|cx| {
            self.running = true;
            let polled = future.as_mut().poll(cx);
            self.running = false;
            match polled {
                Poll::Ready(output) => Poll::Ready(Ok(output)),
                Poll::Pending => self.poll_deadlines(timer.as_mut(), cx).map(Err),
            }
        })
        .await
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
            let BackendState { clock, circuit, .. } = self.backend.borrow();
            let (now, mut yields_at) = (clock.now(), None);
            if let (Some(permit), Some(upload)) = (&mut self.permit, &self.upload)
                && permit.probing
            {
                match PROBE_PATIENCE.saturating_sub(upload.waited(now)) {
                    Duration::ZERO => circuit.step_aside(permit),
                    left => yields_at = Some(now + left),
                }
            }
            let deadlines = [self.timeout_at, self.permit.and(self.slow_at), yields_at];
            let Some(deadline) = deadlines.into_iter().flatten().min() else {
                return Poll::Pending;
            };
            if now < deadline {
                timer.set(Some(clock.timer(deadline)));
                continue;
            }
            self.report(self.overran(deadline, now), now);
            if self.timeout_at == Some(deadline) {
                return Poll::Ready(Refusal::new(Reason::Timeout).by(&self.backend().name));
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
        if self.permit.is_none() {
            return;
        }
        let (now, slow_at) = (self.backend().clock.now(), self.slow_at.unwrap_or(Moment(u64::MAX)));
        let outcome = match outcome {
            _ if self.upload.as_ref().is_some_and(Upload::is_broken) => Outcome::Ignore,
            Outcome::Failure => Outcome::Failure,
            _ if !self.deferred && now >= slow_at => self.overran(slow_at, now),
            outcome => outcome,
        };
        self.report(outcome, now);
    }

    /// The verdict on a call that missed `deadline`: a failure, unless its client used over a tenth of the time.
    fn overran(&self, deadline: Moment, now: Moment) -> Outcome {
        match &self.upload {
            Some(upload) if upload.waited(now) > deadline.since(self.started) / 10 => {
                Outcome::Ignore
            }
            _ => Outcome::Failure,
        }
    }

    #[inline]
    fn report(&mut self, outcome: Outcome, now: Moment) {
        if let Some(permit) = self.permit.take() {
            self.backend().circuit.record(permit, outcome, now);
        }
    }
}

impl<B: Borrow<BackendState>> Drop for Call<B> {
    #[inline]
    fn drop(&mut self) {
        self.judge(match (self.running, self.deferred) {
            (true, _) => Outcome::Failure,
            (false, true) => Outcome::Success,
            (false, false) => Outcome::Ignore,
        });
    }
}
