//! A replica, and the size of each fleet that it belongs to.
//!
//! Each limit has a fleet of its own, so two gates in one process, or two services on one prefix,
//! divide only the quotas that they really share.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::heartbeat::{self, GroupId};
use crate::store::redis::config::MAX_REPLICAS;
use crate::store::redis::random::random_hex;

/// How long the other replicas are given to sign in, at the start and after an interruption.
const SIGN_IN_TIME: Duration = Duration::from_secs(3);
/// A heartbeat that is this late suggests a stall of Redis, which silences the others too.
const LATE: Duration = heartbeat::INTERVAL.saturating_add(Duration::from_millis(400));

/// The replicas that enforce one limit.
#[derive(Debug)]
pub(crate) struct Fleet {
    size: AtomicU64,
    floor: Mutex<Floor>,
}

/// The size below which a count is not believed while replicas may still be signing in.
#[derive(Debug)]
struct Floor {
    size: u64,
    /// `None` until the first count.
    until: Option<Instant>,
}

impl Fleet {
    pub(crate) fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    fn update(&self, count: u64, interrupted: bool, now: Instant) {
        let mut floor = self.floor.lock();
        if interrupted {
            *floor = Floor { size: self.size(), until: None };
        }
        let waiting = now < *floor.until.get_or_insert(now + SIGN_IN_TIME);
        let at_least = if waiting { floor.size } else { 1 };
        self.size.store(count.max(at_least).min(MAX_REPLICAS), Relaxed);
    }
}

/// What one heartbeat found.
pub(super) struct Count<'a> {
    /// By limit.
    pub(super) sizes: HashMap<&'a str, u64>,
    /// False if some group's limits are unknown, so that the sizes may be too small.
    pub(super) complete: bool,
    /// The replicas that Redis knew already.
    pub(super) found: &'a [String],
    /// When the heartbeat's connection was made.
    pub(super) connected: Instant,
}

/// What is counted as one: a handle, its clones, and the handles reconfigured from it.
pub(crate) struct Replica {
    pub(super) id: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By limit, in lower case.
    fleets: BTreeMap<String, Weak<Fleet>>,
    /// Where the last heartbeat signed this replica in.
    group: Option<GroupId>,
    last_count: Option<Instant>,
    /// The smallest of the fleets at the last count.
    smallest: u64,
}

impl Replica {
    pub(super) fn new() -> Self {
        Self { id: random_hex(), state: Mutex::default() }
    }

    /// Makes this replica one of the fleet of `limit` for as long as the result lives. Until it is
    /// counted, the fleet has the size that is `known`, and at least the size that is `assumed`.
    pub(crate) fn join(&self, limit: String, known: Option<u64>, assumed: u64) -> Arc<Fleet> {
        let mut state = self.state.lock();
        // A new limit most likely reaches the replicas that share all the others. That matters if it
        // is added during an outage.
        let size = known.unwrap_or(state.smallest);
        let entry = state.fleets.entry(limit).or_default();
        let fleet = entry.upgrade().unwrap_or_else(|| {
            let floor = Floor { size: known.unwrap_or(1), until: None }.into();
            Arc::new(Fleet { size: size.into(), floor })
        });
        *entry = Arc::downgrade(&fleet);
        let mut floor = fleet.floor.lock();
        if floor.until.is_none() {
            let assumed = known.filter(|_| state.last_count.is_some()).unwrap_or(assumed);
            floor.size = floor.size.max(assumed);
            fleet.size.fetch_max(assumed, Relaxed);
        }
        drop(floor);
        fleet
    }

    /// The size of each fleet, sorted by limit.
    pub(crate) fn sizes(&self) -> BTreeMap<String, u64> {
        let mut state = self.state.lock();
        state.fleets.retain(|_, fleet| fleet.strong_count() > 0);
        let fleets = state.fleets.iter();
        fleets.filter_map(|(limit, fleet)| Some((limit.clone(), fleet.upgrade()?.size()))).collect()
    }

    pub(super) fn is_signed_in(&self) -> bool {
        self.state.lock().group.is_some()
    }

    /// Records the group that a heartbeat is about to sign in to, and returns the previous one.
    pub(super) fn move_to(&self, group: Option<GroupId>) -> Option<GroupId> {
        std::mem::replace(&mut self.state.lock().group, group)
    }

    /// Takes in a heartbeat that signed this replica in for `limits`.
    pub(super) fn counted(&self, limits: &[String], count: &Count<'_>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // Whatever kept this replica from Redis, or made Redis forget it, may have hit the others.
        let interrupted = !count.found.contains(&self.id)
            || state.last_count.is_none_or(|last| last < count.connected || last + LATE < now);
        let update = |limit: &String| {
            let fleet = state.fleets.get(limit)?.upgrade()?;
            let size = count.sizes.get(limit.as_str()).copied().unwrap_or(1);
            let at_least = if count.complete { 1 } else { fleet.size() };
            fleet.update(size.max(at_least), interrupted, now);
            Some(fleet.size())
        };
        state.smallest = limits.iter().filter_map(update).min().unwrap_or(state.smallest);
        state.last_count = Some(now);
    }
}
