//! Buckets shared through Redis.

mod batch;
mod config;
mod connection;
mod error;
mod health;
mod key;
mod lane;
mod node;
#[cfg(test)]
mod script_tests;

use std::fmt;
use std::future::Future;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use tokio::runtime::{self, Handle};

use self::batch::Batch;
pub(crate) use self::batch::{Op, Readings, Rule, Step, Steps};
pub(crate) use self::config::{Location, Url};
pub use self::config::{OnOutage, StoreConfig};
use self::error::{StoreError, StoreErrorKind};
pub(crate) use self::key::{EncodedKey, StoredKey};
use self::node::Node;
use crate::decisions::bucket::Demand;
use crate::values::error::ConfigError;
use crate::values::quota::Quota;

/// Short enough that shared limiting is back within 2 s of Redis, a hung probe included.
const PROBE_EVERY: Duration = Duration::from_millis(500);

/// One thread for the process, which probes servers whatever becomes of the app's runtimes.
fn background() -> Result<Handle, ConfigError> {
    static RUNTIME: LazyLock<std::io::Result<Handle>> = LazyLock::new(|| {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("limiter-redis".into());
        thread.spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(handle)
    });
    let failed = |error| ConfigError::new("", format_args!("cannot start a thread: {error}"));
    RUNTIME.as_ref().cloned().map_err(failed)
}

/// A handle to Redis, usable from any thread and runtime. Clones share the connections.
#[derive(Clone)]
pub struct Redis(Arc<Store>);

struct Store {
    config: StoreConfig,
    node: Node,
    probe: Batch,
    background: Handle,
}

impl Redis {
    /// Connects in the background, so it succeeds while Redis is down.
    ///
    /// # Errors
    ///
    /// If a setting is invalid.
    pub fn new(config: StoreConfig) -> Result<Self, ConfigError> {
        let node = Node::new(config.resolve()?, config.timeout);
        let quota = Quota::token_bucket(1_000_000, Duration::from_secs(1))?;
        let op = Op::Take(Demand::of_amount(&quota, quota.ticks_of(1)));
        let stem = format!("{}:{}:probe:", config.prefix, key::FORMAT);
        let key = StoredKey::new(&stem, &EncodedKey::default());
        let mut probe = Batch::default();
        probe.push(&[Step { key, rule: Rule { quota, op, backdate: true } }]);
        let store = Arc::new(Store { config, node, probe, background: background()? });
        store.background.spawn(keep_probing(Arc::downgrade(&store)));
        Ok(Self(store))
    }

    /// Tries a write now.
    ///
    /// # Errors
    ///
    /// Why Redis cannot be used.
    pub async fn ready(&self) -> Result<(), StoreError> {
        let store = self.0.clone();
        let probe = self.0.background.spawn(async move { store.node.probe(&store.probe).await });
        probe.await.map_err(|error| StoreError::new(StoreErrorKind::Disconnected, error))?
    }

    pub(crate) fn config(&self) -> &StoreConfig {
        &self.0.config
    }

    /// The start of the keys of one named limit, cache or the like.
    pub(crate) fn stem(&self, kind: &str, name: &str) -> String {
        format!("{}:{}:{kind}:{}:", self.0.config.prefix, key::FORMAT, name.to_ascii_lowercase())
    }

    /// The size of the fleet.
    pub(crate) fn replicas(&self) -> u64 {
        self.0.config.replicas
    }

    /// Queues `steps` at once; dropping the future before they are sent withdraws them.
    pub(crate) fn run(
        &self,
        steps: Steps,
    ) -> impl Future<Output = Result<Readings, StoreError>> + use<> {
        self.0.node.submit(&self.runtime(), steps)
    }

    /// Runs `step` with nobody waiting for it.
    pub(crate) fn run_detached(&self, step: Step) {
        self.runtime().spawn(self.run([step].into()));
    }

    fn runtime(&self) -> Handle {
        Handle::try_current().unwrap_or_else(|_| self.0.background.clone())
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Redis").field(&self.0.config).finish()
    }
}

async fn keep_probing(store: Weak<Store>) {
    while let Some(store) = store.upgrade() {
        // The verdict goes to the node's health, which logs it.
        drop(store.node.probe(&store.probe).await);
        drop(store);
        tokio::time::sleep(PROBE_EVERY).await;
    }
}
