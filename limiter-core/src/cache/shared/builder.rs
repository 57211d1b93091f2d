//! The settings of a cache on Redis.

use std::time::Duration;

use super::client::Codec;
use crate::cache::builder::CacheBuilder;
use crate::store::redis::Redis;
use crate::values::key::Key;

impl<K, V> CacheBuilder<K, V> {
    /// Keeps values in Redis too, as MessagePack, and loads each once in the whole fleet.
    pub fn redis(mut self, redis: &Redis) -> Self
    where
        K: Key,
        V: serde::Serialize + serde::de::DeserializeOwned,
    {
        self.shared.redis = Some((redis.clone(), Codec::new()));
        self
    }

    /// How long others wait for a replica that died while loading. Default 3 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.shared.lease = lease;
        self
    }

    /// How long memory is trusted before Redis is asked again, and so the longest that an
    /// invalidation takes to arrive if its message is lost. Default 5 s.
    pub fn recheck_after(mut self, span: Duration) -> Self {
        self.timing.recheck_after = span;
        self
    }

    /// The largest value that is stored in Redis; a larger one is an error. Default 1 MiB.
    pub fn max_value_bytes(mut self, bytes: usize) -> Self {
        self.shared.max_value_bytes = bytes;
        self
    }
}
