//! Token and leaky buckets in a table.

use std::time::Duration;

use super::digest::Digest;
use super::shard::{Shard, State};
use super::table::Table;
use super::tier::{Tier, TierId, Tiers};
use crate::algorithms::bucket::{self, Bucket, Carried, carry_over};
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::values::quota::Ticks;
use crate::values::time::Moment;

/// All buckets of one limit.
pub(crate) type Buckets = Table<StoredBucket>;

/// A bucket, with the tier whose ticks it counts and its [pace](Carried::pace).
#[derive(Debug, Clone)]
pub(crate) enum StoredBucket {
    /// Times fit 96 bits: under 2^64 ns of at most 2^32 ticks.
    Numbered {
        low: u64,
        high: u32,
        tier: TierId,
        pace: TierId,
    },
    Unnumbered(Box<UnnumberedBucket>),
}

// This keeps a million keys under 55 bytes each.
const _: () = assert!(size_of::<StoredBucket>() == 16);

#[derive(Debug, Clone)]
pub(crate) struct UnnumberedBucket {
    bucket: Bucket,
    tier: Tier,
    pace: Tier,
}

impl Default for StoredBucket {
    fn default() -> Self {
        Self::Numbered { low: 0, high: 0, tier: TierId::FIRST, pace: TierId::FIRST }
    }
}

impl StoredBucket {
    #[inline]
    fn new(bucket: Bucket, tier: &Tier, pace: &Tier) -> Self {
        let mut stored = match (tier.id, pace.id) {
            (Some(tier), Some(pace)) => Self::Numbered { low: 0, high: 0, tier, pace },
            _ => Self::Unnumbered(Box::new(UnnumberedBucket { bucket, tier: *tier, pace: *pace })),
        };
        stored.set(bucket);
        stored
    }

    /// Whether it can be used under `tier` without conversion.
    #[inline(always)]
    fn is_under(&self, tier: &Tier) -> bool {
        match self {
            Self::Numbered { tier: own, pace, .. } => Some(*own) == tier.id && pace == own,
            Self::Unnumbered(own) => own.tier == *tier && own.pace == *tier,
        }
    }

    /// Its tier and its pace.
    #[inline]
    fn tiers<'a>(&'a self, tiers: &'a Tiers) -> [&'a Tier; 2] {
        match self {
            Self::Numbered { tier, pace, .. } => [tiers.get(*tier), tiers.get(*pace)],
            Self::Unnumbered(own) => [&own.tier, &own.pace],
        }
    }

    #[inline]
    fn bucket(&self) -> Bucket {
        match self {
            Self::Numbered { low, high, .. } => {
                Bucket { full_at: Ticks::from(*high) << 64 | Ticks::from(*low) }
            }
            Self::Unnumbered(own) => own.bucket,
        }
    }

    #[inline]
    fn set(&mut self, bucket: Bucket) {
        match self {
            Self::Numbered { low, high, .. } => {
                (*low, *high) = (bucket.full_at as u64, (bucket.full_at >> 64) as u32)
            }
            Self::Unnumbered(own) => own.bucket = bucket,
        }
    }

    #[inline]
    fn backlog(&self, tiers: &Tiers, now: Moment) -> Ticks {
        self.bucket().backlog(self.tiers(tiers)[0].quota.ticks_at(now))
    }

    /// Restates its spending under the tier `to`.
    fn convert(&mut self, to: &Tier, tiers: &Tiers, now: Moment) {
        let ([from, pace], backlog) = (self.tiers(tiers), self.backlog(tiers, now));
        if self.is_under(to) || (from == to && backlog > to.quota.room) {
            return;
        }
        let after = carry_over(Carried { backlog, pace }, from, to);
        *self =
            Self::new(Bucket { full_at: to.quota.ticks_at(now) + after.backlog }, to, after.pace);
    }

    /// Moves it to the tier that is in force in place of its own.
    fn follow_reloads(&mut self, tiers: &Tiers, now: Moment) {
        let to = *tiers.in_force(self.tiers(tiers)[0]);
        self.convert(&to, tiers, now);
    }
}

impl State for StoredBucket {
    type Context = Tiers;

    fn is_idle(&self, tiers: &Tiers, now: Moment) -> bool {
        self.backlog(tiers, now) == 0
    }

    #[inline]
    fn spent(&self, tiers: &Tiers, now: Moment) -> f32 {
        bucket::spent(&self.tiers(tiers)[0].quota, self.backlog(tiers, now))
    }

