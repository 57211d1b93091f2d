//! The count behind sliding windows, calendars, places in flight and bans.
//! `store/redis/limits/tallies.lua` mirrors this file.
//!
//! A *tally* lists the tokens that a key has spent, each with the time when it comes back. The
//! algorithms differ only in that time: a window's length from now, the end of the calendar's period,
//! or not until it is given back. Its ticks are whole tokens, and its times nanoseconds.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::ban;
use super::demand::{Correction, Demand, Reading, Timing};
use crate::values::decision::{Decision, Verdict};
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::refusal::Refusal;
use crate::values::time::nanos;

/// A window's count is kept in this many entries, so up to this count it is exact. Beyond it, charges
/// in a row share an entry and come back with the last of them. Only the oldest entry can then hold
/// tokens that should be back already, which is under 1/128 of the count.
const WINDOW_ENTRIES: u64 = 128;
/// Refunds and debts can make entries small and many. At this number, small neighbours are merged.
const MAX_ENTRIES: usize = 256;
/// Debt saturates here, beyond any count, and so that several periods' debts add up exactly in Lua.
const MAX_USED: u64 = 1 << 50;

/// When the tokens that are spent now come back.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Schedule<'a> {
    pub(crate) now: u64,
    pub(crate) expiry: u64,
    quota: &'a Quota,
    /// An entry takes further charges until it has this many tokens.
    entry_size: u64,
}

impl<'a> Schedule<'a> {
    /// `now` is wall time for a calendar, and otherwise on any clock.
    #[inline]
    pub(crate) fn at(quota: &'a Quota, now: u64) -> Self {
        let expiry = match quota.algorithm {
            Algorithm::SlidingWindow => now.saturating_add(quota.period),
            Algorithm::Calendar => quota.period_at(now).end,
            _ => u64::MAX,
        };
        Self { now, expiry, quota, entry_size: entry_size(quota) }
    }

    /// Tokens that expire after this were spent under a longer period. They do not count now, and are kept
    /// for when the key returns to that one. A clock that is set back by up to an eighth of the period hides
    /// nothing.
    fn horizon(&self) -> u64 {
        Self::at(self.quota, self.now.saturating_add(self.quota.period / 8)).expiry
    }
}

/// See [`Schedule::entry_size`].
#[inline]
pub(crate) fn entry_size(quota: &Quota) -> u64 {
    if quota.algorithm == Algorithm::SlidingWindow {
        quota.burst().div_ceil(WINDOW_ENTRIES)
    } else {
        0
    }
}

/// One key's whole state.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct Tally {
    /// Earliest first, and none empty.
    entries: SmallVec<[Entry; 1]>,
    /// The sum of their tokens.
    used: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Entry {
    expiry: u64,
    tokens: u64,
}

impl Tally {
    /// The tokens spent. Those that have expired are dropped by [`under`](Self::under).
    #[inline]
    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(crate) fn used_at(&self, now: u64) -> u64 {
        let expired = self.entries.iter().take_while(|entry| entry.expiry <= now);
        self.used - expired.map(|entry| entry.tokens).sum::<u64>()
    }

    /// When all tokens are back.
    #[inline]
    pub(crate) fn last_expiry(&self) -> u64 {
        self.entries.last().map_or(0, |entry| entry.expiry)
    }

    /// Calls `change` with the part of the tally that counts under `schedule`. Every change is made so.
    #[inline(always)]
    pub(crate) fn under<R>(
        &mut self,
        schedule: &Schedule<'_>,
        change: impl FnOnce(&mut Self) -> R,
    ) -> R {
        self.drop_expired(schedule.now);
        if self.last_expiry() <= schedule.expiry {
            change(self)
        } else {
            self.up_to_horizon(schedule, change)
        }
    }

    #[cold]
    #[inline(never)]
    fn up_to_horizon<R>(
        &mut self,
        schedule: &Schedule<'_>,
        change: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let later = self.split_off(schedule.horizon());
        let result = change(self);
        self.used += later.used;
        self.entries.extend(later.entries);
        result
    }

    #[inline]
    fn drop_expired(&mut self, now: u64) {
        if self.entries.first().is_some_and(|entry| entry.expiry <= now) {
            self.remove_oldest(self.used - self.used_at(now));
        }
    }

    fn split_off(&mut self, horizon: u64) -> Self {
        let used = self.used_at(horizon);
        let first = self.entries.partition_point(|entry| entry.expiry <= horizon);
        self.used -= used;
        Self { entries: self.entries.drain(first..).collect(), used }
    }

    /// Spends `tokens`, whether they fit or not.
    #[inline]
    pub(crate) fn take(&mut self, tokens: Ticks, schedule: &Schedule<'_>) {
        let tokens = tokens.min(MAX_USED.saturating_sub(self.used).into()) as u64;
        self.used += tokens;
        match self.entries.last_mut() {
            _ if tokens == 0 => {}
            Some(last) if last.expiry >= schedule.expiry || last.tokens < schedule.entry_size => {
                *last = Entry {
                    expiry: last.expiry.max(schedule.expiry),
                    tokens: last.tokens + tokens,
                };
            }
            _ => {
                self.entries.push(Entry { expiry: schedule.expiry, tokens });
                if self.entries.len() >= MAX_ENTRIES {
                    self.merge_small_entries();
                }
            }
        }
    }

