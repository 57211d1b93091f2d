//! What is needed to correct one key, even after its request and its limit are gone.

use std::sync::Arc;
use std::time::Duration;

use super::ledger::{LedgerEntry, MERGED_SPAN};
use super::outbox::Outbox;
use crate::algorithms::demand::Correction;
use crate::limit::holds::Hold;
use crate::store::memory::Digest;
use crate::store::redis::{Action, Detail, Op, StoredKey};
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::time::Moment;

pub(super) struct LedgerKey {
    pub(super) outbox: Arc<Outbox>,
    pub(super) digest: Digest,
    pub(super) key: StoredKey,
    pub(super) quota: Quota,
    pub(super) detail: Detail,
    /// The size of the fleet.
    pub(super) weight: u64,
    /// For a tally: when the tokens of the charge come back. A correction is dropped then, so that what
    /// was spent in one period is never counted in the next.
    pub(super) tokens_expire: Moment,
}

impl LedgerKey {
    /// Enters `op`, for a key whose `backlog` is at most this much.
    pub(super) fn add(self, op: Op, backlog: Ticks, hold: Option<Hold>) {
        let Self { outbox, digest, key, quota, detail, weight, tokens_expire } = self;
        let (action, now) = (Action { quota, op, detail }, outbox.clock.now());
        let later = |moment: Moment, nanos| moment + Duration::from_nanos(nanos);
        let entry = match (quota.algorithm, op) {
            _ if quota.is_bucket() => LedgerEntry::new(key, action, backlog, weight, now),
            (_, Op::Correct(Correction::Ban(ban))) => {
                LedgerEntry::until(key, action, later(now, ban.length.saturating_add(ban.memory)))
            }
            // Later debts may be merged into this one.
            (Algorithm::SlidingWindow, Op::Correct(Correction::Debit { .. })) => {
                LedgerEntry::until(key, action, later(tokens_expire, quota.period / MERGED_SPAN))
            }
            _ => LedgerEntry::until(key, action, tokens_expire),
        };
        outbox.add(digest, entry.holding(hold), now);
    }
}
