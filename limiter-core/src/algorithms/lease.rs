//! A replica's lease on one key: tokens of a shared bucket that it may spend without asking.
//! `store/redis/limits/leases.lua` is the other side.
//!
//! The fleet's bound rests on three rules here. A token is spent only before the lease ends, which is
//! sooner than it ends in Redis. A token that is given back has first been taken out of `left`. And a
//! lease has one call under way at most, and makes no more once one has failed, so calls cannot pass
//! each other.
//!
//! Why that keeps the fleet to `burst + rate × t` over every interval: Redis adds a token to the backlog when it
//! is leased, and does not drain the backlog below the leased tokens. So a token starts to refill only after it
//! was spent, and the backlog in Redis is never less than that of a bucket which was charged at each request's
//! own instant. Redis passes nothing beyond the burst, so neither would that bucket. A replica uses a lease for
//! three quarters of its lifetime, counted from before it asked, which allows for a clock that is a quarter slow.

use std::time::Duration;

use super::demand::Reading;
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::time::{Moment, nanos};

/// A smaller bucket is never leased: a tenth of it would not last a replica for long.
const MIN_BURST: u64 = 1_000;
/// How long Redis keeps a lease that is not renewed. It is less for a bucket that refills quickly.
const LIFETIME: Duration = Duration::from_millis(400);
/// A shorter lease could end between two looks at its age.
const MIN_LIFETIME: Duration = Duration::from_millis(80);
/// A lease that has had fewer requests by its next renewal is given back.
const MIN_REQUESTS: u64 = 3;
/// A lease is at most this many times what was asked for since the last renewal, so that one short burst
/// does not tie up tokens.
const MAX_GROWTH: u64 = 16;
/// Demand that has run a lease low early is taken to go on rising, by at most this factor.
const MAX_RISE: u64 = 4;

/// How long Redis keeps a lease under `quota`; `None` if that is never leased.
#[inline]
pub(crate) fn lifetime(quota: &Quota) -> Option<Duration> {
    let is_large = quota.algorithm == Algorithm::TokenBucket && quota.burst() >= MIN_BURST;
    let lifetime = is_large.then(|| LIFETIME.min(quota.duration_of(quota.room / 2)))?;
    (lifetime >= MIN_LIFETIME).then_some(lifetime)
}

/// What a replica tells Redis of its lease, in tokens. What it held beyond these has been spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Renewal {
    /// Unspent, and to be held on.
    pub(crate) kept: u64,
    /// Unspent, and given back.
    pub(crate) returned: u64,
    /// The size that the lease should have.
    pub(crate) wanted: u64,
}

/// Redis's answer to a [`Renewal`].
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Renewed {
    /// The tokens of the lease as of the renewal, the kept ones included.
    pub(crate) tokens: u64,
    /// The tokens that other replicas hold.
    pub(crate) held_by_others: u64,
    /// The bucket afterwards. Its backlog includes all leases.
    pub(crate) bucket: Reading,
}

#[derive(Debug, Clone, Copy)]
enum Stage {
    Idle,
    /// It is running low, or has never been asked for.
    Due,
    Renewing(Renewal),
    /// A call has failed, and nobody knows what Redis has made of it.
    Abandoned,
    Closed,
}

#[derive(Debug)]
pub(crate) struct Lease {
    quota: Quota,
    left: u64,
    /// It is renewed once `left` is below this.
    low: u64,
    ends: Moment,
    /// When the last renewal was made.
    renewed: Moment,
    /// The requests since then, and the sum of their costs.
    requests: u64,
    demand: u64,
    /// What those of them took that had to ask Redis, which its answer to a renewal may not show yet.
    missed: Ticks,
    /// Tokens of a quota that the key no longer has, to be given back.
    outdated: u64,
    /// Rises whenever Redis may have counted the tokens that were taken so far as spent.
    generation: u32,
    /// The bucket as a request would have found it, had the whole lease been spent.
    bucket: Reading,
    /// The part of its backlog that no lease held, and that was therefore draining.
    draining: Ticks,
    stage: Stage,
}

