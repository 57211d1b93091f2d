//! Filters of the ids that exist.

// Some of what a filter offers serves only Redis or the cache.
#![cfg_attr(not(all(feature = "redis", feature = "cache")), allow(dead_code))]

mod error;
mod handle;
mod memory;
mod pacer;
mod scan;
#[cfg_attr(not(feature = "redis"), path = "no_redis.rs")]
mod shared;
mod spec;
mod state;

pub use self::error::FilterError;
pub use self::handle::Filter;
pub use self::state::FilterState;
