//! The rate limit and the backend that every load goes through.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};

use super::error::{CacheError, LoaderOutput};
use super::store::CacheStore;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::{Backend, CallError};
use crate::limit::limiter::Limiter;
use crate::values::refusal::Refusal;
use crate::values::time::Clock;

/// A load that hangs would keep its key from ever being loaded again.
const MAX_LOAD_TIME: Duration = Duration::from_secs(300);

pub(super) struct Budget {
    /// How long a caller's load waits for its turn; zero unless the quota is a leaky bucket.
    pub(super) max_wait: Duration,
    pub(super) backend: Backend,
    pub(super) clock: Clock,
    /// Holds this replica's attempts to refresh to the budget's quota. An attempt that the budget
    /// refuses has cost several calls to Redis by then, which 100,000 stale keys would multiply.
    pub(super) attempts: Option<Limiter>,
}

impl Budget {
    pub(super) fn has_attempts_left(&self) -> bool {
        self.attempts.as_ref().is_none_or(|attempts| attempts.peek(()).is_allowed())
    }

    pub(super) fn take_attempt(&self) -> bool {
        self.attempts.as_ref().is_none_or(|attempts| attempts.check(()).is_allowed())
    }

    /// Runs `load` if the backend and the bucket in `store` both admit it.
    pub(super) async fn run<K, V>(
        &self,
        store: &CacheStore<K, V>,
        priority: Priority,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> Result<Option<V>, CacheError> {
        // An open breaker should cost no tokens.
        self.backend.check(priority, self.clock.now()).map_err(CacheError::Refused)?;
        let max_wait = if priority == Priority::Low { Duration::ZERO } else { self.max_wait };
        if let Some(refused) = store.charge_load(max_wait).await?.filter(|own| !own.is_allowed()) {
            return Err(CacheError::overloaded(refused.retry_after().unwrap_or(Refusal::SOON)));
        }
        let judge = |output: &LoaderOutput<V>| {
            if output.is_ok() { Outcome::Success } else { Outcome::Failure }
        };
        let call = pin!(self.backend.call_as(priority, load, judge));
        match select(call, pin!(self.clock.timer(self.clock.now() + MAX_LOAD_TIME))).await {
            Either::Left((result, _)) => result.map_err(|error| match error {
                CallError::Failed(error) => CacheError::Load(error.into()),
                CallError::Refused(refusal) => CacheError::Refused(refusal),
            }),
            Either::Right(_) => Err(CacheError::timed_out()),
        }
    }
}
