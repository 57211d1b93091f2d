//! A breaker's settings.

use std::time::Duration;

use crate::values::error::{ConfigError, require, require_span};

/// When a breaker opens and how it closes again.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct BreakerConfig {
    pub(crate) failure_ratio: f64,
    pub(crate) min_calls: u64,
    pub(crate) window: Duration,
    pub(crate) open_for: Duration,
    pub(crate) probes: u64,
    pub(crate) slow_call: Duration,
    pub(crate) consecutive_failures: Option<u64>,
}

impl BreakerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            failure_ratio: 0.5,
            min_calls: 20,
            window: Duration::from_secs(10),
            open_for: Duration::from_secs(5),
            probes: 3,
            slow_call: Duration::from_secs(30),
            consecutive_failures: None,
        }
    }

    /// The share of failed calls at which it opens. Default 0.5.
    pub fn failure_ratio(self, failure_ratio: f64) -> Self {
        Self { failure_ratio, ..self }
    }

    /// The ratio counts only with this many calls in the window. Default 20.
    pub fn min_calls(self, min_calls: u64) -> Self {
        Self { min_calls, ..self }
    }

    /// How far back calls count. Default 10 s.
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// How long it refuses everything before it probes. Default 5 s.
    pub fn open_for(self, open_for: Duration) -> Self {
        Self { open_for, ..self }
    }

    /// The trial calls that must all succeed for it to close. Default 3.
    pub fn probes(self, probes: u64) -> Self {
        Self { probes, ..self }
    }

    /// A call with no answer after this long is a failure, though it runs on. Default 30 s.
    pub fn slow_call(self, slow_call: Duration) -> Self {
        Self { slow_call, ..self }
    }

    /// It also opens after this many failures in a row, whatever the ratio. Default none.
    pub fn consecutive_failures(self, consecutive_failures: u64) -> Self {
        Self { consecutive_failures: Some(consecutive_failures), ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let ratio = self.failure_ratio > 0.0 && self.failure_ratio <= 1.0;
        require(ratio, "failure_ratio", "must be above 0 and at most 1; half is 0.5")?;
        require(self.min_calls > 0, "min_calls", "must be at least 1")?;
        require(self.probes > 0, "probes", "must be at least 1")?;
        require(
            self.consecutive_failures != Some(0),
            "consecutive_failures",
            "must be at least 1",
        )?;
        require_span(self.window, "window")?;
        require_span(self.open_for, "open_for")?;
        require_span(self.slow_call, "slow_call")
    }
}

impl Default for BreakerConfig {
    fn default() -> Self {
        Self::new()
    }
}
