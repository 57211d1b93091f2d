//! What is asked of a filter, in either store.

use crate::values::error::{ConfigError, require};

const MAX_CAPACITY: u64 = 1_000_000_000;
const MIN_ERROR_RATE: f64 = 1e-9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Bloom,
    Cuckoo,
}

/// A filter's kind and size, checked to be in range.
#[derive(Debug, Clone, Copy)]
pub(super) struct FilterSpec {
    pub(super) kind: Kind,
    pub(super) capacity: u64,
    pub(super) error_rate: f64,
}

impl FilterSpec {
    pub(super) fn new(kind: Kind, capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        let in_range = (1..=MAX_CAPACITY).contains(&capacity);
        require(in_range, "capacity", format_args!("must be from 1 to {MAX_CAPACITY}"))?;
        let in_range = (MIN_ERROR_RATE..1.0).contains(&error_rate);
        require(in_range, "error_rate", "must be at least 1e-9 and below 1, such as 0.01")?;
        Ok(Self { kind, capacity, error_rate })
    }
}

/// When a rebuild starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    /// The rebuild starts at once, and takes over from any other.
    Now,
    /// The rebuild starts only if the filter is unbuilt.
    IfNeeded,
}

/// What is known of an id that is being added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Novelty {
    /// The id's row is being created.
    New,
    /// The id was probably added before, so a failed add need not cost a rebuild.
    Repeated,
}
