//! One thing that the script does to one key, and how that is written for it.

use std::time::Duration;

use redis::Value;

use crate::algorithms::demand::{Ban, Correction, Demand, Reading, Timing};
use crate::algorithms::tally;
use crate::store::redis::key::StoredKey;
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::time::nanos;

/// How long Redis keeps a place in flight that is not renewed.
pub(crate) const PLACE_LIFETIME: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    /// Reads the key as this demand would find it.
    Peek(Option<Demand>),
    Take(Demand),
    /// For a place in flight, a debit takes or renews it, and an undo frees it. Both can be repeated.
    Correct(Correction),
    Reset,
    /// Makes the backlog at least this.
    Raise(Ticks),
    /// Lets the steps beside it run only if this serial number is higher than any that its key has
    /// seen, so that they can be sent again safely.
    Receipt(u64),
}

/// An operation, and the quota that it works under.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Action {
    pub(crate) quota: Quota,
    pub(crate) op: Op,
    pub(crate) detail: Detail,
}

/// What an algorithm needs to know beside its quota.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    None,
    /// A bucket that is found under another quota has refilled at this one's rate since its last write.
    /// That is right for a redeployed limit, but not for a plan, which changes just now.
    Backdate,
    /// For a calendar: the start of the period that Redis's clock is thought to be in. Lua knows no time
    /// zones, so it is told of this period and its neighbours.
    Period(u64),
    Place(HolderId),
}

/// Tells a place in flight, or a lease, from the others of its key. It has 52 bits, which Lua holds exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct HolderId(pub(super) u64);

impl HolderId {
    pub(crate) const NONE: Self = Self(0);

    /// A random id. `replica` is a random number that no other process has.
    pub(crate) fn new(replica: u64) -> Self {
        Self((replica ^ fastrand::u64(..)) >> 12)
    }
}

/// One action on one key.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) key: StoredKey,
    pub(crate) action: Action,
}

/// The ticks in a microsecond, which is the script's unit.
fn per_micro(quota: &Quota) -> Ticks {
    Ticks::from(quota.per_nano) * 1_000
}

/// A bucket's quota as the scripts take it: ticks in a microsecond, and microseconds per token and per
/// whole bucket.
pub(super) fn bucket_numbers(quota: &Quota) -> [f64; 3] {
    let ticks = per_micro(quota) as f64;
    [ticks, quota.ticks_of(1) as f64 / ticks, quota.room as f64 / ticks]
}

/// A bucket whose backlog is `whole` microseconds and `part` ticks, at the microsecond `now`.
pub(super) fn bucket_reading(quota: &Quota, now: u64, [whole, part]: [u64; 2]) -> Reading {
    let ticks = per_micro(quota);
    Reading::of_bucket(Ticks::from(whole) * ticks + Ticks::from(part), Ticks::from(now) * ticks)
}

/// The numbers of a script's reply. Each is `None` unless it is one that Lua holds exactly.
pub(super) fn numbers(reply: &Value) -> Option<impl Iterator<Item = Option<u64>>> {
    const EXACT: std::ops::Range<f64> = 0.0..(1_u64 << 53) as f64;
    let Value::BulkString(bytes) = reply else { return None };
    let (doubles, []) = bytes.as_chunks() else { return None };
    Some(
        doubles
            .iter()
            .map(|double| f64::from_le_bytes(*double))
            .map(|n| EXACT.contains(&n).then_some(n as u64)),
    )
}

impl Action {
    fn is_on_tally(&self) -> bool {
        !self.quota.is_bucket() && !matches!(self.op, Op::Receipt(_))
    }

    /// Appends the `ACTION` struct of `start.lua`.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let (op, amount, bound) = match self.op {
            Op::Peek(demand) => (0, 0, demand.map_or(self.quota.room, |own| own.tolerance)),
            Op::Take(demand) => (1, demand.amount, demand.tolerance),
            Op::Correct(Correction::Undo { amount, end }) => (2, amount, end),
            Op::Correct(Correction::Leave { amount, end }) => (3, amount, end),
            Op::Reset => (4, 0, 0),
            Op::Correct(Correction::Debit { amount }) => (5, amount, 0),
            Op::Correct(Correction::Refund { amount }) => (6, amount, 0),
            Op::Raise(backlog) => (7, backlog, 0),
            Op::Receipt(serial) => (8, Ticks::from(serial) * per_micro(&self.quota), 0),
            Op::Correct(Correction::Ban(ban)) => (9, ban.strikes.into(), 0),
        };
        let (kind, numbers) = match self.is_on_tally() {
            true => self.for_tally(amount, bound),
            false => (u8::from(self.detail == Detail::Backdate), self.for_bucket(amount, bound)),
        };
        out.extend([op, kind]);
        out.extend(numbers.into_iter().flat_map(f64::to_le_bytes));
    }

    fn for_bucket(&self, amount: Ticks, bound: Ticks) -> [f64; 7] {
        let ticks = per_micro(&self.quota);
        let [per_micro, interval, room] = bucket_numbers(&self.quota);
        let [whole, part, bound, bound_part] =
            [amount / ticks, amount % ticks, bound / ticks, bound % ticks].map(|n| n as f64);
        [per_micro, interval, room, whole, part, bound, bound_part]
    }

    fn for_tally(&self, amount: Ticks, bound: Ticks) -> (u8, [f64; 7]) {
        let (quota, micros) = (&self.quota, |nanos: u64| nanos.div_ceil(1_000));
        let is_undo =
            matches!(self.op, Op::Correct(Correction::Undo { .. } | Correction::Leave { .. }));
        let bound = if is_undo { micros(bound as u64) } else { bound as u64 };
        let (kind, period, rest) = match (quota.algorithm, self.detail, self.op) {
            (_, Detail::Period(start), _) => {
                let own = quota.period_at(start);
                let (before, after) =
                    (quota.period_at(start.saturating_sub(1)), quota.period_at(own.end));
                (3, quota.period, [before.start, own.start, own.end, after.end].map(micros))
            }
            (Algorithm::Concurrency, ..) => (4, nanos(PLACE_LIFETIME), [0; 4]),
            (_, _, Op::Correct(Correction::Ban(Ban { length, end, memory, .. }))) => {
                (5, 0, [length, end.unwrap_or(0), memory, 0].map(micros))
            }
            (Algorithm::Ban, ..) => (5, 0, [0; 4]),
            _ => (2, quota.period, [tally::entry_size(quota), 0, 0, 0]),
        };
        let [a, b, c, d] = rest;
        (kind, [amount as u64, bound, micros(period), a, b, c, d].map(|n| n as f64))
    }

    /// Takes this action's part of a reply from `next`. `now` is the reply's time.
    pub(super) fn read(&self, now: u64, next: &mut impl FnMut() -> Option<u64>) -> Option<Reading> {
        if self.is_on_tally() {
            let backlog = next()?.into();
            // The expiry of a place says nothing about when it will be free.
            let mut nanos =
                || if self.quota.is_concurrency() { Some(0) } else { next()?.checked_mul(1_000) };
            let timing = Timing { next: nanos()?, reset: nanos()?, lifetime: nanos()? };
            return Some(Reading { backlog, now: Ticks::from(now) * 1_000, timing });
        }
        let [whole, part] = [next()?, next()?];
        // The reply to another call must never confirm a correction.
        let is_foreign = matches!(self.op, Op::Receipt(serial) if serial != whole);
        (!is_foreign).then(|| bucket_reading(&self.quota, now, [whole, part]))
    }
}