/// A charge to a lease.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Leased {
    /// An estimate. It errs towards a larger backlog, unless others have taken more than usual since the renewal.
    pub(crate) found: Reading,
    draining: Ticks,
    generation: u32,
}

impl Leased {
    /// An estimate that errs towards a smaller backlog, so that a refund returns no token that has refilled.
    pub(crate) fn found_at_least(&self) -> Reading {
        Reading { backlog: self.draining, ..self.found }
    }
}

impl Lease {
    /// A lease that is yet to be asked for, on a key that has just had `requests` of about `cost`.
    pub(crate) fn new(quota: Quota, requests: u64, cost: u64, now: Moment) -> Self {
        Self {
            quota,
            left: 0,
            low: 0,
            ends: now,
            renewed: now,
            requests,
            demand: requests.saturating_mul(cost),
            missed: 0,
            outdated: 0,
            generation: 0,
            bucket: Reading::default(),
            draining: 0,
            stage: Stage::Due,
        }
    }

    /// Spends `cost`, if the lease has that much under `quota`. An empty lease passes no cost of 0, as its
    /// bucket may be in debt.
    #[inline(always)]
    pub(crate) fn take(&mut self, quota: &Quota, cost: u64, now: Moment) -> Option<Leased> {
        if now >= self.ends || cost.max(1) > self.left || *quota != self.quota {
            return None;
        }
        let backlog = self
            .bucket
            .backlog
            .saturating_add(self.missed)
            .saturating_sub(quota.ticks_of(self.left));
        let found =
            Reading::of_bucket(backlog.min(quota.room - quota.ticks_of(cost)), self.bucket.now);
        (self.left, self.requests, self.demand) =
            (self.left - cost, self.requests + 1, self.demand + cost);
        Some(Leased { found, draining: self.draining, generation: self.generation })
    }

    /// Takes note of a request that had to ask Redis.
    pub(crate) fn miss(&mut self, quota: &Quota, cost: u64) {
        (self.requests, self.demand) =
            (self.requests + 1, self.demand.saturating_add(cost).min(1 << 60));
        self.missed = self.missed.saturating_add(quota.ticks_of(cost));
        if *quota != self.quota {
            self.outdated += std::mem::take(&mut self.left);
            (self.quota, self.generation) = (*quota, self.generation.wrapping_add(1));
        }
    }

    /// Whether Redis may refuse or delay `cost` only for want of the tokens that this lease holds or is returning.
    pub(crate) fn is_in_the_way(&self, quota: &Quota, cost: u64) -> bool {
        let is_returning = matches!(self.stage, Stage::Renewing(Renewal { returned: 1.., .. }));
        let backlog = self.bucket.backlog.saturating_add(self.missed);
        // Before the first answer nothing is known, so only a large cost waits for that.
        let is_first =
            matches!(self.stage, Stage::Renewing(_)) && self.bucket == Reading::default();
        let backlog = if is_first { quota.room / 2 } else { backlog };
        (self.left > 0 || is_returning || is_first)
            && self.may_call_again()
            && backlog.saturating_add(quota.ticks_of(cost)) > quota.room
    }

    /// Whether the lease has just begun to run low, so that it should be renewed at once.
    #[inline(always)]
    pub(crate) fn becomes_due(&mut self) -> bool {
        let is_due = self.left < self.low && matches!(self.stage, Stage::Idle);
        if is_due {
            self.stage = Stage::Due;
        }
        is_due
    }

    /// Puts back `tokens` of `charge`. False if Redis may have counted them as spent.
    pub(crate) fn give_back(&mut self, charge: &Leased, tokens: u64) -> bool {
        let is_held = charge.generation == self.generation;
        if is_held {
            (self.left, self.demand) = (self.left + tokens, self.demand.saturating_sub(tokens));
        }
        is_held
    }

    /// Spends `tokens` more as far as the lease has them, and returns the rest.
    pub(crate) fn take_more(&mut self, quota: &Quota, tokens: u64, now: Moment) -> u64 {
        let taken = if now < self.ends && *quota == self.quota { tokens.min(self.left) } else { 0 };
        (self.left, self.demand) =
            (self.left - taken, self.demand.saturating_add(tokens).min(1 << 60));
        tokens - taken
    }

