//! The keys of one limit: where they are, how many there may be, and when they are dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::RwLock;
use spin::mutex::SpinMutexGuard;

use super::digest::Digest;
use super::lock::YieldingLock;
use super::shard::{Shard, State};
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::error::{ConfigError, require};
use crate::values::time::Moment;

pub(crate) const DEFAULT_MAX_KEYS: u64 = 1_000_000;
const KEYS_PER_SHARD: usize = 4_096;
const MIN_SHARDS: usize = 16;
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// Dropping a key forgives what it has spent, so one that has spent more than this is never dropped.
const MAX_SPENT_TO_EVICT: f32 = 0.5;
/// An eviction compares at least this many keys, if the table has them.
const EVICTION_SAMPLE: usize = 1_024;
/// An eviction drops one in this many of the keys that it compares, which spreads its cost.
const EVICT_ONE_IN: usize = 8;
/// The same for a table that is smaller than the sample. It is quick to read, so it forgives less.
const EVICT_ONE_IN_SMALL: usize = 32;
/// The pause after an eviction that found nothing to drop, for each key that it read. It is about
/// twenty times what the reading took.
const PAUSE_PER_KEY: Duration = Duration::from_nanos(100);

pub(crate) fn require_max_keys(max_keys: u64) -> Result<(), ConfigError> {
    require((1..=1_000_000_000).contains(&max_keys), "max_keys", "must be from 1 to 1,000,000,000")
}

/// A state for each key of one limit.
pub(crate) struct Table<S: State> {
    shards: Box<[YieldingLock<Shard<S>>]>,
    pub(super) context: RwLock<S::Context>,
    max_keys: AtomicUsize,
    counts: Box<Counts>,
    /// `None` for a limiter without a name.
    metrics: Option<Box<TableMetrics>>,
}

struct TableMetrics {
    limit: Arc<str>,
    keys: Gauge,
    evicted: Counter,
    overflowed: Counter,
}

/// Kept apart from the table, so that writing them does not slow readers of its other fields.
#[derive(Default)]
#[repr(align(64))]
struct Counts {
    keys: AtomicUsize,
    evicted: AtomicU64,
    overflowed: AtomicU64,
    /// The next shard to visit on behalf of shards that get no traffic.
    cursor: AtomicUsize,
    /// The moment before which no eviction is tried, because the last one found nothing to drop.
    evict_from: AtomicU64,
}

