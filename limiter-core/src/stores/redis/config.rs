//! Where Redis is, and what to do without it.

use std::fmt;
use std::time::Duration;

use redis::IntoConnectionInfo;

use super::connection::Endpoint;
use crate::decisions::breaker::require_span;
use crate::values::error::{ConfigError, require};

/// What a limit does while Redis is away.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum OnOutage {
    /// Each replica enforces its share of the quota in memory.
    #[default]
    Local,
    /// Everything passes.
    Allow,
    /// Nothing passes: 503.
    Refuse,
}

/// The settings of a [`Redis`](crate::Redis) store: the `[store]` table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct StoreConfig {
    pub(crate) location: Location,
    pub(crate) prefix: String,
    pub(crate) replicas: u64,
    pub(crate) timeout: Duration,
    pub(crate) on_outage: OnOutage,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Location {
    Url(Url),
}

/// May hold a password, so it is never printed.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Url(pub(crate) String);

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl StoreConfig {
    /// One server, such as `redis://127.0.0.1:6379`. Every key starts with `prefix`, so that two
    /// services never share buckets by accident.
    pub fn url(url: impl Into<String>, prefix: impl Into<String>) -> Self {
        Self::at(Location::Url(Url(url.into())), prefix.into())
    }

    pub(crate) fn at(location: Location, prefix: String) -> Self {
        let timeout = Duration::from_millis(100);
        Self { location, prefix, replicas: 1, timeout, on_outage: OnOutage::default() }
    }

    /// The fleet size that an outage divides each quota by. Default 1.
    pub fn replicas(self, replicas: u64) -> Self {
        Self { replicas, ..self }
    }

    /// The longest that a request waits for Redis, queueing and connecting included. Default 100 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// What limits do while Redis is away, unless they say otherwise. Default [`OnOutage::Local`].
    pub fn on_outage(self, on_outage: OnOutage) -> Self {
        Self { on_outage, ..self }
    }

    pub(super) fn resolve(&self) -> Result<Endpoint, ConfigError> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "_-.:/".contains(c);
        let prefix = (1..=64).contains(&self.prefix.len()) && self.prefix.chars().all(plain);
        require(prefix, "prefix", "must be 1 to 64 letters, digits or any of _-.:/")?;
        require((1..=100_000).contains(&self.replicas), "replicas", "must be from 1 to 100,000")?;
        require_span(self.timeout, "timeout")?;
        let Location::Url(url) = &self.location;
        let info = url.0.trim().into_connection_info().map_err(|_| {
            ConfigError::new("url", "is not a Redis URL; write one like redis://127.0.0.1:6379")
        })?;
        Ok(Endpoint { address: info.addr().clone(), login: info.redis_settings().clone() })
    }
}
