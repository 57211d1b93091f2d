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
    /// The ban for a key that has been refused, and whose bans were `found` so. It starts at the time of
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
