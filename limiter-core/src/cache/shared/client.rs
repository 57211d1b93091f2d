//! A cache's entries, locks and budget in Redis.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::AbortHandle;

use super::log::ChangeLog;
use super::names::{KeyNames, Stems};
use super::read::{Found, read};
use super::writer::{FOUND, NOT_FOUND, Record, Writer};
use crate::cache::entry::{Lifetimes, Version};
use crate::cache::error::CacheError;
use crate::limit::redis_limiter::RedisLimiter;
use crate::lock::{Lock, LockGuard};
use crate::store::redis::{EncodedKey, Redis};
use crate::values::decision::Decision;
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::quota::Quota;
use crate::values::store_error::StoreError;

/// Captures the bounds on `K` and `V` that only a cache on Redis needs.
pub(super) struct Codec<K, V> {
    key: fn(&K) -> EncodedKey,
    encode: fn(&V) -> Result<Vec<u8>, rmp_serde::encode::Error>,
    decode: fn(&[u8]) -> Option<V>,
}

impl<K: Key, V: Serialize + DeserializeOwned> Codec<K, V> {
    pub(super) fn new() -> Self {
        Self {
            key: |key| EncodedKey::of(key),
            encode: |value| rmp_serde::to_vec_named(value),
            decode: |bytes| {
                let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
                reader.set_max_depth(128);
                V::deserialize(&mut reader).ok()
            },
        }
    }
}

pub(in crate::cache) struct SharedCache<K, V> {
    redis: Redis,
    codec: Codec<K, V>,
    stems: Arc<Stems>,
    lock: Lock,
    budget: Option<RedisLimiter>,
    pub(super) log: Arc<ChangeLog>,
    /// The task that polls `log`.
    poller: AbortHandle,
    pub(super) writer: Arc<Writer>,
    max_value_bytes: usize,
}

/// What Redis holds for a key.
pub(super) enum Stored<V> {
    Value(Option<V>, Lifetimes),
    /// The key has changed, and Redis has no value that this replica can decode.
    Changed,
    /// Redis knows nothing of the key.
    Missing,
}

/// The builder's settings that concern Redis.
pub(in crate::cache) struct SharedSettings<K, V> {
    pub(super) redis: Option<(Redis, Codec<K, V>)>,
    pub(super) lease: Duration,
    pub(super) max_value_bytes: usize,
}

impl<K, V> SharedSettings<K, V> {
    pub(in crate::cache) fn new() -> Self {
        Self { redis: None, lease: Duration::from_secs(3), max_value_bytes: 1 << 20 }
    }

    /// Returns `None` if no Redis was given.
    pub(in crate::cache) fn build(
        self,
        name: &str,
        budget: Option<Quota>,
    ) -> Result<Option<SharedCache<K, V>>, ConfigError> {
        let Some((redis, codec)) = self.redis else { return Ok(None) };
        let log = Arc::new(ChangeLog::new(&redis, name));
        Ok(Some(SharedCache {
            codec,
            stems: Stems::new(&redis, name),
            lock: Lock::for_cache(&redis, name, self.lease)?,
            budget: budget.map(|quota| RedisLimiter::for_cache(&redis, name, quota)),
            poller: redis.background().spawn(log.clone().follow()).abort_handle(),
            writer: Arc::new(Writer::new(&redis, log.clone())),
            log,
            max_value_bytes: self.max_value_bytes,
            redis,
        }))
    }
}

impl<K, V> SharedCache<K, V> {
    pub(in crate::cache) fn version(&self, key: &K) -> Version {
        self.log.version(self.names(key).stripe)
    }

    #[inline]
    pub(in crate::cache) fn is_current(&self, version: Version) -> bool {
        self.log.is_current(version)
    }

    #[inline]
    pub(in crate::cache) fn is_followed_since(&self, version: Version) -> bool {
        self.log.is_followed_since(version)
    }

    pub(in crate::cache) async fn charge_load(
        &self,
        max_wait: Duration,
    ) -> Result<Option<Decision>, CacheError> {
        let Some(budget) = &self.budget else { return Ok(None) };
        Ok(Some(budget.wait((), 1, max_wait).await?))
    }

    pub(super) fn names(&self, key: &K) -> KeyNames {
        KeyNames::new(&self.stems, &(self.codec.key)(key))
    }

    /// Without `tells_changes`, a key that has changed may be called missing.
    pub(super) async fn read(
        &self,
        names: &KeyNames,
        tells_changes: bool,
    ) -> Result<Stored<V>, StoreError> {
        Ok(match read(&self.redis, names, tells_changes).await? {
            Found::Entry { kind: FOUND, life, value } => (self.codec.decode)(&value)
                .map_or(Stored::Changed, |value| Stored::Value(Some(value), life)),
            Found::Entry { kind: NOT_FOUND, life, .. } => Stored::Value(None, life),
            Found::Entry { .. } | Found::Marked => Stored::Changed,
            Found::Missing => Stored::Missing,
        })
    }

    pub(super) async fn try_lock(&self, names: &KeyNames) -> Result<Option<LockGuard>, StoreError> {
        self.lock.acquire_stored(names.lock(), Duration::ZERO).await
    }

    /// `value` is `None` for "not found".
    pub(super) fn encode(&self, value: Option<&V>, life: Lifetimes) -> Result<Record, CacheError> {
        let bytes = value.map(self.codec.encode).transpose();
        let bytes = bytes.map_err(|error| CacheError::Value(error.to_string()))?;
        match bytes.as_ref().map(Vec::len) {
            Some(size) if size > self.max_value_bytes => Err(CacheError::Value(format!(
                "it is {size} bytes, and max_value_bytes is {}",
                self.max_value_bytes
            ))),
            _ => Ok(Record::new(bytes, life)),
        }
    }

    /// Replaces or, with `None`, invalidates the key's entry. If that fails or is cancelled, the
    /// entry is invalidated later.
    pub(in crate::cache) async fn change(
        &self,
        key: &K,
        value: Option<(&V, Lifetimes)>,
    ) -> Result<(), CacheError> {
        let names = self.names(key);
        let unconfirmed = OnCancel::new(|| self.writer.invalidate_later(names.clone()));
        let record =
            value.map_or(Ok(Record::TOMBSTONE), |(value, life)| self.encode(Some(value), life));
        // A value that cannot be stored still ends the one before it.
        let unfit = record.as_ref().err().cloned();
        let changed = self.writer.change(&names, record.unwrap_or(Record::NOTHING)).await;
        if changed.is_ok() {
            unconfirmed.disarm();
        }
        unfit.map_or(changed.map_err(CacheError::Store), Err)
    }
}

impl<K, V> Drop for SharedCache<K, V> {
    fn drop(&mut self) {
        self.poller.abort();
    }
}
