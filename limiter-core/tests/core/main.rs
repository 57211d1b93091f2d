//! The public API without HTTP.

mod adaptive;
mod adaptive_onset;
mod backend;
mod backend_limits;
mod buckets;
mod calendars;
mod config;
mod config_policy;
mod config_serde;
mod keys;
mod pauses;
mod places;
mod properties;
mod quota_errors;
#[cfg(feature = "redis")]
mod redis_batching;
#[cfg(feature = "redis")]
mod redis_census;
#[cfg(feature = "redis")]
mod redis_damage;
#[cfg(feature = "redis")]
mod redis_debts;
#[cfg(feature = "redis")]
mod redis_faults;
#[cfg(feature = "redis")]
mod redis_fleet;
#[cfg(feature = "redis")]
mod redis_leases;
#[cfg(feature = "redis")]
mod redis_limiter;
#[cfg(feature = "redis")]
mod redis_outage;
#[cfg(feature = "redis")]
mod redis_pauses;
#[cfg(feature = "redis")]
mod redis_runtimes;
#[cfg(feature = "redis")]
mod redis_sharing;
#[cfg(feature = "redis")]
mod redis_tallies;
mod reloads;
mod request;
mod retries;
mod simulation;
mod sizes;
mod stress;
mod support;
mod waiting;
mod windows;
