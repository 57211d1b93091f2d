//! What a request asks of a key, what it finds there, and how its charge can change afterwards.
//!
//! Every algorithm speaks in these. A key's *backlog* is what it has spent and not yet regained, in its
//! quota's ticks. A request adds its cost to the backlog, and passes if the one it finds is tolerable.

use std::time::Duration;

use crate::values::quota::{Quota, Ticks};

/// What one request asks of one key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Demand {
    /// What the request adds to the backlog.
    pub(crate) amount: Ticks,
    /// The largest backlog that costs no wait.
    pub(crate) free: Ticks,
    /// The largest backlog that is not a refusal.
    pub(crate) tolerance: Ticks,
}

impl Demand {
    /// The demand of `cost` tokens; `None` if that can never fit.
    #[inline]
    pub(crate) fn new(quota: &Quota, cost: u64) -> Option<Self> {
        (cost <= quota.burst()).then(|| Self::of_amount(quota, quota.ticks_of(cost)))
    }

    /// The demand of `amount` ticks. One larger than the bucket passes when the bucket is full.
    #[inline]
    pub(crate) fn of_amount(quota: &Quota, amount: Ticks) -> Self {
        if quota.is_leaky() {
            Self { amount, free: 0, tolerance: quota.room - quota.ticks_of(1) }
        } else {
            let free = quota.room.saturating_sub(amount);
            Self { amount, free, tolerance: free }
        }
    }

    /// The demand of a caller who waits for `patience` at most. Only a bucket can promise a turn.
    #[inline]
    pub(crate) fn waiting(self, quota: &Quota, patience: Duration) -> Self {
        if !quota.is_bucket() {
            return self;
        }
        let storable = quota.max_backlog() - self.amount;
        let patient = (self.free + quota.ticks_in(patience)).min(storable);
        let tolerance = if quota.is_leaky() { patient.min(self.tolerance) } else { patient };
        Self { tolerance: tolerance.max(self.free), ..self }
    }

    #[inline]
    pub(crate) fn fits(&self, backlog: Ticks) -> bool {
        backlog <= self.tolerance
    }

    /// The tokens that a bucket with `backlog` must regain before this fits.
    #[inline]
    pub(crate) fn shortfall(&self, quota: &Quota, backlog: Ticks) -> u64 {
        if self.fits(backlog) {
            return 0;
        }
        quota.tokens_in(backlog - self.tolerance + quota.ticks_of(1) - 1)
    }
}

/// A key as a request found it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) backlog: Ticks,
    /// The store's time.
    pub(crate) now: Ticks,
    /// Zero for a bucket, whose times follow from its backlog.
    pub(crate) timing: Timing,
}

/// The times of a tally after an attempt, in nanoseconds from the store's time.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Timing {
    /// Until some tokens have come back, and enough for the same demand.
    pub(crate) next: u64,
    /// Until all have.
    pub(crate) reset: u64,
    /// Until those that are spent now have.
    pub(crate) lifetime: u64,
}

impl Reading {
    #[inline]
    pub(crate) fn of_bucket(backlog: Ticks, now: Ticks) -> Self {
        Self { backlog, now, timing: Timing::default() }
    }
}

/// A change to a key after a request was charged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Correction {
    /// Withdraws a charge that would have been regained at `end`, less what has been regained since.
    Undo { amount: Ticks, end: Ticks },
    /// Withdraws a place in the queue, but only the last one: others have been told when to leave,
    /// so a place in the middle would be handed out at the wrong time.
    Leave { amount: Ticks, end: Ticks },
    /// Adds to the backlog whether it fits or not.
    Debit { amount: Ticks },
    /// Takes from the backlog.
    Refund { amount: Ticks },
    /// Starts a ban, unless one is in force.
    Ban(Ban),
}

/// One ban. Its times are nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ban {
    /// Its number in its series, from 1.
    pub(crate) strikes: u64,
    pub(crate) length: u64,
    /// On the store's clock. Without it, the ban starts when the store hears of it.
    pub(crate) end: Option<u64>,
    /// How long its strikes are remembered after its end.
    pub(crate) memory: u64,
}
