//! One small part of a table, and its lock.

use std::thread;
use std::time::Duration;

use hashbrown::HashTable;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::digest::Digest;
use super::{QuotaId, Tier};
use crate::algorithms::bucket::{Bucket, Carried, carry_over};
use crate::values::quota::Ticks;
use crate::values::time::Moment;

/// Buckets per shard that newcomers share while the table is at `max_keys`.
const OVERFLOW_BUCKETS: usize = 64;

/// A bucket in 16 bytes, which keeps a million keys under 55 bytes each.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Packed {
    low: u64,
    high: u32,
    /// The quota whose ticks `low` and `high` count.
    pub(super) owner: QuotaId,
    /// See [`Carried::pace`].
    pace: QuotaId,
}

impl Packed {
    #[inline]
    pub(super) fn new(bucket: Bucket, tier: &Tier) -> Self {
        let mut packed = Self { owner: tier.id, pace: tier.id, ..Self::default() };
        packed.set(bucket);
        packed
    }

    #[inline]
    pub(super) fn is_plainly(&self, tier: &Tier) -> bool {
        (self.owner, self.pace) == (tier.id, tier.id)
    }

    #[inline]
    pub(super) fn bucket(&self) -> Bucket {
        Bucket { full_at: Ticks::from(self.high) << 64 | Ticks::from(self.low) }
    }

    /// Times fit 96 bits: under 2^64 ns of at most 2^32 ticks.
    #[inline]
    pub(super) fn set(&mut self, bucket: Bucket) {
        self.low = bucket.full_at as u64;
        self.high = (bucket.full_at >> 64) as u32;
    }

    fn backlog(&self, tiers: &[Tier], now: Moment) -> Ticks {
        self.bucket().backlog(tiers[self.owner.index()].quota.ticks_at(now))
    }

    /// The same spending under the quota `to`.
    pub(super) fn restated(self, to: &Tier, tiers: &[Tier], now: Moment) -> Self {
        let backlog = self.backlog(tiers, now);
        if self.owner == to.id && backlog > to.quota.room {
            return self;
        }
        let before = Carried { backlog, pace: &tiers[self.pace.index()] };
        let after = carry_over(before, &tiers[self.owner.index()], to);
        let bucket = Bucket { full_at: to.quota.ticks_at(now) + after.backlog };
        Self { pace: after.pace.id, ..Self::new(bucket, to) }
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) digest: Digest,
    pub(super) state: Packed,
}

#[derive(Debug, Default)]
pub(super) struct Shard {
    pub(super) entries: HashTable<Entry>,
    /// The latest time seen. Earlier ones are raised to it, so a clock that steps back or a thread
    /// that was slow to get the lock neither refuses inside the burst nor creates tokens.
    pub(super) now: Moment,
    pub(super) next_sweep: Moment,
    overflow: Option<Box<[Packed; OVERFLOW_BUCKETS]>>,
}

impl Shard {
    #[inline]
    pub(super) fn find(&mut self, digest: Digest) -> Option<&mut Packed> {
        self.entries.find_mut(digest.0, |entry| entry.digest == digest).map(|e| &mut e.state)
    }

    pub(super) fn insert(&mut self, digest: Digest, state: Packed) {
        self.entries.insert_unique(digest.0, Entry { digest, state }, |entry| entry.digest.0);
    }

    /// The overflow bucket that `digest` may have been spending from.
    pub(super) fn overflow(&self, digest: Digest) -> Option<Packed> {
        self.overflow.as_ref().map(|buckets| buckets[digest.0 as usize % OVERFLOW_BUCKETS])
    }

    pub(super) fn set_overflow(&mut self, digest: Digest, state: Packed) {
        let full = || Box::new([Packed::default(); OVERFLOW_BUCKETS]);
        self.overflow.get_or_insert_with(full)[digest.0 as usize % OVERFLOW_BUCKETS] = state;
    }

    pub(super) fn restate(&mut self, moves: &[(Tier, Tier)], tiers: &[Tier]) {
        let own = self.entries.iter_mut().map(|entry| &mut entry.state);
        for state in own.chain(self.overflow.iter_mut().flat_map(|buckets| buckets.iter_mut())) {
            if let Some((_, to)) = moves.iter().find(|(from, _)| from.id == state.owner) {
                *state = state.restated(to, tiers, self.now);
            }
        }
    }

    /// Drops the buckets that are full, which no request can tell from absent. Returns how many.
    pub(super) fn sweep(&mut self, tiers: &[Tier]) -> usize {
        let (now, before) = (self.now, self.entries.len());
        self.entries.retain(|entry| entry.state.backlog(tiers, now) > 0);
        // Keeping room for as many keys as there were spares steady traffic any reallocation.
        if self.entries.capacity() > 4 * before.max(8) {
            self.entries.shrink_to(before, |entry| entry.digest.0);
        }
        self.overflow.take_if(|buckets| buckets.iter().all(|state| state.backlog(tiers, now) == 0));
        before - self.entries.len()
    }
}

/// A shard on a cache line of its own.
///
/// The lock is held for about ten nanoseconds, so a waiter yields instead of parking. That makes
/// unlocking a plain store, and a hot key three times as fast as behind a parking mutex.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct LockedShard(SpinMutex<Shard>);

impl LockedShard {
    #[inline]
    pub(super) fn lock(&self) -> SpinMutexGuard<'_, Shard> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    pub(super) fn try_lock(&self) -> Option<SpinMutexGuard<'_, Shard>> {
        self.0.try_lock()
    }

    #[cold]
    fn wait(&self) -> SpinMutexGuard<'_, Shard> {
        const YIELDS: u32 = 200;
        let mut tries = 0;
        loop {
            if tries < YIELDS {
                tries += 1;
                thread::yield_now();
            } else {
                // The holder is off its core, perhaps at a priority that yielding does not reach.
                thread::sleep(Duration::from_micros(50));
            }
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}
