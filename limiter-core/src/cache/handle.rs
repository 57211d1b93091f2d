//! The cache's gets, sets and invalidations.

use std::borrow::Borrow;
use std::error::Error;
use std::fmt;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::{Either, join, select};

use super::entry::CacheEntry;
use super::error::CacheError;
use super::flight::{Flight, Role};
use super::state::{CacheState, KeyFilter, LoadResult, ResultReceiver};
use super::store::CacheStore;
use crate::algorithms::slots::Priority;
use crate::values::on_cancel::OnCancel;
use crate::values::time::Moment;

/// Values by key, in memory and optionally in Redis, loaded once however many ask. Clones share it.
///
/// A hit clones the value, so put a large one in an `Arc`.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
/// use limiter_core::Cache;
///
/// let names = Cache::builder("names", Duration::from_secs(60)).build()?;
/// let name = names.get_or_load(7, async |id| std::io::Result::Ok(Some(format!("user {id}")))).await?;
/// assert_eq!(name.as_deref(), Some("user 7"));
/// # Ok(()) }
/// ```
pub struct Cache<K, V>(pub(super) Arc<CacheState<K, V>>);

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// The key's value, from the cache or else from `loader`; `None` if there is no such thing.
    ///
    /// One loader runs per key, in a Tokio task of its own, and everyone who asks meanwhile gets
    /// its result. A stale value is returned at once, while `loader` refreshes it.
    ///
    /// # Errors
    ///
    /// If there is no value to stand in, and the load fails, is refused or passes the deadline.
    #[inline]
    pub async fn get_or_load<L, F, E>(&self, key: K, loader: L) -> Result<Option<V>, CacheError>
    where
        L: FnOnce(K) -> F + Send + 'static,
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        self.get_or_load_ref(&key, loader).await
    }

    /// Like [`get_or_load`](Self::get_or_load), with a borrowed key, such as a `&str` for a
    /// `String`. The key is copied only for a load.
    ///
    /// # Errors
    ///
    /// As for `get_or_load`.
    #[inline]
    pub async fn get_or_load_ref<Q, L, F, E>(
        &self,
        key: &Q,
        loader: L,
    ) -> Result<Option<V>, CacheError>
    where
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
        K: Borrow<Q>,
        L: FnOnce(K) -> F + Send + 'static,
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        let (cache, now) = (&self.0, self.0.clock.now());
        match cache.entries.get(key) {
            Some(entry) if cache.is_fresh(&entry, now) => {
                cache.counters.fresh.increment(1);
                return Ok(entry.value);
            }
            Some(entry) if now < entry.kept_until && cache.is_trusted(&entry, now) => {
                cache.counters.stale.increment(1);
                if now >= entry.reload_at
                    && cache.budget.has_attempts_left()
                    && let Ok(Role::Leader(flight)) =
                        Flight::join(cache, &key.to_owned(), Priority::Low)
                    && cache.budget.take_attempt()
                {
                    tokio::spawn(run(flight, loader));
                }
                return Ok(entry.value);
            }
            _ => {}
        }
        Box::pin(self.miss(key.to_owned(), loader, now)).await
    }

    async fn miss<L, F, E>(&self, key: K, loader: L, began: Moment) -> Result<Option<V>, CacheError>
    where
        L: FnOnce(K) -> F + Send + 'static,
        F: Future<Output = Result<Option<V>, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        let cache = &self.0;
        if let Some(KeyFilter { filter, might_contain, .. }) = &cache.filter
            && !cache.entries.contains_key(&key)
            && !might_contain(filter, &key).await
        {
            cache.counters.filtered.increment(1);
            return Ok(None);
        }
        cache.counters.missed.increment(1);
        let value = async {
            loop {
                match Flight::join(cache, &key, Priority::High)? {
                    Role::Leader(flight) => {
                        let receiver = flight.receiver.clone();
                        tokio::spawn(run(flight, loader));
                        return Self::lead(receiver).await;
                    }
                    Role::Follower(receiver) => match self.follow(&key, receiver, began).await {
                        Some(result) => return result,
                        None => tokio::task::yield_now().await,
                    },
                }
            }
        };
        match select(pin!(value), pin!(cache.clock.timer(began + cache.timing.deadline))).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => {
                let (old, now) = (cache.entries.get(&key), cache.clock.now());
                let old = old.filter(|old| now < old.kept_until && cache.is_trusted(old, now));
                old.map(|old| old.value).ok_or_else(CacheError::timed_out)
            }
        }
    }

    /// Waits for the caller's own flight.
    async fn lead(mut receiver: ResultReceiver<V>) -> Result<Option<V>, CacheError> {
        match result_of(&mut receiver).await.ok_or(CacheError::Panicked)? {
            LoadResult::Cached(CacheEntry { value, .. }) | LoadResult::Superseded(value) => {
                Ok(value)
            }
            LoadResult::Failed(error) => Err(error),
        }
    }

    /// Waits for another caller's flight. Returns `None` if that yields nothing, or a value that is
    /// too old for a get that `began` then.
    async fn follow(
        &self,
        key: &K,
        mut receiver: ResultReceiver<V>,
        began: Moment,
    ) -> Option<Result<Option<V>, CacheError>> {
        match result_of(&mut receiver).await? {
            LoadResult::Cached(entry)
                if began < entry.verified_at
                    || began <= entry.kept_until && self.0.is_trusted(&entry, began) =>
            {
                Some(Ok(entry.value))
            }
            LoadResult::Cached(_) => {
                // The flight may continue as a refresh under its lock, while a new one asks Redis.
                self.0.unregister(key, &receiver);
                None
            }
            LoadResult::Superseded(_) => None,
            LoadResult::Failed(error) => Some(Err(error)),
        }
    }

    /// Replaces the key's value, and adds the key to the filter. A load that began earlier stores
    /// nothing.
    ///
    /// # Errors
    ///
    /// If the value is too large, or Redis is unreachable or full. The old value is gone from this
    /// replica even then, and from the others once Redis can be reached.
    pub async fn set(&self, key: K, value: V) -> Result<(), CacheError> {
        let add = async {
            match &self.0.filter {
                Some(KeyFilter { filter, add, .. }) => add(filter, &key).await,
                None => Ok(()),
            }
        };
        let (added, changed) = join(add, self.change(&key, Some(value))).await;
        changed.and(added.map_err(CacheError::Store))
    }

    /// Forgets the key's value, or that it was not found. Call it after the database has committed.
    /// A load that began earlier stores nothing.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable. The old value is gone from this replica even then, and from the
    /// others once Redis can be reached.
    pub async fn invalidate(&self, key: &K) -> Result<(), CacheError> {
        self.0.supersede(key, None);
        self.change(key, None).await
    }

    /// Sets the key's value or, with `None`, invalidates it.
    async fn change(&self, key: &K, value: Option<V>) -> Result<(), CacheError> {
        let cache = &self.0;
        let (version, asked) = (cache.store.version(key), cache.clock.now());
        let (changed, value) = match &cache.store {
            CacheStore::Memory { .. } => (Ok(()), value),
            CacheStore::Shared(shared) => {
                let cancelled = OnCancel::new(|| cache.supersede(key, None));
                let life = cache.timing.lifetimes(true);
                let changed = shared.change(key, value.as_ref().map(|value| (value, life))).await;
                cancelled.disarm();
                // Of two sets at once Redis picks the winner, so the next get reads it from there.
                let value = value.filter(|_| matches!(changed, Err(CacheError::Store(_))));
                (changed, value)
            }
        };
        // This also drops an old value that a get has fetched meanwhile.
        cache.supersede(key, value.map(|value| cache.new_entry(Some(value), version, asked)));
        changed
    }
}