impl<S: State> Table<S> {
    /// `named` is the limit's name and the labels of its metrics.
    pub(super) fn new(
        named: Option<(&Arc<str>, &Labels)>,
        max_keys: u64,
        context: S::Context,
    ) -> Self {
        let max_keys = usize::try_from(max_keys).unwrap_or(usize::MAX);
        let shards = (max_keys / KEYS_PER_SHARD).clamp(MIN_SHARDS, 1 << 16).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| YieldingLock::default()).collect(),
            context: RwLock::new(context),
            max_keys: max_keys.into(),
            counts: Box::default(),
            metrics: named.map(|(name, labels)| {
                Box::new(TableMetrics {
                    limit: name.clone(),
                    keys: metrics::KEYS.with(labels),
                    evicted: metrics::EVICTED.with(labels),
                    overflowed: metrics::OVERFLOW.with(labels),
                })
            }),
        }
    }

    pub(crate) fn set_max_keys(&self, max_keys: u64) {
        self.max_keys.store(usize::try_from(max_keys).unwrap_or(usize::MAX), Relaxed);
    }

    pub(crate) fn keys(&self) -> usize {
        self.counts.keys.load(Relaxed)
    }

    /// The charges that went to an overflow state.
    pub(crate) fn overflowed(&self) -> u64 {
        self.counts.overflowed.load(Relaxed)
    }

    /// The hash table uses a digest's lowest and highest bits, so the middle picks the shard.
    #[inline]
    pub(super) fn shard(&self, digest: Digest) -> &YieldingLock<Shard<S>> {
        &self.shards[(digest.0 >> 32) as usize & (self.shards.len() - 1)]
    }

    /// Locks the shard of `digest`, and brings its time up to `now`.
    #[inline(always)]
    pub(super) fn lock(&self, digest: Digest, now: Moment) -> SpinMutexGuard<'_, Shard<S>> {
        let mut shard = self.shard(digest).lock();
        shard.now = shard.now.max(now);
        shard
    }

    /// Calls `visit` with each shard in turn, locked and brought up to `now`.
    pub(super) fn for_each_shard(&self, now: Moment, mut visit: impl FnMut(&mut Shard<S>)) {
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.now = shard.now.max(now);
            visit(&mut shard);
        }
    }

    /// Sweeps if that is due, and returns the key's state. A key with none of its own starts from
    /// its overflow state, so leaving that grants no second burst.
    pub(super) fn load(&self, shard: &mut Shard<S>, digest: Digest) -> Option<S> {
        self.sweep(shard);
        shard.find(digest).cloned().or_else(|| shard.overflow(digest))
    }

    /// Drops the idle keys of `shard` if that is due, and then those of one that may get no traffic.
    #[inline]
    pub(super) fn sweep(&self, shard: &mut Shard<S>) {
        if shard.now >= shard.next_sweep {
            self.sweep_if_due(shard);
            self.next_shard(shard.now).iter_mut().for_each(|other| self.sweep_if_due(other));
        }
    }

    /// The time until every key is idle.
    pub(super) fn time_to_idle(&self, now: Moment) -> Duration {
        let mut longest = Duration::ZERO;
        self.for_each_shard(now, |shard| {
            let (context, now) = (self.context.read(), shard.now);
            longest = shard
                .states()
                .map(|own| own.time_to_idle(&context, now))
                .fold(longest, Duration::max);
        });
        longest
    }

    /// Gives a new key a state of its own. It is handed back if there is no room, and none can be made.
    pub(super) fn insert(&self, shard: &mut Shard<S>, digest: Digest, state: S) -> Result<(), S> {
        let max_keys = self.max_keys.load(Relaxed);
        let one_more = |keys| (keys < max_keys).then_some(keys + 1);
        let has_room =
            self.counts.keys.fetch_update(Relaxed, Relaxed, one_more).is_ok() || self.evict(shard);
        if !has_room {
            return Err(state);
        }
        shard.insert(digest, state);
        self.metrics.iter().for_each(|metrics| metrics.keys.set(self.keys() as f64));
        Ok(())
    }

    /// Stores the state of a key that [`Self::insert`] had no room for.
    pub(super) fn overflow(&self, shard: &mut Shard<S>, digest: Digest, state: S) {
        shard.set_overflow(digest, state);
        self.metrics.iter().for_each(|metrics| metrics.overflowed.increment(1));
        if self.counts.overflowed.fetch_add(1, Relaxed) == 0 {
            self.warn_full("new keys share overflow buckets");
        }
    }

    /// Drops the keys that have spent least, from `own` and some other shards. The room of one of
    /// them goes to the caller.
    #[cold]
    fn evict(&self, own: &mut Shard<S>) -> bool {
        let now = own.now;
        if now.0 < self.counts.evict_from.load(Relaxed) {
            return false;
        }
        let context = self.context.read();
        let candidates_of = |shard: &Shard<S>| -> Vec<f32> {
            let spent = shard.keys.iter().map(|(_, state)| state.spent(&context, shard.now));
            spent.filter(|spent| *spent <= MAX_SPENT_TO_EVICT).collect()
        };
        let (mut candidates, mut seen, mut others) = (candidates_of(own), own.keys.len(), vec![]);
        for _ in 0..self.shards.len() {
            let wanted = if candidates.is_empty() { 64 * EVICTION_SAMPLE } else { EVICTION_SAMPLE };
            if seen < wanted
                && let Some(other) = self.next_shard(now)
            {
                candidates.extend(candidates_of(&other));
                seen += other.keys.len();
                others.push(other);
            }
        }
        if candidates.is_empty() {
            self.counts.evict_from.store((now + PAUSE_PER_KEY * seen as u32).0, Relaxed);
            return false;
        }
        let one_in = if seen < EVICTION_SAMPLE { EVICT_ONE_IN_SMALL } else { EVICT_ONE_IN };
        let count = (seen / one_in).clamp(1, candidates.len());
        let (below, &mut threshold, _) =
            candidates.select_nth_unstable_by(count - 1, f32::total_cmp);
        let mut ties = count - below.iter().filter(|spent| **spent < threshold).count();
        for shard in others.iter_mut().map(|other| &mut **other).chain([own]) {
            shard.keys.retain(|(_, state)| {
                let spent = state.spent(&context, shard.now);
                let is_tie = spent == threshold && ties > 0;
                ties -= usize::from(is_tie);
                !(spent < threshold || is_tie)
            });
        }
        self.counts.keys.fetch_sub(count - 1, Relaxed);
        self.metrics.iter().for_each(|metrics| metrics.evicted.increment(count as u64));
        if self.counts.evicted.fetch_add(count as u64, Relaxed) == 0 {
            self.warn_full("the keys that have spent least are dropped");
        }
        true
    }

    fn warn_full(&self, effect: &str) {
        tracing::warn!(
            limit = self.metrics.as_ref().map(|metrics| &*metrics.limit),
            max_keys = self.max_keys.load(Relaxed),
            "a limit is at max_keys, so {effect}; raise max_keys if this is ordinary traffic"
        );
    }

    /// The next shard in turn, unless it is locked: the caller holds a lock, and so must not wait.
    fn next_shard(&self, now: Moment) -> Option<SpinMutexGuard<'_, Shard<S>>> {
        let next = self.counts.cursor.fetch_add(1, Relaxed) % self.shards.len();
        let mut shard = self.shards[next].try_lock()?;
        shard.now = shard.now.max(now);
        Some(shard)
    }

    #[cold]
    fn sweep_if_due(&self, shard: &mut Shard<S>) {
        if shard.now >= shard.next_sweep {
            shard.next_sweep = shard.now + SWEEP_EVERY;
            self.counts.keys.fetch_sub(shard.sweep(&self.context.read()), Relaxed);
            if let Some(metrics) = &self.metrics {
                metrics.keys.set(self.keys() as f64);
                metrics.evicted.announce();
                metrics.overflowed.announce();
            }
        }
    }
}

impl<S: State> Drop for Table<S> {
    fn drop(&mut self) {
        // A series cannot be removed, and must not go on counting keys that are gone.
        self.metrics.iter().filter(|_| self.keys() > 0).for_each(|metrics| metrics.keys.set(0.0));
    }
}

impl<S: State> std::fmt::Debug for Table<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("keys", &self.keys()).finish_non_exhaustive()
    }
}
