//! Where buckets are kept. Nothing here knows about HTTP.

pub(crate) mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