/// The task of one flight.
async fn run<K, V, F, E>(flight: Flight<K, V>, loader: impl FnOnce(K) -> F)
where
    K: Hash + Eq + Clone,
    V: Clone,
    F: Future<Output = Result<Option<V>, E>>,
    E: Into<Box<dyn Error + Send + Sync>>,
{
    let (cache, key) = (&flight.cache, flight.key.clone());
    let load = async move { loader(key).await.map_err(Into::into) };
    let result = match (cache.entries.peek(&flight.key), &cache.store) {
        // Another flight finished just before this one began.
        (Some(entry), _) if cache.is_fresh(&entry, cache.clock.now()) => {
            Some(LoadResult::Cached(entry))
        }
        (old, CacheStore::Memory { .. }) => Some(Box::pin(flight.load_locally(old, load)).await),
        (old, CacheStore::Shared(shared)) => shared.load(&flight, old, load).await,
    };
    if let Some(result) = result {
        flight.finish(result);
    }
}

/// Waits for a flight's result. There is none if it panicked, or was a refresh that was skipped.
async fn result_of<V: Clone>(receiver: &mut ResultReceiver<V>) -> Option<LoadResult<V>> {
    receiver.wait_for(Option::is_some).await.ok()?.clone()
}

impl<K, V> Clone for Cache<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for Cache<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.0.name).finish()
    }
}
