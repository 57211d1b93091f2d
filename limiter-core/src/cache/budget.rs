//! The throttle and the backend that every load goes through.

use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};

use super::CacheError;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::{Backend, CallError};
use crate::limit::limiter::Limiter;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Clock;

/// A load that hangs would keep its key from ever being loaded again.
const LONGEST_LOAD: Duration = Duration::from_secs(300);

pub(super) enum Rate {
    Local(Limiter),
    #[cfg(feature = "redis")]
    Shared(crate::limit::redis_limiter::RedisLimiter),
}

pub(super) struct Budget {
    pub(super) rate: Option<Rate>,
    /// How long a load waits for its turn; zero unless the quota is a leaky bucket.
    pub(super) patience: Duration,
    pub(super) backend: Backend,
    pub(super) clock: Clock,
    /// Holds this replica's attempts to refresh to the same quota. One that the budget refuses has
    /// cost several calls to Redis by then, which 100,000 stale keys would multiply.
    pub(super) attempts: Option<Limiter>,
}

impl Budget {
    pub(super) fn has_attempts_left(&self) -> bool {
        self.attempts.as_ref().is_none_or(|attempts| attempts.peek(()).is_allowed())
    }

    pub(super) fn take_attempt(&self) -> bool {
        self.attempts.as_ref().is_none_or(|attempts| attempts.check(()).is_allowed())
    }

    pub(super) async fn run<T, E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        priority: Priority,
        load: impl Future<Output = Result<T, E>>,
    ) -> Result<T, CacheError> {
        // An open breaker should cost no tokens.
        self.backend.check(priority, self.clock.now()).map_err(CacheError::Refused)?;
        self.take_turn(if priority == Priority::Low { Duration::ZERO } else { self.patience })
            .await?;
        let judge = |result: &Result<T, E>| {
            if result.is_ok() { Outcome::Success } else { Outcome::Failure }
        };
        let call = pin!(self.backend.call_as(priority, load, judge));
        match select(call, pin!(self.clock.timer(self.clock.now() + LONGEST_LOAD))).await {
            Either::Left((Ok(value), _)) => Ok(value),
            Either::Left((Err(CallError::Failed(error)), _)) => {
                Err(CacheError::Load(error.into().into()))
            }
            Either::Left((Err(CallError::Refused(refusal)), _)) => {
                Err(CacheError::Refused(refusal))
            }
            Either::Right(_) => Err(CacheError::late()),
        }
    }

    async fn take_turn(&self, patience: Duration) -> Result<(), CacheError> {
        let decision = match &self.rate {
            None => return Ok(()),
            Some(Rate::Local(limiter)) => limiter.wait((), 1, patience).await,
            #[cfg(feature = "redis")]
            Some(Rate::Shared(limiter)) => limiter.wait((), 1, patience).await?,
        };
        if decision.is_allowed() {
            return Ok(());
        }
        let wait = decision.retry_after().unwrap_or(Refusal::SOON);
        // The caller has done nothing wrong, so this is a 503, not a 429.
        Err(CacheError::Refused(Refusal::new(Reason::Overloaded).retry_in(wait)))
    }
}
