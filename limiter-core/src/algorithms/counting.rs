//! Deciding and settling a charge, by whichever algorithm its quota has.

use super::demand::{Correction, Demand, Reading};
use super::{bucket, tally};
use crate::values::decision::Decision;
use crate::values::quota::{Quota, Ticks};

/// The answer to `demand` from a key that was `found` so. A `demand` of `None` is a cost that can never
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

/// What changes a charge of `demand`, made to a key that was `found` so, into one of `amount`. What is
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
