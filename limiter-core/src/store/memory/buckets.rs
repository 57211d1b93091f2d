//! Token and leaky buckets in a table.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::digest::Digest;
use super::shard::{Shard, State};
use super::table::Table;
use crate::algorithms::bucket::{self, Bucket, Carried, Correction, Demand, Reading, carry_over};
use crate::metrics::Labels;
use crate::values::decision::Decision;
use crate::values::error::ConfigError;
use crate::values::quota::{Quota, Ticks};
use crate::values::time::Moment;

/// All buckets of one limit.
pub(crate) type Buckets = Table<StoredBucket>;

/// A quota that one table knows by number, so that a bucket need not store it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tier {
    pub(crate) quota: Quota,
    id: TierId,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
struct TierId(u16);

impl AsRef<Quota> for Tier {
    fn as_ref(&self) -> &Quota {
        &self.quota
    }
}

/// Every tier that a table has had, each with the one in force in its place, which may be itself.
#[derive(Debug)]
pub(crate) struct Tiers(Vec<(Tier, TierId)>);

impl Tiers {
    fn get(&self, id: TierId) -> &Tier {
        &self.0[usize::from(id.0)].0
    }

    fn in_force(&self, id: TierId) -> &Tier {
        self.get(self.0[usize::from(id.0)].1)
    }
}

/// A bucket in 16 bytes, which keeps a million keys under 55 bytes each.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct StoredBucket {
    low: u64,
    high: u32,
    /// The tier whose ticks `low` and `high` count.
    tier: TierId,
    /// See [`Carried::pace`].
    pace: TierId,
}

impl StoredBucket {
    #[inline]
    fn new(bucket: Bucket, tier: &Tier) -> Self {
        let mut stored = Self { tier: tier.id, pace: tier.id, ..Self::default() };
        stored.set(bucket);
        stored
    }

    /// Whether it can be used under `tier` without conversion.
    #[inline]
    fn is_under(&self, tier: &Tier) -> bool {
        (self.tier, self.pace) == (tier.id, tier.id)
    }

    #[inline]
    fn bucket(&self) -> Bucket {
        Bucket { full_at: Ticks::from(self.high) << 64 | Ticks::from(self.low) }
    }

    /// Times fit 96 bits: under 2^64 ns of at most 2^32 ticks.
    #[inline]
    fn set(&mut self, bucket: Bucket) {
        self.low = bucket.full_at as u64;
        self.high = (bucket.full_at >> 64) as u32;
    }

    #[inline]
    fn backlog(&self, tiers: &Tiers, now: Moment) -> Ticks {
        self.bucket().backlog(tiers.get(self.tier).quota.ticks_at(now))
    }

    /// The same spending under the tier `to`.
    fn converted(self, to: &Tier, tiers: &Tiers, now: Moment) -> Self {
        let backlog = self.backlog(tiers, now);
        if self.is_under(to) || (self.tier == to.id && backlog > to.quota.room) {
            return self;
        }
        let before = Carried { backlog, pace: tiers.get(self.pace) };
        let after = carry_over(before, tiers.get(self.tier), to);
        let bucket = Bucket { full_at: to.quota.ticks_at(now) + after.backlog };
        Self { pace: after.pace.id, ..Self::new(bucket, to) }
    }
}

impl State for StoredBucket {
    type Context = Tiers;

    fn is_idle(&self, tiers: &Tiers, now: Moment) -> bool {
        self.backlog(tiers, now) == 0
    }

    #[inline]
    fn spent(&self, tiers: &Tiers, now: Moment) -> f32 {
        bucket::spent(&tiers.get(self.tier).quota, self.backlog(tiers, now))
    }
}

impl Buckets {
    /// A table, as by [`Table::new`], and its first tier.
    pub(crate) fn with_tier(
        named: Option<(&Arc<str>, &Labels)>,
        max_keys: u64,
        quota: Quota,
    ) -> (Self, Tier) {
        let tier = Tier { quota, id: TierId(0) };
        (Self::new(named, max_keys, Tiers(vec![(tier, tier.id)])), tier)
    }

