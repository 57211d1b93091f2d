//! A bounded map whose values expire.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use dashmap::{DashMap, Entry};

use crate::store::memory::Digest;
use crate::values::time::Moment;

/// Past this many keys, new ones are not kept.
const MAX_KEYS: usize = 65_536;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct ExpiringMap<V> {
    values: DashMap<Digest, (V, Moment), ahash::RandomState>,
    /// The count lets the usual case, an empty map, take no lock.
    count: AtomicUsize,
    next_sweep: AtomicU64,
}

impl<V: Copy + Default> ExpiringMap<V> {
    pub(super) fn new() -> Self {
        Self { values: DashMap::default(), count: 0.into(), next_sweep: 0.into() }
    }

    pub(super) fn get(&self, key: Digest, now: Moment) -> Option<V> {
        if self.count.load(Relaxed) == 0 {
            return None;
        }
        self.sweep(now);
        self.values.get(&key).filter(|own| now < own.1).map(|own| own.0)
    }

    /// Changes the key's value, or a default one, and keeps it for `span`. `None` if there is no room.
    pub(super) fn update<R>(
        &self,
        key: Digest,
        now: Moment,
        span: Duration,
        change: impl FnOnce(&mut V) -> R,
    ) -> Option<R> {
        self.sweep(now);
        let mut own = match self.values.entry(key) {
            Entry::Occupied(own) => own.into_ref(),
            Entry::Vacant(place) if self.count.load(Relaxed) < MAX_KEYS => {
                self.count.fetch_add(1, Relaxed);
                place.insert(Default::default())
            }
            Entry::Vacant(_) => return None,
        };
        own.1 = now + span;
        Some(change(&mut own.0))
    }

    fn sweep(&self, now: Moment) {
        let next = (now + SWEEP_EVERY).0;
        if self
            .next_sweep
            .fetch_update(Relaxed, Relaxed, |due| (now.0 >= due).then_some(next))
            .is_ok()
        {
            let mut dropped = 0;
            self.values.retain(|_, (_, until)| {
                dropped += usize::from(now >= *until);
                now < *until
            });
            if self.count.fetch_sub(dropped, Relaxed) == dropped {
                self.values.shrink_to_fit();
            }
        }
    }
}
