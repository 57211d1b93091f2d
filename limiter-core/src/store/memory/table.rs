//! The buckets of one limit: where they are, how many there may be, and when they go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::RwLock;
use spin::mutex::SpinMutexGuard;

use super::shard::{LockedShard, Packed, Shard};
use super::{Digest, QuotaId, Tier};
use crate::algorithms::bucket::Bucket;
use crate::metrics::{self, Counter, Gauge, Labels};
use crate::values::error::{ConfigError, require};
use crate::values::quota::Quota;
use crate::values::time::Moment;

pub(crate) const DEFAULT_MAX_KEYS: u64 = 1_000_000;
const MOST_KEYS: u64 = 1_000_000_000;
const KEYS_PER_SHARD: usize = 4_096;
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// Shards that a newcomer looks through for room before it takes an overflow bucket.
const SHARDS_SEARCHED: usize = 16;

pub(crate) fn require_max_keys(max_keys: u64) -> Result<(), ConfigError> {
    require((1..=MOST_KEYS).contains(&max_keys), "max_keys", "must be from 1 to 1,000,000,000")
}

/// All buckets of one limit.
pub(crate) struct Table {
    shards: Box<[LockedShard]>,
    /// Indexed by [`QuotaId`]; only ever grows.
    tiers: RwLock<Vec<Tier>>,
    max_keys: AtomicUsize,
    counters: Box<Counters>,
    /// `None` for a limiter without a name.
    instruments: Option<Instruments>,
}

struct Instruments {
    limit: Arc<str>,
    keys: Gauge,
    overflowed: Counter,
}

/// Apart from the table, so that writing them does not slow readers of its other fields.
#[derive(Default)]
#[repr(align(64))]
struct Counters {
    keys: AtomicUsize,
    overflowed: AtomicU64,
    /// The next shard to sweep on behalf of shards that get no traffic.
    cursor: AtomicUsize,
    /// A search for room found none; until this moment, newcomers do not search again.
    packed_until: AtomicU64,
}

impl Table {
    pub(crate) fn new(name: Option<&Arc<str>>, quota: Quota, max_keys: u64) -> (Self, Tier) {
        let max_keys = usize::try_from(max_keys).unwrap_or(usize::MAX);
        let shards = (max_keys / KEYS_PER_SHARD).clamp(SHARDS_SEARCHED, 1 << 16);
        let tier = Tier { quota, id: QuotaId(0) };
        let table = Self {
            shards: (0..shards.next_power_of_two()).map(|_| LockedShard::default()).collect(),
            tiers: RwLock::new(vec![tier]),
            max_keys: max_keys.into(),
            counters: Box::default(),
            instruments: name.map(|name| Instruments {
                limit: name.clone(),
                keys: metrics::KEYS.with(&Labels::NONE.and("limit", name.clone())),
                overflowed: metrics::OVERFLOW.with(&Labels::NONE.and("limit", name.clone())),
            }),
        };
        (table, tier)
    }

    /// Gives `quota` a number in this table, if it has none.
    pub(crate) fn tier(&self, quota: Quota) -> Result<Tier, ConfigError> {
        let mut tiers = self.tiers.write();
        if let Some(known) = tiers.iter().find(|tier| tier.quota == quota) {
            return Ok(*known);
        }
        let spent = |_| ConfigError::new("rate", "this limit has had 65,536 quotas; rename it");
        let tier = Tier { quota, id: QuotaId(tiers.len().try_into().map_err(spent)?) };
        tiers.push(tier);
        Ok(tier)
    }

    /// Moves every bucket that is under the first quota of a pair to the second, as of `now`. Left
    /// until its next request, a bucket would go on refilling at the old rate.
    pub(crate) fn restate(&self, moves: &[(Tier, Tier)], now: Moment) {
        for shard in self.shards.iter().filter(|_| !moves.is_empty()) {
            let mut shard = shard.lock();
            shard.now = shard.now.max(now);
            shard.restate(moves, &self.tiers.read());
        }
    }

