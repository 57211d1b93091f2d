//! A cache's settings.

use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::budget::{Budget, Rate};
use super::entry::Timing;
#[cfg(feature = "redis")]
use super::remote::{Codec, Remote, RemoteConfig};
use super::{Cache, Counters, Inner, KeyFilter};
use crate::backend::{Backend, BackendConfig};
use crate::filter::Filter;
use crate::limit::limiter::Limiter;
use crate::values::error::{ConfigError, require, require_name, require_span};
use crate::values::key::Key;
use crate::values::quota::Quota;
use crate::values::time::Clock;
#[cfg(feature = "redis")]
use crate::{limit::redis_limiter::RedisLimiter, store::redis::Redis};

/// Builds a [`Cache`].
#[must_use]
pub struct CacheBuilder<K, V> {
    name: String,
    timing: Timing,
    capacity: usize,
    budget: Option<Quota>,
    backend: Option<Backend>,
    filter: Option<KeyFilter<K>>,
    clock: Option<Clock>,
    #[cfg(feature = "redis")]
    redis: Option<(Redis, Codec<K, V>)>,
    #[cfg(feature = "redis")]
    remote: RemoteConfig,
    values: PhantomData<fn() -> V>,
}

impl<K, V> CacheBuilder<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub(super) fn new(name: &str, fresh_for: Duration) -> Self {
        let seconds = Duration::from_secs;
        let timing = Timing {
            fresh_for,
            stale_for: Duration::ZERO,
            not_found_for: seconds(5),
            jitter: 0.1,
            expire_in: None,
            spread: Duration::ZERO,
            retry_after: seconds(1),
            deadline: seconds(10),
            recheck_after: seconds(5),
        };
        Self {
            name: name.to_owned(),
            timing,
            capacity: 100_000,
            budget: None,
            backend: None,
            filter: None,
            clock: None,
            #[cfg(feature = "redis")]
            redis: None,
            #[cfg(feature = "redis")]
            remote: RemoteConfig { lease: seconds(3), max_value_bytes: 1 << 20 },
            values: PhantomData,
        }
    }

    /// For how long after it was fresh a value is served at once while it is refreshed, and covers
    /// for a loader that fails. Default zero; `Duration::MAX` is unlimited.
    pub fn stale_for(mut self, stale_for: Duration) -> Self {
        self.timing.stale_for = stale_for;
        self
    }

    /// For how long "not found" is remembered, if that is less than a value is fresh. Default 5 s.
    pub fn not_found_for(mut self, not_found_for: Duration) -> Self {
        self.timing.not_found_for = not_found_for;
        self
    }

    /// Each lifetime is cut short by a random share, up to this one. Default 0.1.
    pub fn jitter(mut self, share: f64) -> Self {
        self.timing.jitter = share;
        self
    }

    /// For keys that must all expire at a fixed time, which `until` gives the time left to. Each
    /// key's reload is then put off by a random part of `spread`; meanwhile its callers get the stale
    /// value or, without one, wait.
    pub fn expire_in(
        mut self,
        until: impl Fn() -> Duration + Send + Sync + 'static,
        spread: Duration,
    ) -> Self {
        self.timing.expire_in = Some(Arc::new(until));
        self.timing.spread = spread;
        self
    }

    /// The gap between a refresh that failed and the next. Default 1 s.
    pub fn retry_after(mut self, gap: Duration) -> Self {
        self.timing.retry_after = gap;
        self
    }

    /// The longest that a caller waits for a load, which itself goes on. Default 10 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.timing.deadline = deadline;
        self
    }

    /// The most entries in memory. Default 100,000.
    pub fn capacity(self, capacity: usize) -> Self {
        Self { capacity, ..self }
    }

    /// The rate of all loads together, across the fleet with Redis. Past it a token bucket refuses,
    /// and a leaky bucket has loads wait their turn. Default none.
    pub fn budget(self, quota: Quota) -> Self {
        Self { budget: Some(quota), ..self }
    }

    /// The breaker, slots and timeout around every load. Default: a breaker, and a timeout of 30 s.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Answers "not found" for a key that `filter` rules out, without a load.
    pub fn filter(self, filter: Filter) -> Self
    where
        K: Key,
    {
        let filter = KeyFilter {
            filter,
            might_contain: |filter, key| Box::pin(filter.might_contain(key)),
            add: |filter, key| Box::pin(filter.add_again(key)),
        };
        Self { filter: Some(filter), ..self }
    }

    /// Default [`Clock::system`].
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Keeps values in Redis too, as MessagePack, and loads each once in the whole fleet.
    #[cfg(feature = "redis")]
    pub fn redis(self, redis: &Redis) -> Self
    where
        K: Key,
        V: serde::Serialize + serde::de::DeserializeOwned,
    {
        Self { redis: Some((redis.clone(), Codec::new())), ..self }
    }

    /// How long others wait for a replica that died while loading. Default 3 s.
    #[cfg(feature = "redis")]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.remote.lease = lease;
        self
    }

    /// How long memory is trusted before Redis is asked again, and so the longest that an
    /// invalidation takes to arrive if its message is lost. Default 5 s.
    #[cfg(feature = "redis")]
    pub fn recheck_after(mut self, span: Duration) -> Self {
        self.timing.recheck_after = span;
        self
    }

    /// The largest value that is stored in Redis; a larger one is an error. Default 1 MiB.
    #[cfg(feature = "redis")]
    pub fn max_value_bytes(mut self, bytes: usize) -> Self {
        self.remote.max_value_bytes = bytes;
        self
    }

    /// Builds the cache.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or a cache on Redis has a filter in memory.
    pub fn build(mut self) -> Result<Cache<K, V>, ConfigError> {
        self.validate()?;
        #[cfg(feature = "redis")]
        let is_shared = self.redis.is_some();
        #[cfg(not(feature = "redis"))]
        let is_shared = false;
        if !is_shared {
            self.timing.recheck_after = Duration::MAX;
        }
        let (name, clock) = (Arc::<str>::from(self.name), self.clock.unwrap_or_default());
        #[allow(unused_mut)]
        let mut rate = self.budget.map(|quota| Rate::Local(Limiter::single(quota, clock.clone())));
        #[cfg(feature = "redis")]
        if let (Some(quota), Some((redis, _))) = (self.budget, &self.redis) {
            rate = Some(Rate::Shared(RedisLimiter::for_cache(redis, &name, quota)));
        }
        let usual = BackendConfig::new().timeout(Duration::from_secs(30));
        let leaky = self.budget.is_some_and(|quota| quota.leaky);
        let budget = Budget {
            rate,
            patience: if leaky { self.timing.deadline } else { Duration::ZERO },
            backend: self
                .backend
                .map_or_else(|| Backend::with_clock(&name, usual, clock.clone()), Ok)?,
            clock: clock.clone(),
            attempts: self.budget.map(|quota| Limiter::single(quota, clock.clone())),
        };
        let (capacity, weigher, lifecycle) =
            (self.capacity, quick_cache::UnitWeighter, Default::default());
        Ok(Cache(Arc::new(Inner {
            entries: quick_cache::sync::Cache::with(
                capacity,
                capacity as u64,
                weigher,
                Default::default(),
                lifecycle,
            ),
            flights: Default::default(),
            in_flight: 0.into(),
            timing: self.timing,
            budget,
            filter: self.filter,
            #[cfg(feature = "redis")]
            remote: self
                .redis
                .map(|(redis, codec)| Remote::new(redis, &name, codec, self.remote))
                .transpose()?,
            counters: Counters::new(&name),
            name,
            clock,
        })))
    }

    fn validate(&self) -> Result<(), ConfigError> {
        let Timing { fresh_for, stale_for, jitter, spread, retry_after, deadline, .. } =
            self.timing;
        require_name(&self.name).map_err(|error| error.within("name"))?;
        require(!fresh_for.is_zero(), "fresh_for", "must be longer than zero")?;
        require((0.0..1.0).contains(&jitter), "jitter", "must be at least 0 and below 1")?;
        require(
            (1..=1_000_000_000).contains(&self.capacity),
            "capacity",
            "must be from 1 to 1,000,000,000",
        )?;
        require_span(retry_after, "retry_after")?;
        require_span(deadline, "deadline")?;
        require_span(spread.max(deadline), "spread")?;
        let fix = "must be shorter than `stale_for` or `deadline`, or callers would wait in vain";
        require(spread < stale_for.max(deadline), "spread", fix)?;
        #[cfg(feature = "redis")]
        if self.redis.is_some() {
            require_span(self.timing.recheck_after, "recheck_after")?;
            let blind = "one in memory cannot see ids that other replicas create; use a shared one";
            require(
                self.filter.as_ref().is_none_or(|own| own.filter.is_shared()),
                "filter",
                blind,
            )?;
        }
        Ok(())
    }
}

impl<K, V> fmt::Debug for CacheBuilder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
