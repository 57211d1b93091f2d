//! What a store does in the background: find its servers, probe them, and count the fleet.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, join_all};
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::batch::{Batch, Op, Rule, Step};
use super::error::{StoreError, StoreErrorKind};
use super::key::{EncodedKey, Slot, StoredKey};
use super::topology::Shard;
use super::{Store, node};
use crate::algorithms::bucket::Demand;
use crate::values::error::ConfigError;

/// Short enough that shared limiting is back within 2 s of Redis, a hung probe included.
const EVERY: Duration = Duration::from_millis(500);
/// However often an early round is asked for.
const LEAST_PAUSE: Duration = Duration::from_millis(50);

/// One thread for the process, which goes on whatever becomes of the app's runtimes.
pub(super) fn runtime() -> Result<Handle, ConfigError> {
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

type Chore = fn(&Store) -> BoxFuture<'_, Result<(), StoreError>>;

/// Starts the chores, which end with the store.
pub(super) fn start(store: &Arc<Store>) {
    let chores: [(_, Arc<Notify>, Chore); 3] = [
        ("find the Redis masters", store.topology.outdated.clone(), |s| {
            s.topology.refresh().boxed()
        }),
        ("count the replicas", store.census.joined.clone(), |s| s.census.beat(&s.topology).boxed()),
        // Each node's health logs its own failures.
        ("probe", Arc::default(), |s| s.probe().map(|_| Ok(())).boxed()),
    ];
    for (what, early, chore) in chores {
        store.background.spawn(repeat(Arc::downgrade(store), what, early, chore));
    }
}

async fn repeat(store: Weak<Store>, what: &str, early: Arc<Notify>, chore: Chore) {
    let mut last = None;
    while let Some(store) = store.upgrade() {
        let next = Instant::now() + EVERY;
        let error = chore(&store).await.err();
        let outage =
            store.topology.masters().iter().any(|shard| shard.node.health.check().is_err());
        let kind = error.as_ref().map(StoreError::kind);
        if let Some(error) = error.filter(|_| kind != last && !outage) {
            tracing::warn!(%error, "cannot {what}");
        }
        last = kind;
        drop(store);
        sleep(LEAST_PAUSE).await;
        drop(timeout_at(next, early.notified()).await);
    }
}

impl Store {
    /// Does every chore now.
    pub(super) async fn examine(&self) -> Result<(), StoreError> {
        let chores = async {
            self.topology.refresh().await?;
            self.probe().await?;
            self.census.beat(&self.topology).await
        };
        let late = |_| StoreError::new(StoreErrorKind::Timeout, "when probed");
        tokio::time::timeout(3 * node::patience(self.config.timeout), chores).await.map_err(late)?
    }

    async fn probe(&self) -> Result<(), StoreError> {
        let probe = async |shard: Shard| shard.node.probe(&self.probe_for(&shard)).await;
        join_all(self.topology.masters().into_iter().map(probe)).await.into_iter().collect()
    }

    /// Writes to a key of `shard`. Outside a cluster it also names a key of another slot, so that a
    /// cluster that was configured as one server fails always, not only for some keys.
    fn probe_for(&self, shard: &Shard) -> Batch {
        let (stem, quota) = (self.stem("probe", "write"), self.probe_quota);
        let op = Op::Take(Demand::of_amount(&quota, quota.ticks_of(1)));
        let keys = (0..1_000_000).map(|n| StoredKey::new(&stem, &EncodedKey::of(n)));
        let mut keys = keys.filter(|key| shard.slots.contains(&Slot::of(key.as_bytes())));
        let mut batch = Batch::default();
        for op in [op, Op::Reset].into_iter().take(if self.topology.is_cluster() { 1 } else { 2 }) {
            if let Some(key) = keys.next() {
                batch.push(&[Step { key, rule: Rule { quota, op, backdate: true } }]);
            }
        }
        batch
    }
}
