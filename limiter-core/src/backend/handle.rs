//! The public handle to a backend.

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use super::attempts::{Attempts, Retry};
use super::call::Call;
use super::config::BackendConfig;
use super::request::CallRequest;
use super::slots::Load;
use super::state::BackendState;
use crate::algorithms::breaker::{BreakerState, Outcome};
use crate::algorithms::fair::CallerId;
use crate::algorithms::pause::RampPoint;
use crate::algorithms::slots::{Priority, SlotRequest};
use crate::metrics::Labels;
use crate::store::memory::Digester;
use crate::values::error::{ConfigError, require};
use crate::values::key::Key;
use crate::values::refusal::Refusal;
use crate::values::time::{Clock, Moment};

/// Why [`Backend::call`] or [`Backend::retry`] gave no value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError<E> {
    /// The call was not made, or was cancelled at the timeout.
    #[error(transparent)]
    Refused(Refusal),
    /// The call's own error.
    #[error(transparent)]
    Failed(E),
}

/// A circuit breaker, a limit on concurrency and a timeout around any future. Clones share them.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
/// use limiter_core::{Backend, BackendConfig};
///
/// let db = Backend::new("db", BackendConfig::new().timeout(Duration::from_secs(2)))?;
/// let rows = db.call(async { Ok::<_, std::io::Error>(3) }).await?;
/// assert_eq!(rows, 3);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Backend {
    state: Arc<BackendState>,
    caller: CallerId,
}

impl Backend {
    /// A backend on real time. `name` appears in refusals and logs.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or `config` names limits, which only a gate has.
    pub fn new(name: &str, config: BackendConfig) -> Result<Self, ConfigError> {
        Self::with_clock(name, config, Clock::system())
    }

    /// Like [`new`](Self::new), on another clock.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_clock(
        name: &str,
        config: BackendConfig,
        clock: Clock,
    ) -> Result<Self, ConfigError> {
        config.validate()?;
        let in_gate = "only a gate has limits; define both there, and use `gate.backend(name)`";
        require(config.limits.is_empty(), "limits", in_gate)?;
        let state = BackendState::new(name, Labels::NONE, clock);
        state.configure(&config, None);
        Ok(Self::of(state))
    }

    pub(crate) fn of(state: Arc<BackendState>) -> Self {
        Self { state, caller: CallerId::UNNAMED }
    }

    /// A handle to the same backend whose calls are made for `caller`, such as a user's id. Slots and
    /// the breaker are shared fairly between callers. Calls that name none all count as one caller's.
    #[must_use]
    pub fn for_caller(&self, caller: impl Key) -> Self {
        Self { caller: CallerId(Digester::new().digest(caller).0), ..self.clone() }
    }

    /// Runs `future` unless the backend is paused, over its limits, out of slots or has an open breaker.
    /// An `Err`, a panic, a timeout and a call past `slow_call` are failures. Needs a Tokio runtime with timers.
    ///
    /// # Errors
    ///
    /// The refusal, or the future's own error.
    #[inline]
    pub fn call<T, E>(
        &self,
        future: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, CallError<E>>> {
        let judge = |result: &Result<T, E>| match result {
            Ok(_) => Outcome::Success,
            Err(_) => Outcome::Failure,
        };
        self.call_as(Priority::Normal, future, judge)
    }

    /// Like [`call`](Self::call), at a `priority`, and with `judge` saying which results are the
    /// backend's fault: "no such row" is an error, but no failure.
    ///
    /// # Errors
    ///
    /// The refusal, or the future's own error.
    #[inline]
    pub async fn call_as<T, E>(
        &self,
        priority: Priority,
        future: impl Future<Output = Result<T, E>>,
        judge: impl FnOnce(&Result<T, E>) -> Outcome,
    ) -> Result<T, CallError<E>> {
        let request = SlotRequest { priority, caller: self.caller };
        let mut call = Call::new(&*self.state);
        CallRequest::new(request).enter(&mut call).await.map_err(CallError::Refused)?;
        let result = call.guard(std::pin::pin!(future)).await.map_err(CallError::Refused)?;
        call.finish(judge(&result));
        result.map_err(CallError::Failed)
    }

    /// Like [`call`](Self::call), and after an `Err` calls `attempt` again, as far as the backend's
    /// [`RetryConfig`](crate::RetryConfig) allows. Use it only for work that is safe to repeat.
    ///
    /// A refusal is never retried, and no retry outlasts the backend's timeout, counted from the start.
    ///
    /// # Errors
    ///
    /// The last attempt's own error, the first one's refusal, or the timeout.
    pub async fn retry<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T, CallError<E>> {
        let judge = |result: &Result<T, E>| match result {
            Ok(_) => Retry::Never(Outcome::Success),
            Err(_) => Retry::Soon,
        };
        self.retry_as(Priority::Normal, attempt, judge).await
    }

    /// Like [`retry`](Self::retry), at a `priority`, and with `judge` saying which results are final and
    /// which ask for a wait.
    ///
    /// # Errors
    ///
    /// The last attempt's own error, the first one's refusal, or the timeout.
    pub async fn retry_as<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        priority: Priority,
        mut attempt: impl FnMut() -> F,
        mut judge: impl FnMut(&Result<T, E>) -> Retry,
    ) -> Result<T, CallError<E>> {
        let mut attempts = self.attempts(priority);
        attempts.start().await.map_err(CallError::Refused)?;
        loop {
            let result = attempts.run(attempt()).await.map_err(CallError::Refused)?;
            let retry = judge(&result);
            if !attempts.again(retry).await {
                return result.map_err(CallError::Failed);
            }
        }
    }

    pub(crate) fn attempts(&self, priority: Priority) -> Attempts<'_> {
        Attempts::new(&self.state, SlotRequest { priority, caller: self.caller })
    }

    /// Refuses calls for `length`, or for the backend's `max_pause` if that is shorter, on every replica that
    /// shares the gate's store. They then resume gradually. It never shortens a pause that is running.
    ///
    /// A call that is refused meanwhile is told to wait until all calls pass again.
    pub fn pause(&self, length: Duration) {
        self.state.pause_for(length);
    }

    /// The time until every call passes again, if this replica knows of a pause.
    pub fn paused_for(&self) -> Option<Duration> {
        let left =
            self.state.pause.current().resumes_at(RampPoint::END).since(self.state.clock.now());
        Some(left).filter(|left| !left.is_zero())
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.state.clock
    }

    /// The name that the backend was given.
    pub fn name(&self) -> &str {
        &self.state.name
    }

    /// The breaker's state.
    pub fn breaker_state(&self) -> BreakerState {
        self.state.circuit.state(self.state.clock.now())
    }

    /// The number of callers that the breaker has cut off while it serves the others.
    pub fn cut_off(&self) -> usize {
        self.state.circuit.cut_off()
    }

    /// Refuses every call until [`unforce`](Self::unforce).
    pub fn force_open(&self) {
        self.state.force(Some(true));
    }

    /// Keeps the breaker closed, whatever fails, until [`unforce`](Self::unforce).
    pub fn force_closed(&self) {
        self.state.force(Some(false));
    }

    /// Lets a forced breaker judge for itself again, starting closed.
    pub fn unforce(&self) {
        self.state.force(None);
    }

    /// The use of the backend's slots.
    pub fn load(&self) -> Load {
        self.state.slots.load()
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    pub(crate) fn check(&self, priority: Priority, now: Moment) -> Result<(), Refusal> {
        self.state.check(SlotRequest { priority, caller: self.caller }, now)
    }
}
