//! Filters of the ids that exist.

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
