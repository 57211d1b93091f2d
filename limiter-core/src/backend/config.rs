//! A backend's settings.

use std::time::Duration;

use crate::algorithms::adaptive::MAX_SLOTS;
use crate::algorithms::breaker::BreakerConfig;
use crate::algorithms::slots::Concurrency;
use crate::values::error::{ConfigError, require, require_span};
use crate::values::rate::Span;

/// The settings of a [`Backend`](crate::Backend): a `[backends.NAME]` table.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct BackendConfig {
    pub(crate) timeout: Option<Duration>,
    pub(crate) breaker: Option<BreakerConfig>,
    pub(crate) concurrency: Option<Concurrency>,
    pub(crate) max_hold: Duration,
}

impl BackendConfig {
    /// The default breaker, no timeout and no limit on concurrency.
    pub fn new() -> Self {
        Self {
            timeout: None,
            breaker: Some(BreakerConfig::new()),
            concurrency: None,
            max_hold: Duration::from_secs(60),
        }
    }

    /// Cancels a call that has not answered in this time. Default none.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets the breaker; `None` turns it off.
    pub fn breaker(self, breaker: impl Into<Option<BreakerConfig>>) -> Self {
        Self { breaker: breaker.into(), ..self }
    }

    /// Limits the calls in flight. Default none.
    pub fn concurrency(self, concurrency: Concurrency) -> Self {
        Self { concurrency: Some(concurrency), ..self }
    }

    /// The longest that one call keeps its slot; it may run on without. Default 60 s.
    pub fn max_hold(self, max_hold: Duration) -> Self {
        Self { max_hold, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if let Some(Concurrency::Fixed(slots)) = self.concurrency {
            let range = r#"must be from 1 to 1,000,000, or "auto""#;
            require((1..=MAX_SLOTS).contains(&slots), "concurrency", range)?;
        }
        require_span(self.max_hold, "max_hold")?;
        self.timeout.map_or(Ok(()), |timeout| require_span(timeout, "timeout"))?;
        self.breaker.map_or(Ok(()), |breaker| breaker.validate().map_err(|e| e.within("breaker")))
    }

    /// The settings in words.
    pub(crate) fn describe(&self) -> String {
        let breaker = if self.breaker.is_some() { "breaker" } else { "no breaker" };
        let concurrency = self.concurrency.map(|concurrency| match concurrency {
            Concurrency::Fixed(slots) => format!(", concurrency {slots}"),
            Concurrency::Auto => ", concurrency auto".to_owned(),
        });
        let timeout = self.timeout.map(|timeout| format!(", timeout {}", Span(timeout)));
        format!("{breaker}{}{}", concurrency.unwrap_or_default(), timeout.unwrap_or_default())
    }
}

impl Default for BackendConfig {
    fn default() -> Self {
        Self::new()
    }
}
