//! The seam between a cache in one process and a cache that a fleet shares.

use std::time::Duration;

use super::entry::Version;
use super::error::CacheError;
use super::shared::SharedCache;
use crate::limit::limiter::Limiter;
use crate::values::decision::Decision;

/// What is behind the entries in memory.
#[allow(clippy::large_enum_variant, reason = "a cache has one, and a box would slow its hits")]
pub(super) enum CacheStore<K, V> {
    Memory { budget: Option<Limiter> },
    Shared(SharedCache<K, V>),
}

impl<K, V> CacheStore<K, V> {
    /// The key's version. Take it before reading or loading the value.
    pub(super) fn version(&self, key: &K) -> Version {
        match self {
            Self::Memory { .. } => Version::default(),
            Self::Shared(shared) => shared.version(key),
        }
    }

    /// Whether no other replica is known to have changed the key since `version`.
    #[inline]
    pub(super) fn is_current(&self, version: Version) -> bool {
        match self {
            Self::Memory { .. } => true,
            Self::Shared(shared) => shared.is_current(version),
        }
    }

    /// Whether `version` is current, and this replica has listened for changes ever since.
    #[inline]
    pub(super) fn is_known_current(&self, version: Version) -> bool {
        match self {
            Self::Memory { .. } => true,
            Self::Shared(shared) => shared.is_followed_since(version) && shared.is_current(version),
        }
    }

    /// Charges one load to the budget, if there is one, and waits up to `max_wait` for its turn.
    pub(super) async fn charge_load(
        &self,
        max_wait: Duration,
    ) -> Result<Option<Decision>, CacheError> {
        match self {
            Self::Memory { budget: None } => Ok(None),
            Self::Memory { budget: Some(budget) } => Ok(Some(budget.wait((), 1, max_wait).await)),
            Self::Shared(shared) => shared.charge_load(max_wait).await,
        }
    }
}
