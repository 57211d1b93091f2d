//! Why a filter fails.

use std::error::Error;
use std::sync::Arc;

use crate::values::store_error::StoreError;

/// Why a [`Filter`](crate::Filter) was not changed as asked. None of these leads to a false
/// "absent".
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum FilterError {
    /// Redis failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A rebuild was given more ids than a cuckoo filter holds.
    #[error("the ids do not fit in the filter; raise its capacity")]
    Full,
    /// A later rebuild took over.
    #[error("a later rebuild of the filter took over")]
    Superseded,
    /// The rebuild may have missed an add, or took more than an hour.
    #[error("the filter's rebuild may have missed an id; run it again")]
    Interrupted,
    /// The stream of ids failed.
    #[error("cannot read the ids for the filter: {0}")]
    Source(#[source] Arc<dyn Error + Send + Sync>),
}

pub(super) fn warn_full() {
    tracing::warn!("a cuckoo filter is full, and says \"maybe\" until it is rebuilt");
}