    /// Gives `quota` a number in this table, if it has none.
    pub(crate) fn tier(&self, quota: Quota) -> Result<Tier, ConfigError> {
        let tiers = &mut self.context.write().0;
        if let Some((known, _)) = tiers.iter().find(|(tier, _)| tier.quota == quota) {
            return Ok(*known);
        }
        let spent = |_| ConfigError::new("rate", "this limit has had 65,536 quotas; rename it");
        let tier = Tier { quota, id: TierId(tiers.len().try_into().map_err(spent)?) };
        tiers.push((tier, tier.id));
        Ok(tier)
    }

    /// The time until every bucket is full again.
    pub(crate) fn longest_backlog(&self, now: Moment) -> Duration {
        let mut longest = Duration::ZERO;
        self.for_each_shard(now, |shard| {
            let (tiers, now) = (self.context.read(), shard.now);
            let backlog = |state: &mut StoredBucket| {
                tiers.get(state.tier).quota.duration_of(state.backlog(&tiers, now))
            };
            longest = shard.states().map(backlog).fold(longest, Duration::max);
        });
        longest
    }

    /// Puts the tiers `in_force` in force. Every bucket under the first tier of a pair in `moves`
    /// goes to the second as of `now`: left until its next request, it would refill at the old rate.
    pub(crate) fn change_tiers(&self, in_force: &[Tier], moves: &[(Tier, Tier)], now: Moment) {
        for (tier, successor) in &mut self.context.write().0 {
            if in_force.contains(tier) {
                *successor = tier.id;
            } else if let Some((_, to)) = moves.iter().find(|(from, _)| from.id == *successor) {
                *successor = to.id;
            }
        }
        if moves.is_empty() {
            return;
        }
        self.for_each_shard(now, |shard| {
            let (tiers, now) = (self.context.read(), shard.now);
            shard.states().for_each(|state| {
                *state = state.converted(tiers.in_force(state.tier), &tiers, now);
            });
        });
    }
}

/// One key's bucket in one table.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BucketRef<'a> {
    pub(crate) buckets: &'a Buckets,
    pub(crate) tier: &'a Tier,
    pub(crate) digest: Digest,
}

impl BucketRef<'_> {
    /// Charges `demand` if it fits. `None` is a cost that can never fit, and so only reads.
    #[inline(always)]
    pub(crate) fn reserve(self, demand: Option<&Demand>, now: Moment) -> Reading {
        self.update(&mut self.buckets.lock(self.digest, now), |bucket, now| {
            let backlog = bucket.backlog(now);
            if let Some(demand) = demand.filter(|demand| demand.fits(backlog)) {
                bucket.take(demand.amount, now);
            }
            Reading { backlog, now }
        })
    }

    pub(crate) fn read(self, now: Moment) -> Reading {
        self.reserve(None, now)
    }

    pub(crate) fn correct(self, correction: Correction, now: Moment) {
        self.update(&mut self.buckets.lock(self.digest, now), |bucket, now| {
            bucket.correct(correction, now);
            bucket.full_at = bucket.full_at.min(now + self.tier.quota.max_backlog());
        });
    }

    /// Replaces the backlog by `change` of it, unless the key has no bucket of its own and cannot
    /// get one: the others in its overflow bucket must be neither forgiven nor charged.
    pub(crate) fn set_backlog(self, now: Moment, change: impl FnOnce(Ticks) -> Ticks) {
        let shard = &mut self.buckets.lock(self.digest, now);
        let now = self.tier.quota.ticks_at(shard.now);
        let before = self.load(shard).bucket().backlog(now);
        let backlog = change(before).min(self.tier.quota.max_backlog());
        let stored = StoredBucket::new(Bucket { full_at: now + backlog }, self.tier);
        self.save(shard, stored, backlog > 0);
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
        if !self.save(shard, stored, changed) {
            self.buckets.overflow(shard, self.digest, stored);
        }
        result
    }

    #[inline(never)]
    fn load(self, shard: &mut Shard<StoredBucket>) -> StoredBucket {
        match self.buckets.load(shard, self.digest) {
            Some(stored) => stored.converted(self.tier, &self.buckets.context.read(), shard.now),
            None => StoredBucket::new(Bucket::default(), self.tier),
        }
    }

    /// A key without a bucket gets one only if it `needs_one`. False if there is no room for it.
    #[inline(never)]
    fn save(self, shard: &mut Shard<StoredBucket>, stored: StoredBucket, needs_one: bool) -> bool {
        let now = shard.now;
        let Some(own) = shard.find(self.digest) else {
            return !needs_one || self.buckets.insert(shard, self.digest, stored);
        };
        // A request that began before a reload must not leave the bucket under the old quota.
        let tiers = self.buckets.context.read();
        *own = stored.converted(tiers.in_force(self.tier.id), &tiers, now);
        true
    }
}

