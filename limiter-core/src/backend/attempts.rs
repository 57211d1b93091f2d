//! The attempts at one call: whether there is a next one, and when.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, OptionFuture, select};

use super::call::Call;
use super::entry::Entry;
use super::state::BackendState;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::pause::RampPoint;
use crate::algorithms::retry::MAX_WAIT;
use crate::algorithms::slots::SlotRequest;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Moment;

/// What the result of one attempt calls for. See [`Backend::retry_as`](crate::Backend::retry_as).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    /// The result is final, and this is what it says about the backend.
    Never(Outcome),
    /// The backend has failed, and another attempt may succeed.
    Soon,
    /// The backend has asked for this wait, which is no failure. Only this call waits; to hold back the
    /// others, [pause](crate::Backend::pause) the backend too.
    After(Duration),
}

impl Retry {
    /// What the breaker is told.
    pub(crate) fn outcome(self) -> Outcome {
        match self {
            Self::Never(outcome) => outcome,
            Self::Soon => Outcome::Failure,
            Self::After(_) => Outcome::Ignore,
        }
    }
}

/// Its user calls [`Self::make`] and [`Self::judge`] in turn, for as long as the latter says so.
pub(crate) struct Attempts<'b> {
    state: &'b Arc<BackendState>,
    request: SlotRequest,
    made: u64,
    /// When the backend's `timeout` ends, counted from before the first attempt.
    deadline: Option<Moment>,
    next: Option<Plan>,
    /// The latest attempt.
    call: Option<Call<Arc<BackendState>>>,
}

/// When a retry is to be made.
#[derive(Clone, Copy)]
struct Plan {
    at: Moment,
    point: RampPoint,
    /// It does not wait beyond this for a pause that grows meanwhile.
    latest: Moment,
}

impl<'b> Attempts<'b> {
    pub(super) fn new(state: &'b Arc<BackendState>, request: SlotRequest) -> Self {
        let deadline = state.timeout.after(state.clock.now());
        Self { state, request, made: 0, deadline, next: None, call: None }
    }

    /// Makes the next attempt, when its time has come. `begin` is called only if the backend lets it through.
    pub(crate) async fn make<F: Future>(
        &mut self,
        begin: impl FnOnce() -> F,
    ) -> Result<F::Output, Refusal> {
        let (state, deadline) = (self.state, self.next.and(self.deadline));
        let attempt = pin!(self.wait_and_make(begin));
        let Some(deadline) = deadline else { return attempt.await };
        match select(attempt, Box::pin(state.clock.timer(deadline))).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => Err(Refusal::new(Reason::Timeout).by(&state.name)),
        }
    }

    async fn wait_and_make<F: Future>(
        &mut self,
        begin: impl FnOnce() -> F,
    ) -> Result<F::Output, Refusal> {
        let (state, request) = (self.state, self.request);
        if let Some(plan) = self.next {
            Box::pin(wait(state, plan)).await;
        }
        let point = self.next.map(|plan| plan.point);
        let entry = Entry { point, ..Entry::new(request) };
        let mut call = Call::new(state.clone());
        if let Some(wait) = entry.start(&mut call)? {
            wait.await?;
        }
        if self.made == 0 {
            state.retries.count_call(state.clock.now());
        }
        self.made += 1;
        let output = call.guard(pin!(begin())).await?;
        self.call = Some(call);
        Ok(output)
    }

    /// Reports the attempt that has just been made. Returns whether another is to follow.
    pub(crate) fn judge(&mut self, retry: Retry) -> bool {
        self.call.iter_mut().for_each(|call| call.answer(retry.outcome()));
        self.next = match retry {
            Retry::Never(_) => None,
            Retry::Soon => self.plan(Duration::ZERO),
            Retry::After(wait) => self.plan(wait),
        };
        // No slot is held during the wait.
        self.call.take_if(|_| self.next.is_some());
        self.next.is_some()
    }

    /// `None` if a retry would come too late, or be refused by the breaker or the budget.
    fn plan(&self, asked_for: Duration) -> Option<Plan> {
        let BackendState { retries, clock, pause, circuit, .. } = &**self.state;
        let (config, now, point) = (retries.config(), clock.now(), RampPoint::random());
        let latest = self.deadline.unwrap_or(now + MAX_WAIT);
        let backoff = config.max_backoff(self.made).mul_f64(fastrand::f64());
        let at = (now + asked_for + backoff).max(pause.current().resumes_at(point));
        let may_retry = self.made < config.attempts
            && at < latest
            && circuit.check(self.request.caller, now).is_ok()
            && retries.take(now);
        may_retry.then_some(Plan { at, point, latest })
    }

    /// The last attempt, for an answer whose body is still to come.
    pub(crate) fn into_call(self) -> Option<Call<Arc<BackendState>>> {
        self.call
    }
}

/// Waits for the time of a retry. The answers to other calls may lengthen a pause meanwhile.
async fn wait(state: &BackendState, Plan { mut at, point, latest }: Plan) {
    while at < latest && state.clock.now() < at {
        state.clock.timer(at).await;
        OptionFuture::from(state.ask_fleet(true)).await;
        at = at.max(state.pause.current().resumes_at(point));
    }
}
