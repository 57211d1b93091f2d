//! The arithmetic of both buckets. `stores/redis/buckets.lua` mirrors this file.
//!
//! A bucket's *backlog* is the time until it is full again. A request adds its cost to the backlog,
//! and passes if the backlog that it finds is tolerable. A token bucket tolerates a burst's worth
//! and lets the request go at once; a leaky bucket tolerates a wait and makes it sit the backlog out.

use std::time::Duration;

use crate::values::quota::{Quota, Ticks};

/// What one request asks of one bucket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Demand {
    /// Added to the backlog.
    pub(crate) amount: Ticks,
    /// The largest backlog that costs no wait.
    pub(crate) free: Ticks,
    /// The largest backlog that is not a refusal.
    pub(crate) tolerance: Ticks,
}

impl Demand {
    /// `None` if `cost` can never fit.
    #[inline]
    pub(crate) fn new(quota: &Quota, cost: u64) -> Option<Self> {
        (cost <= quota.burst()).then(|| Self::of_amount(quota, quota.ticks_of(cost)))
    }

    /// An `amount` larger than the bucket passes when the bucket is full.
    #[inline]
    pub(crate) fn of_amount(quota: &Quota, amount: Ticks) -> Self {
        if quota.leaky {
            Self { amount, free: 0, tolerance: quota.room - quota.ticks_of(1) }
        } else {
            let free = quota.room.saturating_sub(amount);
            Self { amount, free, tolerance: free }
        }
    }

    /// The demand of a caller who waits for `patience` at most.
    #[inline]
    pub(crate) fn waiting(self, quota: &Quota, patience: Duration) -> Self {
        let storable = quota.most_backlog() - self.amount;
        let patient = (self.free + quota.ticks_in(patience)).min(storable);
        let tolerance = if quota.leaky { patient.min(self.tolerance) } else { patient };
        Self { tolerance: tolerance.max(self.free), ..self }
    }

    #[inline]
    pub(crate) fn fits(&self, backlog: Ticks) -> bool {
        backlog <= self.tolerance
    }
}

/// A change to a bucket after a request was charged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Correction {
    /// Withdraws a charge that left the bucket full at `end`, less what has refilled since.
    Undo { amount: Ticks, end: Ticks },
    /// Withdraws a place in the queue, but only the last one: others have been told when to leave,
    /// so a place in the middle would be handed out at the wrong time.
    Leave { amount: Ticks, end: Ticks },
    /// Adds to the backlog whether it fits or not.
    Debit { amount: Ticks },
    /// Takes from the backlog.
    Refund { amount: Ticks },
}

/// One key's whole state.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub(crate) full_at: Ticks,
}

impl Bucket {
    #[inline]
    pub(crate) fn backlog(&self, now: Ticks) -> Ticks {
        self.full_at.saturating_sub(now)
    }

    #[inline]
    pub(crate) fn take(&mut self, amount: Ticks, now: Ticks) {
        self.full_at = self.full_at.max(now) + amount;
    }

    pub(crate) fn correct(&mut self, correction: Correction, now: Ticks) {
        let returned = match correction {
            Correction::Undo { amount, end } => amount.min(end.saturating_sub(now)),
            Correction::Leave { amount, end } if end == self.full_at => amount,
            Correction::Leave { .. } => 0,
            Correction::Refund { amount } => amount,
            Correction::Debit { amount } => return self.take(amount, now),
        };
        self.full_at -= returned.min(self.backlog(now));
    }
}

/// A backlog restated for another quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Carried<'q, Q> {
    pub(crate) backlog: Ticks,
    /// The quota at whose rate the part beyond the bucket's room drains.
    pub(crate) pace: &'q Q,
}

/// Keeps the tokens spent when a key moves `from` one quota `to` another.
///
/// What exceeds the smaller bucket drains at the fastest rate that it has had. Remembering that
/// `pace` is what lets a move back find the whole debt again. Rounding never creates a token.
pub(crate) fn carry_over<'q, Q: AsRef<Quota>>(
    Carried { backlog, pace }: Carried<'q, Q>,
    from: &'q Q,
    to: &'q Q,
) -> Carried<'q, Q> {
    let (old, new) = (from.as_ref(), to.as_ref());
    let same_tokens = |ticks, a: &Quota, b: &Quota| mul_div_up(ticks, b.interval, a.interval);
    let same_time =
        |ticks, a: &Quota, b: &Quota| mul_div_up(ticks, b.per_nano.into(), a.per_nano.into());

    let beyond = backlog.saturating_sub(old.room);
    let debt = same_tokens(same_time(beyond, old, pace.as_ref()), pace.as_ref(), new);
    let spent = same_tokens(backlog - beyond, old, new).saturating_add(debt);
    if spent <= new.room {
        return Carried { backlog: spent, pace: to };
    }
    let before = if beyond > 0 { pace } else { from };
    let pace = if before.as_ref().refills_faster_than(new) { before } else { to };
    let excess = same_time(same_tokens(spent - new.room, new, pace.as_ref()), pace.as_ref(), new);
    Carried { backlog: new.room.saturating_add(excess).min(new.most_backlog()), pace }
}

impl AsRef<Quota> for Quota {
    fn as_ref(&self) -> &Quota {
        self
    }
}

fn mul_div_up(value: Ticks, times: u64, over: u64) -> Ticks {
    let (times, over) = (Ticks::from(times), Ticks::from(over));
    (value / over).saturating_mul(times).saturating_add((value % over * times).div_ceil(over))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn per_minute(count: u64, burst: u64) -> Quota {
        Quota::token_bucket(count, Duration::from_secs(60)).unwrap().with_burst(burst).unwrap()
    }

    #[test]
    fn a_larger_quota_keeps_what_was_spent() {
        let (free, pro) = (per_minute(7, 7), per_minute(1_000, 200));
        let carried = carry_over(Carried { backlog: free.ticks_of(5), pace: &free }, &free, &pro);
        assert_eq!(carried.backlog, pro.ticks_of(5));
    }

    #[test]
    fn excess_drains_at_the_old_rate_and_survives_a_move_back() {
        let (free, pro) = (per_minute(60, 60), per_minute(1_000, 200));
        let down = carry_over(Carried { backlog: pro.ticks_of(200), pace: &pro }, &pro, &free);
        assert_eq!(free.duration_of(down.backlog - free.room), Duration::from_millis(140 * 60));
        assert_eq!(carry_over(down, &free, &pro).backlog, pro.ticks_of(200));
    }

    #[test]
    fn only_the_last_in_the_queue_frees_its_place() {
        let mut bucket = Bucket { full_at: 30 };
        bucket.correct(Correction::Leave { amount: 10, end: 20 }, 0);
        assert_eq!(bucket.full_at, 30);
        bucket.correct(Correction::Leave { amount: 10, end: 30 }, 0);
        assert_eq!(bucket.full_at, 20);
    }

    #[test]
    fn an_undone_charge_returns_only_what_has_not_refilled() {
        let mut bucket = Bucket { full_at: 30 };
        bucket.correct(Correction::Undo { amount: 10, end: 10 }, 6);
        assert_eq!(bucket.full_at, 26);
    }
}
