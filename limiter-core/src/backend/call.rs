//! One call to a backend, from its permit to its verdict.

use std::borrow::Borrow;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::slots::Slot;
use super::state::BackendState;
use super::upload::Upload;
use crate::algorithms::breaker::{Outcome, Permit, Report};
use crate::algorithms::fair::CallerId;
use crate::algorithms::slots::Ending;
use crate::limit::Charges;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Moment, Timer};

/// How long a probe may wait for its client before another call gets its place. Otherwise a few
/// stalled uploads could keep everyone from a backend that has recovered.
const PROBE_PATIENCE: Duration = Duration::from_millis(250);

/// A call in progress. It reports to the breaker at the latest when it is dropped.
pub(crate) struct Call<B: Borrow<BackendState>> {
    backend: B,
    /// The breaker's permit, until the call is judged. `None` from the start if the breaker is off.
    permit: Option<Permit>,
    pub(super) slot: Option<Slot>,
    /// The charges to the backend's limits. Once the call has started, they are kept only for their places in flight.
    pub(crate) charges: Option<Box<Charges>>,
    pub(super) started: Moment,
    /// The deadlines follow the backend's settings as they were when the call started.
    timeout_at: Option<Moment>,
    slow_at: Option<Moment>,
    stage: Stage,
    is_disregarded: bool,
    upload: Option<Upload>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    /// The user's code is being polled, so that a drop now means a panic.
    Running,
    /// See [`Call::defer`].
    Deferred,
    /// A good answer began at this moment. It is reported once its body is known to be whole or a stream.
    Answered(Moment),
    /// The breaker has been told of a good head, and is yet to hear how the body ends.
    Streaming,
}

impl<B: Borrow<BackendState>> Call<B> {
    /// A call that holds nothing yet. A [`CallRequest`](super::CallRequest) starts it.
    #[inline(always)]
    pub(crate) fn new(backend: B) -> Self {
        Self {
            backend,
            permit: None,
            slot: None,
            charges: None,
            started: Moment::default(),
            timeout_at: None,
            slow_at: None,
            stage: Stage::Waiting,
            is_disregarded: false,
            upload: None,
        }
    }

    /// Takes the breaker's permit, and makes the charges final.
    #[inline(always)]
    pub(super) fn start(&mut self, caller: CallerId, now: Moment) -> Result<(), Refusal> {
        let state = self.backend.borrow();
        let permit = state.circuit.admit(caller, now)?;
        (self.started, self.timeout_at, self.slow_at) =
            (now, state.timeout.after(now), state.slow_call.after(now));
        self.permit = Some(permit).filter(|permit| permit.probing || self.slow_at.is_some());
        if let Some(slot) = &mut self.slot {
            slot.ending = Ending::GaveUp;
        }
        if let Some(charges) = self.charges.take() {
            self.charges = charges.keep();
        }
        Ok(())
    }

    /// Shortens the timeout of a call that has started.
    pub(super) fn time_out_by(&mut self, deadline: Moment) {
        self.timeout_at = Some(self.timeout_at.map_or(deadline, |own| own.min(deadline)));
    }

    /// Puts off the verdict on a call whose answer has begun, but can still fail. The call no longer
    /// holds a probe's place, and is not slow however long it goes on.
    pub(crate) fn defer(&mut self) {
        self.stage = Stage::Deferred;
        if let Some(slot) = &mut self.slot {
            slot.ending = Ending::Served;
        }
        if let Some(permit) = self.permit.as_mut().filter(|permit| permit.probing) {
            self.backend.borrow().circuit.release_probe(permit);
        }
    }

    pub(crate) fn is_unjudged(&self) -> bool {
        self.permit.is_some()
    }

    pub(crate) fn is_deferred(&self) -> bool {
        self.stage == Stage::Deferred
    }

    /// Takes the slot out, for a call whose work goes on after it is judged.
    #[inline]
    pub(crate) fn take_slot(&mut self) -> Option<Slot> {
        let mut slot = self.slot.take()?;
        slot.client_wait +=
            self.upload.as_ref().map_or(Duration::ZERO, |own| own.waited(slot.now()));
        Some(slot)
    }

