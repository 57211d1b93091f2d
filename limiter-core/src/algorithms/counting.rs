//! Deciding and settling a charge, by whichever algorithm its quota has.

use super::demand::{Correction, Demand, Reading};
use super::{bucket, tally};
use crate::values::decision::Decision;
use crate::values::quota::{Quota, Ticks};

/// The answer to `demand` from a key whose reading is `found`. A `demand` of `None` is a cost that can never
/// fit. What remains includes the demand only if it was `taken`.
#[inline(always)]
pub(crate) fn decide(
    quota: &Quota,
    demand: Option<&Demand>,
    found: &Reading,
    taken: bool,
) -> Decision {
    match quota.is_bucket() {
        true => bucket::decide(quota, demand, found.backlog, taken),
        false => tally::decide(quota, demand, found, taken),
    }
}

/// What changes a charge of `demand`, into one of `amount`. `found` is the key before the charge. What is
/// less is given back, and what is more becomes a debt that later requests wait out.
#[inline]
pub(crate) fn settle(
    quota: &Quota,
    demand: &Demand,
    found: &Reading,
    amount: Ticks,
) -> Option<Correction> {
    match quota.is_bucket() {
        true => bucket::settle(quota, demand, found, amount),
        false => tally::settle(demand, found, amount),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::algorithms::demand::Timing;

    const FOUND: Reading =
        Reading { backlog: 8, now: 30, timing: Timing { next: 70, reset: 270, lifetime: 800 } };

    /// A bucket and a window, in both of which a tick is a token.
    fn quotas() -> [Quota; 2] {
        [Quota::token_bucket, Quota::sliding_window]
            .map(|new| new(10, Duration::from_nanos(10)).unwrap())
    }

    #[test]
    fn a_buckets_wait_follows_from_its_backlog_and_a_tallys_is_read() {
        let wait = |quota| decide(&quota, Demand::new(&quota, 5).as_ref(), &FOUND, false).wait;
        assert_eq!(quotas().map(wait), [3, 70]);
    }

    #[test]
    fn more_becomes_a_debt_and_less_is_given_back_as_the_algorithm_does() {
        let settled = |amount| {
            quotas().map(|quota| settle(&quota, &Demand::of_amount(&quota, 2), &FOUND, amount))
        };
        assert_eq!(settled(2), [None; 2]);
        assert_eq!(settled(7), [Some(Correction::Debit { amount: 5 }); 2]);
        let less = [Correction::Refund { amount: 1 }, Correction::Undo { amount: 1, end: 830 }];
        assert_eq!(settled(1), less.map(Some));
    }
}
