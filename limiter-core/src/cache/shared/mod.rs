//! The part of a cache that is in Redis. Without that feature `no_redis.rs` takes its place.

mod builder;
mod client;
mod fleet;
mod log;
mod names;
mod read;
mod writer;

pub(super) use self::client::{SharedCache, SharedSettings};
