//! The public handle to a backend.

use std::future::Future;
use std::sync::Arc;

use super::call::Call;
use super::config::BackendConfig;
use super::slots::Load;
use super::state::BackendState;
use crate::algorithms::breaker::{BreakerState, Outcome};
use crate::algorithms::slots::Priority;
use crate::metrics::Labels;
use crate::values::error::ConfigError;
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
pub struct Backend(pub(crate) Arc<BackendState>);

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
        Ok(Self(state))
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
        let (slot, now) = self.0.take_slot(priority).await.map_err(CallError::Refused)?;
        let mut call = Call::start(&*self.0, slot, now).map_err(CallError::Refused)?;
        let result = call.guard(std::pin::pin!(future)).await.map_err(CallError::Refused)?;
        call.finish(judge(&result));
        result.map_err(CallError::Failed)
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The breaker's state.
    pub fn breaker_state(&self) -> BreakerState {
        self.0.circuit.state(self.0.clock.now())
    }

    /// Refuses every call until [`unforce`](Self::unforce).
    pub fn force_open(&self) {
        self.0.circuit.force(Some(true));
    }

    /// Keeps the breaker closed, whatever fails, until [`unforce`](Self::unforce).
    pub fn force_closed(&self) {
        self.0.circuit.force(Some(false));
    }

    /// Lets a forced breaker judge for itself again, starting closed.
    pub fn unforce(&self) {
        self.0.circuit.force(None);
    }

    /// The use of its slots.
    pub fn load(&self) -> Load {
        self.0.slots.load()
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    pub(crate) fn check(&self, priority: Priority, now: Moment) -> Result<(), Refusal> {
        self.0.check(priority, now)
    }
}
