//! A limit's answer to one request.

use std::time::Duration;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::refusal::{Reason, Refusal};
use super::time::{nanos, seconds_up};

/// Whether a request may pass a limit, and what the limit has left for its key.
///
/// It serializes as `allowed`, `limit`, `remaining`, `reset_seconds` and `retry_after_seconds`. The times
/// are rounded up as in the headers, and what does not apply is null.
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
    /// Refused until a ban ends.
    Banned,
    /// Refused, and waiting cannot help.
    Never,
    /// Refused whatever the cost.
    Blocked,
}

impl Decision {
    /// The answer for a key that no quota applies to.
    pub(crate) const UNLIMITED: Self = Self::untouched(u64::MAX);

    /// The answer for a key whose plan or override is blocked.
    pub(crate) const BLOCKED: Self = Self { verdict: Verdict::Blocked, ..Self::untouched(0) };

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
        let wait = nanos(wait);
        Self { verdict: Verdict::Later, remaining: 0, wait, reset: self.reset.max(wait), ..self }
    }

    /// This decision, for a key that is banned for `length` nanoseconds. The wait covers both.
    pub(crate) fn into_ban(self, length: u64) -> Self {
        let wait = if self.verdict == Verdict::Later { self.wait.max(length) } else { length };
        Self { verdict: Verdict::Banned, ..self.into_refusal(Duration::from_nanos(wait)) }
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

    /// How long a refused request has to wait. `None` if it was allowed, or if waiting
    /// cannot help.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        matches!(self.verdict, Verdict::Later | Verdict::Banned)
            .then(|| Duration::from_nanos(self.wait))
    }

    /// The reason and the wait, if the request was refused.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        let reason = match self.verdict {
            Verdict::Allowed => return None,
            Verdict::Later => Reason::RateLimited,
            Verdict::Banned => Reason::Banned,
            Verdict::Never => Reason::CostTooHigh,
            Verdict::Blocked => Reason::Blocked,
        };
        Some(Refusal::new(reason).retry_in(self.retry_after()))
    }

    /// The size of the quota: see [`Quota::burst`](crate::Quota::burst).
    #[inline]
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The tokens left, or the free places in a leaky bucket's queue.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The time until the whole quota is available again. It is not known for places in flight.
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
            let verdict =
                if decision.verdict == Verdict::Banned { Verdict::Later } else { decision.verdict };
            (verdict as u8, wait, std::cmp::Reverse(decision.remaining), decision.reset)
        };
        rank(self) > rank(other)
    }
}

impl Serialize for Decision {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let counted = |number| (!self.is_unlimited()).then_some(number);
        let mut fields = serializer.serialize_struct("Decision", 5)?;
        fields.serialize_field("allowed", &self.is_allowed())?;
        fields.serialize_field("limit", &counted(self.limit))?;
        fields.serialize_field("remaining", &counted(self.remaining))?;
        fields.serialize_field("reset_seconds", &counted(seconds_up(self.reset_after())))?;
        fields.serialize_field("retry_after_seconds", &self.retry_after().map(seconds_up))?;
        fields.end()
    }
}
