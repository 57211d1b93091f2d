//! The public constructors of shared filters.

use super::client::SharedFilter;
use crate::filter::handle::{Filter, FilterStore};
use crate::filter::spec::{FilterSpec, Kind};
use crate::store::redis::Redis;
use crate::values::error::ConfigError;

impl Filter {
    /// A [`bloom`](Self::bloom) filter in Redis, shared by all who use `name`.
    ///
    /// # Errors
    ///
    /// If the name is invalid, a number is out of range, or the table would exceed 256 MiB.
    pub fn shared_bloom(
        redis: &Redis,
        name: &str,
        capacity: u64,
        error_rate: f64,
    ) -> Result<Self, ConfigError> {
        Self::in_redis(redis, name, FilterSpec::new(Kind::Bloom, capacity, error_rate)?)
    }

    /// A [`cuckoo`](Self::cuckoo) filter in Redis, shared by all who use `name`.
    ///
    /// # Errors
    ///
    /// As for [`shared_bloom`](Self::shared_bloom).
    pub fn shared_cuckoo(
        redis: &Redis,
        name: &str,
        capacity: u64,
        error_rate: f64,
    ) -> Result<Self, ConfigError> {
        Self::in_redis(redis, name, FilterSpec::new(Kind::Cuckoo, capacity, error_rate)?)
    }

    fn in_redis(redis: &Redis, name: &str, spec: FilterSpec) -> Result<Self, ConfigError> {
        Ok(Self::new(FilterStore::Shared(SharedFilter::new(redis, name, spec)?), name))
    }
}
