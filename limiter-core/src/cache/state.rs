//! What the clones of a cache and its flights share.

use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use dashmap::DashMap;
use futures_util::future::BoxFuture;
use quick_cache::UnitWeighter;
use tokio::sync::watch;

use super::budget::Budget;
use super::entry::{CacheEntry, Timing, Version};
use super::error::CacheError;
use super::store::CacheStore;
use crate::filter::Filter;
use crate::metrics::{self, Counter, Labels};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment};

/// What a flight tells its callers.
#[derive(Debug, Clone)]
pub(super) enum LoadResult<V> {
    /// This entry is now in memory. If it is stale, the flight may continue as a refresh.
    Cached(CacheEntry<V>),
    /// The key was changed during the load. Only the leader, who asked before the change, may have
    /// this value.
    Superseded(Option<V>),
    Failed(CacheError),
}

pub(super) type ResultReceiver<V> = watch::Receiver<Option<LoadResult<V>>>;

/// Captures the bound on `K` that only a cache with a filter needs.
pub(super) struct KeyFilter<K> {
    pub(super) filter: Filter,
    pub(super) might_contain: for<'a> fn(&'a Filter, &'a K) -> BoxFuture<'a, bool>,
    pub(super) add: for<'a> fn(&'a Filter, &'a K) -> BoxFuture<'a, Result<(), StoreError>>,
}

pub(super) struct CacheState<K, V> {
    pub(super) name: Arc<str>,
    pub(super) entries:
        quick_cache::sync::Cache<K, CacheEntry<V>, UnitWeighter, ahash::RandomState>,
    /// The loads in progress. Every change to `entries` is made under this map's lock for the
    /// key.
    pub(super) flights: DashMap<K, ResultReceiver<V>, ahash::RandomState>,
    /// The number of flights, including superseded ones, which have left `flights`.
    pub(super) in_flight: AtomicUsize,
    pub(super) timing: Timing,
    pub(super) budget: Budget,
    pub(super) filter: Option<KeyFilter<K>>,
    pub(super) store: CacheStore<K, V>,
    pub(super) counters: CacheCounters,
    pub(super) clock: Clock,
}

pub(super) struct CacheCounters {
    pub(super) fresh: Counter,
    pub(super) stale: Counter,
    pub(super) filtered: Counter,
    pub(super) missed: Counter,
    loaded: Counter,
    failed: Counter,
    refused: Counter,
}

impl CacheCounters {
    pub(super) fn new(name: &Arc<str>) -> Self {
        let of = |outcome| Labels::NONE.and("cache", name.clone()).and("outcome", outcome);
        let [fresh, stale, filtered, missed] =
            ["fresh", "stale", "filtered", "miss"].map(|o| metrics::CACHE_GETS.with(&of(o)));
        let [loaded, failed, refused] =
            ["loaded", "failed", "refused"].map(|o| metrics::CACHE_LOADS.with(&of(o)));
        Self { fresh, stale, filtered, missed, loaded, failed, refused }
    }

    pub(super) fn count_load<T>(&self, result: &Result<T, CacheError>) {
        match result {
            Ok(_) => &self.loaded,
            Err(CacheError::Refused(_)) => &self.refused,
            Err(_) => &self.failed,
        }
        .increment(1);
    }
}

impl<K: Hash + Eq, V> CacheState<K, V> {
    /// Removes the flight that has `receiver` from `flights`, so that the key can get a new one.
    pub(super) fn unregister(&self, key: &K, receiver: &ResultReceiver<V>) {
        self.flights.remove_if(key, |_, registered| registered.same_channel(receiver));
    }
}

impl<K: Hash + Eq + Clone, V: Clone> CacheState<K, V> {
    /// Whether the entry, fresh or stale, may be served when no newer value can be had.
    pub(super) fn may_stand_in(&self, entry: &CacheEntry<V>, now: Moment) -> bool {
        now < entry.kept_until && self.store.is_current(entry.version)
    }

    /// Whether the entry may be used without asking Redis.
    #[inline]
    pub(super) fn is_trusted(&self, entry: &CacheEntry<V>, now: Moment) -> bool {
        now < entry.recheck_at && self.store.is_known_current(entry.version)
    }

    #[inline]
    pub(super) fn is_fresh(&self, entry: &CacheEntry<V>, now: Moment) -> bool {
        now < entry.fresh_until && self.is_trusted(entry, now)
    }

    /// An entry for a new value. `version` is the key's from when the value was `asked` for.
    pub(super) fn new_entry(
        &self,
        value: Option<V>,
        version: Version,
        asked: Moment,
    ) -> CacheEntry<V> {
        let life = self.timing.lifetimes(value.is_some());
        self.timing.entry(value, life, version, asked, self.clock.now())
    }

    /// Sets or removes the key's entry. The caller holds the key's lock in `flights`.
    pub(super) fn put(&self, key: &K, entry: Option<CacheEntry<V>>) {
        match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => drop(self.entries.remove(key)),
        }
    }

    /// Sets or removes the key's entry, and unregisters its flight, which then stores nothing.
    pub(super) fn supersede(&self, key: &K, entry: Option<CacheEntry<V>>) {
        let flight = self.flights.entry(key.clone());
        self.put(key, entry);
        if let dashmap::Entry::Occupied(flight) = flight {
            flight.remove();
        }
    }
}
