//! The corrections that Redis has yet to confirm. Nothing here does I/O or reads a clock.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::time::Duration;

use crate::algorithms::demand::Ban;
use crate::algorithms::demand::Correction::{self, Debit, Leave, Refund, Undo};
use crate::limit::holds::Hold;
use crate::store::memory::Digest;
use crate::store::redis::{Action, Op, Slot, StoredKey};
use crate::values::quota::Ticks;
use crate::values::time::Moment;

pub(super) const MAX_ENTRIES: usize = 65_536;
/// The most entries that one search looks at, and the most receipts in one cluster slot.
const MAX_IN_FLIGHT: usize = 1_024;
/// The runtime that sent a correction may have stalled or ended, so it is sent again after this.
const RESEND_AFTER: Duration = Duration::from_secs(1);

/// A tally's debts are merged only if they expire within this part of its period of each other.
pub(super) const MERGED_SPAN: u64 = 16;

/// Sorts a key's entries next to each other, in the order added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryId {
    digest: u64,
    serial: u64,
}

impl EntryId {
    pub(super) fn digest(self) -> Digest {
        Digest(self.digest)
    }
}

/// One correction to one key.
#[derive(Debug)]
pub(super) struct LedgerEntry {
    /// The key without its stem, which a reload can change.
    key: StoredKey,
    action: Action,
    /// The size of the fleet. This replica may count on only its share of the refill.
    weight: Ticks,
    /// When that refill will have made up for the correction, in the quota's ticks. For a tally, it is
    /// when the tokens would have come back anyway, in nanoseconds.
    expires: Ticks,
    hold: Option<Hold>,
    /// Set once it has been sent. It may then have been applied, so nothing is merged into it.
    receipt: Option<Receipt>,
    in_flight: Option<(Sender, Moment)>,
}

/// What lets Redis apply a correction once, however often it is sent. A `number` names a key in
/// Redis, and goes to another correction, with a higher `serial`, only when this one is done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Receipt {
    pub(super) slot: Slot,
    pub(super) number: usize,
    pub(super) serial: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    /// A request, whose own call must follow the correction on the same connection.
    Request,
    Background,
    /// The limit's drop. It sends even what is in flight, as the runtime that sent that may be ending.
    Exit,
}

/// An entry as it is to be sent now.
#[derive(Debug)]
pub(super) struct Delivery {
    pub(super) id: EntryId,
    pub(super) key: StoredKey,
    pub(super) action: Action,
    pub(super) receipt: Receipt,
}

#[derive(Debug, Default)]
pub(super) struct Due {
    pub(super) deliveries: Vec<Delivery>,
    /// Whether an entry has to wait, for its server or for a receipt.
    pub(super) is_delayed: bool,
}

impl LedgerEntry {
    /// A correction, made `now`, to a bucket whose `backlog` was at most this much before it.
    pub(super) fn new(
        key: StoredKey,
        action: Action,
        backlog: Ticks,
        weight: u64,
        now: Moment,
    ) -> Self {
        let weight = Ticks::from(weight.max(1));
        let added = if let Op::Correct(Debit { amount }) = action.op { amount * weight } else { 0 };
        let expires = action.quota.ticks_at(now) + backlog + added;
        Self { key, action, weight, expires, hold: None, receipt: None, in_flight: None }
    }

    /// A correction to a tally, which is of no use from `expires` on.
    pub(super) fn until(key: StoredKey, action: Action, expires: Moment) -> Self {
        Self {
            key,
            action,
            weight: 1,
            expires: expires.0.into(),
            hold: None,
            receipt: None,
            in_flight: None,
        }
    }

    /// Whether the correction makes the key's cached reading wrong. Places in flight have none.
    pub(super) fn outdates_readings(&self) -> bool {
        !self.action.quota.is_concurrency()
    }

    /// Keeps `hold` until Redis has confirmed the correction or is unreachable.
    pub(super) fn holding(self, hold: Option<Hold>) -> Self {
        Self { hold, ..self }
    }

