//! A cache that keeps its misses from reaching the database all at once.

mod budget;
mod builder;
mod entry;
mod error;
mod flight;
mod handle;
#[cfg_attr(not(feature = "redis"), path = "no_redis.rs")]
mod shared;
mod state;
mod store;
mod warm;

pub use self::builder::CacheBuilder;
pub use self::error::CacheError;
pub use self::handle::Cache;
pub use self::warm::WarmUp;
