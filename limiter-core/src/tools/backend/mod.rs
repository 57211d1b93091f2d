//! Guards for calls to something that can fail or slow down.

mod call;
mod circuit;
mod upload;

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::call::Call;
use self::circuit::Circuit;
pub use self::upload::Upload;
use crate::decisions::breaker::{BreakerConfig, BreakerState, Outcome, require_span};
use crate::values::error::ConfigError;
use crate::values::rate::Span;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::{Clock, Moment};

/// The settings of a [`Backend`]: a `[backends.NAME]` table.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct BackendConfig {
    pub(crate) timeout: Option<Duration>,
    pub(crate) breaker: Option<BreakerConfig>,
}

impl BackendConfig {
    /// The default breaker and no timeout.
    pub fn new() -> Self {
        Self { timeout: None, breaker: Some(BreakerConfig::new()) }
    }

    /// Cancels a call that has not answered in this time. Default none.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets the breaker; `None` turns it off.
    pub fn breaker(self, breaker: impl Into<Option<BreakerConfig>>) -> Self {
        Self { breaker: breaker.into(), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.timeout.map_or(Ok(()), |timeout| require_span(timeout, "timeout"))?;
        self.breaker.map_or(Ok(()), |breaker| breaker.validate().map_err(|e| e.within("breaker")))
    }
}

impl Default for BackendConfig {
    fn default() -> Self {
        Self::new()
    }
}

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

/// A circuit breaker and a timeout around any future. Clones share them.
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
pub struct Backend(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: Arc<str>,
    clock: Clock,
    timeout: Option<Duration>,
    slow_call: Duration,
    circuit: Option<Circuit>,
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
        let name = Arc::<str>::from(name);
        Ok(Self(Arc::new(Shared {
            circuit: config.breaker.map(|breaker| Circuit::new(name.clone(), breaker)),
            slow_call: config.breaker.unwrap_or_default().slow_call,
            timeout: config.timeout,
            name,
            clock,
        })))
    }

    /// Runs `future` unless the breaker is open. An `Err`, a panic, a timeout and a call past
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
        self.call_judged(future, judge)
    }

    /// Like [`call`](Self::call), with `judge` saying which results are the backend's fault: "no
    /// such row" is an error, but no failure.
    ///
    /// # Errors
    ///
    /// The refusal, or the future's own error.
    #[inline]
    pub async fn call_judged<T, E>(
        &self,
        future: impl Future<Output = Result<T, E>>,
        judge: impl FnOnce(&Result<T, E>) -> Outcome,
    ) -> Result<T, CallError<E>> {
        let mut call = Call::start(self, self.0.clock.now()).map_err(CallError::Refused)?;
        let (mut future, mut timer) = (pin!(future), pin!(None));
        let result = poll_fn(|cx| call.poll(future.as_mut(), timer.as_mut(), cx)).await;
        let result = result.map_err(CallError::Refused)?;
        call.finish(judge(&result));
        result.map_err(CallError::Failed)
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The breaker's state; always closed if there is none.
    pub fn breaker_state(&self) -> BreakerState {
        let state = |circuit: &Circuit| circuit.state(self.0.clock.now());
        self.0.circuit.as_ref().map_or(BreakerState::Closed, state)
    }

    /// Whether a call would be let through, without taking a permit.
    #[inline]
    pub(crate) fn check(&self, now: Moment) -> Result<(), Refusal> {
        let verdict = self.0.circuit.as_ref().map_or(Ok(()), |circuit| circuit.check(now));
        verdict.map_err(|wait| self.refusal(Reason::BreakerOpen).retry_in(wait))
    }

    pub(crate) fn refusal(&self, reason: Reason) -> Refusal {
        Refusal::new(reason).by(&self.0.name)
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let breaker = if self.0.circuit.is_some() { "breaker" } else { "no breaker" };
        write!(f, "{}: {breaker}", self.0.name)?;
        self.0.timeout.map_or(Ok(()), |timeout| write!(f, ", timeout {}", Span(timeout)))
    }
}
