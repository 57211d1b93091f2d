//! A cache's settings.

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Budget;
use super::entry::Timing;
use super::handle::Cache;
use super::shared::SharedSettings;
use super::state::{CacheCounters, CacheState, KeyFilter};
use super::store::CacheStore;
use crate::backend::{Backend, BackendConfig};
use crate::filter::Filter;
use crate::limit::limiter::Limiter;
use crate::values::error::{ConfigError, require, require_name, require_span};
use crate::values::key::Key;
use crate::values::quota::Quota;
use crate::values::time::Clock;

/// Builds a [`Cache`].
#[must_use]
pub struct CacheBuilder<K, V> {
    name: String,
    pub(super) timing: Timing,
    capacity: usize,
    budget: Option<Quota>,
    backend: Option<Backend>,
    filter: Option<KeyFilter<K>>,
    clock: Option<Clock>,
    pub(super) shared: SharedSettings<K, V>,
}

impl<K, V> Cache<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    /// Starts a cache whose values are fresh for `fresh_for`. `name` goes into Redis keys and
    /// metrics.
    pub fn builder(name: &str, fresh_for: Duration) -> CacheBuilder<K, V> {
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
        CacheBuilder {
            name: name.to_owned(),
            timing,
            capacity: 100_000,
            budget: None,
            backend: None,
            filter: None,
            clock: None,
            shared: SharedSettings::new(),
        }
    }
}

impl<K, V> CacheBuilder<K, V>
where
    K: Hash + Eq + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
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

    /// Makes all keys expire at a fixed time; `until` gives the time left. Each key's reload is
    /// then put off by a random part of `spread`. Meanwhile its callers get the stale value or,
    /// without one, wait.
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

    /// The longest that a caller waits for a load. The load itself goes on. Default 10 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.timing.deadline = deadline;
        self
    }

    /// How many entries memory holds at most. Default 100,000.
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

    /// The clock for lifetimes in memory, deadlines and timeouts. Default [`Clock::system`].
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Builds the cache.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or a cache on Redis has a filter in memory.
    pub fn build(mut self) -> Result<Cache<K, V>, ConfigError> {
        self.validate()?;
        let (name, clock) = (Arc::<str>::from(self.name), self.clock.unwrap_or_default());
        let limiter = || self.budget.map(|quota| Limiter::single(quota, clock.clone()));
        let store = match self.shared.build(&name, self.budget)? {
            Some(shared) => {
                require_span(self.timing.recheck_after, "recheck_after")?;
                let is_shared = self.filter.as_ref().is_none_or(|own| own.filter.is_shared());
                let fix =
                    "one in memory cannot see ids that other replicas create; use a shared one";
                require(is_shared, "filter", fix)?;
                CacheStore::Shared(shared)
            }
            None => {
                self.timing.recheck_after = Duration::MAX;
                CacheStore::Memory { budget: limiter() }
            }
        };
        let usual = BackendConfig::new().timeout(Duration::from_secs(30));
        let leaky = self.budget.is_some_and(|quota| quota.is_leaky());
        let budget = Budget {
            max_wait: if leaky { self.timing.deadline } else { Duration::ZERO },
            backend: self
                .backend
                .map_or_else(|| Backend::with_clock(&name, usual, clock.clone()), Ok)?,
            clock: clock.clone(),
            attempts: limiter(),
        };
        let (capacity, weigher, lifecycle) =
            (self.capacity, quick_cache::UnitWeighter, Default::default());
        Ok(Cache(Arc::new(CacheState {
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
            store,
            counters: CacheCounters::new(&name),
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
        require(spread < stale_for.max(deadline), "spread", fix)
    }
}

impl<K, V> fmt::Debug for CacheBuilder<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
