//! A limit's table, of whichever state its algorithm keeps, and one key in it.

use std::sync::Arc;
use std::time::Duration;

use spin::mutex::SpinMutexGuard;

use super::buckets::{BucketRef, Buckets, StoredBucket};
use super::digest::Digest;
use super::shard::Shard;
use super::table::Table;
use super::tallies::{StoredTally, Tallies, TallyRef, TallyTime};
use super::tier::{Tier, Tiers};
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::metrics::Labels;
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::time::{Clock, Moment};

/// The keys of one limit.
#[derive(Debug)]
pub(crate) enum LimitTable {
    Buckets(Buckets),
    Tallies(Tallies),
}

/// Evaluates `$use` with the [`Table`] of either variant.
macro_rules! with_table {
    ($own:expr, $table:ident => $use:expr) => {
        match $own {
            LimitTable::Buckets($table) => $use,
            LimitTable::Tallies(Tallies { table: $table, .. }) => $use,
        }
    };
}

impl LimitTable {
    /// A table for quotas with the algorithm of `quota`, and the tier of that one. `named` is the limit's
    /// name and the labels of its metrics.
    pub(crate) fn new(
        named: Option<(&Arc<str>, &Labels)>,
        max_keys: u64,
        quota: Quota,
        clock: &Clock,
    ) -> (Self, Tier) {
        let table = if quota.is_bucket() {
            Self::Buckets(Table::new(named, max_keys, Tiers::default()))
        } else {
            let is_calendar = quota.algorithm == Algorithm::Calendar;
            let time = if is_calendar { TallyTime::Wall(clock.clone()) } else { TallyTime::Steady };
            Self::Tallies(Tallies { table: Table::new(named, max_keys, time.clone()), time })
        };
        let tier = table.tier(quota);
        (table, tier)
    }

    /// The tier for a quota that many keys have.
    pub(crate) fn tier(&self, quota: Quota) -> Tier {
        match self {
            Self::Buckets(buckets) => buckets.context.write().number(quota),
            Self::Tallies(_) => Tier::unnumbered(quota),
        }
    }

    /// See [`Buckets::change_tiers`]. A tally counts tokens, which mean the same under every quota.
    pub(crate) fn change_tiers(&self, in_force: &[Tier], moves: &[(Tier, Tier)], now: Moment) {
        if let Self::Buckets(buckets) = self {
            buckets.change_tiers(in_force, moves, now);
        }
    }

    pub(crate) fn set_max_keys(&self, max_keys: u64) {
        with_table!(self, table => table.set_max_keys(max_keys));
    }

    pub(crate) fn keys(&self) -> usize {
        with_table!(self, table => table.keys())
    }

    /// The charges that went to an overflow state.
    pub(crate) fn overflowed(&self) -> u64 {
        with_table!(self, table => table.overflowed())
    }

    /// The time until every key has regained all that it spent.
    pub(crate) fn time_to_idle(&self, now: Moment) -> Duration {
        with_table!(self, table => table.time_to_idle(now))
    }
}

/// One key in one table.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyRef<'a> {
    pub(crate) table: &'a LimitTable,
    pub(crate) tier: &'a Tier,
    pub(crate) digest: Digest,
}

/// A locked shard, and its table.
pub(super) enum Locked<'a> {
    Buckets(&'a Buckets, SpinMutexGuard<'a, Shard<StoredBucket>>),
    Tallies(&'a Tallies, SpinMutexGuard<'a, Shard<StoredTally>>),
}

/// Evaluates `$use` with the key's [`BucketRef`] or [`TallyRef`], and the shard that is `$locked`.
macro_rules! with_key {
    ($key:expr, $locked:expr, |$own:ident, $shard:ident| $use:expr) => {{
        let KeyRef { tier, digest, .. } = $key;
        match $locked {
            Locked::Buckets(buckets, $shard) => {
                let $own = BucketRef { buckets, tier, digest };
                $use
            }
            Locked::Tallies(tallies, $shard) => {
                let $own = TallyRef { tallies, quota: &tier.quota, digest };
                $use
            }
        }
    }};
}

impl<'a> KeyRef<'a> {
    /// Charges `demand` if it fits. `None` is a cost that can never fit, and so only reads.
    #[inline(always)]
    pub(crate) fn reserve(self, demand: Option<&Demand>, now: Moment) -> Reading {
        self.attempt(&mut self.lock(now), demand, true)
    }

    /// What `demand` would find.
    pub(crate) fn read(self, demand: Option<&Demand>, now: Moment) -> Reading {
        self.attempt(&mut self.lock(now), demand, false)
    }

    pub(crate) fn correct(self, correction: Correction, now: Moment) {
        with_key!(self, &mut self.lock(now), |own, shard| own.correct(shard, correction));
    }

    /// Replaces the backlog by `change` of it, unless the key has no state of its own and cannot get
    /// one: the others in its overflow state must be neither forgiven nor charged.
    pub(crate) fn set_backlog(self, now: Moment, change: impl FnOnce(Ticks) -> Ticks) {
        with_key!(self, &mut self.lock(now), |own, shard| own.set_backlog(shard, change));
    }

    /// Forgives all that the key has spent.
    pub(crate) fn reset(self, now: Moment) {
        with_key!(self, &mut self.lock(now), |own, shard| own.reset(shard));
    }

    /// Reads the key, whose shard is `locked`, and charges `demand` if it fits and `takes`.
    #[inline(always)]
    pub(super) fn attempt(
        self,
        locked: &mut Locked<'_>,
        demand: Option<&Demand>,
        takes: bool,
    ) -> Reading {
        with_key!(self, locked, |own, shard| own.reserve(shard, demand, takes))
    }

    #[inline(always)]
    pub(super) fn lock(self, now: Moment) -> Locked<'a> {
        match self.table {
            LimitTable::Buckets(own) => Locked::Buckets(own, own.lock(self.digest, now)),
            LimitTable::Tallies(own) => Locked::Tallies(own, own.table.lock(self.digest, now)),
        }
    }

    /// The address of the key's lock.
    pub(super) fn lock_address(self) -> usize {
        with_table!(self.table, table => std::ptr::from_ref(table.shard(self.digest)).addr())
    }
}
