//! One load of one key, in a task of its own, so that no caller's leaving affects another.

use std::error::Error;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use dashmap::Entry as Slot;
use tokio::sync::watch;

use super::entry::Entry;
use super::{CacheError, Inner};
use crate::algorithms::slots::Priority;
use crate::values::refusal::{Reason, Refusal};

const MOST_FLIGHTS: usize = 65_536;
/// Refreshes start only below this many flights: nobody waits for them, so they can come later.
const MOST_FOR_REFRESH: usize = 256;

#[derive(Debug, Clone)]
pub(super) enum Landing<V> {
    /// The entry that is now in memory. If it is stale, the flight may go on as a refresh.
    Cached(Entry<V>),
    /// The key was changed during the load. Only the caller who began it, before the change, may
    /// have this value.
    Overtaken(Option<V>),
    Failed(CacheError),
}

pub(super) type Arrivals<V> = watch::Receiver<Option<Landing<V>>>;

pub(super) enum Boarding<K: Hash + Eq, V> {
    Lead(Flight<K, V>),
    Join(Arrivals<V>),
}

/// Dropping it, as a panic does, frees the key for another.
pub(super) struct Flight<K: Hash + Eq, V> {
    pub(super) cache: Arc<Inner<K, V>>,
    pub(super) key: K,
    landing: watch::Sender<Option<Landing<V>>>,
    /// Tells this flight from a later one for the same key.
    pub(super) arrivals: Arrivals<V>,
    /// Low for a refresh.
    pub(super) priority: Priority,
}

impl<K: Hash + Eq + Clone, V> Inner<K, V> {
    pub(super) fn board(
        self: &Arc<Self>,
        key: &K,
        priority: Priority,
    ) -> Result<Boarding<K, V>, CacheError> {
        let most = if priority == Priority::Low { MOST_FOR_REFRESH } else { MOST_FLIGHTS };
        match self.flights.entry(key.clone()) {
            Slot::Occupied(flight) => Ok(Boarding::Join(flight.get().clone())),
            Slot::Vacant(_) if self.in_flight.load(Relaxed) >= most => {
                Err(CacheError::Refused(Refusal::new(Reason::Overloaded).retry_in(Refusal::SOON)))
            }
            Slot::Vacant(place) => {
                let (landing, arrivals) = watch::channel(None);
                place.insert(arrivals.clone());
                self.in_flight.fetch_add(1, Relaxed);
                Ok(Boarding::Lead(Flight {
                    cache: self.clone(),
                    key: key.clone(),
                    landing,
                    arrivals,
                    priority,
                }))
            }
        }
    }
}

impl<K: Hash + Eq, V> Flight<K, V> {
    fn leave(&self) {
        self.cache.flights.remove_if(&self.key, |_, flight| flight.same_channel(&self.arrivals));
    }
}

impl<K: Hash + Eq + Clone, V: Clone> Flight<K, V> {
    pub(super) async fn fly<F, E>(self, loader: impl FnOnce(K) -> F)
    where
        F: Future<Output = Result<Option<V>, E>>,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let key = self.key.clone();
        let load = async move { loader(key).await };
        let landing = match self.cache.entries.peek(&self.key) {
            // Another flight landed just before this one began.
            Some(entry) if self.cache.is_fresh(&entry, self.cache.clock.now()) => {
                Some(Landing::Cached(entry))
            }
            #[cfg(feature = "redis")]
            known if let Some(remote) = &self.cache.remote => {
                self.through(remote, known, load).await
            }
            known => Some(self.alone(known, load).await),
        };
        self.leave();
        if landing.is_some() {
            self.landing.send_replace(landing);
        }
    }

    /// Loads into memory only.
    pub(super) async fn alone<E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        known: Option<Entry<V>>,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Landing<V> {
        self.await_turn(known.as_ref()).await;
        let (version, asked) = (self.cache.version(&self.key), self.cache.clock.now());
        match self.load(load).await {
            Ok(value) => self.land(self.cache.new_entry(value, version, asked)),
            Err(error) => self.cover(known, error),
        }
    }

    /// Spreads the reloads of keys that expired at one fixed time.
    pub(super) async fn await_turn(&self, known: Option<&Entry<V>>) {
        let Inner { timing, clock, .. } = &*self.cache;
        let latest = known.map(|entry| entry.reload_at.min(entry.fresh_until + timing.spread));
        if let Some(turn) = latest.filter(|turn| !timing.spread.is_zero() && clock.now() < *turn)
            && known.is_some_and(|entry| entry.fresh_until <= clock.now())
        {
            clock.timer(turn).await;
        }
    }

    pub(super) async fn load<E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        load: impl Future<Output = Result<Option<V>, E>>,
    ) -> Result<Option<V>, CacheError> {
        // Before as well as after, in case the loader panics.
        self.postpone(self.cache.timing.retry_after);
        let result = self.cache.budget.run(self.priority, load).await;
        self.cache.counters.count_load(&result);
        result.inspect_err(|_| self.postpone(self.cache.timing.retry_after))
    }

    /// Keeps the next refresh from starting for `gap`.
    pub(super) fn postpone(&self, gap: std::time::Duration) {
        let reload_at = self.cache.clock.now() + gap;
        self.change(|entry| entry.map(|entry| Entry { reload_at, ..entry }));
    }

    pub(super) fn land(&self, entry: Entry<V>) -> Landing<V> {
        if self.change(|_| Some(entry.clone())) {
            Landing::Cached(entry)
        } else {
            Landing::Overtaken(entry.value)
        }
    }

    /// An old value that is still kept stands in for a load that failed.
    pub(super) fn cover(&self, known: Option<Entry<V>>, error: CacheError) -> Landing<V> {
        match known.filter(|entry| self.cache.may_stand_in(entry, self.cache.clock.now())) {
            Some(entry) if self.change(|entry| entry) => Landing::Cached(entry),
            Some(entry) => Landing::Overtaken(entry.value),
            None => Landing::Failed(error),
        }
    }

    /// Changes the key's entry, unless a set or an invalidation has overtaken this flight. Those
    /// take the same lock.
    pub(super) fn change(&self, change: impl FnOnce(Option<Entry<V>>) -> Option<Entry<V>>) -> bool {
        let Inner { flights, entries, .. } = &*self.cache;
        let current =
            flights.get_mut(&self.key).filter(|flight| flight.same_channel(&self.arrivals));
        if current.is_some() {
            match change(entries.peek(&self.key)) {
                Some(entry) => entries.insert(self.key.clone(), entry),
                None => drop(entries.remove(&self.key)),
            }
        }
        current.is_some()
    }

    /// Keeps a stale entry, and answers the callers with it. `Err` if no refresh is due, so that
    /// the flight is over.
    #[cfg(feature = "redis")]
    pub(super) fn answer_early(&self, entry: &Entry<V>) -> Result<(), Landing<V>> {
        let now = self.cache.clock.now();
        // A flight that began as a refresh, or has answered before, has paid for its attempt.
        let may_go_on = || {
            self.priority == Priority::Low
                || self.arrivals.borrow().is_some()
                || self.cache.budget.take_attempt()
        };
        match self.land(entry.clone()) {
            Landing::Cached(entry)
                if now >= entry.fresh_until.max(entry.reload_at) && may_go_on() =>
            {
                self.landing.send_replace(Some(Landing::Cached(entry)));
                Ok(())
            }
            landing => Err(landing),
        }
    }
}

impl<K: Hash + Eq, V> Drop for Flight<K, V> {
    fn drop(&mut self) {
        self.leave();
        self.cache.in_flight.fetch_sub(1, Relaxed);
    }
}
