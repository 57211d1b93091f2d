//! The handle that the rest of the crate uses.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_util::FutureExt;
use parking_lot::Mutex;
use redis::{FromRedisValue, from_redis_value};
use tokio::runtime::Handle;

use super::client::{Batchable, Failure, ScriptCall, Slot, Topology};
use super::config::StoreConfig;
use super::exit::ExitTasks;
use super::fleet::{Fleet, Member};
use super::settings::Settings;
use super::store::Store;
use super::upkeep;
use crate::values::error::ConfigError;
use crate::values::store_error::{StoreError, StoreErrorKind};

/// A handle to Redis, usable from any thread and runtime.
///
/// A handle and its clones count as one replica. Handles with equal settings share their
/// connections. Dropping the last clone signs the replica out and delivers what its limits owe.
/// That blocks until Redis has answered, for a second at most.
#[derive(Clone)]
pub struct Redis(Arc<Inner>);

struct Inner {
    config: StoreConfig,
    store: Arc<Store>,
    /// The store's topology, which saves each request a pointer to follow.
    topology: Arc<Topology>,
    member: Arc<Member>,
    /// By limit, the fleets' sizes when this handle was reconfigured from another.
    inherited_sizes: BTreeMap<String, u64>,
    exit: Arc<ExitTasks>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.store.census.remove(&self.member) {
            self.store.sign_out(&self.exit);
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
        Ok(Self::on(store, config, Some(&self.0)))
    }

    /// A handle to the same store for a task in the background. It keeps no replica counted, and
    /// does not take the wait at an exit away from this handle's last owner.
    pub(crate) fn detached(&self) -> Self {
        Self::on(self.0.store.clone(), self.0.config.clone(), None)
    }

    /// Runs `task` in the background. Dropping the replica's last handle waits for it.
    pub(crate) fn finish_before_exit(&self, task: impl Future + Send + 'static) {
        self.0.exit.spawn(task);
    }

    /// The tasks that deliver this handle's last calls. Dropping the last reference to them waits for those.
    pub(crate) fn exit_tasks(&self) -> Arc<ExitTasks> {
        self.0.exit.clone()
    }

    /// A handle that is the same replica as `previous` if that has the same prefix, or else a new one.
    fn on(store: Arc<Store>, config: StoreConfig, previous: Option<&Inner>) -> Self {
        let sibling = previous.filter(|old| old.config.prefix == config.prefix);
        let member = store.census.add(sibling.map(|old| &*old.member));
        let first = || Arc::new(ExitTasks::new(store.background.clone()));
        let exit = previous.map_or_else(first, |old| old.exit.clone());
        let topology = store.topology.clone();
        let inherited_sizes = member.replica.sizes();
        Self(Arc::new(Inner { config, store, topology, member, inherited_sizes, exit }))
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
        self.0.store.settings.stem(kind, name)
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
            self.0.topology.masters().into_iter().find_map(|range| range.node.health.check().err());
        down.or_else(|| self.0.topology.owner(Default::default())?.err())
    }

    /// Keys with equal slots can go in one call.
    pub(crate) fn slot(&self, key: &[u8]) -> Slot {
        self.0.topology.slot(key)
    }

    /// Whether the server of `key` is known and in use.
    pub(crate) fn is_up(&self, key: &[u8]) -> bool {
        matches!(self.check(key), Some(Ok(())))
    }

    /// Why the server of `key` is down, if it is; `None` until the masters are known.
    pub(crate) fn check(&self, key: &[u8]) -> Option<Result<(), StoreError>> {
        Some(self.0.topology.owner(self.slot(key))?.and_then(|node| node.health.check()))
    }

    /// Queues `request` at once, as [`Topology::send`] does.
    pub(crate) fn send<R: Batchable>(
        &self,
        request: R,
    ) -> impl Future<Output = Result<R::Reply, Failure<R>>> + use<R> {
        self.0.topology.send(&self.runtime(), request)
    }

    /// Like [`Self::send`], and converts the script's reply.
    pub(crate) fn call<T: FromRedisValue>(
        &self,
        call: ScriptCall,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        let misshapen = |_| StoreError::misshapen().after_sending();
        self.send(call).map(move |reply| from_redis_value(reply?).map_err(misshapen))
    }

    /// Holds a request's second and later calls to the `timeout` that it `began` with.
    pub(crate) async fn by_deadline<T, E: From<StoreError>>(
        &self,
        began: Instant,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.0.topology.by_deadline(began, call).await
    }

    pub(crate) fn downgrade(&self) -> WeakRedis {
        WeakRedis(Arc::downgrade(&self.0))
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

/// A handle that keeps neither its replica counted nor its connections open.
#[derive(Debug)]
pub(crate) struct WeakRedis(Weak<Inner>);

impl WeakRedis {
    pub(crate) fn upgrade(&self) -> Option<Redis> {
        self.0.upgrade().map(Redis)
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Redis").field(&self.0.config).finish()
    }
}
