//! Sliding windows, calendar quotas, places in flight and bans in a table.

use std::time::Duration;

use super::digest::Digest;
use super::shard::{Shard, State};
use super::table::Table;
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::algorithms::tally::{Schedule, Tally};
use crate::values::quota::{Quota, Ticks};
use crate::values::time::{Clock, Moment};

/// All tallies of one limit.
#[derive(Debug)]
pub(crate) struct Tallies {
    pub(super) table: Table<StoredTally>,
    /// A copy of the table's context, which can be read without its lock.
    pub(super) time: TallyTime,
}

/// The time that a table's tallies are kept in.
#[derive(Debug, Clone)]
pub(crate) enum TallyTime {
    Steady,
    /// A calendar's period must end at midnight, however the clocks drift until then.
    Wall(Clock),
}

impl TallyTime {
    #[inline]
    fn at(&self, now: Moment) -> u64 {
        match self {
            Self::Steady => now.0,
            Self::Wall(clock) => clock.wall_at(now),
        }
    }
}

#[derive(Debug, Default, Clone)]
pub(crate) struct StoredTally {
    tally: Tally,
    /// The count of the quota that it was last used under. It is zero for places in flight, so that a
    /// key which holds any is never evicted.
    allowance: u64,
}

impl State for StoredTally {
    type Context = TallyTime;

    fn is_idle(&self, time: &TallyTime, now: Moment) -> bool {
        self.tally.last_expiry() <= time.at(now)
    }

    fn spent(&self, time: &TallyTime, now: Moment) -> f32 {
        self.tally.used_at(time.at(now)) as f32 / self.allowance.max(1) as f32
    }

    fn time_to_idle(&self, time: &TallyTime, now: Moment) -> Duration {
        Duration::from_nanos(self.tally.last_expiry().saturating_sub(time.at(now)))
    }
}

/// One key's tally in one table. Each method takes the key's shard, which the caller has locked.
#[derive(Debug, Clone, Copy)]
pub(super) struct TallyRef<'a> {
    pub(super) tallies: &'a Tallies,
    pub(super) quota: &'a Quota,
    pub(super) digest: Digest,
}

impl TallyRef<'_> {
    /// Charges `demand` if it fits, and `takes`.
    #[inline(always)]
    pub(super) fn reserve(
        self,
        shard: &mut Shard<StoredTally>,
        demand: Option<&Demand>,
        takes: bool,
    ) -> Reading {
        self.update(shard, true, |tally, schedule| {
            let used = tally.used();
            if let Some(demand) = demand.filter(|demand| takes && demand.fits(used.into())) {
                tally.take(demand.amount, schedule);
            }
            tally.reading(used, demand.map_or(self.quota.room, |own| own.tolerance), schedule)
        })
    }

    pub(super) fn correct(self, shard: &mut Shard<StoredTally>, correction: Correction) {
        self.update(shard, true, |tally, schedule| tally.correct(correction, schedule));
    }

    pub(super) fn set_backlog(
        self,
        shard: &mut Shard<StoredTally>,
        change: impl FnOnce(Ticks) -> Ticks,
    ) {
        self.update(shard, false, |tally, schedule| {
            tally.set_used(change(tally.used().into()), schedule)
        });
    }

    pub(super) fn reset(self, shard: &mut Shard<StoredTally>) {
        match shard.find(self.digest) {
            Some(stored) => stored.tally = Tally::default(),
            None => self.set_backlog(shard, |_| 0),
        }
    }

    /// Calls `change` with the tally as of the shard's time. If the key has none of its own and cannot
    /// get one, the change is kept only if it `may_overflow`.
    #[inline(always)]
    fn update<R>(
        self,
        shard: &mut Shard<StoredTally>,
        may_overflow: bool,
        change: impl FnOnce(&mut Tally, &Schedule<'_>) -> R,
    ) -> R {
        let Tallies { table, time } = self.tallies;
        let schedule = Schedule::at(self.quota, time.at(shard.now));
        let allowance = if self.quota.is_concurrency() { 0 } else { self.quota.burst() };
        table.sweep(shard);
        if let Some(stored) = shard.find(self.digest) {
            stored.allowance = allowance;
            return stored.tally.under(&schedule, |tally| change(tally, &schedule));
        }
        let mut tally = shard.overflow(self.digest).unwrap_or_default().tally;
        let before = tally.used_at(schedule.now);
        let result = tally.under(&schedule, |tally| change(tally, &schedule));
        if tally.used() != before {
            self.save_new(shard, StoredTally { tally, allowance }, before > 0, may_overflow);
        }
        result
    }

    #[inline(never)]
    fn save_new(
        self,
        shard: &mut Shard<StoredTally>,
        stored: StoredTally,
        was_shared: bool,
        may_overflow: bool,
    ) {
        let table = &self.tallies.table;
        // Places never expire, so a copy of other keys' places would stay for ever.
        let stays = was_shared && self.quota.is_concurrency();
        if let Err(stored) =
            if stays { Err(stored) } else { table.insert(shard, self.digest, stored) }
            && may_overflow
        {
            table.overflow(shard, self.digest, stored);
        }
    }
}