    /// Makes this a call that says nothing about the backend, whatever becomes of it.
    pub(crate) fn disregard(&mut self) {
        self.finish(Outcome::Ignore);
        self.is_disregarded = true;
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
            self.stage = Stage::Running;
            let polled = future.as_mut().poll(cx);
            self.stage = Stage::Waiting;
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
                    Duration::ZERO => circuit.release_probe(permit),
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
            self.report(Report::Judged(self.overran(deadline, now)), now);
            if self.timeout_at == Some(deadline) {
                return Poll::Ready(Refusal::new(Reason::Timeout).by(&self.backend().name));
            }
        }
    }

    /// Judges a call that has ended with `outcome`.
    #[inline(always)]
    pub(crate) fn finish(&mut self, outcome: Outcome) {
        if let Some((outcome, now)) = self.conclude(outcome) {
            self.report(Report::Judged(outcome), now);
        }
    }

    /// Judges the head of an answer whose body is still to come. A probe is judged by its head alone,
    /// so that a long stream cannot keep the breaker from closing.
    #[inline]
    pub(crate) fn answer(&mut self, outcome: Outcome) {
        match self.conclude(outcome) {
            Some((Outcome::Success, now)) if self.permit.is_some_and(|own| !own.probing) => {
                self.stage = Stage::Answered(now);
            }
            Some((outcome, now)) => self.report(Report::Judged(outcome), now),
            None => {}
        }
    }

    /// Takes note that the answer's body is a stream, which may yet break.
    pub(crate) fn stream(&mut self) {
        if let (Stage::Answered(at), Some(permit)) = (self.stage, self.permit) {
            self.stage = Stage::Streaming;
            self.backend().circuit.record(permit, Report::StreamBegan, at);
        }
    }

    /// Judges a call whose answer has failed after its head.
    pub(crate) fn break_off(&mut self) {
        if self.stage == Stage::Streaming && !self.has_broken_upload() {
            self.report(Report::StreamBroke, self.backend().clock.now());
        }
        self.finish(Outcome::Failure);
    }

    fn has_broken_upload(&self) -> bool {
        self.upload.as_ref().is_some_and(Upload::is_broken)
    }

    /// Tells the slot how the call has ended. Returns what to tell the breaker, and the time.
    #[inline(always)]
    fn conclude(&mut self, outcome: Outcome) -> Option<(Outcome, Moment)> {
        if let Some(slot) = self.slot.as_mut().filter(|_| !self.is_disregarded) {
            slot.ending = match outcome {
                Outcome::Success => Ending::Served,
                Outcome::Failure => Ending::Failed,
                Outcome::Ignore => Ending::Unused,
            };
        }
        self.permit?;
        let now = self.backend().clock.now();
        Some((self.verdict(outcome, now), now))
    }

    #[inline(always)]
    fn verdict(&self, outcome: Outcome, now: Moment) -> Outcome {
        let slow_at = self.slow_at.unwrap_or(Moment(u64::MAX));
        match outcome {
            _ if self.has_broken_upload() => Outcome::Ignore,
            Outcome::Failure => Outcome::Failure,
            _ if now >= slow_at && !self.is_deferred() => self.overran(slow_at, now),
            outcome => outcome,
        }
    }

    /// Reports a call that is dropped before the breaker has heard its end.
    #[inline(never)]
    fn report_dropped(&mut self) {
        if let Stage::Answered(at) = self.stage {
            return self.report(Report::Judged(Outcome::Success), at);
        }
        let BackendState { clock, circuit, .. } = self.backend();
        let now = clock.now();
        let report = match self.stage {
            Stage::Streaming if std::thread::panicking() => Report::StreamBroke,
            Stage::Streaming | Stage::Answered(_) => Report::StreamEnded,
            Stage::Running => Report::Judged(self.verdict(Outcome::Failure, now)),
            Stage::Deferred => Report::Judged(self.verdict(Outcome::Success, now)),
            Stage::Waiting => match self.verdict(Outcome::Ignore, now) {
                Outcome::Ignore
                    if circuit.is_overdue(now.since(self.started))
                        && self.verdict(self.overran(now, now), now) == Outcome::Failure =>
                {
                    Report::Abandoned
                }
                outcome => Report::Judged(outcome),
            },
        };
        self.report(report, now);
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

    #[inline(always)]
    fn report(&mut self, report: Report, now: Moment) {
        if let Some(permit) = self.permit.take() {
            self.backend().circuit.record(permit, report, now);
        }
    }
}

impl<B: Borrow<BackendState>> Drop for Call<B> {
    #[inline]
    fn drop(&mut self) {
        if self.permit.is_some() {
            self.report_dropped();
        }
        if self.upload.is_some() {
            drop(self.take_slot());
        }
    }
}
