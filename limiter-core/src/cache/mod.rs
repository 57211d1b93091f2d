//! A cache that keeps its misses from reaching the database all at once.

mod budget;
mod builder;
mod entry;
#[cfg(feature = "redis")]
mod fleet;
mod flight;
#[cfg(feature = "redis")]
mod log;
#[cfg(feature = "redis")]
mod remote;
mod warm;
#[cfg(feature = "redis")]
mod writer;

use std::borrow::Borrow;
use std::error::Error;
use std::fmt;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use dashmap::DashMap;
use futures_util::future::{BoxFuture, Either, join, select};
use quick_cache::UnitWeighter;

use self::budget::Budget;
pub use self::builder::CacheBuilder;
use self::entry::{Entry, Timing, Version};
use self::flight::{Arrivals, Boarding, Landing};
pub use self::warm::WarmUp;
use crate::algorithms::slots::Priority;
use crate::filter::Filter;
use crate::metrics::{self, Counter, Labels};
use crate::values::on_cancel::OnCancel;
use crate::values::refusal::{Reason, Refusal};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment};

/// Why a [`Cache`] gave no value, or could not change one.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum CacheError {
    /// The budget or the backend turned the load away, or the deadline passed.
    /// [`Gate::reply`](crate::Gate::reply) makes it a 503 or a 504.
    #[error(transparent)]
    Refused(Refusal),
    /// The loader's own error, shared among all who waited for it.
    #[error("the load failed: {0}")]
    Load(Arc<dyn Error + Send + Sync>),
    /// This caller's loader panicked.
    #[error("the load panicked")]
    Panicked,
    /// The value is too large for Redis, or cannot be serialized.
    #[error("the value cannot be stored: {0}")]
    Value(String),
    /// Redis has not confirmed a set or an invalidation. The key is invalidated there as soon as
    /// Redis can be reached.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl CacheError {
    fn late() -> Self {
        Self::Refused(Refusal::new(Reason::Timeout))
    }
}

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
pub struct Cache<K, V>(Arc<Inner<K, V>>);

/// Captures the bound on `K` that only a cache with a filter needs.
struct KeyFilter<K> {
    filter: Filter,
    might_contain: for<'a> fn(&'a Filter, &'a K) -> BoxFuture<'a, bool>,
    add: for<'a> fn(&'a Filter, &'a K) -> BoxFuture<'a, Result<(), StoreError>>,
}

struct Inner<K, V> {
    name: Arc<str>,
    entries: quick_cache::sync::Cache<K, Entry<V>, UnitWeighter, ahash::RandomState>,
    /// Every change to `entries` is made under this map's lock for the key.
    flights: DashMap<K, Arrivals<V>, ahash::RandomState>,
    in_flight: AtomicUsize,
    timing: Timing,
    budget: Budget,
    filter: Option<KeyFilter<K>>,
    #[cfg(feature = "redis")]
    remote: Option<remote::Remote<K, V>>,
    counters: Counters,
    clock: Clock,
}

struct Counters {
    fresh: Counter,
    stale: Counter,
    filtered: Counter,
    missed: Counter,
    loaded: Counter,
    failed: Counter,
    refused: Counter,
}

impl Counters {
    fn new(name: &Arc<str>) -> Self {
        let of = |outcome| Labels::NONE.and("cache", name.clone()).and("outcome", outcome);
        let [fresh, stale, filtered, missed] =
            ["fresh", "stale", "filtered", "miss"].map(|o| metrics::CACHE_GETS.with(&of(o)));
        let [loaded, failed, refused] =
            ["loaded", "failed", "refused"].map(|o| metrics::CACHE_LOADS.with(&of(o)));
        Self { fresh, stale, filtered, missed, loaded, failed, refused }
    }

    fn count_load<T>(&self, result: &Result<T, CacheError>) {
        match result {
            Ok(_) => &self.loaded,
            Err(CacheError::Refused(_)) => &self.refused,
            Err(_) => &self.failed,
        }
        .increment(1);
    }
}

impl<K: Hash + Eq + Clone, V: Clone> Inner<K, V> {
    /// False if another replica may have changed the key since.
    #[inline]
    fn is_current(&self, #[allow(unused)] entry: &Entry<V>) -> bool {
        #[cfg(feature = "redis")]
        return self.remote.as_ref().is_none_or(|remote| remote.log.is_current(entry.version));
        #[cfg(not(feature = "redis"))]
        true
    }

    /// Whether the entry, fresh or stale, may be served when no newer value can be had.
    fn may_stand_in(&self, entry: &Entry<V>, now: Moment) -> bool {
        now < entry.kept_until && self.is_current(entry)
    }

    /// Whether the entry may be used without asking Redis.
    #[inline]
    fn is_trusted(&self, entry: &Entry<V>, now: Moment) -> bool {
        #[cfg(feature = "redis")]
        if self.remote.as_ref().is_some_and(|remote| !remote.log.is_followed_since(entry.version)) {
            return false;
        }
        now < entry.recheck_at && self.is_current(entry)
    }