    /// What is left of the correction; `None` once it has expired. A bucket in Redis stops refilling
    /// when it is full, so a late debt would be too large by the refill that it missed.
    fn op(&self, now: Moment) -> Option<Op> {
        let left = self.expires.saturating_sub(self.action.quota.ticks_at(now));
        (left > 0).then(|| match self.action.op {
            Op::Correct(Correction::Ban(ban)) => {
                let memory = ban.memory.min(left as u64);
                Op::Correct(Correction::Ban(Ban { length: left as u64 - memory, memory, ..ban }))
            }
            op if !self.action.quota.is_bucket() => op,
            Op::Correct(Debit { amount }) => {
                Op::Correct(Debit { amount: amount.min(left / self.weight) })
            }
            Op::Raise(_) => Op::Raise(left),
            op => op,
        })
    }

    /// The tokens that are left of the correction, rounded up. A ban counts as the largest of all.
    fn tokens(&self, now: Moment) -> u64 {
        match self.op(now) {
            Some(
                Op::Correct(
                    Debit { amount }
                    | Refund { amount }
                    | Undo { amount, .. }
                    | Leave { amount, .. },
                )
                | Op::Raise(amount),
            ) => self.action.quota.tokens_in(amount + self.action.quota.ticks_of(1) - 1),
            Some(Op::Correct(Correction::Ban(_))) => u64::MAX,
            _ => 0,
        }
    }

    /// Takes as much of `new` as it can into this debt. Returns whether that was all of it.
    fn absorb(&mut self, new: &mut Self, now: Moment) -> bool {
        let Op::Correct(Debit { amount: debt }) = &mut self.action.op else { return false };
        let quota = &self.action.quota;
        let is_near = quota.is_bucket()
            || self.expires.abs_diff(new.expires) <= (quota.period / MERGED_SPAN).into();
        if self.receipt.is_some() || *quota != new.action.quota || !is_near {
            return false;
        }
        // Only a bucket's debt takes longer to pay for being larger.
        let weight = if quota.is_bucket() { self.weight } else { 0 };
        match &mut new.action.op {
            Op::Correct(Debit { amount }) if !quota.is_bucket() => {
                *debt += *amount;
                true
            }
            Op::Correct(Debit { amount }) => {
                let from = self.expires.max(self.action.quota.ticks_at(now));
                self.expires = new.expires.max(from + *amount * new.weight);
                (*debt, self.weight) = (*debt + *amount, new.weight);
                true
            }
            Op::Correct(Refund { amount }) => {
                let cancelled = (*amount).min(*debt);
                (*debt, *amount) = (*debt - cancelled, *amount - cancelled);
                let rest = self.expires.saturating_sub(cancelled * weight);
                self.expires = if *debt == 0 { 0 } else { rest };
                *amount == 0
            }
            _ => false,
        }
    }

