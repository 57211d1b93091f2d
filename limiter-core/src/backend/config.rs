//! A backend's settings.

use std::time::Duration;

use crate::algorithms::adaptive::MAX_SLOTS;
use crate::algorithms::breaker::BreakerConfig;
use crate::algorithms::retry::RetryConfig;
use crate::algorithms::slots::{Concurrency, PoolSettings, QueueSize};
use crate::values::error::{ConfigError, require, require_span};
use crate::values::key_part::KeyPart;
use crate::values::rate::Span;

const MAX_QUEUE: u64 = 100_000;

/// The settings of a [`Backend`](crate::Backend): a `[backends.NAME]` table.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct BackendConfig {
    pub(crate) timeout: Option<Duration>,
    pub(crate) breaker: Option<BreakerConfig>,
    pub(crate) concurrency: Option<Concurrency>,
    pub(crate) max_hold: Duration,
    pub(crate) queue: Option<u64>,
    pub(crate) max_wait: Option<Duration>,
    pub(crate) warm_up: Option<Duration>,
    pub(crate) share_by: Vec<KeyPart>,
    pub(crate) limits: Vec<String>,
    pub(crate) retry: Option<RetryConfig>,
    pub(crate) max_pause: Option<Duration>,
}

impl BackendConfig {
    pub(super) const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(300);

    /// The default breaker, no timeout and no limit on concurrency.
    pub fn new() -> Self {
        Self {
            timeout: None,
            breaker: Some(BreakerConfig::new()),
            concurrency: None,
            max_hold: Duration::from_secs(60),
            queue: None,
            max_wait: None,
            warm_up: None,
            share_by: vec![KeyPart::User],
            limits: Vec::new(),
            retry: None,
            max_pause: None,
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

    /// Lets this many calls wait for a slot. Default none, or 1,000 if only `max_wait` is set.
    pub fn queue(self, queue: u64) -> Self {
        Self { queue: Some(queue), ..self }
    }

    /// The longest wait in the queue. Default none, or 10 s if only `queue` is set.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }

    /// The time in which the slots grow from a tenth to their number, after start-up and after the
    /// breaker closes. Default none.
    pub fn warm_up(self, warm_up: Duration) -> Self {
        Self { warm_up: Some(warm_up), ..self }
    }

    /// What makes one caller of a gate's routes. Default [`KeyPart::User`]; [`KeyPart::Global`] turns
    /// fairness off.
    pub fn share_by(self, share_by: impl IntoIterator<Item = KeyPart>) -> Self {
        Self { share_by: share_by.into_iter().collect(), ..self }
    }

    /// The names of the gate's limits to which each call is charged, retries too. Default none.
    pub fn limits(self, limits: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { limits: limits.into_iter().map(Into::into).collect(), ..self }
    }

    /// How [`Backend::retry`](crate::Backend::retry) and the adapters for HTTP clients retry. Nothing else
    /// does. Default [`RetryConfig::new`].
    pub fn retry(self, retry: RetryConfig) -> Self {
        Self { retry: Some(retry), ..self }
    }

    /// The longest that one [pause](crate::Backend::pause) lasts. Default 5 minutes.
    pub fn max_pause(self, max_pause: Duration) -> Self {
        Self { max_pause: Some(max_pause), ..self }
    }

    /// Whether the backend has a setting for calls that go out, and so is likely to be paused.
    #[inline]
    pub(crate) fn is_outgoing(&self) -> bool {
        !self.limits.is_empty() || self.retry.is_some() || self.max_pause.is_some()
    }

    /// `None` if concurrency is not limited.
    pub(super) fn pool(&self) -> Option<PoolSettings> {
        let queue = (self.queue.is_some() || self.max_wait.is_some()).then(|| QueueSize {
            places: self.queue.unwrap_or(1_000) as usize,
            max_wait: self.max_wait.unwrap_or(Duration::from_secs(10)),
        });
        let Self { max_hold, warm_up, .. } = *self;
        Some(PoolSettings { concurrency: self.concurrency?, max_hold, queue, warm_up })
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        if let Some(Concurrency::Fixed(slots)) = self.concurrency {
            let range = r#"must be from 1 to 1,000,000, or "auto""#;
            require((1..=MAX_SLOTS).contains(&slots), "concurrency", range)?;
        }
        let has_slots = |field| {
            require(self.concurrency.is_some(), field, "needs slots; set `concurrency` as well")
        };
        if let Some(queue) = self.queue {
            has_slots("queue")?;
            require(
                (1..=MAX_QUEUE).contains(&queue),
                "queue",
                "must be from 1 to 100,000; for no queue, leave it out",
            )?;
        }
        for (span, field) in [(self.max_wait, "max_wait"), (self.warm_up, "warm_up")] {
            span.map_or(Ok(()), |span| has_slots(field).and(require_span(span, field)))?;
        }
        require_span(self.max_hold, "max_hold")?;
        self.max_pause.map_or(Ok(()), |max| require_span(max, "max_pause"))?;
        self.retry.map_or(Ok(()), |retry| retry.validate().map_err(|e| e.within("retry")))?;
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
        let queue = self.pool().and_then(|pool| pool.queue);
        let queue = queue.map(|own| format!(", queue {} for {}", own.places, Span(own.max_wait)));
        let warm_up = self.warm_up.map(|warm_up| format!(", warm-up {}", Span(warm_up)));
        let parts: Vec<_> = self.share_by.iter().map(KeyPart::to_string).collect();
        let shared = (parts != ["user"]).then(|| format!(", shared by {}", parts.join(" + ")));
        let retry = self.retry.map(|RetryConfig { attempts, budget, backoff }| match attempts {
            1 => ", no retries".to_owned(),
            _ => format!(", {attempts} attempts, budget {budget}, backoff {}", Span(backoff)),
        });
        let max_pause = self.max_pause.map(|max| format!(", pauses up to {}", Span(max)));
        let settings = [concurrency, queue, warm_up, shared, timeout, retry, max_pause];
        breaker.to_owned() + &String::from_iter(settings.into_iter().flatten())
    }
}

impl Default for BackendConfig {
    fn default() -> Self {
        Self::new()
    }
}