    fn time_to_idle(&self, tiers: &Tiers, now: Moment) -> Duration {
        self.tiers(tiers)[0].quota.duration_of(self.backlog(tiers, now))
    }
}

impl Buckets {
    /// Puts the tiers `in_force` in force. Every bucket under the first tier of a pair in `moves`
    /// goes to the second as of `now`: left until its next request, it would refill at the old rate.
    pub(super) fn change_tiers(&self, in_force: &[Tier], moves: &[(Tier, Tier)], now: Moment) {
        self.context.write().change(in_force, moves);
        if moves.is_empty() {
            return;
        }
        self.for_each_shard(now, |shard| {
            let (tiers, now) = (self.context.read(), shard.now);
            shard.states().for_each(|state| state.follow_reloads(&tiers, now));
        });
    }
}

/// One key's bucket in one table. Each method takes the key's shard, which the caller has locked.
#[derive(Debug, Clone, Copy)]
pub(super) struct BucketRef<'a> {
    pub(super) buckets: &'a Buckets,
    pub(super) tier: &'a Tier,
    pub(super) digest: Digest,
}

impl BucketRef<'_> {
    /// Charges `demand` if it fits, and `takes`.
    #[inline(always)]
    pub(super) fn reserve(
        self,
        shard: &mut Shard<StoredBucket>,
        demand: Option<&Demand>,
        takes: bool,
    ) -> Reading {
        let (backlog, now) = self.update(shard, |bucket, now| {
            let backlog = bucket.backlog(now);
            if let Some(demand) = demand.filter(|demand| takes && demand.fits(backlog)) {
                bucket.take(demand.amount, now);
            }
            (backlog, now)
        });
        Reading::of_bucket(backlog, now)
    }

    pub(super) fn correct(self, shard: &mut Shard<StoredBucket>, correction: Correction) {
        self.update(shard, |bucket, now| {
            bucket.correct(correction, now);
            bucket.full_at = bucket.full_at.min(now + self.tier.quota.max_backlog());
        });
    }

    pub(super) fn set_backlog(
        self,
        shard: &mut Shard<StoredBucket>,
        change: impl FnOnce(Ticks) -> Ticks,
    ) {
        let now = self.tier.quota.ticks_at(shard.now);
        let before = self.load(shard).bucket().backlog(now);
        let backlog = change(before).min(self.tier.quota.max_backlog());
        let stored = StoredBucket::new(Bucket { full_at: now + backlog }, self.tier, self.tier);
        _ = self.save(shard, stored, backlog > 0);
    }

    pub(super) fn reset(self, shard: &mut Shard<StoredBucket>) {
        self.set_backlog(shard, |_| 0);
    }

    /// Calls `change` with the bucket and the shard's time.
    #[inline(always)]
    fn update<R>(
        self,
        shard: &mut Shard<StoredBucket>,
        change: impl FnOnce(&mut Bucket, Ticks) -> R,
    ) -> R {
        let now = self.tier.quota.ticks_at(shard.now);
        if shard.now < shard.next_sweep
            && let Some(stored) = shard.find(self.digest)
            && stored.is_under(self.tier)
        {
            let mut bucket = stored.bucket();
            let result = change(&mut bucket, now);
            stored.set(bucket);
            return result;
        }
        let mut stored = self.load(shard);
        let mut bucket = stored.bucket();
        let result = change(&mut bucket, now);
        let changed = bucket != stored.bucket();
        stored.set(bucket);
        if let Err(stored) = self.save(shard, stored, changed) {
            self.buckets.overflow(shard, self.digest, stored);
        }
        result
    }

    #[inline(never)]
    fn load(self, shard: &mut Shard<StoredBucket>) -> StoredBucket {
        let Some(mut stored) = self.buckets.load(shard, self.digest) else {
            return StoredBucket::new(Bucket::default(), self.tier, self.tier);
        };
        stored.convert(self.tier, &self.buckets.context.read(), shard.now);
        stored
    }

    /// A key without a bucket gets one only if it `needs_one`. It is handed back if there is no room.
    #[inline(never)]
    fn save(
        self,
        shard: &mut Shard<StoredBucket>,
        stored: StoredBucket,
        needs_one: bool,
    ) -> Result<(), StoredBucket> {
        let now = shard.now;
        let Some(own) = shard.find(self.digest) else {
            return if needs_one {
                self.buckets.insert(shard, self.digest, stored)
            } else {
                Ok(())
            };
        };
        *own = stored;
        // A request that began before a reload must not leave the bucket under the old quota.
        own.follow_reloads(&self.buckets.context.read(), now);
        Ok(())
    }
}