    pub(crate) fn set_max_keys(&self, max_keys: u64) {
        self.max_keys.store(usize::try_from(max_keys).unwrap_or(usize::MAX), Relaxed);
    }

    #[cfg(feature = "redis")]
    pub(super) fn has_room(&self) -> bool {
        self.keys() < self.max_keys.load(Relaxed)
    }

    pub(crate) fn keys(&self) -> usize {
        self.counters.keys.load(Relaxed)
    }

    /// Charges that went to an overflow bucket.
    pub(crate) fn overflowed(&self) -> u64 {
        self.counters.overflowed.load(Relaxed)
    }

    /// The hash table uses a digest's lowest and highest bits, so the middle picks the shard.
    #[inline]
    pub(super) fn shard(&self, digest: Digest) -> &LockedShard {
        &self.shards[(digest.0 >> 32) as usize & (self.shards.len() - 1)]
    }

    /// A key with no bucket of its own starts from its overflow bucket, so leaving that grants no
    /// second burst.
    #[inline(never)]
    pub(super) fn load(&self, shard: &mut Shard, digest: Digest, tier: &Tier) -> Packed {
        if self.sweep_if_due(shard) {
            self.sweep_next(shard.now);
        }
        match shard.find(digest).copied().or_else(|| shard.overflow(digest)) {
            None => Packed::new(Bucket::default(), tier),
            Some(state) if state.is_plainly(tier) => state,
            Some(state) => state.restated(tier, &self.tiers.read(), shard.now),
        }
    }

    #[inline(never)]
    pub(super) fn save(
        &self,
        mut shard: SpinMutexGuard<'_, Shard>,
        digest: Digest,
        state: Packed,
        changed: bool,
    ) {
        let now = shard.now;
        match shard.find(digest) {
            Some(own) => *own = state,
            None if !changed => {}
            None if self.claim_room() || self.make_room(now) => shard.insert(digest, state),
            None => {
                shard.set_overflow(digest, state);
                drop(shard);
                self.instruments.iter().for_each(|own| own.overflowed.increment(1));
                if self.counters.overflowed.fetch_add(1, Relaxed) == 0 {
                    tracing::warn!(
                        limit = self.instruments.as_ref().map(|own| &*own.limit),
                        max_keys = self.max_keys.load(Relaxed),
                        "a limit is at max_keys, so new keys share overflow buckets; \
                         raise max_keys if this is ordinary traffic"
                    );
                }
            }
        }
    }

    fn claim_room(&self) -> bool {
        let max_keys = self.max_keys.load(Relaxed);
        let one_more = |keys| (keys < max_keys).then_some(keys + 1);
        self.counters.keys.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    fn make_room(&self, now: Moment) -> bool {
        if now.0 < self.counters.packed_until.load(Relaxed) {
            return false;
        }
        let found = (0..SHARDS_SEARCHED).any(|_| self.sweep_next(now) && self.claim_room());
        if !found {
            self.counters.packed_until.store((now + Duration::from_millis(1)).0, Relaxed);
        }
        found
    }

    /// Never waits for a lock, as the caller holds one.
    pub(super) fn sweep_next(&self, now: Moment) -> bool {
        let next = self.counters.cursor.fetch_add(1, Relaxed) % self.shards.len();
        self.shards[next].try_lock().is_some_and(|mut shard| {
            shard.now = shard.now.max(now);
            self.sweep_if_due(&mut shard)
        })
    }

    fn sweep_if_due(&self, shard: &mut Shard) -> bool {
        let due = shard.now >= shard.next_sweep;
        if due {
            shard.next_sweep = shard.now + SWEEP_EVERY;
            self.counters.keys.fetch_sub(shard.sweep(&self.tiers.read()), Relaxed);
            self.instruments.iter().for_each(|own| own.keys.set(self.keys() as f64));
        }
        due
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("keys", &self.keys()).finish_non_exhaustive()
    }
}