    fn is_due(&self, sender: Sender, now: Moment) -> bool {
        match (self.in_flight, sender) {
            (None, _) | (_, Sender::Exit) | (Some((Sender::Background, _)), Sender::Request) => {
                true
            }
            // A request that overtook this on another connection would find a full bucket.
            (_, Sender::Request) if matches!(self.action.op, Op::Raise(_)) => true,
            (Some((_, sent)), _) => now >= sent + RESEND_AFTER,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    entries: BTreeMap<EntryId, LedgerEntry>,
    receipts: Receipts,
    serial: u64,
    /// Where the last search of all keys stopped.
    cursor: Option<EntryId>,
}

impl Ledger {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds `entry`, and returns how many entries were dropped to stay within the bound.
    pub(super) fn add(&mut self, digest: Digest, mut entry: LedgerEntry, now: Moment) -> usize {
        // An outage adds to one debt per key, which is among the key's latest entries.
        let mut latest = self.entries.range_mut(ids_of(digest)).rev().take(8);
        if entry.hold.is_none() && latest.any(|(_, debt)| debt.absorb(&mut entry, now)) {
            return 0;
        }
        // A place in a queue that Redis knows of may no longer be the last, so it stays taken.
        if entry.action.quota.is_leaky() && matches!(entry.action.op, Op::Correct(Refund { .. })) {
            return 0;
        }
        self.serial += 1;
        self.entries.insert(EntryId { digest: digest.0, serial: self.serial }, entry);
        if self.len() > MAX_ENTRIES { self.drop_smallest(now) } else { 0 }
    }

    /// Drops an eighth of the entries, so that the search for them is seldom made.
    fn drop_smallest(&mut self, now: Moment) -> usize {
        let mut sizes = Vec::from_iter(self.entries.iter().map(|(id, e)| (e.tokens(now), *id)));
        let (smallest, ..) = sizes.select_nth_unstable(MAX_ENTRIES / 8);
        smallest.iter().for_each(|(_, id)| drop(self.remove(*id)));
        smallest.iter().filter(|(tokens, _)| *tokens > 0).count()
    }

    /// The entries that `sender` is to send now, of one key or else of the next few. `slot_of` gives
    /// `None` for a key whose server is unreachable.
    pub(super) fn due(
        &mut self,
        only: Option<Digest>,
        sender: Sender,
        now: Moment,
        slot_of: impl Fn(&StoredKey) -> Option<Slot>,
    ) -> Due {
        let ids = match only {
            Some(digest) => ids_of(digest),
            None => (self.cursor.take().map_or(Unbounded, Excluded), Unbounded),
        };
        let (mut due, mut expired) = (Due::default(), Vec::new());
        for (count, (&id, entry)) in (1..=MAX_IN_FLIGHT).zip(self.entries.range_mut(ids)) {
            if only.is_none() && count == MAX_IN_FLIGHT {
                self.cursor = Some(id);
            }
            if !entry.is_due(sender, now) {
                continue;
            }
            let Some(op) = entry.op(now) else {
                expired.push(id);
                continue;
            };
            let Some(slot) = slot_of(&entry.key) else {
                // New attempts now go to the share, which shows the correction.
                (entry.hold, due.is_delayed) = (None, true);
                continue;
            };
            // A key's slot changes only with a reload that names another deployment.
            self.receipts.release(entry.receipt.take_if(|receipt| receipt.slot != slot));
            entry.receipt = entry.receipt.or_else(|| self.receipts.issue(slot));
            let Some(receipt) = entry.receipt else {
                due.is_delayed = true;
                continue;
            };
            entry.in_flight = Some((sender, now));
            let (key, action) = (entry.key.clone(), Action { op, ..entry.action });
            due.deliveries.push(Delivery { id, key, action, receipt });
        }
        expired.into_iter().for_each(|id| drop(self.remove(id)));
        due
    }

    /// Whether the last search of all keys stopped before their end.
    pub(super) fn is_mid_search(&self) -> bool {
        self.cursor.is_some()
    }

    /// Makes an entry due again.
    pub(super) fn failed(&mut self, id: EntryId) {
        self.entries.entry(id).and_modify(|entry| entry.in_flight = None);
    }

    pub(super) fn remove(&mut self, id: EntryId) -> Option<LedgerEntry> {
        self.entries.remove(&id).inspect(|entry| self.receipts.release(entry.receipt))
    }

    pub(super) fn remove_key(&mut self, digest: Digest) {
        while let Some((&id, _)) = self.entries.range(ids_of(digest)).next() {
            self.remove(id);
        }
    }

    /// Drops all entries, and returns how many had not expired.
    pub(super) fn clear(&mut self, now: Moment) -> usize {
        let entries = std::mem::take(&mut self.entries).into_values();
        entries.filter(|entry| entry.op(now).is_some()).count()
    }
}

fn ids_of(digest: Digest) -> (Bound<EntryId>, Bound<EntryId>) {
    let bound = |serial| Included(EntryId { digest: digest.0, serial });
    (bound(0), bound(u64::MAX))
}

/// Hands out receipts. The lowest free number is always taken, so Redis holds no more of them than were ever
/// in flight at once.
#[derive(Debug, Default)]
struct Receipts {
    /// By number, whether it is in use.
    in_use: HashMap<Slot, Vec<bool>>,
    serial: u64,
}

impl Receipts {
    fn issue(&mut self, slot: Slot) -> Option<Receipt> {
        let in_use = self.in_use.entry(slot).or_default();
        let number = in_use.iter().position(|used| !used).unwrap_or(in_use.len());
        (number < MAX_IN_FLIGHT).then(|| {
            in_use.resize(in_use.len().max(number + 1), false);
            (in_use[number], self.serial) = (true, self.serial + 1);
            Receipt { slot, number, serial: self.serial }
        })
    }

    fn release(&mut self, receipt: Option<Receipt>) {
        if let Some(Receipt { slot, number, .. }) = receipt
            && let Some(in_use) = self.in_use.get_mut(&slot)
        {
            in_use[number] = false;
            if !in_use.contains(&true) {
                self.in_use.remove(&slot);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::redis::{Detail, EncodedKey};
    use crate::values::quota::Quota;

    const START: Moment = Moment(0);

    fn quota() -> Quota {
        Quota::token_bucket(1, Duration::from_secs(1)).unwrap().with_burst(100).unwrap()
    }

    fn debit(tokens: u64) -> Correction {
        Debit { amount: quota().ticks_of(tokens) }
    }

    fn refund(tokens: u64) -> Correction {
        Refund { amount: quota().ticks_of(tokens) }
    }

    /// Adds a correction to a share of a fleet of four, of which 8 tokens were spent.
    fn add(ledger: &mut Ledger, key: u64, correction: Correction) -> usize {
        let action =
            Action { quota: quota(), op: Op::Correct(correction), detail: Detail::Backdate };
        let stored = StoredKey::without_stem(&EncodedKey::default());
        ledger.add(
            Digest(key),
            LedgerEntry::new(stored, action, quota().ticks_of(8), 4, START),
            START,
        )
    }

    fn send(ledger: &mut Ledger, key: u64, sender: Sender, seconds: u64) -> Vec<Delivery> {
        let now = START + Duration::from_secs(seconds);
        ledger.due(Some(Digest(key)), sender, now, |_| Some(Slot::default())).deliveries
    }

    fn ops(ledger: &mut Ledger, key: u64, seconds: u64) -> Vec<Op> {
        send(ledger, key, Sender::Exit, seconds).iter().map(|own| own.action.op).collect()
    }

    #[test]
    fn debts_and_refunds_are_merged_until_they_are_sent() {
        let ledger = &mut Ledger::default();
        for correction in [debit(5), debit(7), refund(2)] {
            add(ledger, 1, correction);
        }
        assert_eq!(ops(ledger, 1, 0), [Op::Correct(debit(10))]);
        for correction in [debit(1), refund(3)] {
            add(ledger, 1, correction);
        }
        assert_eq!(ops(ledger, 1, 0), [debit(10), refund(2)].map(Op::Correct));
    }

    #[test]
    fn a_debt_shrinks_only_by_what_its_share_would_have_regained() {
        let ledger = &mut Ledger::default();
        add(ledger, 1, debit(10));
        assert_eq!(ops(ledger, 1, 8), [Op::Correct(debit(10))]);
        assert_eq!(ops(ledger, 1, 20), [Op::Correct(debit(7))]);
        assert_eq!((ops(ledger, 1, 48), ledger.len()), (vec![], 0));
    }

    #[test]
    fn a_receipt_stays_with_its_correction_and_then_goes_on_with_a_higher_serial() {
        let ledger = &mut Ledger::default();
        (1..=3).for_each(|key| _ = add(ledger, key, debit(1)));
        let first = send(ledger, 1, Sender::Request, 0).remove(0);
        assert!(send(ledger, 1, Sender::Background, 0).is_empty());
        assert_eq!(send(ledger, 1, Sender::Background, 1)[0].receipt, first.receipt);
        assert_ne!(send(ledger, 2, Sender::Request, 1)[0].receipt.number, first.receipt.number);
        ledger.remove(first.id);
        let next = send(ledger, 3, Sender::Request, 1)[0].receipt;
        assert!(next.number == first.receipt.number && next.serial > first.receipt.serial);
    }

    #[test]
    fn past_the_bound_the_larger_debts_stay_and_the_rest_are_counted() {
        let (ledger, keys) = (&mut Ledger::default(), 2 * MAX_ENTRIES as u64);
        let size = |key| if key % 1_000 == 0 { 50 } else { 1 };
        let dropped: usize = (0..keys).map(|key| add(ledger, key, debit(size(key)))).sum();
        assert!(ledger.len() <= MAX_ENTRIES);
        assert_eq!(dropped + ledger.len(), keys as usize);
        for key in (0..keys).step_by(1_000) {
            assert_eq!(ops(ledger, key, 0), [Op::Correct(debit(50))]);
        }
    }
}
