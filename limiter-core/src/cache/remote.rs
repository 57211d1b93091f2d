//! The half of a cache that is in Redis.
//!
//! Replicas hear of changes by polling a short log. It names *stripes*, groups of keys, so it holds
//! no key and needs no index: a change makes the whole stripe be read from Redis again.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::CacheError;
use super::entry::{Lifetimes, Version};
use crate::lock::{Lock, LockGuard};
use crate::store::redis::{EncodedKey, Redis, Script, StoredKey};
use crate::values::error::ConfigError;
use crate::values::key::Key;
use crate::values::store_error::StoreError;
use crate::values::time::millis;

static READ: Script = Script::new(include_str!("read.lua"));
static WRITE: Script = Script::new(include_str!("write.lua"));
static LOG: Script = Script::new(include_str!("log.lua"));

const POLL_EVERY: Duration = Duration::from_millis(100);
/// How long Redis remembers that a key was invalidated, not merely lost.
pub(super) const TOMBSTONE: Duration = Duration::from_secs(600);
/// Every key in Redis expires, also one that may be stale for ever in memory.
const LONGEST: Duration = Duration::from_secs(30 * 86_400);

/// The first byte of an entry.
const FOUND: u8 = 1;
const NOT_FOUND: u8 = 2;
const INVALIDATED: u8 = 3;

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
    stem: String,
    lock: Lock,
    log: String,
    /// By stripe: the changes heard of.
    changes: Arc<[AtomicU32]>,
    max_value_bytes: usize,
}

/// One key's names in Redis.
pub(super) struct Names {
    entry: StoredKey,
    lock: StoredKey,
    stripe: u16,
}

pub(super) enum Stored<V> {
    Value(Option<V>, Lifetimes),
    Invalidated,
    /// Absent, or no longer readable as a `V`.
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
        let (stem, log) = (redis.stem("cache", name), redis.stem("cache-log", name) + "{log}");
        let changes: Arc<[_]> = (0..=u16::MAX).map(|_| AtomicU32::new(0)).collect();
        redis.background().spawn(follow_log(redis.clone(), log.clone(), Arc::downgrade(&changes)));
        Ok(Self { redis, codec, stem, lock, log, changes, max_value_bytes })
    }

    pub(super) fn names(&self, key: &K) -> Names {
        let key = (self.codec.key)(key);
        let entry = StoredKey::new(&self.stem, &key);
        Names {
            stripe: crc16::State::<crc16::XMODEM>::calculate(entry.as_bytes()),
            lock: self.lock.stored(&key),
            entry,
        }
    }

    /// To be taken before a read: a change during it then shows as a later version.
    pub(super) fn version(&self, names: &Names) -> Version {
        Version {
            stripe: names.stripe,
            changes: self.changes[usize::from(names.stripe)].load(Relaxed),
        }
    }

    #[inline]
    pub(super) fn is_current(&self, version: Version) -> bool {
        self.changes[usize::from(version.stripe)].load(Relaxed) == version.changes
    }

    pub(super) async fn read(&self, names: &Names) -> Result<Stored<V>, StoreError> {
        let reply = self.redis.call(READ.call().key(names.entry.as_bytes())).await?;
        let Some((kind, fresh, kept, bytes)): Option<(u8, u64, u64, Vec<u8>)> = reply else {
            return Ok(Stored::Missing);
        };
        let kept = Duration::from_millis(kept);
        let life = Lifetimes { fresh: Duration::from_millis(fresh).min(kept), kept };
        Ok(match kind {
            FOUND => (self.codec.decode)(&bytes)
                .map_or(Stored::Missing, |value| Stored::Value(Some(value), life)),
            NOT_FOUND => Stored::Value(None, life),
            INVALIDATED => Stored::Invalidated,
            _ => Stored::Missing,
        })
    }

    pub(super) async fn try_lock(&self, names: &Names) -> Result<Option<LockGuard>, StoreError> {
        self.lock.acquire_stored(names.lock.clone(), Duration::ZERO).await
    }

    /// `None` for "not found".
    pub(super) fn encode(&self, value: Option<&V>) -> Result<Option<Vec<u8>>, CacheError> {
        let bytes = value.map(self.codec.encode).transpose();
        let bytes = bytes.map_err(|error| CacheError::Value(error.to_string()))?;
        match bytes.as_ref().map(Vec::len) {
            Some(size) if size > self.max_value_bytes => Err(CacheError::Value(format!(
                "it is {size} bytes, and max_value_bytes is {}",
                self.max_value_bytes
            ))),
            _ => Ok(bytes),
        }
    }

    /// Stores a load's value and frees its lock. False if the lock had been lost or taken away.
    pub(super) async fn store(
        &self,
        names: &Names,
        guard: LockGuard,
        value: Option<Vec<u8>>,
        life: Lifetimes,
    ) -> Result<bool, StoreError> {
        let kind = if value.is_some() { FOUND } else { NOT_FOUND };
        let stored =
            self.write(names, guard.token(), kind, value.unwrap_or_default(), life).await?;
        guard.released_elsewhere();
        Ok(stored)
    }

    /// Replaces or, with `None`, invalidates the entry, and tells the other replicas.
    pub(super) async fn change(
        &self,
        names: &Names,
        value: Option<(Vec<u8>, Lifetimes)>,
    ) -> Result<(), StoreError> {
        let kind = if value.is_some() { FOUND } else { INVALIDATED };
        let (bytes, life) =
            value.unwrap_or((Vec::new(), Lifetimes { fresh: Duration::ZERO, kept: TOMBSTONE }));
        self.write(names, "", kind, bytes, life).await?;
        // If this is lost, the others notice when they next recheck.
        drop(self.redis.call::<bool>(LOG.call().key(&self.log).arg("add").arg(names.stripe)).await);
        Ok(())
    }

    fn write(
        &self,
        names: &Names,
        token: &str,
        kind: u8,
        value: Vec<u8>,
        life: Lifetimes,
    ) -> impl Future<Output = Result<bool, StoreError>> + use<K, V> {
        let call = WRITE
            .call()
            .key(names.entry.as_bytes())
            .key(names.lock.as_bytes())
            .arg(token)
            .arg(kind);
        let (fresh, kept) =
            (millis(life.fresh.min(LONGEST)), millis(life.kept.min(LONGEST)).max(1));
        self.redis.call(call.arg(fresh).arg(kept).arg(value))
    }
}

async fn follow_log(redis: Redis, log: String, changes: Weak<[AtomicU32]>) {
    let mut last = "0-0".to_owned();
    loop {
        let news =
            redis.call::<(String, Vec<u16>)>(LOG.call().key(&log).arg("read").arg(&last)).await;
        let Some(changes) = changes.upgrade() else { return };
        if let Ok((id, stripes)) = news {
            last = id;
            stripes
                .into_iter()
                .for_each(|stripe| _ = changes[usize::from(stripe)].fetch_add(1, Relaxed));
        }
        drop(changes);
        tokio::time::sleep(POLL_EVERY).await;
    }
}
