//! State shared through Redis.

mod batch;
mod config;
mod connection;
mod dispatch;
mod error;
mod fleet;
mod health;
mod job;
mod key;
mod lane;
mod node;
mod script;
#[cfg(test)]
mod script_tests;
mod stopwatch;
#[cfg(feature = "redis-tls")]
mod tls;
mod topology;
mod upkeep;

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

pub(crate) use self::batch::{Op, Rule, Step};
pub(crate) use self::config::{Location, Secret};
pub use self::config::{OnOutage, StoreConfig, TlsConfig};
use self::error::{StoreError, StoreErrorKind};
use self::fleet::Census;
pub(crate) use self::fleet::Fleet;
pub(crate) use self::key::{EncodedKey, StoredKey};
pub(crate) use self::script::Script;
use self::topology::Topology;
use crate::values::error::ConfigError;
use crate::values::quota::Quota;

/// A handle to Redis, usable from any thread and runtime. Clones share the connections, and count
/// as one replica.
#[derive(Clone)]
pub struct Redis(Arc<Store>);

struct Store {
    config: StoreConfig,
    topology: Topology,
    census: Arc<Census>,
    /// So fast that a probe always writes.
    probe_quota: Quota,
    background: Handle,
}

impl Store {
    fn stem(&self, kind: &str, name: &str) -> String {
        format!("{}:{}:{kind}:{}:", self.config.prefix, key::FORMAT, name.to_ascii_lowercase())
    }
}

impl Redis {
    /// Connects in the background, so it succeeds while Redis is down.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn new(config: StoreConfig) -> Result<Self, ConfigError> {
        Self::dormant(config).inspect(|redis| upkeep::start(&redis.0))
    }

    /// A handle that connects to nothing by itself.
    pub(crate) fn dormant(config: StoreConfig) -> Result<Self, ConfigError> {
        Self::counted_by(Arc::new(Census::new()), config)
    }

    /// A handle with other settings that is the same replica. It keeps the fleets' sizes unless the
    /// prefix changes, and the outage of any server that both use.
    #[allow(dead_code, reason = "for reloads")]
    pub(crate) fn reconfigured(&self, config: StoreConfig) -> Result<Self, ConfigError> {
        let same_fleets = config.prefix == self.0.config.prefix;
        let census = if same_fleets { self.0.census.clone() } else { Arc::new(Census::new()) };
        let new = Self::counted_by(census, config)?;
        new.0.topology.inherit(&self.0.topology);
        upkeep::start(&new.0);
        Ok(new)
    }

    fn counted_by(census: Arc<Census>, config: StoreConfig) -> Result<Self, ConfigError> {
        let store = Arc::new(Store {
            topology: Topology::new(config.resolve()?, config.timeout),
            config,
            census,
            probe_quota: Quota::token_bucket(1_000_000, Duration::from_secs(1))?,
            background: upkeep::runtime()?,
        });
        Ok(Self(store))
    }

    /// Tries a write on every master now, and counts the replicas.
    ///
    /// # Errors
    ///
    /// Why Redis, or one of its masters, cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        let store = self.0.clone();
        let verdict = self.0.background.spawn(async move { store.examine().await });
        verdict.await.map_err(|error| StoreError::new(StoreErrorKind::Disconnected, error))?
    }

    pub(crate) fn config(&self) -> &StoreConfig {
        &self.0.config
    }

    /// The start of the keys of one named limit, cache or the like.
    pub(crate) fn stem(&self, kind: &str, name: &str) -> String {
        self.0.stem(kind, name)
    }

    /// Counts this replica toward the fleet that enforces the limit `name`.
    pub(crate) fn join_fleet(&self, name: &str) -> Arc<Fleet> {
        self.0.census.join(&self.stem("fleet", name), self.0.config.replicas)
    }

    /// Why some keys cannot be reached just now.
    pub(crate) fn outage(&self) -> Option<StoreError> {
        let down =
            self.0.topology.masters().into_iter().find_map(|shard| shard.node.health.check().err());
        down.or_else(|| self.0.topology.owner(Default::default())?.err())
    }

    /// The runtime that outlives the app's own.
    pub(crate) fn background(&self) -> &Handle {
        &self.0.background
    }

    /// The caller's runtime if it has one.
    pub(crate) fn runtime(&self) -> Handle {
        Handle::try_current().unwrap_or_else(|_| self.0.background.clone())
    }
}

/// A number that no other process has. `RandomState` is seeded by the operating system.
pub(crate) fn random() -> u128 {
    let state = RandomState::new();
    u128::from(state.hash_one(0)) << 64 | u128::from(state.hash_one(1))
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Redis").field(&self.0.config).finish()
    }
}
