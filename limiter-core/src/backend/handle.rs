//! The public handle to a backend.

use std::future::Future;
use std::sync::Arc;

use super::call::Call;
use super::config::BackendConfig;
use super::slots::Load;
use super::state::BackendState;
use crate::algorithms::breaker::{BreakerState, Outcome};
use crate::algorithms::fair::CallerId;
use crate::algorithms::slots::{Priority, SlotRequest};
use crate::metrics::Labels;
use crate::store::memory::Digester;
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::refusal::Refusal;
use crate::values::time::{Clock, Moment};

/// Why [`Backend::call`] gave no value.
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
    /// If a setting is out of range.
    pub fn new(name: &str, config: BackendConfig) -> Result<Self, ConfigError> {
        Self::with_clock(name, config, Clock::system())
    }

    /// Like [`new`](Self::new), on another clock.
    ///
    /// # Errors
    ///
    /// If a setting is out of range.
    pub fn with_clock(
        name: &str,
        config: BackendConfig,
        clock: Clock,
    ) -> Result<Self, ConfigError> {
        config.validate()?;
        let state = BackendState::new(name, Labels::NONE, clock);
        state.configure(&config);
        Ok(Self::of(state))
    }

    pub(crate) fn of(state: Arc<BackendState>) -> Self {
        Self { state, caller: CallerId::UNNAMED }
    }

    /// A handle to the same backend whose calls are made for `caller`, such as a user's id. Slots and
    /// the breaker are shared fairly between callers. Calls that name none all count as one caller's.
    #[must_use]
    pub fn for_caller(&self, caller: impl Key) -> Self {
        Self { state: self.state.clone(), caller: CallerId(Digester::new().digest(caller).0) }
    }

    /// Runs `future` unless the breaker is open or no slot is free. An `Err`, a panic, a timeout and a call past
    /// `slow_call` are failures. Needs a Tokio runtime with timers.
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
        let (slot, now) = self.state.take_slot(request).await.map_err(CallError::Refused)?;
        let mut call =
            Call::start(&*self.state, self.caller, slot, now).map_err(CallError::Refused)?;
        let result = call.guard(std::pin::pin!(future)).await.map_err(CallError::Refused)?;
        call.finish(judge(&result));
        result.map_err(CallError::Failed)
    }

    /// The name that it was given.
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

    /// The use of its slots.
    pub fn load(&self) -> Load {
        self.state.slots.load()
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    pub(crate) fn check(&self, priority: Priority, now: Moment) -> Result<(), Refusal> {
        self.state.check(SlotRequest { priority, caller: self.caller }, now)
    }
}
