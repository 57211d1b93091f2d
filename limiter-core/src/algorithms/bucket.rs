//! The arithmetic of both buckets. `store/redis/limits/buckets.lua` mirrors this file.
//!
//! A bucket's *backlog* is the time until it is full again. A request adds its cost to the backlog,
//! and passes if the backlog that it finds is tolerable. A token bucket tolerates a burst's worth
//! and lets the request go at once; a leaky bucket tolerates a wait and makes it sit the backlog out.

use std::cmp::Ordering;

use super::demand::{Correction, Demand, Reading};
use crate::values::decision::{Decision, Verdict};
use crate::values::quota::{Quota, Ticks};

/// The answer to `demand` from a bucket found with `backlog`.
#[inline(always)]
pub(crate) fn decide(
    quota: &Quota,
    demand: Option<&Demand>,
    backlog: Ticks,
    taken: bool,
) -> Decision {
    let (verdict, wait, backlog) = match demand {
        None => (Verdict::Never, 0, backlog),
        Some(demand) if demand.fits(backlog) => {
            let added = if taken { demand.amount } else { 0 };
            (Verdict::Allowed, backlog.saturating_sub(demand.free), backlog + added)
        }
        Some(demand) => (Verdict::Later, backlog - demand.tolerance, backlog),
    };
    let remaining = quota.tokens_in(quota.room.saturating_sub(backlog));
    let with_one_more = quota.room.saturating_sub(quota.ticks_of(remaining + 1));
    Decision {
        verdict,
        limit: quota.burst(),
        remaining,
        wait: quota.nanos_in(wait),
        next_token: quota.nanos_in(backlog.saturating_sub(with_one_more)),
        reset: quota.nanos_in(backlog),
    }
}

/// The part of a bucket that is spent, where 1 is all of it. A leaky bucket with a request waiting
/// counts as all spent, because the turns that it has promised must not be given out again.
#[inline]
pub(crate) fn spent(quota: &Quota, backlog: Ticks) -> f32 {
    // Converting the two halves is several times as fast as converting 128 bits.
    let float = |ticks: Ticks| (ticks >> 64) as u64 as f32 * u64::MAX as f32 + ticks as u64 as f32;
    let has_waiter = quota.is_leaky() && backlog > quota.ticks_of(1);
    if has_waiter { 1.0 } else { float(backlog) / float(quota.room) }
}

