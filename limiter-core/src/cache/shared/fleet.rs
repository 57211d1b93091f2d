//! A flight of a cache on Redis: read, or lock and load, so that the fleet loads a key once.

use std::hash::Hash;
use std::ops::ControlFlow::Break;
use std::time::Duration;

use super::client::{SharedCache, Stored};
use super::names::KeyNames;
use super::writer::CHANGE_REMEMBERED_FOR;
use crate::algorithms::slots::Priority;
use crate::cache::entry::{CacheEntry, Version};
use crate::cache::error::{CacheError, LoaderOutput};
use crate::cache::flight::Flight;
use crate::cache::state::{CacheState, LoadResult};
use crate::lock::{LockGuard, backoff};
use crate::values::store_error::StoreError;

/// How long a refresh is put off while another replica is loading the key.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);

impl<K: Hash + Eq + Clone, V: Clone> SharedCache<K, V> {
    /// Runs `flight`, whose key has the entry `old` in memory. There is no result if the flight is
    /// a refresh and another replica is loading the key.
    pub(in crate::cache) async fn load(
        &self,
        flight: &Flight<K, V>,
        old: Option<CacheEntry<V>>,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> Option<LoadResult<V>> {
        let mut fleet = FleetLoad { shared: self, flight, names: self.names(&flight.key), old };
        // All but a hit is boxed, which keeps the task of a hit small.
        // Redis may still hold a value that this replica has changed.
        if self.writer.is_unconfirmed(&fleet.names) {
            return Some(Box::pin(fleet.load_without_redis(load)).await);
        }
        match fleet.read_or_lock().await {
            Ok(Next::Finish(result)) => Some(result),
            Ok(Next::Skip) => None,
            Ok(Next::Load(guard, version)) => {
                Some(Box::pin(fleet.load_locked(guard, version, load)).await)
            }
            Err(_) => Some(Box::pin(fleet.load_without_redis(load)).await),
        }
    }
}

struct FleetLoad<'a, K: Hash + Eq, V> {
    shared: &'a SharedCache<K, V>,
    flight: &'a Flight<K, V>,
    names: KeyNames,
    /// The entry that may stand in if the load fails. It also holds the key's turn to reload.
    old: Option<CacheEntry<V>>,
}

/// What a flight does after it has consulted Redis.
enum Next<V> {
    Finish(LoadResult<V>),
    Skip,
    Load(LockGuard, Version),
}

/// What callers can be given after a read from Redis.
enum Servable<V> {
    Fresh(CacheEntry<V>),
    Stale(CacheEntry<V>),
    Nothing,
}

impl<K: Hash + Eq + Clone, V: Clone> FleetLoad<'_, K, V> {
    /// Polls until Redis has a fresh value or this flight has the lock. The entry is read once more
    /// under the lock, because the last holder may just have stored it.
    async fn read_or_lock(&mut self) -> Result<Next<V>, StoreError> {
        let Self { shared, flight, .. } = *self;
        let CacheState { clock, timing, .. } = &*flight.cache;
        let (deadline, mut pause) = (clock.now() + timing.deadline, backoff());
        let (mut guard, mut is_awaited) = (None, flight.priority != Priority::Low);
        loop {
            let version = shared.log.version(self.names.stripe);
            match self.read(version).await? {
                Servable::Fresh(entry) => return Ok(Next::Finish(flight.keep(entry))),
                Servable::Stale(entry) => match flight.answer_early(entry) {
                    Break(result) => return Ok(Next::Finish(result)),
                    _ => is_awaited = false,
                },
                Servable::Nothing => {}
            }
            if let Some(guard) = guard {
                return Ok(Next::Load(guard, version));
            }
            flight.await_turn(self.old.as_ref()).await;
            guard = Box::pin(shared.try_lock(&self.names)).await?;
            if guard.is_some() {
                continue;
            } else if !is_awaited {
                flight.postpone(LOOK_AGAIN_AFTER);
                return Ok(Next::Skip);
            } else if clock.now() >= deadline {
                return Ok(Next::Finish(
                    flight.fall_back(self.old.take(), CacheError::timed_out()),
                ));
            }
            tokio::time::sleep(pause()).await;
        }
    }

    /// Reads the entry from Redis, and brings `old` up to date with it.
    async fn read(&mut self, version: Version) -> Result<Servable<V>, StoreError> {
        let cache = &*self.flight.cache;
        let asked = cache.clock.now();
        let stored = self.shared.read(&self.names, self.old.is_some()).await?;
        let now = cache.clock.now();
        match (stored, &mut self.old) {
            (Stored::Value(value, life), old) => {
                let mut entry = cache.timing.entry(value, life, version, asked, now);
                if !life.fresh.is_zero() {
                    return Ok(Servable::Fresh(entry));
                }
                // This replica's turn to reload the key was settled while the entry was fresh.
                entry.reload_at = old.as_ref().map_or(entry.reload_at, |old| old.reload_at);
                return Ok(Servable::Stale(old.insert(entry).clone()));
            }
            // Redis has lost the entry. A change since the copy here was verified would still
            // show, so the copy counts as verified again, but as stale.
            (Stored::Missing, Some(old))
                if cache.may_stand_in(old, now)
                    && now.since(old.verified_at) < CHANGE_REMEMBERED_FOR =>
            {
                if now < old.fresh_until {
                    (old.fresh_until, old.reload_at) = (now, now);
                }
                (old.version, old.verified_at) = (version, asked);
                old.recheck_at = asked + cache.timing.recheck_after;
                if old.value.is_some() && !cache.timing.stale_for.is_zero() {
                    return Ok(Servable::Stale(old.clone()));
                }
            }
            (_, Some(old)) if now < old.kept_until => {
                self.flight.update(|_| None);
                self.old = None;
            }
            // An expired entry is never served, and stays for its turn to reload.
            _ => {}
        }
        Ok(Servable::Nothing)
    }

    /// Loads the value for the whole fleet.
    async fn load_locked(
        self,
        guard: LockGuard,
        version: Version,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> LoadResult<V> {
        let Self { shared, flight, names, old } = self;
        let CacheState { clock, timing, .. } = &*flight.cache;
        let began = clock.now();
        let value = match flight.call_loader(load).await {
            Ok(value) => value,
            Err(error) => return flight.fall_back(old, error),
        };
        let life = timing.lifetimes(value.is_some());
        let record = match shared.encode(value.as_ref(), life) {
            Ok(record) => record,
            Err(error) => return LoadResult::Failed(error),
        };
        let now = clock.now();
        let verified_at = match shared.writer.store(&names, guard, record).await {
            // Any change during the load would have taken the lock away.
            Ok(true) => now,
            Ok(false) => return LoadResult::Superseded(value),
            // Redis lacks the value, but this replica at least need not load it again.
            Err(_) => began,
        };
        flight.keep(timing.entry(value, life, version, verified_at, now))
    }

    /// Serves and loads from memory alone, within this replica's share of the budget.
    async fn load_without_redis(
        self,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> LoadResult<V> {
        let Self { shared, flight, names, old } = self;
        let (version, now) = (shared.log.version(names.stripe), flight.cache.clock.now());
        let recheck_at = now + flight.cache.timing.recheck_after;
        if let Some(entry) = old.clone().filter(|old| flight.cache.may_stand_in(old, now))
            && let Break(result) = flight.answer_early(CacheEntry { recheck_at, version, ..entry })
        {
            return result;
        }
        flight.load_locally(old, load).await
    }
}
