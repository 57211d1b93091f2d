//! What all handles with equal settings share: the servers, their health, and the census.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::{self, Handle};

use super::client::{ClientSettings, Slot, SlotRange, Topology, patience};
use super::exit::ExitTasks;
use super::fleet::Census;
use super::key::{EncodedKey, StoredKey};
use super::limits::{self, Action, Detail, Op, Step, Steps};
use super::settings::Settings;
use crate::algorithms::demand::Demand;
use crate::values::error::ConfigError;
use crate::values::quota::Quota;
use crate::values::store_error::{StoreError, StoreErrorKind};

/// How long an exit waits at most for its replica to be signed out.
const SIGN_OUT_WAIT: Duration = Duration::from_millis(200);

pub(super) struct Store {
    pub(super) settings: Settings,
    pub(super) topology: Arc<Topology>,
    pub(super) census: Census,
    pub(super) background: Handle,
    /// This quota refills so fast that a probe always writes.
    probe_quota: Quota,
}

impl Store {
    /// A store that connects to nothing by itself.
    pub(super) fn new(settings: Settings) -> Result<Arc<Self>, ConfigError> {
        let client = ClientSettings {
            timeout: settings.timeout,
            preload: limits::SOURCE,
            trial_stem: settings.stem("probe", "reach"),
            probe_wanted: Arc::default(),
        };
        Ok(Arc::new(Self {
            topology: Topology::new(settings.deployment.clone(), client).into(),
            census: Census::new(settings.prefix.clone()),
            settings,
            background: background_runtime()?,
            probe_quota: Quota::token_bucket(1_000_000, Duration::from_secs(1))?,
        }))
    }

    /// Finds the masters, probes them all, and counts the replicas.
    pub(super) async fn examine(&self) -> Result<(), StoreError> {
        let steps = async {
            self.topology.refresh().await?;
            let probe = async |range: SlotRange| range.node.probe(&self.probe_for(&range)).await;
            let verdicts = join_all(self.topology.masters().into_iter().map(probe)).await;
            verdicts.into_iter().collect::<Result<(), _>>()?;
            self.census.heartbeat(&self.topology).await
        };
        let late = |_| StoreError::new(StoreErrorKind::Timeout, "when probed");
        tokio::time::timeout(3 * patience(self.settings.timeout), steps).await.map_err(late)?
    }

    /// A request that writes to a key of `range`.
    pub(super) fn probe_for(&self, range: &SlotRange) -> Steps {
        let (stem, quota) = (self.settings.stem("probe", "write"), self.probe_quota);
        let op = Op::Take(Demand::of_amount(&quota, quota.ticks_of(1)));
        let mut keys = (0..1_000_000).map(|n| StoredKey::new(&stem, &EncodedKey::of(n)));
        let key = keys.find(|key| range.slots.contains(&Slot::of(key.as_bytes())));
        Steps::from_iter(
            key.map(|key| Step { key, action: Action { quota, op, detail: Detail::Backdate } }),
        )
    }

    /// Tells Redis of the replicas that have departed. `exit` waits until Redis has answered, unless
    /// no answer can be expected.
    pub(super) fn sign_out(self: &Arc<Self>, exit: &ExitTasks) {
        let store = self.clone();
        let heartbeat =
            self.background.spawn(async move { store.census.heartbeat(&store.topology).await });
        let store = self.clone();
        if store.census.responsive.load(Relaxed) {
            exit.spawn(async move {
                if tokio::time::timeout(SIGN_OUT_WAIT, heartbeat).await.is_err() {
                    store.census.responsive.store(false, Relaxed);
                }
            });
        }
    }
}

/// One thread for the process, which goes on whatever becomes of the app's runtimes.
fn background_runtime() -> Result<Handle, ConfigError> {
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
