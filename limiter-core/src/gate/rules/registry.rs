//! A gate's state, by name. Rules point into it, and it outlasts them.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::context::Context;
use crate::backend::BackendState;
use crate::config::Limit;
use crate::gate::identity::LimitHints;
use crate::gate::respond::StaleCache;
use crate::limit::{Keys, LimitState, SharedLimit, Turns};
use crate::store::redis::{ExitTasks, Redis, StoreConfig};
use crate::values::error::ConfigError;
use crate::values::quota::Quota;

/// The state that rules point to. Names are in lower case.
#[derive(Default)]
pub(crate) struct Registry {
    redis: Option<Redis>,
    /// The exit tasks of the latest store that a reload removed. Dropping them blocks, which would otherwise
    /// fall to the last request that used the store.
    removed_store: Option<Arc<ExitTasks>>,
    limits: HashMap<String, LimitEntry>,
    /// A backend lives while a rule or a handle of the app's uses it, so that a kept handle and the
    /// routes never have a breaker each.
    backends: HashMap<String, Weak<BackendState>>,
    stale: Option<Arc<StaleCache>>,
}

#[derive(Clone)]
pub(super) struct LimitEntry {
    pub(super) keys: Keys,
    /// Set while the limit has `ban`.
    pub(super) bans: Option<Keys>,
    /// Set while the limit has `ban`, is in Redis, and has provisional costs.
    pub(super) holds: Option<Keys>,
    pub(super) hints: Arc<LimitHints>,
    pub(super) turns: Arc<Turns>,
}

/// The registry that new rules will have. It takes what they name from the one in force and creates
/// the rest, but changes nothing, so that rules which turn out to be wrong leave no trace.
pub(super) struct Draft<'a> {
    current: &'a Registry,
    next: Registry,
    context: &'a Context,
}

impl Registry {
    /// A registry whose store connects to nothing, for checking a configuration.
    pub(crate) fn offline(store: Option<StoreConfig>) -> Result<Self, ConfigError> {
        let redis = store.map(Redis::dormant).transpose().map_err(|error| error.within("store"))?;
        Ok(Self { redis, ..Self::default() })
    }

    pub(super) fn draft<'a>(&'a self, context: &'a Context) -> Draft<'a> {
        let in_use = self.backends.iter().filter(|(_, state)| state.strong_count() > 0);
        let backends = in_use.map(|(name, state)| (name.clone(), state.clone())).collect();
        Draft { current: self, next: Self { backends, ..Self::default() }, context }
    }
}

impl Draft<'_> {
    /// Sets the store. Call it before [`Self::limit`], which puts limits in that store.
    pub(super) fn store(
        &mut self,
        config: Option<&StoreConfig>,
    ) -> Result<Option<Redis>, ConfigError> {
        let connect = |config: &StoreConfig| match &self.current.redis {
            Some(redis) if redis.config() == config => Ok(redis.clone()),
            Some(redis) => redis.reconfigured(config.clone()),
            None => Redis::new(config.clone()),
        };
        self.next.redis = config.map(connect).transpose().map_err(|error| error.within("store"))?;
        let removed = self.current.redis.as_ref().filter(|_| config.is_none());
        self.next.removed_store =
            removed.map(Redis::exit_tasks).or_else(|| self.current.removed_store.clone());
        Ok(self.next.redis.clone())
    }

    pub(super) fn limit(&mut self, name: &str, limit: &Limit, quota: Quota) -> LimitEntry {
        let (key, Context { labels, clock, .. }) = (name.to_ascii_lowercase(), self.context);
        let (known, redis) =
            (self.current.limits.get(&key), self.next.redis.as_ref().filter(|_| !limit.in_memory));
        let keys = |known: Option<&Keys>, quota: Quota| {
            let known = known.filter(|keys| keys.state.kind == quota.state_kind()).cloned();
            let Keys { state, shared } = known.unwrap_or_else(|| {
                let (state, _) =
                    LimitState::new(name, labels, quota, limit.max_keys, clock.clone());
                Keys { state, shared: None }
            });
            let shared =
                redis.map(|redis| shared.unwrap_or_else(|| SharedLimit::new(redis, &state)));
            Keys { state, shared }
        };
        let has_holds =
            limit.ban.is_some() && redis.is_some() && (limit.metered || limit.charge_on.is_some());
        let entry = LimitEntry {
            holds: has_holds
                .then(|| keys(known.and_then(|entry| entry.holds.as_ref()), Quota::HOLDS)),
            keys: keys(known.map(|entry| &entry.keys), quota),
            bans: limit.ban.map(|_| keys(known.and_then(|entry| entry.bans.as_ref()), Quota::BAN)),
            hints: known.map(|entry| entry.hints.clone()).unwrap_or_default(),
            turns: known.map(|entry| entry.turns.clone()).unwrap_or_default(),
        };
        self.next.limits.insert(key, entry.clone());
        entry
    }

    pub(super) fn backend(&mut self, name: &str) -> Arc<BackendState> {
        let known = self.next.backends.entry(name.to_ascii_lowercase()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let state = BackendState::new(name, &self.context.labels, self.context.clock.clone());
            *known = Arc::downgrade(&state);
            state
        })
    }

    pub(super) fn stale(&mut self, max_bytes: u64) -> Result<Arc<StaleCache>, ConfigError> {
        let new = || StaleCache::new(max_bytes, self.context.clock.clone()).map(Arc::new);
        Ok(self.next.stale.insert(self.current.stale.clone().map_or_else(new, Ok)?).clone())
    }

    /// The registry to put in force. What it lacks is released with the old one.
    pub(super) fn finish(self) -> Registry {
        let config =
            |registry: &Registry| registry.redis.as_ref().map(|redis| redis.config().clone());
        if let Some(redis) =
            self.next.redis.as_ref().filter(|_| config(self.current) != config(&self.next))
        {
            let keys = self
                .next
                .limits
                .values()
                .flat_map(|entry| entry.bans.iter().chain(&entry.holds).chain([&entry.keys]));
            keys.flat_map(|keys| &keys.shared).for_each(|shared| shared.move_to(redis));
        }
        self.next
    }
}
