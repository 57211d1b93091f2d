//! The public API without HTTP.

mod backend;
mod buckets;
mod config;
mod keys;
mod properties;
#[cfg(feature = "redis")]
mod redis_limiter;
#[cfg(feature = "redis")]
mod redis_outage;
mod support;
mod waiting;
