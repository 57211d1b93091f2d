//! A flight of a cache on Redis: read, or lock and load, so that the fleet loads a key once.

use std::error::Error;
use std::hash::Hash;
use std::time::Duration;

use super::CacheError;
use super::entry::{CHANGE_REMEMBERED_FOR, Entry, Version};
use super::flight::{Flight, Landing};
use super::remote::{Remote, Stored};
use super::writer::Names;
use crate::algorithms::slots::Priority;
use crate::lock::{LockGuard, pauses};
use crate::values::store_error::StoreError;

/// When a refresh looks again at a key that another replica is loading.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

enum Next<V> {
    Land(Landing<V>),
    /// Another replica is refreshing the key.
    Skip,
    Load(LockGuard, Version),
}

impl<K: Hash + Eq + Clone, V: Clone> Flight<K, V> {
    pub(super) async fn through<E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        remote: &Remote<K, V>,
        mut known: Option<Entry<V>>,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Option<Landing<V>> {
        let names = remote.names(&self.key);
        if remote.writer.is_unconfirmed(&names) {
            return Some(self.without_redis(known, load).await);
        }
        let (guard, version) = match self.read_or_lock(remote, &names, &mut known).await {
            Ok(Next::Land(landing)) => return Some(landing),
            Ok(Next::Skip) => return None,
            Ok(Next::Load(guard, version)) => (guard, version),
            Err(_) => return Some(self.without_redis(known, load).await),
        };
        let (clock, timing) = (&self.cache.clock, &self.cache.timing);
        let began = clock.now();
        let value = match self.load(load).await {
            Ok(value) => value,
            Err(error) => return Some(self.cover(known, error)),
        };
        let life = timing.lifetimes(value.is_some());
        let record = match remote.encode(value.as_ref(), life) {
            Ok(record) => record,
            Err(error) => return Some(Landing::Failed(error)),
        };
        let now = clock.now();
        let asked = match remote.store(&names, guard, record).await {
            // Any change during the load would have taken the lock away.
            Ok(true) => now,
            Ok(false) => return Some(Landing::Overtaken(value)),
            // If Redis has gone, this replica at least need not load it again.
            Err(_) => began,
        };
        Some(self.land(timing.entry(value, life, version, asked, now)))
    }

    /// Keeps `known` up to date with what may stand in if the load fails.
    async fn read_or_lock(
        &self,
        remote: &Remote<K, V>,
        names: &Names,
        known: &mut Option<Entry<V>>,
    ) -> Result<Next<V>, StoreError> {
        let (clock, timing) = (&self.cache.clock, &self.cache.timing);
        let give_up = clock.now() + timing.deadline;
        let (mut guard, mut pauses, mut awaited) = (None, pauses(), self.priority != Priority::Low);
        loop {
            let (version, asked) = (remote.log.version(names.stripe), clock.now());
            let stored = remote.read(names).await?;
            let now = clock.now();
            let mut may_serve = true;
            *known = match (stored, known.take()) {
                (Stored::Value(value, life), old) => {
                    let entry = timing.entry(value, life, version, asked, now);
                    if !life.fresh.is_zero() {
                        return Ok(Next::Land(self.land(entry)));
                    }
                    // This replica's turn to reload it was settled when it was fresh.
                    Some(Entry {
                        reload_at: old.map_or(entry.reload_at, |old| old.reload_at),
                        ..entry
                    })
                }
                // Redis has lost it. An invalidation since it was last verified would still show, so
                // the copy here can stand in, as a stale one.
                (Stored::Missing, Some(old))
                    if self.cache.may_stand_in(&old, now)
                        && now.since(old.verified_at) < CHANGE_REMEMBERED_FOR =>
                {
                    may_serve = !timing.stale_for.is_zero() && old.value.is_some();
                    let reload_at = if now < old.fresh_until { now } else { old.reload_at };
                    let (fresh_until, recheck_at) =
                        (old.fresh_until.min(now), asked + timing.recheck_after);
                    Some(Entry {
                        fresh_until,
                        reload_at,
                        recheck_at,
                        verified_at: asked,
                        version,
                        ..old
                    })
                }
                (Stored::Missing | Stored::Changed, old)
                    if old.as_ref().is_none_or(|old| now >= old.kept_until) =>
                {
                    // Kept only for its turn to reload.
                    may_serve = false;
                    old
                }
                (Stored::Missing | Stored::Changed, _) => {
                    self.change(|_| None);
                    None
                }
            };
            if let Some(entry) = known.as_ref().filter(|_| may_serve) {
                if let Err(landing) = self.answer_early(entry) {
                    return Ok(Next::Land(landing));
                }
                awaited = false;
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
                    return Ok(Next::Skip);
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
        known: Option<Entry<V>>,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Landing<V> {
        let (version, now) = (self.cache.version(&self.key), self.cache.clock.now());
        let recheck_at = now + self.cache.timing.recheck_after;
        if let Some(entry) = known.clone().filter(|old| self.cache.may_stand_in(old, now))
            && let Err(landing) = self.answer_early(&Entry { recheck_at, version, ..entry })
        {
            return landing;
        }
        self.alone(known, load).await
    }
}
