//! Buckets in this process.
//!
//! A limit's [`Table`] is many small hash tables, each behind its own lock. That keeps every pause
//! short: growing or sweeping touches a few thousand keys at most. Requests do the sweeping, so no
//! task or runtime is needed.

mod digest;
mod shard;
mod table;

pub(crate) use self::digest::{Digest, Digester};
use self::shard::Packed;
pub(crate) use self::table::{DEFAULT_MAX_KEYS, Table, require_max_keys};
use crate::algorithms::bucket::{Bucket, Correction, Demand};
use crate::algorithms::decision::Decision;
use crate::values::quota::{Quota, Ticks};
use crate::values::time::Moment;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
struct QuotaId(u16);

impl QuotaId {
    fn index(self) -> usize {
        self.0.into()
    }
}

/// A quota that one table knows by number, so that a bucket need not store it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
        self.update(now, |bucket, now| {
            bucket.correct(correction, now);
            bucket.full_at = bucket.full_at.min(now + self.tier.quota.most_backlog());
        });
    }

    /// Whether a charge now would stay out of the overflow buckets.
    #[cfg(feature = "redis")]
    pub(crate) fn has_own_bucket(self, now: Moment) -> bool {
        let Self { table, digest, .. } = self;

        table.has_room()
            || table.shard(digest).lock().find(digest).is_some()
            || (table.sweep_next(now) && table.has_room())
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
