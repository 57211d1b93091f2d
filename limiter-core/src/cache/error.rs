//! Why a cache fails.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use crate::values::refusal::{Reason, Refusal};
use crate::values::store_error::StoreError;

/// What a loader returns, with its error boxed.
pub(super) type LoaderOutput<V> = Result<Option<V>, Box<dyn Error + Send + Sync>>;

/// Why a [`Cache`](crate::Cache) gave no value, or could not change one.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The budget or the backend refused the load, or the deadline passed.
    /// [`Gate::reply`](crate::Gate::reply) makes it a 503 or a 504.
    #[error(transparent)]
    Refused(Refusal),
    /// The loader failed. All who waited for it share its error.
    #[error("the load failed: {0}")]
    Load(Arc<dyn Error + Send + Sync>),
    /// This caller's loader panicked.
    #[error("the load panicked")]
    Panicked,
    /// The value is too large for Redis, or cannot be serialized.
    #[error("the value cannot be stored: {0}")]
    Value(String),
    /// Redis has not confirmed a set or an invalidation. The key is invalidated there as soon as
    /// Redis can be reached.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl CacheError {
    pub(super) fn timed_out() -> Self {
        Self::Refused(Refusal::new(Reason::Timeout))
    }

    /// The caller has done nothing wrong, so this becomes a 503 and not a 429.
    pub(super) fn overloaded(retry_after: Duration) -> Self {
        Self::Refused(Refusal::new(Reason::Overloaded).retry_in(retry_after))
    }
}
