//! State shared through Redis.

mod batch;
mod census;
mod config;
mod connection;
mod deployment;
mod dispatch;
mod error;
mod fleet;
mod health;
mod heartbeat;
mod job;
mod key;
mod lane;
mod node;
mod random;
#[cfg(test)]
mod reconfigure_tests;
mod script;
#[cfg(test)]
mod script_tests;
mod stopwatch;
mod store;
#[cfg(feature = "redis-tls")]
mod tls;
mod topology;
mod up_gauge;
mod upkeep;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;

pub(crate) use self::batch::{Op, Rule, Step};
use self::census::Member;
pub(crate) use self::config::{Location, Secret};
pub use self::config::{OnOutage, StoreConfig, TlsConfig};
use self::deployment::Settings;
pub(crate) use self::dispatch::{Failure, WeakRedis};
use self::error::{StoreError, StoreErrorKind};
pub(crate) use self::fleet::Fleet;
pub(crate) use self::key::{EncodedKey, Slot, StoredKey};
pub(crate) use self::random::random;
pub(crate) use self::script::Script;
use self::store::Store;
use self::topology::Topology;
use crate::values::error::ConfigError;

/// A handle to Redis, usable from any thread and runtime.
///
/// A handle and its clones count as one replica. Handles with equal settings share their
/// connections. Dropping the last clone signs the replica out, and blocks until Redis has answered,
/// for 200 ms at most.
#[derive(Clone)]
pub struct Redis(Arc<Inner>);

struct Inner {
    config: StoreConfig,
    store: Arc<Store>,
    /// The store's, one step closer to the request path.
    topology: Arc<Topology>,
    member: Arc<Member>,
    /// By limit, the fleets' sizes when this handle was reconfigured from another.
    inherited_sizes: BTreeMap<String, u64>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.store.census.remove(&self.member) {
            self.store.sign_out();
        }
    }
}

/// The running store that has `settings`. If there is none, one is started with what `previous`
/// knows of the same servers.
fn shared_store(settings: Settings, previous: Option<&Store>) -> Result<Arc<Store>, ConfigError> {
    static STORES: Mutex<Vec<Weak<Store>>> = Mutex::new(Vec::new());
    let mut stores = STORES.lock();
    stores.retain(|store| store.strong_count() > 0);
    if let Some(store) = stores.iter().filter_map(Weak::upgrade).find(|s| s.settings == settings) {
        return Ok(store);
    }
    let store = Store::new(settings)?;
    previous.inspect(|previous| store.topology.inherit(&previous.topology));
    upkeep::start(&store);
    stores.push(Arc::downgrade(&store));
    Ok(store)
}

impl Redis {
    /// Connects in the background, so it succeeds while Redis is down.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn new(config: StoreConfig) -> Result<Self, ConfigError> {
        Ok(Self::on(shared_store(config.resolve()?, None)?, config, None))
    }

    /// A handle that connects to nothing by itself.
    pub(crate) fn dormant(config: StoreConfig) -> Result<Self, ConfigError> {
        Ok(Self::on(Store::new(config.resolve()?)?, config, None))
    }

    /// A handle with other settings that is the same replica. It keeps the fleets' sizes unless the
    /// prefix changes, and the outage of any server that both use.
    pub(crate) fn reconfigured(&self, config: StoreConfig) -> Result<Self, ConfigError> {
        let store = shared_store(config.resolve()?, Some(&self.0.store))?;
        let same_fleets = config.prefix == self.0.config.prefix;
        Ok(Self::on(store, config, same_fleets.then_some(&self.0.member)))
    }

    /// A handle that is the same replica as `sibling`, or else a new one.
    fn on(store: Arc<Store>, config: StoreConfig, sibling: Option<&Member>) -> Self {
        let (member, topology) = (store.census.add(sibling), store.topology.clone());
        let inherited_sizes = member.replica.sizes();
        Self(Arc::new(Inner { config, store, topology, member, inherited_sizes }))
    }

    /// Tries a write on every master now, and counts the replicas.
    ///
    /// # Errors
    ///
    /// Why Redis, or one of its masters, cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        let store = self.0.store.clone();
        let verdict = self.background().spawn(async move { store.examine().await });
        verdict.await.map_err(|error| StoreError::new(StoreErrorKind::Disconnected, error))?
    }

    pub(crate) fn config(&self) -> &StoreConfig {
        &self.0.config
    }

    /// The start of the keys of one named limit, cache or the like.
    pub(crate) fn stem(&self, kind: &str, name: &str) -> String {
        self.0.store.stem(kind, name)
    }

    /// Counts this replica toward the fleet that enforces the limit `name`.
    pub(crate) fn join_fleet(&self, name: &str) -> Arc<Fleet> {
        let limit = name.to_ascii_lowercase();
        let known = self.0.inherited_sizes.get(&limit).copied();
        let fleet = self.0.member.replica.join(limit, known, self.0.config.replicas);
        self.0.store.census.changed.notify_one();
        fleet
    }

    /// Why some keys cannot be reached just now.
    pub(crate) fn outage(&self) -> Option<StoreError> {
        let down =
            self.0.topology.masters().into_iter().find_map(|shard| shard.node.health.check().err());
        down.or_else(|| self.0.topology.owner(Default::default())?.err())
    }

    /// The runtime that outlives the app's own.
    pub(crate) fn background(&self) -> &Handle {
        &self.0.store.background
    }

    /// The caller's runtime if it has one.
    pub(crate) fn runtime(&self) -> Handle {
        Handle::try_current().unwrap_or_else(|_| self.background().clone())
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Redis").field(&self.0.config).finish()
    }
}
