//! A flight of a cache on Redis: read, or lock and load, so that the fleet loads a key once.

use std::error::Error;
use std::hash::Hash;
use std::time::Duration;

use super::CacheError;
use super::entry::{Entry, Lifetimes, Version};
use super::flight::{Flight, Landing};
use super::remote::{Names, Remote, Stored, TOMBSTONE};
use crate::decisions::slots::Priority;
use crate::tools::lock::{LockGuard, pauses};
use crate::values::store_error::StoreError;

/// When a refresh looks again at a key that another replica is loading.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

enum Next<V> {
    Land(Landing<V>),
    Load(LockGuard, Version),
}

impl<K: Hash + Eq + Clone, V: Clone> Flight<K, V> {
    pub(super) async fn through<E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        remote: &Remote<K, V>,
        mut known: Option<Entry<V>>,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Landing<V> {
        let names = remote.names(&self.key);
        let (guard, version) = match self.read_or_lock(remote, &names, &mut known).await {
            Ok(Next::Land(landing)) => return landing,
            Ok(Next::Load(guard, version)) => (guard, version),
            Err(_) => return self.without_redis(remote, known, load).await,
        };
        let value = match self.load(load).await {
            Ok(value) => value,
            Err(error) => return self.cover(known, error),
        };
        let bytes = match remote.encode(value.as_ref()) {
            Ok(bytes) => bytes,
            Err(error) => return Landing::Done(Err(error)),
        };
        let life = self.cache.timing.lifetimes(value.is_some());
        match remote.store(&names, guard, bytes, life).await {
            Ok(false) => Landing::Overtaken(value),
            // If Redis has gone, this replica at least need not load it again.
            Ok(true) | Err(_) => self.land(self.checked(remote, value, life, version)),
        }
    }

    /// Keeps `known` up to date with what may stand in if the load fails.
    async fn read_or_lock(
        &self,
        remote: &Remote<K, V>,
        names: &Names,
        known: &mut Option<Entry<V>>,
    ) -> Result<Next<V>, StoreError> {
        let clock = &self.cache.clock;
        let give_up = clock.now() + self.cache.timing.deadline;
        let (mut guard, mut pauses, mut awaited) = (None, pauses(), self.priority != Priority::Low);
        loop {
            let version = remote.version(names);
            match remote.read(names).await? {
                Stored::Value(value, life) => {
                    let mut entry = self.checked(remote, value, life, version);
                    if !life.fresh.is_zero() {
                        return Ok(Next::Land(self.land(entry)));
                    }
                    // This replica's turn to reload it was settled when it was fresh.
                    entry.reload_at =
                        known.as_ref().map_or(entry.reload_at, |known| known.reload_at);
                    let is_due = entry.reload_at <= clock.now();
                    let landing = self.land(known.insert(entry).clone());
                    if !is_due {
                        return Ok(Next::Land(landing));
                    }
                    self.answer_early(landing);
                    awaited = false;
                }
                Stored::Invalidated => {
                    *known = None;
                    self.change(|_| None);
                }
                // Redis has lost it. If it had been invalidated since it was last checked, that
                // would show, so the copy here can stand in.
                Stored::Missing => drop(known.take_if(|entry| {
                    clock.now().since(entry.recheck_at) + remote.recheck_after >= TOMBSTONE
                })),
            }
            // It is read once more under the lock, as its last holder may just have stored it.
            if let Some(guard) = guard {
                return Ok(Next::Load(guard, version));
            }
            self.await_turn(known.as_ref()).await;
            guard = remote.try_lock(names).await?;
            if guard.is_none() {
                if !awaited {
                    self.postpone(LOOK_AGAIN);
                    return Ok(Next::Land(Landing::Skipped));
                } else if clock.now() >= give_up {
                    return Ok(Next::Land(self.cover(known.take(), CacheError::late())));
                }
                tokio::time::sleep(pauses()).await;
            }
        }
    }

    /// The cache carries on in memory, within its share of the budget.
    async fn without_redis<E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        remote: &Remote<K, V>,
        known: Option<Entry<V>>,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Landing<V> {
        let now = self.cache.clock.now();
        if let Some(entry) =
            known.clone().filter(|e| now < e.kept_until && remote.is_current(e.version))
        {
            let is_due = now >= entry.fresh_until.max(entry.reload_at);
            let landing = self.land(Entry { recheck_at: now + remote.recheck_after, ..entry });
            if !is_due {
                return landing;
            }
            self.answer_early(landing);
        }
        self.alone(known, load).await
    }

    fn checked(
        &self,
        remote: &Remote<K, V>,
        value: Option<V>,
        life: Lifetimes,
        version: Version,
    ) -> Entry<V> {
        let now = self.cache.clock.now();
        Entry {
            recheck_at: now + remote.recheck_after,
            version,
            ..self.cache.timing.entry(value, life, now)
        }
    }
}
