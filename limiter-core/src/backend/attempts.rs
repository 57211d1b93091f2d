//! The attempts at one call: whether there is a next one, and when.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, OptionFuture, select};

use super::call::Call;
use super::request::CallRequest;
use super::state::BackendState;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::pause::RampPoint;
use crate::algorithms::retry::MAX_WAIT;
use crate::algorithms::slots::SlotRequest;
use crate::values::refusal::Refusal;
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

/// The attempts at one call. After [`Self::start`], its user calls [`Self::run`] and [`Self::again`] in turn, for
/// as long as the latter says so.
pub(crate) struct Attempts<'b> {
    state: &'b Arc<BackendState>,
    request: SlotRequest,
    /// The attempts so far, the current one included.
    made: u64,
    /// When the backend's `timeout` ends, counted from before the first attempt.
    deadline: Option<Moment>,
    /// The latest attempt. It holds nothing once a retry has been planned.
    pub(crate) call: Call<Arc<BackendState>>,
}

/// When a retry is to be made.
#[derive(Clone, Copy)]
struct Plan {
    at: Moment,
    point: RampPoint,
    /// The retry does not wait beyond this, for a pause that grows, a turn or a slot.
    latest: Moment,
}

impl<'b> Attempts<'b> {
    pub(super) fn new(state: &'b Arc<BackendState>, request: SlotRequest) -> Self {
        let deadline = state.timeout.after(state.clock.now());
        Self { state, request, made: 1, deadline, call: Call::new(state.clone()) }
    }

    /// Starts the first attempt, unless the backend refuses it.
    pub(crate) async fn start(&mut self) -> Result<(), Refusal> {
        CallRequest::new(self.request).enter(&mut self.call).await?;
        self.state.retries.count_call(self.call.started);
        Ok(())
    }

    /// Whether the backend's settings allow no attempt after the current one.
    pub(crate) fn is_last(&self) -> bool {
        self.made >= self.state.retries.config().attempts
    }

    /// Drives the attempt that has been started, until it ends or times out.
    pub(crate) async fn run<F: Future>(&mut self, attempt: F) -> Result<F::Output, Refusal> {
        self.call.guard(pin!(attempt)).await
    }

    /// Reports the attempt that has ended. If it is to be retried, waits for that, and returns whether the next
    /// one has been started. Otherwise its result stands.
    pub(crate) async fn again(&mut self, retry: Retry) -> bool {
        self.call.answer(retry.outcome());
        let plan = match retry {
            Retry::Never(_) => None,
            Retry::Soon => self.plan(Duration::ZERO),
            Retry::After(wait) => self.plan(wait),
        };
        let Some(plan) = plan else { return false };
        // No slot is held during the wait.
        self.call = Call::new(self.state.clone());
        let too_late = Box::pin(self.state.clock.timer(plan.latest));
        let Either::Right((Some(call), _)) =
            select(too_late, Box::pin(self.start_retry(plan))).await
        else {
            return false;
        };
        (self.call, self.made) = (call, self.made + 1);
        self.deadline.iter().for_each(|deadline| self.call.time_out_by(*deadline));
        true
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

    /// `None` if the backend refuses the retry, or its time has passed.
    async fn start_retry(
        &self,
        Plan { mut at, point, latest }: Plan,
    ) -> Option<Call<Arc<BackendState>>> {
        let BackendState { clock, pause, .. } = &**self.state;
        let mut reached = clock.now();
        // The answers to other calls may lengthen a pause meanwhile.
        while reached < at && at < latest {
            clock.timer(at).await;
            reached = at;
            OptionFuture::from(self.state.refresh_pause(true)).await;
            at = at.max(pause.current().resumes_at(point));
        }
        // A runtime that is behind may not have fired the timer for `latest` yet.
        let mut call = (clock.now() < latest).then(|| Call::new(self.state.clone()))?;
        let request = CallRequest { point: Some(point), ..CallRequest::new(self.request) };
        request.enter(&mut call).await.ok()?;
        Some(call)
    }
}
