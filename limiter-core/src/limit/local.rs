//! A charge to a key in this process.

use std::sync::Arc;

use smallvec::SmallVec;

use super::state::LimitState;
use crate::algorithms::counting;
use crate::algorithms::demand::{Ban, Correction, Demand, Reading};
use crate::store::memory::{Digest, KeyRef, Reservation, Tier, reserve_all};
use crate::values::decision::Decision;

/// A [`Reservation`] that owns what it needs, so that it can be changed later.
#[derive(Debug)]
pub(crate) struct LocalCharge {
    pub(super) state: Arc<LimitState>,
    pub(super) tier: Tier,
    pub(super) digest: Digest,
    /// `None` if the cost can never fit.
    pub(super) demand: Option<Demand>,
    /// `None` until the key has been read.
    pub(super) found: Option<Reading>,
    /// Whether the demand is in the key, and can still be settled.
    pub(super) taken: bool,
}

impl LocalCharge {
    #[inline]
    pub(super) fn key(&self) -> KeyRef<'_> {
        KeyRef { table: &self.state.table, tier: &self.tier, digest: self.digest }
    }

    /// `None` until the key has been read.
    #[inline]
    pub(super) fn decision(&self) -> Option<Decision> {
        Some(counting::decide(
            &self.tier.quota,
            self.demand.as_ref(),
            self.found.as_ref()?,
            self.taken,
        ))
    }

    /// The tokens that the key lacked for this charge.
    #[inline]
    pub(super) fn shortfall(&self) -> u64 {
        let backlog = self.found.as_ref().map_or(0, |found| found.backlog);
        self.demand.map_or(u64::MAX, |demand| demand.shortfall(&self.tier.quota, backlog))
    }

    /// Takes this charge alone, which needs no lists.
    #[inline]
    pub(super) fn reserve(&mut self) {
        let mut own = [Reservation::new(self.key(), self.demand)];
        let taken = reserve_all(&mut own, self.state.clock.now());
        (self.found, self.taken) = (Some(own[0].found), taken);
    }

    /// Reads the key without charging it.
    pub(super) fn peek(&mut self) {
        self.found = Some(self.read());
    }

    pub(super) fn read(&self) -> Reading {
        self.key().read(self.demand.as_ref(), self.state.clock.now())
    }

    pub(super) fn ban(&self, ban: Ban) {
        self.key().correct(Correction::Ban(ban), self.state.clock.now());
    }

    pub(super) fn reset(&self) {
        self.key().reset(self.state.clock.now());
    }

    /// Changes a charge that was taken to one of `cost`.
    #[inline]
    pub(super) fn settle(&mut self, cost: u64) {
        let quota = &self.tier.quota;
        if std::mem::take(&mut self.taken)
            && let (Some(demand), Some(found)) = (&self.demand, &self.found)
            && let Some(correction) = counting::settle(quota, demand, found, quota.ticks_of(cost))
        {
            self.key().correct(correction, self.state.clock.now());
        }
    }
}

/// Takes all of `charges` or none.
pub(super) fn reserve(charges: &mut [&mut LocalCharge]) {
    let Some(now) = charges.first().map(|charge| charge.state.clock.now()) else { return };
    let reservations = charges.iter().map(|charge| Reservation::new(charge.key(), charge.demand));
    let mut reservations: SmallVec<[_; 2]> = reservations.collect();
    let taken = reserve_all(&mut reservations, now);
    let readings: SmallVec<[_; 2]> = reservations.into_iter().map(|own| own.found).collect();
    for (charge, found) in charges.iter_mut().zip(readings) {
        (charge.found, charge.taken) = (Some(found), taken);
    }
}
