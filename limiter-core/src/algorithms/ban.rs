//! Bans that grow.
//!
//! A key's bans are a [tally](super::tally) beside its limit's own state. It has a token for each
//! *strike*, which is a ban in the current series. While a ban lasts it also has [`WEIGHT`] tokens, and
//! no request fits. So a ban is checked, stored and shared as any limit is.

use std::time::Duration;

use super::demand::{Ban, Reading};
use crate::values::quota::Quota;
use crate::values::time::nanos;

/// More tokens than a ban's quota has.
pub(crate) const WEIGHT: u64 = Quota::BAN.burst() + 1;
/// By this many strikes any length has doubled to its cap.
const MAX_STRIKES: u64 = 64;

/// A limit's `ban`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct BanRule {
    pub(crate) first: Duration,
    /// The longest ban, and also how long after a ban the next one continues its series.
    pub(crate) max: Duration,
}

impl BanRule {
    /// The ban for a key that has been refused, and whose bans have the reading `found`. It starts at the time of
    /// that reading, so that the wait which the client is told is not too short.
    pub(crate) fn next(&self, found: &Reading) -> Ban {
        let earlier = strikes(found).min(MAX_STRIKES - 1);
        let length = nanos(self.first).saturating_mul(1 << earlier).min(nanos(self.max));
        let end = Some((found.now as u64).saturating_add(length));
        Ban { strikes: earlier + 1, length, end, memory: nanos(self.max) }
    }
}

fn strikes(found: &Reading) -> u64 {
    found.backlog as u64 % WEIGHT
}

/// How long the ban still lasts, if there is one.
pub(crate) fn time_left(found: &Reading) -> Option<u64> {
    (found.backlog >= WEIGHT.into()).then_some(found.timing.next)
}

/// What gives another store the ban and the strikes that were `found`, if there are any.
pub(crate) fn restated(found: &Reading) -> Option<Ban> {
    let length = time_left(found).unwrap_or(0);
    let memory = found.timing.reset.saturating_sub(length);
    Some(Ban { strikes: strikes(found), length, end: None, memory }).filter(|ban| ban.strikes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithms::demand::{Demand, Timing};

    fn found(tokens: u64) -> Reading {
        Reading {
            backlog: tokens.into(),
            now: 7,
            timing: Timing { next: 30, reset: 130, lifetime: 0 },
        }
    }

    #[test]
    fn each_ban_is_twice_as_long_up_to_the_cap() {
        let rule = BanRule { first: Duration::from_nanos(10), max: Duration::from_nanos(100) };
        for (earlier, strikes, length) in
            [(0, 1, 10), (1, 2, 20), (3, 4, 80), (4, 5, 100), (63, 64, 100), (64, 64, 100)]
        {
            let expected = Ban { strikes, length, end: Some(7 + length), memory: 100 };
            assert_eq!(rule.next(&found(earlier)), expected);
        }
    }

    #[test]
    fn a_key_is_banned_exactly_when_no_request_fits() {
        let free = Demand::new(&Quota::BAN, 0).unwrap();
        for (tokens, left) in
            [(0, None), (WEIGHT - 1, None), (WEIGHT, Some(30)), (WEIGHT + 2, Some(30))]
        {
            assert_eq!(
                (time_left(&found(tokens)), free.fits(tokens.into())),
                (left, left.is_none())
            );
        }
    }

    #[test]
    fn another_store_gets_what_is_left_of_the_ban_and_of_its_memory() {
        let ban = |length, memory| Some(Ban { strikes: 2, length, end: None, memory });
        assert_eq!(
            [0, 2, WEIGHT + 2].map(|tokens| restated(&found(tokens))),
            [None, ban(0, 130), ban(30, 100)]
        );
    }
}
