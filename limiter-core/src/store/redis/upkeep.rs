//! What a store does in the background: find its masters, probe them, count the replicas, and renew the password.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use super::client::Rotation;
use super::fleet::HEARTBEAT_INTERVAL;
use super::store::Store;
use crate::values::store_error::{StoreError, StoreErrorKind};

/// The time between two tries at a server. It is short enough that shared limiting is back within 2 s of Redis,
/// a hung probe included.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often an idle, healthy store asks Sentinel for the master. One that was replaced may go on
/// taking writes, so only Sentinel can tell.
const IDLE_SENTINEL_INTERVAL: Duration = Duration::from_secs(2);
/// How often an idle, healthy store asks a cluster for its masters. Seldom is enough, as nodes redirect a call
/// that went by an old map. The node may also get the heartbeats, and must stay under one call a second.
const IDLE_CLUSTER_INTERVAL: Duration = Duration::from_secs(30);
/// The pause between two rounds of a task, however often an early one is asked for.
const MIN_PAUSE: Duration = Duration::from_millis(50);

/// Starts the tasks, which end with the store.
pub(super) fn start(store: &Arc<Store>) {
    let (runtime, topology, weak) = (&store.background, &store.topology, || Arc::downgrade(store));
    runtime.spawn(probe_masters(weak(), topology.settings.probe_wanted.clone()));
    runtime.spawn(send_heartbeats(weak(), store.census.changed.clone()));
    if let Some(rotation) = &store.settings.deployment.master().login.rotation {
        runtime.spawn(Rotation::keep_fresh(Arc::downgrade(rotation)));
    }
    if topology.may_move() {
        runtime.spawn(find_masters(weak(), topology.outdated.clone()));
    }
}

/// Each master is probed by a task of its own, so that a hung one delays no other.
async fn probe_masters(store: Weak<Store>, early: Arc<Notify>) {
    while let Some(store) = store.upgrade() {
        for range in store.topology.masters() {
            range.node.health.publish();
            range.node.probe_if_due(|| store.probe_for(&range));
        }
        drop(store);
        drop(timeout_at(Instant::now() + RETRY_INTERVAL, early.notified()).await);
    }
}

/// Asks in every round while there is traffic or trouble, and otherwise seldom.
async fn find_masters(store: Weak<Store>, early: Arc<Notify>) {
    let (mut last, mut idle_until, mut is_wanted) = (None, Instant::now(), true);
    while let Some(store) = store.upgrade() {
        let (began, topology) = (Instant::now(), &store.topology);
        let has_trouble = is_wanted || last.is_some() || has_outage(&store);
        if topology.take_used() || has_trouble || began >= idle_until {
            let error = topology.refresh().await.err();
            let kind = error.as_ref().map(StoreError::kind);
            if let Some(error) = error.filter(|_| kind != last && !has_outage(&store)) {
                tracing::warn!(%error, "cannot find the Redis masters");
            }
            let idle =
                if topology.is_cluster() { IDLE_CLUSTER_INTERVAL } else { IDLE_SENTINEL_INTERVAL };
            (last, idle_until) = (kind, began + idle);
        }
        drop(store);
        is_wanted = pause(began + RETRY_INTERVAL, &early).await;
    }
}

async fn send_heartbeats(store: Weak<Store>, early: Arc<Notify>) {
    let mut rejections = 0_u64;
    while let Some(store) = store.upgrade() {
        let began = Instant::now();
        let error = store.census.heartbeat(&store.topology).await.err();
        let interval = if error.is_some() { RETRY_INTERVAL } else { HEARTBEAT_INTERVAL };
        if error.as_ref().is_some_and(|error| error.kind() == StoreErrorKind::Redirected) {
            store.topology.outdated.notify_one();
        }
        // Only a failure that is the heartbeat's own is logged here. By the second one in a row, a
        // probe has shown whether the whole server is down, and has logged that.
        let rejection = error.filter(|error| {
            matches!(error.kind(), StoreErrorKind::Permission | StoreErrorKind::Protocol)
                && !store.topology.masters().is_empty()
                && !has_outage(&store)
        });
        rejections = if rejection.is_some() { rejections + 1 } else { 0 };
        if let (Some(error), 2) = (rejection, rejections) {
            tracing::warn!(%error, "cannot count the replicas");
        }
        drop(store);
        pause(began + interval, &early).await;
    }
}

fn has_outage(store: &Store) -> bool {
    store.topology.masters().iter().any(|range| range.node.health.check().is_err())
}

/// Returns whether an early round was asked for.
async fn pause(until: Instant, early: &Notify) -> bool {
    sleep(MIN_PAUSE).await;
    timeout_at(until, early.notified()).await.is_ok()
}