/// One request's attempt to charge one bucket.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reservation<'a> {
    pub(crate) bucket: BucketRef<'a>,
    /// `None` if the cost can never fit.
    pub(crate) demand: Option<Demand>,
    /// The bucket before the attempt.
    pub(crate) found: Reading,
}

impl<'a> Reservation<'a> {
    #[inline]
    pub(crate) fn new(bucket: BucketRef<'a>, demand: Option<Demand>) -> Self {
        Self { bucket, demand, found: Reading::default() }
    }

    /// Whether its bucket has a queue, in which a refused request might wait instead.
    #[inline]
    pub(crate) fn may_pass_later(&self) -> bool {
        self.bucket.tier.quota.is_leaky()
    }

    /// `taken` is the result of [`reserve_all`].
    #[inline]
    pub(crate) fn decision(&self, taken: bool) -> Decision {
        bucket::decide(&self.bucket.tier.quota, self.demand.as_ref(), self.found.backlog, taken)
    }

    #[inline]
    pub(crate) fn fits(&self) -> bool {
        self.demand.is_some_and(|demand| demand.fits(self.found.backlog))
    }
}

/// Charges all of `reservations`, which are to different buckets, or none. Returns which.
#[inline(always)]
pub(crate) fn reserve_all(reservations: &mut [Reservation<'_>], now: Moment) -> bool {
    let [only] = reservations else { return reserve_several(reservations, now) };
    only.found = only.bucket.reserve(only.demand.as_ref(), now);
    only.fits()
}

/// Holds every lock until the verdict. They are taken in the order of their addresses, which rules
/// out deadlock.
fn reserve_several(reservations: &mut [Reservation<'_>], now: Moment) -> bool {
    let lock_of =
        |own: &Reservation<'_>| std::ptr::from_ref(own.bucket.buckets.shard(own.bucket.digest));
    let mut sorted: SmallVec<[_; 4]> = reservations.iter_mut().collect();
    sorted.sort_unstable_by_key(|own| lock_of(own));
    let mut locked = SmallVec::<[_; 4]>::new();
    let mut all_fit = true;
    for group in sorted.chunk_by_mut(|a, b| lock_of(a) == lock_of(b)) {
        let mut shard = group[0].bucket.buckets.lock(group[0].bucket.digest, now);
        for own in group.iter_mut() {
            let read = |bucket: &mut Bucket, now| Reading { backlog: bucket.backlog(now), now };
            own.found = own.bucket.update(&mut shard, read);
            all_fit &= own.fits();
        }
        locked.push((shard, group));
    }
    for (shard, group) in locked.iter_mut().filter(|_| all_fit) {
        for own in group.iter() {
            let amount = own.demand.map_or(0, |demand| demand.amount);
            own.bucket.update(shard, |bucket, now| bucket.take(amount, now));
        }
    }
    all_fit
}
