//! A *flight* is one load of one key, which all who ask for that key share. It runs in a task of
//! its own, so that a caller who is cancelled affects no other.

use std::hash::Hash;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::watch;

use super::entry::CacheEntry;
use super::error::{CacheError, LoaderOutput};
use super::state::{CacheState, LoadResult, ResultReceiver};
use crate::algorithms::slots::Priority;
use crate::values::refusal::Refusal;

const MAX_FLIGHTS: usize = 65_536;
/// Refreshes start only below this many flights: nobody waits for them, so they can come later.
const MAX_FLIGHTS_FOR_REFRESH: usize = 256;

/// A caller's part in the load of a key.
pub(super) enum Role<K: Hash + Eq, V> {
    /// No load was running, so the caller runs this one.
    Leader(Flight<K, V>),
    /// The caller waits for the load that is running.
    Follower(ResultReceiver<V>),
}

/// Dropping a flight, as a panic does, frees its key for another.
pub(super) struct Flight<K: Hash + Eq, V> {
    pub(super) cache: Arc<CacheState<K, V>>,
    pub(super) key: K,
    sender: watch::Sender<Option<LoadResult<V>>>,
    /// The channel also tells this flight from a later one for the same key.
    pub(super) receiver: ResultReceiver<V>,
    /// A refresh has low priority, and a load that a caller waits for has high.
    pub(super) priority: Priority,
}

impl<K: Hash + Eq + Clone, V: Clone> Flight<K, V> {
    /// Joins the key's flight, or registers a new one.
    pub(super) fn join(
        cache: &Arc<CacheState<K, V>>,
        key: &K,
        priority: Priority,
    ) -> Result<Role<K, V>, CacheError> {
        let max = if priority == Priority::Low { MAX_FLIGHTS_FOR_REFRESH } else { MAX_FLIGHTS };
        match cache.flights.entry(key.clone()) {
            dashmap::Entry::Occupied(flight) => Ok(Role::Follower(flight.get().clone())),
            dashmap::Entry::Vacant(_) if cache.in_flight.load(Relaxed) >= max => {
                Err(CacheError::overloaded(Refusal::SOON))
            }
            dashmap::Entry::Vacant(place) => {
                let (sender, receiver) = watch::channel(None);
                place.insert(receiver.clone());
                cache.in_flight.fetch_add(1, Relaxed);
                let (cache, key) = (cache.clone(), key.clone());
                Ok(Role::Leader(Self { cache, key, sender, receiver, priority }))
            }
        }
    }

    /// Ends the flight, and gives its callers `result`.
    pub(super) fn finish(self, result: LoadResult<V>) {
        self.cache.unregister(&self.key, &self.receiver);
        self.sender.send_replace(Some(result));
    }

    /// Loads the value into memory only. `old` is the key's entry, if it has one.
    pub(super) async fn load_locally(
        &self,
        old: Option<CacheEntry<V>>,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> LoadResult<V> {
        self.await_turn(old.as_ref()).await;
        let (version, asked) = (self.cache.store.version(&self.key), self.cache.clock.now());
        match self.call_loader(load).await {
            Ok(value) => self.keep(self.cache.new_entry(value, version, asked)),
            Err(error) => self.fall_back(old, error),
        }
    }

    /// Waits for the key's turn to reload, which spreads keys that expired at one fixed time.
    pub(super) async fn await_turn(&self, old: Option<&CacheEntry<V>>) {
        let CacheState { timing, clock, .. } = &*self.cache;
        let Some(old) = old else { return };
        let turn = old.reload_at.min(old.fresh_until + timing.spread);
        if (old.fresh_until..turn).contains(&clock.now()) {
            clock.timer(turn).await;
        }
    }

    pub(super) async fn call_loader(
        &self,
        load: impl Future<Output = LoaderOutput<V>>,
    ) -> Result<Option<V>, CacheError> {
        let CacheState { timing, budget, store, counters, .. } = &*self.cache;
        // The next refresh is postponed beforehand too, in case the loader panics.
        self.postpone(timing.retry_after);
        let result = budget.run(store, self.priority, load).await;
        counters.count_load(&result);
        result.inspect_err(|_| self.postpone(timing.retry_after))
    }

    /// Keeps the next refresh from starting for `gap`.
    pub(super) fn postpone(&self, gap: Duration) {
        let reload_at = self.cache.clock.now() + gap;
        self.update(|entry| entry.map(|entry| CacheEntry { reload_at, ..entry }));
    }

    /// Puts `entry` in memory, unless this flight is superseded.
    pub(super) fn keep(&self, entry: CacheEntry<V>) -> LoadResult<V> {
        if self.update(|_| Some(entry.clone())) {
            LoadResult::Cached(entry)
        } else {
            LoadResult::Superseded(entry.value)
        }
    }

    /// The result of a failed load: the old value if it may stand in, and otherwise `error`.
    pub(super) fn fall_back(&self, old: Option<CacheEntry<V>>, error: CacheError) -> LoadResult<V> {
        match old.filter(|old| self.cache.may_stand_in(old, self.cache.clock.now())) {
            Some(old) if self.update(|entry| entry) => LoadResult::Cached(old),
            Some(old) => LoadResult::Superseded(old.value),
            None => LoadResult::Failed(error),
        }
    }

    /// Updates the key's entry, or returns false if a set or an invalidation has superseded this
    /// flight. Those take the same lock.
    pub(super) fn update(
        &self,
        update: impl FnOnce(Option<CacheEntry<V>>) -> Option<CacheEntry<V>>,
    ) -> bool {
        let CacheState { flights, entries, .. } = &*self.cache;
        let registered = flights.get_mut(&self.key).filter(|own| own.same_channel(&self.receiver));
        if registered.is_some() {
            self.cache.put(&self.key, update(entries.peek(&self.key)));
        }
        registered.is_some()
    }

    /// Keeps `entry` and answers the callers with it, while the flight continues as a refresh.
    /// Breaks with the flight's result if no refresh is due.
    pub(super) fn answer_early(&self, entry: CacheEntry<V>) -> ControlFlow<LoadResult<V>> {
        let is_due = self.cache.clock.now() >= entry.fresh_until.max(entry.reload_at);
        // A flight that began as a refresh, or has answered before, has paid for its attempt.
        let has_paid = self.priority == Priority::Low || self.receiver.borrow().is_some();
        match self.keep(entry) {
            result @ LoadResult::Cached(_)
                if is_due && (has_paid || self.cache.budget.take_attempt()) =>
            {
                self.sender.send_replace(Some(result));
                ControlFlow::Continue(())
            }
            result => ControlFlow::Break(result),
        }
    }
}

impl<K: Hash + Eq, V> Drop for Flight<K, V> {
    fn drop(&mut self) {
        self.cache.unregister(&self.key, &self.receiver);
        self.cache.in_flight.fetch_sub(1, Relaxed);
    }
}