/// What changes a charge of `demand`, into one of `amount`. `found` is the bucket before the charge.
pub(super) fn settle(
    quota: &Quota,
    demand: &Demand,
    found: &Reading,
    amount: Ticks,
) -> Option<Correction> {
    let difference = amount.abs_diff(demand.amount).min(quota.max_backlog());
    let end = found.now + found.backlog + demand.amount;
    Some(match amount.cmp(&demand.amount) {
        Ordering::Equal => return None,
        Ordering::Greater => Correction::Debit { amount: difference },
        Ordering::Less if quota.is_leaky() || found.backlog > demand.free => {
            Correction::Leave { amount: difference, end }
        }
        // If what has refilled meanwhile came back too, slow requests that end up free could bank
        // tokens.
        Ordering::Less if amount == 0 => Correction::Undo { amount: difference, end },
        Ordering::Less => Correction::Refund { amount: difference },
    })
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
            Correction::Leave { .. } | Correction::Ban(_) => 0,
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
    Carried { backlog: new.room.saturating_add(excess).min(new.max_backlog()), pace }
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
    use std::time::Duration;

    use super::*;

    fn per_minute(count: u64, burst: u64) -> Quota {
        Quota::token_bucket(count, Duration::from_secs(60)).unwrap().with_burst(burst).unwrap()
    }

    #[test]
    fn a_decision_gives_the_wait_what_is_left_and_when_more_comes() {
        use Verdict::{Allowed, Later, Never};
        let token = per_minute(60, 5);
        let leaky = Quota::leaky_bucket(1, Duration::from_secs(1), 4).unwrap();
        // In milliseconds: the backlog, and then the wait, the next token and the reset.
        for (quota, cost, backlog, taken, verdict, remaining, times) in [
            (token, 2, 0, false, Allowed, 5, [0, 0, 0]),
            (token, 2, 300, false, Allowed, 4, [0, 300, 300]),
            (token, 2, 300, true, Allowed, 2, [0, 300, 2_300]),
            (token, 2, 3_000, true, Allowed, 0, [0, 1_000, 5_000]),
            (token, 2, 3_001, false, Later, 1, [1, 1, 3_001]),
            (token, 2, 7_000, false, Later, 0, [4_000, 3_000, 7_000]),
            (token, 6, 300, false, Never, 4, [0, 300, 300]),
            (leaky, 1, 4_000, true, Allowed, 0, [4_000, 1_000, 5_000]),
            (leaky, 1, 4_001, false, Later, 0, [1, 1, 4_001]),
        ] {
            let ticks = quota.ticks_in(Duration::from_millis(backlog));
            let found = decide(&quota, Demand::new(&quota, cost).as_ref(), ticks, taken);
            let [wait, next_token, reset] = times.map(|millis| millis * 1_000_000);
            let expected = Decision { verdict, limit: 5, remaining, wait, next_token, reset };
            assert_eq!(found, expected, "{cost} tokens at {backlog} ms");
        }
    }

    #[test]
    fn the_part_spent_follows_the_backlog_until_a_leaky_bucket_has_a_waiter() {
        let token = per_minute(60, 4);
        let leaky = Quota::leaky_bucket(1, Duration::from_secs(1), 3).unwrap();
        let vast = Quota::token_bucket(7, Duration::from_secs(100 * 365 * 86_400)).unwrap();
        assert!(vast.room > u64::MAX.into());
        for (quota, backlog, percent) in [
            (token, 0, 0.0),
            (token, token.ticks_of(3), 75.0),
            (leaky, leaky.ticks_of(1), 25.0),
            (leaky, leaky.ticks_of(1) + 1, 100.0),
            (vast, vast.room / 2, 50.0),
        ] {
            assert_eq!((100.0 * spent(&quota, backlog)).round(), percent, "{backlog} of {quota:?}");
        }
    }

    #[test]
    fn a_lower_charge_is_refunded_unless_it_is_nothing_or_its_request_was_queued() {
        let token = per_minute(60, 5);
        let leaky = Quota::leaky_bucket(1, Duration::from_secs(1), 4).unwrap();
        let demand = Demand { amount: 10, free: 20, tolerance: 50 };
        for (quota, backlog, amount, expected) in [
            (token, 20, 10, None),
            (token, 20, 13, Some(Correction::Debit { amount: 3 })),
            (token, 20, Ticks::MAX, Some(Correction::Debit { amount: token.max_backlog() })),
            (token, 20, 4, Some(Correction::Refund { amount: 6 })),
            (token, 20, 0, Some(Correction::Undo { amount: 10, end: 130 })),
            (token, 21, 4, Some(Correction::Leave { amount: 6, end: 131 })),
            (leaky, 0, 0, Some(Correction::Leave { amount: 10, end: 110 })),
        ] {
            let found = settle(&quota, &demand, &Reading::of_bucket(backlog, 100), amount);
            assert_eq!(found, expected, "{amount} at a backlog of {backlog}");
        }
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

    #[test]
    fn a_token_bucket_tolerates_what_leaves_room_for_the_cost() {
        let quota = per_minute(60, 5);
        let (amount, free) = (quota.ticks_of(2), quota.ticks_of(3));
        let demand = Demand::new(&quota, 2).unwrap();
        assert_eq!(demand, Demand { amount, free, tolerance: free });
        assert!(demand.fits(free) && !demand.fits(free + 1));
        assert_eq!(Demand::new(&quota, 5).unwrap().tolerance, 0);
        assert_eq!(Demand::new(&quota, 6), None);
        assert_eq!(Demand::of_amount(&quota, quota.ticks_of(6)).tolerance, 0);
    }

    #[test]
    fn patience_widens_a_token_bucket_up_to_what_can_be_stored() {
        let quota = per_minute(60, 5);
        let demand = Demand::new(&quota, 2).unwrap();
        let patient = demand.waiting(&quota, Duration::from_secs(4));
        assert_eq!(patient, Demand { tolerance: quota.ticks_of(7), ..demand });
        let endless = demand.waiting(&quota, Duration::MAX);
        assert_eq!(endless.tolerance + endless.amount, quota.max_backlog());
    }

    #[test]
    fn a_leaky_bucket_tolerates_its_queue_or_the_patience_if_that_is_less() {
        let quota = Quota::leaky_bucket(1, Duration::from_secs(1), 5).unwrap();
        let demand = Demand::new(&quota, 2).unwrap();
        let (amount, tolerance) = (quota.ticks_of(2), quota.ticks_of(5));
        assert_eq!(demand, Demand { amount, free: 0, tolerance });
        assert_eq!(demand.waiting(&quota, Duration::from_secs(9)), demand);
        assert_eq!(demand.waiting(&quota, Duration::from_secs(3)).tolerance, quota.ticks_of(3));
    }

    #[test]
    fn idle_time_and_refunds_fill_a_bucket_no_further_than_full() {
        let mut bucket = Bucket { full_at: 30 };
        assert_eq!((bucket.backlog(10), bucket.backlog(100)), (20, 0));
        bucket.take(7, 100);
        bucket.correct(Correction::Debit { amount: 5 }, 101);
        assert_eq!(bucket.full_at, 112);
        bucket.correct(Correction::Refund { amount: 3 }, 102);
        assert_eq!(bucket.full_at, 109);
        bucket.correct(Correction::Refund { amount: 50 }, 102);
        assert_eq!(bucket.full_at, 102);
    }

    #[test]
    fn excess_keeps_the_fastest_pace_that_it_has_had() {
        let (slow, middle, fast) = (per_minute(6, 2), per_minute(60, 10), per_minute(600, 50));
        let moved = |backlog, pace, from, to| carry_over(Carried { backlog, pace }, from, to);
        let paced = |to: &Quota, pace, millis| Carried {
            backlog: to.room + to.ticks_in(Duration::from_millis(millis)),
            pace,
        };
        // Ten tokens spent in the bucket and ten beyond it.
        let in_debt = paced(&middle, &fast, 1_000).backlog;
        assert_eq!(moved(in_debt, &fast, &middle, &slow), paced(&slow, &fast, 1_800));
        // A debt that was paid off leaves no pace behind.
        assert_eq!(moved(middle.room, &fast, &middle, &slow), paced(&slow, &middle, 8_000));
        assert_eq!(moved(middle.ticks_of(2), &fast, &middle, &slow), paced(&slow, &slow, 0));
        assert_eq!(moved(slow.ticks_of(13), &slow, &slow, &middle), paced(&middle, &middle, 3_000));
    }

    #[test]
    fn scaling_rounds_up_and_saturates() {
        assert_eq!([9, 10, 11].map(|value| mul_div_up(value, 7, 3)), [21, 24, 26]);
        assert_eq!(mul_div_up(Ticks::MAX, 7, 3), Ticks::MAX);
    }
}