    #[inline]
    fn is_fresh(&self, entry: &Entry<V>, now: Moment) -> bool {
        now < entry.fresh_until && self.is_trusted(entry, now)
    }

    fn version(&self, #[allow(unused)] key: &K) -> Version {
        #[cfg(feature = "redis")]
        if let Some(remote) = &self.remote {
            return remote.log.version(remote.names(key).stripe);
        }
        Version::default()
    }

    /// `version` is the key's from when the value was `asked` for.
    fn new_entry(&self, value: Option<V>, version: Version, asked: Moment) -> Entry<V> {
        let life = self.timing.lifetimes(value.is_some());
        self.timing.entry(value, life, version, asked, self.clock.now())
    }

    /// Sets or removes the entry in memory, and cuts off the key's flight so that it stores nothing.
    fn overtake(&self, key: &K, entry: Option<Entry<V>>) {
        let flight = self.flights.entry(key.clone());
        match entry {
            Some(entry) => self.entries.insert(key.clone(), entry),
            None => drop(self.entries.remove(key)),
        }
        if let dashmap::Entry::Occupied(flight) = flight {
            flight.remove();
        }
    }
}

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Starts a cache whose values are fresh for `fresh_for`. `name` goes into Redis keys and metrics.
    pub fn builder(name: &str, fresh_for: Duration) -> CacheBuilder<K, V> {
        CacheBuilder::new(name, fresh_for)
    }

    /// The key's value, from the cache or else from `loader`; `None` if there is no such thing.
    ///
    /// One loader runs per key, in a Tokio task of its own, and everyone who asks meanwhile gets its
    /// result. A stale value is returned at once, while `loader` refreshes it.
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

    /// Like [`get_or_load`](Self::get_or_load), with a borrowed key, such as a `&str` for a `String`.
    /// It is copied only for a load.
    ///
    /// # Errors
    ///
    /// As `get_or_load`.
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
                    && let Ok(Boarding::Lead(flight)) = cache.board(&key.to_owned(), Priority::Low)
                    && cache.budget.take_attempt()
                {
                    tokio::spawn(flight.fly(loader));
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
        let landed = async |mut arrivals: Arrivals<V>| {
            arrivals.wait_for(Option::is_some).await.ok()?.clone()
        };
        let value = async {
            let flight = loop {
                match cache.board(&key, Priority::High)? {
                    Boarding::Lead(flight) => break flight,
                    // If another's load comes to nothing, this caller tries its own.
                    Boarding::Join(arrivals) => match landed(arrivals.clone()).await {
                        Some(Landing::Failed(error)) => return Err(error),
                        Some(Landing::Cached(entry))
                            if began < entry.verified_at
                                || began <= entry.kept_until && cache.is_trusted(&entry, began) =>
                        {
                            return Ok(entry.value);
                        }
                        // A refresh goes on under its lock, and a new flight asks Redis.
                        Some(Landing::Cached(_)) => drop(
                            cache.flights.remove_if(&key, |_, own| own.same_channel(&arrivals)),
                        ),
                        _ => tokio::task::yield_now().await,
                    },
                }
            };
            let arrivals = flight.arrivals.clone();
            tokio::spawn(flight.fly(loader));
            match landed(arrivals).await {
                Some(Landing::Overtaken(value) | Landing::Cached(Entry { value, .. })) => Ok(value),
                Some(Landing::Failed(error)) => Err(error),
                None => Err(CacheError::Panicked),
            }
        };
        match select(pin!(value), pin!(cache.clock.timer(began + cache.timing.deadline))).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => {
                let now = cache.clock.now();
                let old = cache
                    .entries
                    .get(&key)
                    .filter(|old| now < old.kept_until && cache.is_trusted(old, now));
                old.map(|old| old.value).ok_or_else(CacheError::late)
            }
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
        self.0.overtake(key, None);
        self.change(key, None).await
    }

    async fn change(&self, key: &K, value: Option<V>) -> Result<(), CacheError> {
        let cache = &self.0;
        let (version, asked) = (cache.version(key), cache.clock.now());
        let cancelled = OnCancel::new(|| cache.overtake(key, None));
        #[allow(unused_mut)]
        let (mut changed, mut keeps_value) = (Ok(()), true);
        #[cfg(feature = "redis")]
        if let Some(remote) = &cache.remote {
            let life = cache.timing.lifetimes(true);
            changed = remote.change(key, value.as_ref().map(|value| (value, life))).await;
            // Of two sets at once Redis picks the winner, so the next get reads it from there.
            keeps_value = matches!(changed, Err(CacheError::Store(_)));
        }
        cancelled.disarm();
        // This also drops an old value that a get has fetched meanwhile.
        let value = value.filter(|_| keeps_value);
        cache.overtake(key, value.map(|value| cache.new_entry(Some(value), version, asked)));
        changed
    }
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