    /// Afterwards any two neighbours hold over 1/64 of the tokens, so about half the entries are left.
    #[cold]
    fn merge_small_entries(&mut self) {
        let small = 2 * self.used.div_ceil(WINDOW_ENTRIES);
        self.entries.dedup_by(|later, earlier| {
            let merged = Entry { tokens: earlier.tokens + later.tokens, ..*later };
            (merged.tokens <= small).then(|| *earlier = merged).is_some()
        });
    }

    /// Gives back the tokens that would have come back first, which errs towards refusing.
    pub(crate) fn remove_oldest(&mut self, tokens: u64) {
        let (mut left, mut emptied) = (tokens.min(self.used), 0);
        self.used -= left;
        for entry in &mut self.entries {
            if entry.tokens > left {
                entry.tokens -= left;
                break;
            }
            (left, emptied) = (left - entry.tokens, emptied + 1);
        }
        self.entries.drain(..emptied);
    }

    /// Makes the tokens spent `used`.
    pub(crate) fn set_used(&mut self, used: Ticks, schedule: &Schedule<'_>) {
        match used.checked_sub(self.used.into()) {
            Some(more) => self.take(more, schedule),
            None => self.remove_oldest(self.used - used as u64),
        }
    }

    pub(crate) fn correct(&mut self, correction: Correction, schedule: &Schedule<'_>) {
        let tokens = |amount: Ticks| amount.min(MAX_USED.into()) as u64;
        match correction {
            Correction::Debit { amount } => self.take(amount, schedule),
            Correction::Refund { amount } => self.remove_oldest(tokens(amount)),
            Correction::Undo { amount, end } | Correction::Leave { amount, end } => {
                // The charge is in the first entry that does not expire before it.
                let at = self.entries.partition_point(|entry| Ticks::from(entry.expiry) < end);
                let Some(entry) = self.entries.get_mut(at).filter(|_| end > schedule.now.into())
                else {
                    return;
                };
                let returned = tokens(amount).min(entry.tokens);
                (entry.tokens, self.used) = (entry.tokens - returned, self.used - returned);
                if entry.tokens == 0 {
                    self.entries.remove(at);
                }
            }
            Correction::Ban(ban) if self.used < ban::WEIGHT => {
                let end = ban.end.unwrap_or(schedule.now.saturating_add(ban.length));
                let strikes = Entry { expiry: end.saturating_add(ban.memory), tokens: ban.strikes };
                self.entries =
                    [Entry { expiry: end, tokens: ban::WEIGHT }, strikes].into_iter().collect();
                self.used = ban::WEIGHT + ban.strikes;
                self.drop_expired(schedule.now);
            }
            Correction::Ban(_) => {}
        }
    }

    /// What a request that found `used` tokens, and tolerates `tolerance`, learns once its attempt is
    /// over.
    #[inline]
    pub(crate) fn reading(&self, used: u64, tolerance: Ticks, schedule: &Schedule<'_>) -> Reading {
        let (now, mut left) = (schedule.now, self.used);
        let enough = self.entries.iter().find(|entry| {
            left -= entry.tokens;
            Ticks::from(left) <= tolerance
        });
        let timing = Timing {
            next: enough.map_or(0, |entry| entry.expiry - now),
            reset: self.last_expiry().saturating_sub(now),
            lifetime: schedule.expiry.saturating_sub(now),
        };
        Reading { backlog: used.into(), now: now.into(), timing }
    }
}

/// The answer to `demand` from a tally whose reading is `found`.
#[inline(always)]
pub(super) fn decide(
    quota: &Quota,
    demand: Option<&Demand>,
    found: &Reading,
    taken: bool,
) -> Decision {
    let (verdict, added) = match demand {
        None => (Verdict::Never, 0),
        Some(demand) if demand.fits(found.backlog) => {
            (Verdict::Allowed, if taken { demand.amount } else { 0 })
        }
        Some(_) => (Verdict::Later, 0),
    };
    let used = found.backlog + added;
    let Timing { next, reset, .. } = match verdict {
        _ if used == 0 => Timing::default(),
        _ if !quota.is_concurrency() => found.timing,
        // Nobody knows when a place will be free.
        Verdict::Later => {
            Timing { next: nanos(Refusal::SOON), reset: nanos(Refusal::SOON), lifetime: 0 }
        }
        _ => Timing::default(),
    };
    Decision {
        verdict,
        limit: quota.burst(),
        remaining: quota.room.saturating_sub(used) as u64,
        wait: if verdict == Verdict::Later { next } else { 0 },
        next_token: next,
        reset,
    }
}

/// What changes a charge of `demand`, into one of `amount`. `found` is the tally before the charge.
pub(super) fn settle(demand: &Demand, found: &Reading, amount: Ticks) -> Option<Correction> {
    let difference = amount.abs_diff(demand.amount);
    match amount.cmp(&demand.amount) {
        Ordering::Equal => None,
        Ordering::Greater => Some(Correction::Debit { amount: difference }),
        Ordering::Less => {
            let end = found.now + Ticks::from(found.timing.lifetime);
            Some(Correction::Undo { amount: difference, end })
        }
    }
}

#[cfg(test)]
mod tests;
