//! A limit's state in Redis, as one replica knows it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;

use super::expiring::ExpiringMap;
use super::leases::Leases;
use super::outbox::Outbox;
use super::places::Places;
use crate::algorithms::demand::Reading;
use crate::limit::state::LimitState;
use crate::metrics::{self, Counter};
use crate::store::memory::Digest;
use crate::store::redis::{Fleet, Redis};
use crate::values::quota::Quota;
use crate::values::time::Moment;

/// One limit in Redis.
#[derive(Debug)]
pub(crate) struct SharedLimit {
    pub(super) binding: ArcSwap<Binding>,
    pub(super) outbox: Arc<Outbox>,
    pub(super) places: Arc<Places>,
    pub(super) leases: Arc<Leases>,
    pub(super) outage_decisions: Counter,
    /// Nanoseconds by which Redis's clock was last seen ahead of this machine's, with wrapping.
    clock_offset: AtomicU64,
    /// Set if a reload has moved the limit here while it had keys in memory.
    moved: Option<MovedFromMemory>,
}

#[derive(Debug)]
struct MovedFromMemory {
    /// When every key in memory has regained all that it had spent.
    idle_at: Moment,
    /// The keys that Redis has been told of since the move.
    reported: ExpiringMap<bool>,
}

/// What ties a limit to the store settings in force.
#[derive(Debug)]
pub(super) struct Binding {
    pub(super) redis: Redis,
    pub(super) stem: String,
    pub(super) fleet: Arc<Fleet>,
}

impl Binding {
    fn new(redis: &Redis, outbox: &Outbox) -> Arc<Self> {
        let (stem, fleet) = (redis.stem(outbox.kind, &outbox.name), redis.join_fleet(&outbox.name));
        Arc::new(Self { redis: redis.clone(), stem, fleet })
    }
}

impl SharedLimit {
    pub(crate) fn new(redis: &Redis, state: &Arc<LimitState>) -> Arc<Self> {
        let outbox = Outbox::new(redis, state);
        let moved = (state.keys() > 0).then(|| MovedFromMemory {
            idle_at: outbox.clock.now() + state.table.time_to_idle(state.clock.now()),
            reported: ExpiringMap::new(),
        });
        Arc::new(Self {
            binding: ArcSwap::new(Binding::new(redis, &outbox)),
            places: Arc::default(),
            leases: Leases::new(state, &outbox),
            clock_offset: 0.into(),
            outage_decisions: metrics::OUTAGE_DECISIONS.with(&state.labels),
            moved,
            outbox,
        })
    }

    /// Goes on under other store settings, with the same shares and debts.
    pub(crate) fn move_to(&self, redis: &Redis) {
        self.outbox.move_to(redis);
        self.binding.store(Binding::new(redis, &self.outbox));
    }

    /// The size of the fleet that an outage divides the quota by.
    pub(crate) fn replicas(&self) -> u64 {
        self.binding.load().fleet.size()
    }

    /// The keys that have a lease on this replica.
    #[inline]
    pub(crate) fn leases(&self) -> usize {
        self.leases.count()
    }

    /// Makes a final charge to the key's lease, if it has one with `cost` left, and returns what it found.
    #[inline(always)]
    pub(in crate::limit) fn take_leased(
        &self,
        key: Digest,
        quota: &Quota,
        cost: u64,
    ) -> Option<Reading> {
        Some(self.leases.take(key, quota, cost)?.leased.found)
    }

    /// What Redis's clock is thought to show at `now`, in nanoseconds since 1970.
    pub(super) fn redis_time(&self, now: Moment) -> u64 {
        self.outbox.clock.wall_at(now).wrapping_add(self.clock_offset.load(Relaxed))
    }

    pub(super) fn set_redis_time(&self, now: Moment, time: u64) {
        self.clock_offset.store(time.wrapping_sub(self.outbox.clock.wall_at(now)), Relaxed);
    }

    /// After a move from memory, calls `report` at the first request for `key`. Memory keeps only digests,
    /// so Redis cannot be told sooner. Returns whether such a report may still be on its way.
    ///
    /// Other requests for the key wait for `report`, so that none overtakes it.
    pub(super) fn report_spent_in_memory(
        &self,
        key: Digest,
        quota: &Quota,
        now: Moment,
        report: impl FnOnce(),
    ) -> bool {
        let Some(MovedFromMemory { idle_at, reported }) = &self.moved else { return false };
        // The same reload may have brought a slower quota.
        let refilled =
            if quota.is_bucket() { *idle_at + quota.duration_of(quota.room) } else { *idle_at };
        let once = |is_reported: &mut bool| {
            if !std::mem::replace(is_reported, true) {
                report();
            }
        };
        reported.get(key, now).is_some()
            || (now < refilled && reported.update(key, now, refilled.since(now), once).is_some())
    }
}

impl Drop for SharedLimit {
    fn drop(&mut self) {
        self.leases.close_at_exit(&self.binding.load().redis);
        self.outbox.flush_at_exit(&self.binding.load().redis);
    }
}
