//! Replicas count each other while Redis is up, to know their share when it is not.
//!
//! They are counted per limit, so two gates in one process, or two services on one prefix, divide
//! only the quotas that they really share.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use redis::{cmd, from_redis_value};
use tokio::sync::Notify;

use super::error::{StoreError, StoreErrorKind};
use super::key::Slot;
use super::topology::Topology;

/// Beats that must all show a smaller fleet before it is believed. After an outage the others take
/// a moment to sign in again.
const BEATS_TO_SHRINK: usize = 4;
/// Keeps a call near 0.2 ms.
const LIMITS_PER_CALL: usize = 32;
/// The hash tag of every fleet key, so that one call reaches them all.
const TAG: &str = "{fleet}";

/// The replicas of one limit.
#[derive(Debug)]
pub(crate) struct Fleet {
    key: String,
    size: AtomicU64,
    recent: Mutex<VecDeque<u64>>,
}

impl Fleet {
    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// `None` for a beat that failed.
    fn saw(&self, count: Option<u64>) {
        let mut recent = self.recent.lock();
        match count {
            Some(count) => recent.push_front(count.clamp(1, super::config::MOST_REPLICAS)),
            None => *recent = [self.size(); BEATS_TO_SHRINK].into(),
        }
        recent.truncate(BEATS_TO_SHRINK);
        self.size.store(recent.iter().copied().max().unwrap_or(1), Relaxed);
    }
}

pub(super) struct Census {
    replica: String,
    fleets: Mutex<HashMap<String, Weak<Fleet>>>,
    /// Asks for an early beat.
    pub(super) joined: Arc<Notify>,
}

impl Census {
    pub(super) fn new() -> Self {
        let replica = format!("{:032x}", super::random());
        Self { replica, fleets: Mutex::default(), joined: Arc::default() }
    }

    /// This replica counts toward the fleet under `stem` for as long as the result lives.
    pub(super) fn join(&self, stem: &str, assumed: u64) -> Arc<Fleet> {
        let mut fleets = self.fleets.lock();
        fleets.get(stem).and_then(Weak::upgrade).unwrap_or_else(|| {
            // Replicas that start together take a moment to see each other.
            let (key, recent) =
                (format!("{stem}{TAG}"), Mutex::new([assumed; BEATS_TO_SHRINK].into()));
            let fleet = Arc::new(Fleet { key, size: assumed.into(), recent });
            fleets.insert(stem.to_owned(), Arc::downgrade(&fleet));
            self.joined.notify_one();
            fleet
        })
    }

    pub(super) async fn beat(&self, topology: &Topology) -> Result<(), StoreError> {
        let mut live = Vec::new();
        self.fleets
            .lock()
            .retain(|_, fleet| fleet.upgrade().map(|fleet| live.push(fleet)).is_some());
        for fleets in live.chunks(LIMITS_PER_CALL) {
            let counts = self.count(fleets, topology).await;
            let counts = counts.inspect_err(|_| live.iter().for_each(|fleet| fleet.saw(None)))?;
            fleets.iter().zip(counts).for_each(|(fleet, count)| fleet.saw(Some(count)));
        }
        Ok(())
    }

    async fn count(
        &self,
        fleets: &[Arc<Fleet>],
        topology: &Topology,
    ) -> Result<Vec<u64>, StoreError> {
        topology.first_inquiry().await;
        let Some(node) = topology.owner(Slot::of(TAG.as_bytes())).transpose()? else {
            return Ok(Vec::new());
        };
        node.health.check()?;
        let keys: Vec<_> = fleets.iter().map(|fleet| &fleet.key).collect();
        let mut call = cmd("EVAL");
        call.arg(include_str!("fleet.lua")).arg(keys.len()).arg(keys).arg(&self.replica);
        from_redis_value(node.control(call).await?.0)
            .map_err(|_| StoreError::new(StoreErrorKind::Protocol, "no count of the replicas"))
    }
}
