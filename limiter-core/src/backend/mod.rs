//! Guards for calls to something that can fail or slow down.

mod call;
mod circuit;
mod config;
mod slots;
mod upload;

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::call::Call;
use self::circuit::Circuit;
pub use self::config::BackendConfig;
pub use self::slots::Load;
use self::slots::Slots;
pub(crate) use self::slots::{Entry, Slot};
pub use self::upload::Upload;
use crate::algorithms::breaker::{BreakerState, Outcome};
use crate::algorithms::slots::{Concurrency, Priority};
use crate::values::error::ConfigError;
use crate::values::rate::Span;
use crate::values::refusal::{Reason, Refusal};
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
pub struct Backend(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    name: Arc<str>,
    clock: Clock,
    config: BackendConfig,
    /// There even if the breaker is off, so that it can be forced open.
    circuit: Arc<Circuit>,
    slots: Option<Arc<Slots>>,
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
        Self::succeeding(None, name, config, clock)
    }

    /// A backend that shares the breaker and the slots of `old`. They keep their old settings until
    /// [`Self::take_over`].
    pub(crate) fn succeeding(
        old: Option<&Self>,
        name: &str,
        config: BackendConfig,
        clock: Clock,
    ) -> Result<Self, ConfigError> {
        config.validate()?;
        let name = Arc::<str>::from(name);
        let circuit = || Arc::new(Circuit::new(name.clone(), config.breaker.unwrap_or_default()));
        let slots = |concurrency| {
            let new = || Slots::new(name.clone(), concurrency, config.max_hold, clock.clone());
            old.and_then(|old| old.0.slots.clone()).unwrap_or_else(new)
        };
        let (circuit, slots) =
            (old.map_or_else(circuit, |old| old.0.circuit.clone()), config.concurrency.map(slots));
        Ok(Self(Arc::new(Shared { name, clock, config, circuit, slots })))
    }

    pub(crate) fn take_over(&self) {
        let Shared { config, circuit, slots, .. } = &*self.0;
        circuit.configure(config.breaker);
        if let (Some(slots), Some(concurrency)) = (slots, config.concurrency) {
            slots.configure(concurrency, config.max_hold);
        }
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
        let mut now = self.0.clock.now();
        let slot = match self.enter(priority, now).map_err(CallError::Refused)? {
            Entry::Now(slot) => slot,
            Entry::Queued(queued) => {
                let slot = Box::pin(queued.slot()).await.map_err(CallError::Refused)?;
                now = self.0.clock.now();
                Some(slot)
            }
        };
        let mut call = Call::start(self, slot, now).map_err(CallError::Refused)?;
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
        self.0.slots.as_ref().map(Slots::load).unwrap_or_default()
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    #[inline]
    pub(crate) fn check(&self, priority: Priority, now: Moment) -> Result<(), Refusal> {
        self.0.circuit.check(now).map_err(|wait| self.open(wait))?;
        self.0.slots.as_ref().map_or(Ok(()), |slots| slots.check(priority, now))
    }

    /// Asks for a slot.
    #[inline]
    pub(crate) fn enter(&self, priority: Priority, now: Moment) -> Result<Entry, Refusal> {
        let Some(slots) = &self.0.slots else { return Ok(Entry::Now(None)) };
        self.0.circuit.check(now).map_err(|wait| self.open(wait))?;
        slots.enter(priority, now)
    }

    fn open(&self, wait: Duration) -> Refusal {
        self.refusal(Reason::BreakerOpen).retry_in(wait)
    }

    fn refusal(&self, reason: Reason) -> Refusal {
        Refusal::new(reason).by(&self.0.name)
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let BackendConfig { timeout, breaker, concurrency, .. } = self.0.config;
        write!(f, "{}: {}", self.0.name, if breaker.is_some() { "breaker" } else { "no breaker" })?;
        match concurrency {
            Some(Concurrency::Fixed(slots)) => write!(f, ", concurrency {slots}")?,
            Some(Concurrency::Auto) => f.write_str(", concurrency auto")?,
            None => {}
        }
        timeout.map_or(Ok(()), |timeout| write!(f, ", timeout {}", Span(timeout)))
    }
}