    pub(crate) fn quota(&self) -> &Quota {
        &self.quota
    }

    /// The call to make now, if one is due. Each must be followed by [`Self::renewed`].
    pub(crate) fn renewal(&mut self, now: Moment) -> Option<Renewal> {
        let (period, age) =
            (lifetime(&self.quota).unwrap_or_default() / 4, now.since(self.renewed));
        match self.stage {
            Stage::Due => {}
            Stage::Idle if age >= period => {}
            _ => return None,
        }
        // One and a half periods' demand lasts until the next renewal has been answered.
        let (period_nanos, age_nanos) = (u128::from(nanos(period)), age.as_nanos().max(1));
        let steady = u128::from(self.demand) * period_nanos * 3 / 2 / age_nanos;
        let rising = steady.saturating_mul(period_nanos) / age_nanos;
        let wanted = rising.clamp(steady, steady * u128::from(MAX_RISE));
        let wanted = wanted.min(self.demand.saturating_mul(MAX_GROWTH).into()) as u64;
        let is_quiet = age >= period && self.requests < MIN_REQUESTS;
        Some(self.renew(if is_quiet { 0 } else { wanted }, now))
    }

    /// The call that gives all of the lease back, unless no call may be made now.
    pub(crate) fn closing(&mut self, now: Moment) -> Option<Renewal> {
        matches!(self.stage, Stage::Idle | Stage::Due).then(|| self.renew(0, now))
    }

    fn renew(&mut self, wanted: u64, now: Moment) -> Renewal {
        let kept = self.left.min(wanted);
        let renewal = Renewal {
            kept,
            returned: self.left - kept + std::mem::take(&mut self.outdated),
            wanted,
        };
        self.bucket.backlog = self.bucket.backlog.saturating_add(std::mem::take(&mut self.missed));
        (self.left, self.renewed, self.requests, self.demand) = (kept, now, 0, 0);
        (self.stage, self.generation) = (Stage::Renewing(renewal), self.generation.wrapping_add(1));
        renewal
    }

    /// Takes in the answer to a renewal that was made under `quota`; `None` if the call has failed.
    pub(crate) fn renewed(&mut self, quota: &Quota, answer: Option<Renewed>) {
        let (Stage::Renewing(renewal), Some(answer)) = (self.stage, answer) else {
            self.stage = Stage::Abandoned;
            return;
        };
        let spent_since = renewal.kept - self.left - std::mem::take(&mut self.outdated);
        self.left = answer.tokens.saturating_sub(spent_since);
        if answer.tokens < renewal.kept {
            self.generation = self.generation.wrapping_add(1);
        }
        if *quota != self.quota {
            self.outdated = std::mem::take(&mut self.left);
        }
        self.low = answer.tokens.div_ceil(3);
        // It is counted from before the call, and the last quarter allows for clocks that drift.
        self.ends = self.renewed + lifetime(quota).unwrap_or_default() * 3 / 4;
        // The other replicas go on spending, and will take about as much again before the next answer.
        let backlog = answer.bucket.backlog + quota.ticks_of(answer.held_by_others);
        self.bucket = Reading { backlog, ..answer.bucket };
        self.draining = answer
            .bucket
            .backlog
            .saturating_sub(quota.ticks_of(answer.tokens + answer.held_by_others));
        self.stage = if renewal.wanted == 0 { Stage::Closed } else { Stage::Idle };
    }

    pub(crate) fn may_call_again(&self) -> bool {
        !matches!(self.stage, Stage::Abandoned | Stage::Closed)
    }

    /// Whether it will neither serve a request nor make a call again. One that was abandoned stays for a
    /// while, so that its key does not ask again at once.
    pub(crate) fn is_over(&self, now: Moment) -> bool {
        match self.stage {
            Stage::Closed => true,
            Stage::Abandoned => now >= self.renewed + LIFETIME,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests;
