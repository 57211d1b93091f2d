//! Writes entries to Redis, and invalidates those whose change Redis has not confirmed.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::log::ChangeLog;
use super::names::KeyNames;
use crate::cache::entry::Lifetimes;
use crate::lock::LockGuard;
use crate::store::redis::{Redis, Script, StoredKey};
use crate::values::store_error::StoreError;
use crate::values::time::millis;

static WRITE: Script = Script::new(include_str!("write.lua"));

/// How long Redis remembers that a key was changed, not merely lost.
pub(super) const CHANGE_REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// Every key in Redis expires, also one that may be stale for ever in memory.
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 86_400);
const MAX_UNCONFIRMED: usize = 100_000;
const RESENDS_AT_ONCE: usize = 64;
const RESEND_PAUSE: Duration = Duration::from_millis(100);

// The kinds of entry, which are stored as its first byte.
pub(super) const FOUND: u8 = 1;
pub(super) const NOT_FOUND: u8 = 2;
const INVALIDATED: u8 = 3;

/// An entry as Redis stores it.
pub(super) struct Record {
    kind: u8,
    bytes: Vec<u8>,
    life: Lifetimes,
}

impl Record {
    pub(super) const TOMBSTONE: Self = Self::invalidated(CHANGE_REMEMBERED_FOR);
    /// Deletes the entry and leaves nothing in its place.
    pub(super) const NOTHING: Self = Self::invalidated(Duration::ZERO);

    /// `value` is `None` for "not found".
    pub(super) fn new(value: Option<Vec<u8>>, life: Lifetimes) -> Self {
        let kind = if value.is_some() { FOUND } else { NOT_FOUND };
        Self { kind, bytes: value.unwrap_or_default(), life }
    }

    const fn invalidated(kept: Duration) -> Self {
        let life = Lifetimes { fresh: Duration::ZERO, kept };
        Self { kind: INVALIDATED, bytes: Vec::new(), life }
    }
}

/// The keys for which Redis may still hold a value from before a change.
#[derive(Default)]
struct Unconfirmed {
    /// By entry name, with the number of the key's latest failure.
    keys: BTreeMap<Vec<u8>, (KeyNames, u64)>,
    failures: u64,
    is_resending: bool,
    has_overflowed: bool,
}

pub(super) struct Writer {
    redis: Redis,
    log: Arc<ChangeLog>,
    unconfirmed: Mutex<Unconfirmed>,
}

impl Writer {
    pub(super) fn new(redis: &Redis, log: Arc<ChangeLog>) -> Self {
        Self { redis: redis.clone(), log, unconfirmed: Mutex::default() }
    }

    /// Writes `record`, and says whether it did. With a `token`, it does so only if that holds the key's lock.
    async fn write(
        &self,
        names: &KeyNames,
        token: Option<&str>,
        Record { kind, bytes, life }: Record,
    ) -> Result<bool, StoreError> {
        let spans = [life.fresh, life.kept, CHANGE_REMEMBERED_FOR];
        let spans = spans.map(|span| millis(span.min(MAX_LIFETIME)));
        let token = token.unwrap_or_default();
        let write = |[changed, slot_changed]: [StoredKey; 2]| {
            let keys = [&names.entry, &names.lock(), &changed, &slot_changed];
            let call = WRITE.call(&keys.map(StoredKey::as_bytes));
            self.redis.call(call.arg(token).arg(kind).arg(&spans[..]).arg(&bytes))
        };
        names.with_markers(&self.redis, write).await
    }

    /// Stores a load's value and frees its lock. Returns false if the lock was lost or taken away.
    pub(super) async fn store(
        &self,
        names: &KeyNames,
        guard: LockGuard,
        record: Record,
    ) -> Result<bool, StoreError> {
        let is_stored = self.write(names, Some(guard.token()), record).await?;
        guard.released_elsewhere();
        Ok(is_stored)
    }

    /// Replaces the entry whoever holds its lock, and tells the other replicas.
    pub(super) async fn change(&self, names: &KeyNames, record: Record) -> Result<(), StoreError> {
        let earlier_failure = self.latest_failure(names);
        self.write(names, None, record).await?;
        if earlier_failure.is_some() {
            let (keys, name) = (&mut self.unconfirmed.lock().keys, names.entry.as_bytes());
            // A change that failed meanwhile may be the later of the two.
            if keys.get(name).map(|(_, failure)| *failure) == earlier_failure {
                keys.remove(name);
            }
        }
        // If the announcement is lost, the others notice when they next recheck.
        drop(self.log.announce(names.stripe).await);
        Ok(())
    }

    pub(super) fn is_unconfirmed(&self, names: &KeyNames) -> bool {
        self.latest_failure(names).is_some()
    }

    fn latest_failure(&self, names: &KeyNames) -> Option<u64> {
        self.unconfirmed.lock().keys.get(names.entry.as_bytes()).map(|(_, failure)| *failure)
    }

    /// Invalidates the entry as soon as Redis can be reached. Sending a failed set again instead
    /// could overwrite a later one.
    pub(super) fn invalidate_later(self: &Arc<Self>, names: KeyNames) {
        let Unconfirmed { keys, failures, is_resending, has_overflowed } =
            &mut *self.unconfirmed.lock();
        *failures += 1;
        if keys.len() < MAX_UNCONFIRMED || keys.contains_key(names.entry.as_bytes()) {
            keys.insert(names.entry.as_bytes().to_vec(), (names, *failures));
        } else if !std::mem::replace(has_overflowed, true) {
            tracing::error!(
                "{MAX_UNCONFIRMED} changes to a cache are waiting for Redis; further keys may \
                 keep their old values until those expire"
            );
        }
        if !std::mem::replace(is_resending, true) {
            // The task outlives the cache, because other replicas must still be told.
            self.redis.background().spawn(self.clone().resend());
        }
    }

    /// Goes round the keys, so that one unreachable shard holds up no other.
    async fn resend(self: Arc<Self>) {
        let mut cursor = Vec::new();
        while let Some(batch) = self.batch_after(&cursor) {
            cursor = batch.last().map_or(Vec::new(), |names| names.entry.as_bytes().to_vec());
            let sent = join_all(batch.iter().map(|names| self.change(names, Record::TOMBSTONE)));
            if sent.await.iter().any(Result::is_err) {
                tokio::time::sleep(RESEND_PAUSE).await;
            }
        }
    }

    /// The next keys to invalidate, or `None` once all are confirmed.
    fn batch_after(&self, cursor: &[u8]) -> Option<Vec<KeyNames>> {
        let mut unconfirmed = self.unconfirmed.lock();
        if unconfirmed.keys.is_empty() {
            (unconfirmed.is_resending, unconfirmed.has_overflowed) = (false, false);
            return None;
        }
        let rest = unconfirmed.keys.range::<[u8], _>((Excluded(cursor), Unbounded));
        Some(rest.take(RESENDS_AT_ONCE).map(|(_, (names, _))| names.clone()).collect())
    }
}
