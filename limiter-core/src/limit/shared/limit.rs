//! A limit's state in Redis, as one replica knows it.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::expiring::ExpiringMap;
use super::outbox::Outbox;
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
    pub(super) outage_decisions: Counter,
    /// If the limit has counted in memory before: when its deepest debt there is paid, and the keys
    /// that have come since.
    moved: Option<(Moment, ExpiringMap<bool>)>,
}

/// What ties a limit to the store settings in force.
#[derive(Debug)]
pub(super) struct Binding {
    pub(super) redis: Redis,
    pub(super) stem: String,
    pub(super) fleet: Arc<Fleet>,
}

impl Binding {
    fn new(redis: &Redis, name: &str) -> Arc<Self> {
        let (stem, fleet) = (redis.stem("bucket", name), redis.join_fleet(name));
        Arc::new(Self { redis: redis.clone(), stem, fleet })
    }
}

impl SharedLimit {
    pub(crate) fn new(redis: &Redis, state: &Arc<LimitState>) -> Arc<Self> {
        let outbox = Outbox::new(redis, state);
        let paid = || outbox.clock.now() + state.buckets.longest_backlog(state.clock.now());
        Arc::new(Self {
            binding: ArcSwap::new(Binding::new(redis, &state.name)),
            outage_decisions: metrics::OUTAGE_DECISIONS.with(&state.labels),
            moved: (state.buckets.keys() > 0).then(|| (paid(), ExpiringMap::new())),
            outbox,
        })
    }

    /// Goes on under other store settings, with the same shares and debts.
    pub(crate) fn move_to(&self, redis: &Redis) {
        self.outbox.move_to(redis);
        self.binding.store(Binding::new(redis, &self.outbox.name));
    }

    /// The size of the fleet that an outage divides the quota by.
    pub(crate) fn replicas(&self) -> u64 {
        self.binding.load().fleet.size()
    }

    /// Returns whether `key` may have spent in memory what Redis does not know, and calls `report`
    /// when the key first comes. Memory keeps only digests, so Redis cannot be told sooner.
    ///
    /// Other requests for the key wait for `report`, so that none overtakes it.
    pub(super) fn has_moved(
        &self,
        key: Digest,
        quota: &Quota,
        now: Moment,
        report: impl FnOnce(),
    ) -> bool {
        let Some((paid, seen)) = &self.moved else { return false };
        // The same reload may have brought a slower quota.
        let refilled = *paid + quota.duration_of(quota.room);
        let once = |seen: &mut bool| {
            if !std::mem::replace(seen, true) {
                report();
            }
        };
        seen.get(key, now).is_some()
            || (now < refilled && seen.update(key, now, refilled.since(now), once).is_some())
    }
}

impl Drop for SharedLimit {
    fn drop(&mut self) {
        self.outbox.flush_at_exit(&self.binding.load().redis);
    }
}
