//! A charge to a bucket in this process.

use std::sync::Arc;

use smallvec::SmallVec;

use super::state::LimitState;
use crate::algorithms::bucket::{self, Demand, Reading};
use crate::store::memory::{BucketRef, Digest, Reservation, Tier, reserve_all};
use crate::values::decision::Decision;

/// A [`Reservation`] that owns what it needs, so that it can be changed later.
#[derive(Debug)]
pub(crate) struct LocalCharge {
    pub(super) state: Arc<LimitState>,
    pub(super) tier: Tier,
    pub(super) digest: Digest,
    /// `None` if the cost can never fit.
    pub(super) demand: Option<Demand>,
    /// `None` until the bucket has been read.
    pub(super) found: Option<Reading>,
    /// Whether the demand is in the bucket, and can still be settled.
    pub(super) taken: bool,
}

impl LocalCharge {
    #[inline]
    pub(super) fn bucket(&self) -> BucketRef<'_> {
        BucketRef { buckets: &self.state.buckets, tier: &self.tier, digest: self.digest }
    }

    /// `None` until the bucket has been read.
    #[inline]
    pub(super) fn decision(&self) -> Option<Decision> {
        let backlog = self.found?.backlog;
        Some(bucket::decide(&self.tier.quota, self.demand.as_ref(), backlog, self.taken))
    }

    /// The tokens that the bucket lacked for this charge.
    #[inline]
    pub(super) fn shortfall(&self) -> u64 {
        let backlog = self.found.unwrap_or_default().backlog;
        self.demand.map_or(u64::MAX, |demand| demand.shortfall(&self.tier.quota, backlog))
    }

    /// Takes this charge alone, which needs no lists.
    #[inline]
    pub(super) fn reserve(&mut self) {
        let mut own = [Reservation::new(self.bucket(), self.demand)];
        let taken = reserve_all(&mut own, self.state.clock.now());
        (self.found, self.taken) = (Some(own[0].found), taken);
    }

    /// Reads the bucket without charging it.
    pub(super) fn peek(&mut self) {
        self.found = Some(self.bucket().read(self.state.clock.now()));
    }

    pub(super) fn reset(&self) {
        self.bucket().set_backlog(self.state.clock.now(), |_| 0);
    }

    /// Changes a charge that was taken to one of `cost`.
    #[inline]
    pub(super) fn settle(&mut self, cost: u64) {
        let quota = &self.tier.quota;
        if std::mem::take(&mut self.taken)
            && let (Some(demand), Some(found)) = (&self.demand, self.found)
            && let Some(correction) = bucket::settle(quota, demand, found, quota.ticks_of(cost))
        {
            self.bucket().correct(correction, self.state.clock.now());
        }
    }
}

/// Takes all of `charges` or none.
pub(super) fn reserve(charges: &mut [&mut LocalCharge]) {
    let Some(now) = charges.first().map(|charge| charge.state.clock.now()) else { return };
    let reservations =
        charges.iter().map(|charge| Reservation::new(charge.bucket(), charge.demand));
    let mut reservations: SmallVec<[_; 2]> = reservations.collect();
    let taken = reserve_all(&mut reservations, now);
    let readings: SmallVec<[_; 2]> = reservations.into_iter().map(|own| own.found).collect();
    for (charge, found) in charges.iter_mut().zip(readings) {
        (charge.found, charge.taken) = (Some(found), taken);
    }
}
