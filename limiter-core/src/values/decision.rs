//! A limit's answer to one request.

use std::time::Duration;

use super::refusal::{Reason, Refusal};

/// Whether a request may pass a limit, and what the limit has left for its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decision {
    pub(crate) verdict: Verdict,
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
    /// Nanoseconds: the delay if allowed, or the wait until a retry if refused.
    pub(crate) wait: u64,
    /// Nanoseconds until `remaining` next rises.
    pub(crate) next_token: u64,
    /// Nanoseconds until `remaining` is back at `limit`.
    pub(crate) reset: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Allowed,
    /// Refused for now.
    Later,
    /// Refused, and waiting cannot help.
    Never,
}

impl Decision {
    /// The answer for a key that no quota applies to.
    pub(crate) const UNLIMITED: Self = Self::untouched(u64::MAX);

    /// The answer of a limit of this size that let a request pass without counting it.
    pub(crate) const fn untouched(limit: u64) -> Self {
        Self {
            verdict: Verdict::Allowed,
            limit,
            remaining: limit,
            wait: 0,
            next_token: 0,
            reset: 0,
        }
    }

    /// This decision, as a refusal with nothing left and this `wait`.
    pub(crate) fn into_refusal(self, wait: Duration) -> Self {
        let wait = super::time::nanos(wait);
        Self { verdict: Verdict::Later, remaining: 0, wait, reset: self.reset.max(wait), ..self }
    }

    /// Whether the request may pass.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.verdict == Verdict::Allowed
    }

    /// Whether no quota applies, as on an unlimited plan. [`limit`](Self::limit) and
    /// [`remaining`](Self::remaining) are then `u64::MAX`.
    pub fn is_unlimited(&self) -> bool {
        *self == Self::UNLIMITED
    }

    /// How long a refused request has to wait. `None` if it was allowed, or if its cost is more than
    /// the bucket can ever hold.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (self.verdict == Verdict::Later).then(|| Duration::from_nanos(self.wait))
    }

    /// The reason and the wait, if the request was refused.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        let reason = match self.verdict {
            Verdict::Allowed => return None,
            Verdict::Later => Reason::RateLimited,
            Verdict::Never => Reason::CostTooHigh,
        };
        Some(Refusal::new(reason).retry_in(self.retry_after()))
    }

    /// The size of the bucket.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The tokens left, or the free places in a leaky bucket's queue.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until the bucket is full again.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        Duration::from_nanos(self.reset)
    }

    /// How long an allowed request must wait for its turn.
    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        (self.wait > 0 && self.is_allowed()).then(|| Duration::from_nanos(self.wait))
    }

    /// Whether a response should describe this decision rather than `other`: the refusal with the
    /// longer wait or, with none, the limit with less left.
    #[inline]
    pub(crate) fn is_tighter_than(&self, other: &Self) -> bool {
        let rank = |decision: &Self| {
            let wait = if decision.is_allowed() { 0 } else { decision.wait };
            (decision.verdict as u8, wait, std::cmp::Reverse(decision.remaining), decision.reset)
        };
        rank(self) > rank(other)
    }
}
