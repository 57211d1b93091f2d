//! What changes a key after its charge was decided: the real cost, a freed place, or a ban. Each goes to Redis
//! through the ledger, so nothing here waits.

use super::charge::{RemoteCharge, Source};
use super::leases::LeaseCharge;
use crate::algorithms::bucket::Bucket;
use crate::algorithms::counting;
use crate::algorithms::demand::{Ban, Correction, Demand};
use crate::limit::holds::Hold;
use crate::store::redis::Op;

impl RemoteCharge {
    /// Changes a charge that was taken to one of `cost`, and drops `hold` once a new attempt would
    /// see that.
    pub(in crate::limit) fn settle(&mut self, cost: u64, hold: Option<Hold>) {
        let (Some(demand), quota) = (self.demand, *self.quota()) else { return };
        if quota.is_concurrency() {
            return self.free_place(hold);
        }
        let amount = quota.ticks_of(cost).min(quota.max_backlog());
        // Each arm gives the correction, the key's backlog before it, and when the charge was made.
        let (correction, backlog, charged) = match self.source {
            Source::Redis { found, taken: true, asked: Some(asked) } => {
                self.source = Source::Redis { found, taken: false, asked: Some(asked) };
                let Some(correction) = counting::settle(&quota, &demand, &found, amount) else {
                    return;
                };
                let now = found.now + quota.ticks_in(self.now().since(asked));
                self.mirror(|backlog| match quota.is_bucket() {
                    true => {
                        let mut bucket = Bucket { full_at: now + backlog };
                        bucket.correct(correction, now);
                        bucket.backlog(now)
                    }
                    false => (backlog + amount).saturating_sub(demand.amount),
                });
                (correction, found.backlog + demand.amount, asked)
            }
            Source::Lease { charge, taken: true } => {
                self.source = Source::Lease { charge, taken: false };
                let Some(correction) = self.settle_lease(&charge, &demand, cost) else { return };
                (correction, 0, self.now())
            }
            Source::Share { weight, at } if self.share.taken => {
                self.share.settle(cost.saturating_mul(weight));
                let correction = match amount.abs_diff(demand.amount) {
                    0 => return,
                    more if amount > demand.amount => Correction::Debit { amount: more },
                    less => Correction::Refund { amount: less },
                };
                (correction, 0, at)
            }
            _ => return,
        };
        // A tally's debt lasts from now, and its refund is of use only as long as the charge would count.
        let key =
            if amount > demand.amount { self.ledger_key() } else { self.ledger_key_at(charged) };
        // Others may have emptied the bucket since it was read.
        key.add(Op::Correct(correction), backlog.max(quota.room), hold);
    }

    /// Changes a charge to a lease to one of `cost`, and returns what the lease could not take or give back.
    fn settle_lease(&self, charge: &LeaseCharge, demand: &Demand, cost: u64) -> Option<Correction> {
        let (quota, leases, digest) = (self.quota(), &self.limit.leases, self.share.digest);
        let taken = quota.tokens_in(demand.amount);
        let uncovered = match cost.checked_sub(taken) {
            Some(more) => taken + leases.take_more(digest, quota, more),
            None if leases.give_back(digest, charge, taken - cost) => return None,
            None => cost,
        };
        counting::settle(quota, demand, &charge.leased.found_at_least(), quota.ticks_of(uncovered))
    }

    /// Frees the request's place in the share, and in Redis if that may have it.
    fn free_place(&mut self, hold: Option<Hold>) {
        self.share.settle(0);
        if let Source::Redis { taken, .. } = &mut self.source {
            *taken = false;
        }
        if self.limit.places.remove(self.place) | std::mem::take(&mut self.may_hold_place)
            && let Some(place) = self.place()
        {
            place.free(&self.limit.outbox, hold);
        }
    }

    /// Starts `ban`, which follows from what this charge has [found](Self::found).
    pub(in crate::limit) fn ban(&self, ban: Ban) {
        // `end` is a time on the clock of the store that was read, so the other store gets only the length.
        let on_any_clock = Ban { end: None, ..ban };
        self.share.ban(on_any_clock);
        let ban = if matches!(self.source, Source::Redis { .. }) { ban } else { on_any_clock };
        self.ledger_key().add(Op::Correct(Correction::Ban(ban)), 0, None);
    }
}
