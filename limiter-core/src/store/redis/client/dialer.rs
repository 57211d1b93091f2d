//! Makes connections to one server, and hands out none until that has passed its trials.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use futures_util::future::try_join;
use redis::cmd;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::connection::Connection;
use super::endpoint::{Endpoint, Role};
use super::error::{StoreError, StoreErrorKind, classify};
use super::health::Health;
use super::rotation::unavailable;
use super::trial::{self, Reach, SHARDING_PROXY};

/// Scripts that are not atomic may miss each other by chance, so a server that has failed that trial must
/// pass it this many times in a row.
const PASSES_AFTER_FAILURE: u32 = 16;
const NEVER: u64 = u64::MAX;

/// How long dials and probes may take. No request waits for them beyond its own `timeout`, so they
/// can afford to outlast a slow server instead of storming it with new connections.
pub(crate) fn patience(timeout: Duration) -> Duration {
    timeout.max(Duration::from_secs(1))
}

/// What is the same for all servers of a store.
pub(crate) struct ClientSettings {
    pub(crate) timeout: Duration,
    /// The source of the script that each new connection loads, which spares its first call a retry.
    pub(crate) preload: &'static str,
    /// The start of the keys that trials write.
    pub(crate) trial_stem: String,
    /// Asks for the masters that need a probe to get it early.
    pub(crate) probe_wanted: Arc<Notify>,
}

pub(super) struct Dialer {
    pub(super) health: Arc<Health>,
    pub(super) settings: Arc<ClientSettings>,
    /// Whether all keys of a call must be in one slot.
    needs_slots: AtomicBool,
    /// The epoch in which the server's reach was last tried. After an outage its name may stand for another.
    reach_tried_in: AtomicU64,
    atomic_passes_needed: AtomicU32,
}

impl Dialer {
    pub(super) fn new(health: Arc<Health>, settings: Arc<ClientSettings>) -> Self {
        Self {
            needs_slots: health.endpoint.in_cluster().into(),
            health,
            settings,
            reach_tried_in: NEVER.into(),
            atomic_passes_needed: 1.into(),
        }
    }

    #[inline]
    pub(super) fn needs_slots(&self) -> bool {
        self.needs_slots.load(Relaxed)
    }

    /// Takes note that the server has refused a call for having keys of several slots.
    pub(super) fn note_cross_slot(&self) {
        self.needs_slots.store(true, Relaxed);
    }

    /// Whether [`Self::needs_slots`] is more than a guess.
    #[inline]
    pub(super) fn knows_reach(&self) -> bool {
        self.reach_tried_in.load(Relaxed) != NEVER
    }

    pub(super) async fn dial(&self) -> Result<Connection, StoreError> {
        self.with_patience(async {
            let mut connection = self.connect_for_scripts().await?;
            self.try_reach(&mut connection).await?;
            Ok(connection)
        })
        .await
    }

    /// Fails if the server's scripts are not atomic. It writes beside `key`, and only until it has passed.
    pub(super) async fn try_atomicity(&self, key: &[u8]) -> Result<(), StoreError> {
        let passes = self.atomic_passes_needed.load(Relaxed);
        if passes == 0 {
            return Ok(());
        }
        let endpoint = self.endpoint();
        let both = try_join(endpoint.connect(), endpoint.connect());
        let (mut one, mut other) = self.with_patience(both).await?;
        for _ in 0..passes {
            let trial = trial::atomicity(endpoint, [&mut one, &mut other], key);
            self.with_patience(trial).await.inspect_err(|error| {
                if error.kind() == StoreErrorKind::Unsupported {
                    self.atomic_passes_needed.store(PASSES_AFTER_FAILURE, Relaxed);
                }
            })?;
        }
        self.atomic_passes_needed.store(0, Relaxed);
        Ok(())
    }

    /// A better cause for the `error` of a script on `key`, if one can be found.
    pub(super) async fn explain(&self, error: StoreError, key: &[u8]) -> StoreError {
        if error.kind() != StoreErrorKind::Protocol {
            return error;
        }
        let endpoint = self.endpoint();
        let trial = async { trial::clock(endpoint, &mut endpoint.connect().await?, key).await };
        let cause = self.with_patience(trial).await.err();
        cause.filter(|cause| cause.kind() == StoreErrorKind::Unsupported).unwrap_or(error)
    }

    fn endpoint(&self) -> &Endpoint {
        &self.health.endpoint
    }

    async fn with_patience<T>(
        &self,
        work: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let late = |_| match &self.endpoint().login.rotation {
            Some(rotation) if !rotation.has_answered() => unavailable("the hook is still running"),
            _ => self.endpoint().timed_out(),
        };
        timeout(patience(self.settings.timeout), work).await.map_err(late)?
    }

    async fn connect_for_scripts(&self) -> Result<Connection, StoreError> {
        let mut connection = self.endpoint().connect().await?;
        if self.endpoint().role == Role::Seed || self.takes_scripts(&mut connection).await {
            return Ok(connection);
        }
        // The connection may have been lost by chance, so a second one has to answer a PING and
        // then fail in the same way.
        let mut connection = self.endpoint().connect().await?;
        connection.query(cmd("PING")).await.map_err(classify)?;
        match self.takes_scripts(&mut connection).await {
            true => Ok(connection),
            false => Err(self.endpoint().unsupported(SHARDING_PROXY)),
        }
    }

    /// Loads the script, and returns false if the server hangs up on that, as twemproxy does. Redis hangs up too,
    /// after a protocol error, if it wants a password and gets over 16 KiB. Other errors are left for a real call
    /// to report.
    async fn takes_scripts(&self, connection: &mut Connection) -> bool {
        let loaded = connection.query(cmd("SCRIPT").arg("LOAD").arg(self.settings.preload).take());
        !loaded
            .await
            .is_err_and(|error| error.is_io_error() || error.to_string().contains("Protocol error"))
    }

    async fn try_reach(&self, connection: &mut Connection) -> Result<(), StoreError> {
        let (endpoint, epoch) = (self.endpoint(), self.health.epoch().into());
        if endpoint.role == Role::Standalone
            && self.reach_tried_in.load(Relaxed) != epoch
            && let Some(reach) =
                trial::reach(endpoint, connection, &self.settings.trial_stem).await?
        {
            self.needs_slots.store(reach == Reach::OneSlot, Relaxed);
            self.reach_tried_in.store(epoch, Relaxed);
        }
        Ok(())
    }
}
