//! Where buckets are kept. Nothing here knows about HTTP.

pub(crate) mod memory;
#[cfg_attr(not(feature = "redis"), path = "no_redis.rs")]
pub(crate) mod redis;
