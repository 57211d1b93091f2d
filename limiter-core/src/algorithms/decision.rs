//! A bucket's answer.

use std::time::Duration;

use super::bucket::{Correction, Demand};
use crate::values::quota::{Quota, Ticks};
use crate::values::refusal::{Reason, Refusal};

/// Whether a request may pass, and the state that its bucket is left in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decision {
    quota: Quota,
    backlog: Ticks,
    verdict: Verdict,
    /// The delay if allowed, the wait until a retry if refused.
    wait: Ticks,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Allowed,
    Later,
    Never,
}

impl Decision {
    /// The answer to `demand` from a bucket found with `backlog`; `None` stands for a cost that can
    /// never fit.
    #[inline]
    pub(crate) fn new(quota: &Quota, demand: Option<&Demand>, backlog: Ticks) -> Self {
        let (verdict, added, wait) = match demand {
            None => (Verdict::Never, 0, 0),
            Some(demand) if demand.fits(backlog) => {
                (Verdict::Allowed, demand.amount, backlog.saturating_sub(demand.free))
            }
            Some(demand) => (Verdict::Later, 0, backlog - demand.tolerance),
        };
        Self { quota: *quota, backlog: backlog + added, verdict, wait }
    }

    /// The answer of a limit that lets everything pass.
    pub(crate) fn full(quota: &Quota) -> Self {
        Self { quota: *quota, backlog: 0, verdict: Verdict::Allowed, wait: 0 }
    }

    /// The same verdict, with the bucket as it was found.
    pub(crate) fn uncharged(self, backlog: Ticks) -> Self {
        Self { backlog, ..self }
    }

    /// Whether the request may pass.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.verdict == Verdict::Allowed
    }

    /// How long a refused request has to wait. `None` if it was allowed, or if its cost is more than
    /// the bucket can ever hold.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (self.verdict == Verdict::Later).then(|| self.quota.duration_of(self.wait))
    }

    /// The reason and the wait, if the request was refused.
    pub fn refusal(&self) -> Option<Refusal> {
        self.reason().map(|reason| Refusal::new(reason).retry_in(self.retry_after()))
    }

    /// The size of the bucket.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.quota.burst()
    }

    /// The tokens left, or the free places in a leaky bucket's queue.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.quota.tokens_in(self.quota.room.saturating_sub(self.backlog))
    }

    /// The time until the bucket is full again.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        self.quota.duration_of(self.backlog)
    }

    #[inline]
    pub(crate) fn reason(&self) -> Option<Reason> {
        match self.verdict {
            Verdict::Allowed => None,
            Verdict::Later => Some(Reason::RateLimited),
            Verdict::Never => Some(Reason::CostTooHigh),
        }
    }

    /// How long an allowed request must wait for its turn.
    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        (self.wait > 0 && self.is_allowed()).then(|| self.quota.duration_of(self.wait))
    }

    /// The time until `remaining` rises.
    pub(crate) fn next_token_after(&self) -> Duration {
        let next = self.quota.ticks_of(self.remaining() + 1);
        self.quota.duration_of(self.backlog.saturating_sub(self.quota.room.saturating_sub(next)))
    }

    /// What takes this charge of `amount` back, if it was made at `now`.
    pub(crate) fn withdrawal(&self, amount: Ticks, now: Ticks) -> Correction {
        let end = now + self.backlog;
        if self.quota.leaky || self.wait > 0 {
            Correction::Leave { amount, end }
        } else {
            Correction::Undo { amount, end }
        }
    }
}
