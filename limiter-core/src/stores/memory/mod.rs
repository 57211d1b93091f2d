//! Buckets in this process.
//!
//! A limit's [`Table`] is many small hash tables, each behind its own lock. That keeps every pause
//! short: growing or sweeping touches a few thousand keys at most. Requests do the sweeping, so no
//! task or runtime is needed.

mod digest;
mod shard;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::RwLock;
use spin::mutex::SpinMutexGuard;

pub(crate) use self::digest::{Digest, Digester};
use self::shard::{LockedShard, Packed, Shard};
use crate::decisions::bucket::{Bucket, Correction, Demand};
use crate::decisions::decision::Decision;
use crate::values::error::{ConfigError, require};
use crate::values::quota::{Quota, Ticks};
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

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
struct QuotaId(u16);

impl QuotaId {
    fn index(self) -> usize {
        self.0.into()
    }
}

/// A quota that one table knows by number, so that a bucket need not store it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tier {
    pub(crate) quota: Quota,
    id: QuotaId,
}

impl AsRef<Quota> for Tier {
    fn as_ref(&self) -> &Quota {
        &self.quota
    }
}

/// One key's bucket in one table.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) table: &'a Table,
    pub(crate) tier: &'a Tier,
    pub(crate) digest: Digest,
}

/// A bucket as a request found it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) backlog: Ticks,
    /// The store's time.
    pub(crate) now: Ticks,
}

impl Place<'_> {
    /// Charges `demand` if it fits and `others` agree. They run while this bucket is locked, and
    /// are told whether it fits.
    #[inline(always)]
    pub(crate) fn reserve(
        self,
        demand: Option<&Demand>,
        now: Moment,
        others: impl FnOnce(bool) -> bool,
    ) -> Reading {
        self.update(now, |bucket, now| {
            let backlog = bucket.backlog(now);
            let fitting = demand.filter(|demand| demand.fits(backlog));
            if let (true, Some(demand)) = (others(fitting.is_some()), fitting) {
                bucket.take(demand.amount, now);
            }
            Reading { backlog, now }
        })
    }

    pub(crate) fn peek(self, demand: Option<&Demand>, now: Moment) -> Decision {
        let Reading { backlog, .. } = self.reserve(None, now, |_| false);
        Decision::new(&self.tier.quota, demand, backlog).uncharged(backlog)
    }

    pub(crate) fn correct(self, correction: Correction, now: Moment) {
        self.update(now, |bucket, now| bucket.correct(correction, now));
    }

    /// Whether a charge now would stay out of the overflow buckets.
    #[cfg(feature = "redis")]
    pub(crate) fn has_own_bucket(self, now: Moment) -> bool {
        let Self { table, digest, .. } = self;
        let has_room = || table.keys() < table.max_keys.load(Relaxed);
        has_room()
            || table.shard(digest).lock().find(digest).is_some()
            || (table.sweep_next(now) && has_room())
    }

    /// An overflow bucket is left alone: filling it would forgive everyone who shares it.
    pub(crate) fn reset(self) {
        if let Some(state) = self.table.shard(self.digest).lock().find(self.digest) {
            *state = Packed::new(Bucket::default(), self.tier);
        }
    }

    #[inline(always)]
    pub(crate) fn update<R>(self, now: Moment, change: impl FnOnce(&mut Bucket, Ticks) -> R) -> R {
        let mut shard = self.table.shard(self.digest).lock();
        let now = now.max(shard.now);
        shard.now = now;
        if now < shard.next_sweep
            && let Some(state) = shard.find(self.digest)
            && state.is_plainly(self.tier)
        {
            let mut bucket = state.bucket();
            let result = change(&mut bucket, self.tier.quota.ticks_at(now));
            state.set(bucket);
            return result;
        }
        let mut state = self.table.load(&mut shard, self.digest, self.tier);
        let mut bucket = state.bucket();
        let result = change(&mut bucket, self.tier.quota.ticks_at(now));
        let changed = bucket != state.bucket();
        state.set(bucket);
        self.table.save(shard, self.digest, state, changed);
        result
    }
}

/// One of a request's charges, and what came of it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) place: Place<'a>,
    /// `None` if the cost can never fit.
    pub(crate) demand: Option<Demand>,
    pub(crate) found: Reading,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn new(place: Place<'a>, demand: Option<Demand>) -> Self {
        Self { place, demand, found: Reading::default() }
    }

    /// As if it were charged wherever it fits.
    #[inline]
    pub(crate) fn decision(&self) -> Decision {
        Decision::new(&self.place.tier.quota, self.demand.as_ref(), self.found.backlog)
    }
}

/// Charges all of `requests` or none, holding every lock until the verdict. To rule out deadlock,
/// they must be in different tables, ordered by the names of their limits.
#[inline]
pub(crate) fn reserve_all(requests: &mut [Request<'_>], now: Moment) -> bool {
    fn nested(requests: &mut [Request<'_>], now: Moment, mut all_fit: bool) -> bool {
        if let Some((first, rest)) = requests.split_first_mut() {
            first.found = first.place.reserve(first.demand.as_ref(), now, |fits| {
                all_fit &= fits;
                all_fit = if rest.is_empty() { all_fit } else { nested(rest, now, all_fit) };
                all_fit
            });
        }
        all_fit
    }
    nested(requests, now, true)
}

/// All buckets of one limit.
pub(crate) struct Table {
    shards: Box<[LockedShard]>,
    /// Indexed by [`QuotaId`]; only ever grows.
    tiers: RwLock<Vec<Tier>>,
    max_keys: AtomicUsize,
    counters: Box<Counters>,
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
    pub(crate) fn new(quota: Quota, max_keys: u64) -> (Self, Tier) {
        let max_keys = usize::try_from(max_keys).unwrap_or(usize::MAX);
        let shards = (max_keys / KEYS_PER_SHARD).clamp(SHARDS_SEARCHED, 1 << 16);
        let tier = Tier { quota, id: QuotaId(0) };
        let table = Self {
            shards: (0..shards.next_power_of_two()).map(|_| LockedShard::default()).collect(),
            tiers: RwLock::new(vec![tier]),
            max_keys: max_keys.into(),
            counters: Box::default(),
        };
        (table, tier)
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
    fn shard(&self, digest: Digest) -> &LockedShard {
        &self.shards[(digest.0 >> 32) as usize & (self.shards.len() - 1)]
    }

    /// A key with no bucket of its own starts from its overflow bucket, so leaving that grants no
    /// second burst.
    #[inline(never)]
    fn load(&self, shard: &mut Shard, digest: Digest, tier: &Tier) -> Packed {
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
    fn save(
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
                if self.counters.overflowed.fetch_add(1, Relaxed) == 0 {
                    tracing::warn!(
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
    fn sweep_next(&self, now: Moment) -> bool {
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
        }
        due
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Table").field("keys", &self.keys()).finish_non_exhaustive()
    }
}
