//! The half of a cache that is in Redis.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::task::AbortHandle;

use super::CacheError;
use super::entry::Lifetimes;
use super::log::ChangeLog;
use super::writer::{FOUND, NOT_FOUND, Names, Record, Writer};
use crate::lock::{Lock, LockGuard};
use crate::store::redis::{EncodedKey, Redis, Script, StoredKey};
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::store_error::StoreError;

static READ: Script = Script::new(include_str!("read.lua"));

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

pub(super) struct Remote<K, V> {
    redis: Redis,
    codec: Codec<K, V>,
    entry_stem: String,
    changed_stem: String,
    lock: Lock,
    pub(super) log: Arc<ChangeLog>,
    follower: AbortHandle,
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

#[derive(Debug, Clone, Copy)]
pub(super) struct RemoteConfig {
    pub(super) lease: Duration,
    pub(super) max_value_bytes: usize,
}

impl<K, V> Remote<K, V> {
    pub(super) fn new(
        redis: Redis,
        name: &str,
        codec: Codec<K, V>,
        config: RemoteConfig,
    ) -> Result<Self, ConfigError> {
        let RemoteConfig { lease, max_value_bytes } = config;
        let lock = Lock::for_cache(&redis, name, lease)?;
        let log = Arc::new(ChangeLog::new(&redis, name));
        Ok(Self {
            codec,
            entry_stem: redis.stem("cache", name),
            changed_stem: redis.stem("cache-changed", name),
            lock,
            follower: redis.background().spawn(log.clone().follow()).abort_handle(),
            writer: Arc::new(Writer::new(&redis, log.clone())),
            log,
            max_value_bytes,
            redis,
        })
    }

    pub(super) fn names(&self, key: &K) -> Names {
        let key = (self.codec.key)(key);
        let entry = StoredKey::new(&self.entry_stem, &key);
        Names {
            stripe: crc16::State::<crc16::XMODEM>::calculate(entry.as_bytes()),
            lock: self.lock.stored(&key),
            changed: StoredKey::new(&self.changed_stem, &key),
            entry,
        }
    }

    pub(super) async fn read(&self, names: &Names) -> Result<Stored<V>, StoreError> {
        let call = READ.call().key(names.entry.as_bytes()).key(names.changed.as_bytes());
        let reply: Option<(u8, u64, u64, Vec<u8>)> = self.redis.call(call).await?;
        let Some((kind, fresh, kept, bytes)) = reply else { return Ok(Stored::Missing) };
        let kept = Duration::from_millis(kept);
        let life = Lifetimes { fresh: Duration::from_millis(fresh).min(kept), kept };
        Ok(match kind {
            FOUND => (self.codec.decode)(&bytes)
                .map_or(Stored::Changed, |value| Stored::Value(Some(value), life)),
            NOT_FOUND => Stored::Value(None, life),
            _ => Stored::Changed,
        })
    }

    pub(super) async fn try_lock(&self, names: &Names) -> Result<Option<LockGuard>, StoreError> {
        self.lock.acquire_stored(names.lock.clone(), Duration::ZERO).await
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

    /// Stores a load's value and frees its lock. False if the lock had been lost or taken away.
    pub(super) async fn store(
        &self,
        names: &Names,
        guard: LockGuard,
        record: Record,
    ) -> Result<bool, StoreError> {
        let stored = self.writer.write(names, guard.token(), record).await?;
        guard.released_elsewhere();
        Ok(stored)
    }

    /// Replaces or, with `None`, invalidates the key's entry. If that fails or is cancelled, the
    /// entry is invalidated later.
    pub(super) async fn change(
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

impl<K, V> Drop for Remote<K, V> {
    fn drop(&mut self) {
        self.follower.abort();
    }
}
