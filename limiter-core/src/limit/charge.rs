//! One request's charge to one limit, in whichever store counts that limit.

use std::sync::Arc;
use std::time::Duration;

use super::holds::Hold;
use super::local::LocalCharge;
use super::shared::{RemoteCharge, SharedLimit};
use super::state::LimitState;
use crate::algorithms::bucket::Demand;
use crate::store::memory::{BucketRef, Digest, Reservation, Tier};
use crate::store::redis::OnOutage;
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::store_error::StoreError;

/// The store of one limit: its buckets in memory and, if it is shared, its link to Redis.
#[derive(Debug, Clone)]
pub(crate) struct LimitStore {
    pub(crate) state: Arc<LimitState>,
    /// `None` for a limit in memory.
    pub(crate) shared: Option<Arc<SharedLimit>>,
    /// `None` to follow the store's setting.
    pub(crate) on_outage: Option<OnOutage>,
    /// Whether a key's quota can change from one request to the next, and not only with a reload.
    pub(crate) has_plans: bool,
}

impl LimitStore {
    /// What stands for `key` in memory.
    #[inline(always)]
    pub(crate) fn digest(&self, key: impl Key) -> Digest {
        self.state.digester.digest(key)
    }

    /// An attempt to take `cost` from memory without a wait, which cannot be changed afterwards.
    #[inline(always)]
    pub(crate) fn reservation<'a>(
        &'a self,
        tier: &'a Tier,
        digest: Digest,
        cost: u64,
    ) -> Reservation<'a> {
        let demand =
            Demand::new(&tier.quota, cost).map(|own| Demand { tolerance: own.free, ..own });
        Reservation::new(BucketRef { buckets: &self.state.buckets, tier, digest }, demand)
    }

    /// A charge that is yet to be made. If its cost is `provisional`, other requests for the key may
    /// wait for its settlement.
    #[inline(always)]
    pub(crate) fn charge(&self, tier: Tier, key: impl Key, cost: u64, provisional: bool) -> Charge {
        // A leaky bucket's places seldom come back, so nobody waits for those.
        let held = (provisional && !tier.quota.is_leaky()).then_some(cost);
        self.charge_demand(tier, key, Demand::new(&tier.quota, cost), held)
    }

    /// A `demand` of `None` is a cost that can never fit. `held` is a provisional cost, in tokens.
    #[inline(always)]
    pub(super) fn charge_demand(
        &self,
        tier: Tier,
        key: impl Key,
        demand: Option<Demand>,
        held: Option<u64>,
    ) -> Charge {
        let (state, digest) = (self.state.clone(), self.digest(&key));
        let hold = held.map(|tokens| Hold::new(state.holds.clone(), digest, tokens));
        let local = LocalCharge { state, tier, digest, demand, found: None, taken: false };
        let store = match &self.shared {
            None => Store::Memory(local),
            #[allow(
                unreachable_code,
                reason = "without the cargo feature `redis`, no limit is shared"
            )]
            Some(shared) => {
                Store::Redis(Box::new(shared.charge(local, key, self.on_outage, self.has_plans)))
            }
        };
        Charge { store, hold, is_final: false }
    }
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the large one is the one that must be fast")]
pub(super) enum Store {
    Memory(LocalCharge),
    Redis(Box<RemoteCharge>),
}

/// One request's charge to one bucket. Dropping it gives it back, unless it has been kept or settled.
#[derive(Debug)]
pub(crate) struct Charge {
    pub(super) store: Store,
    /// Tells other requests for the key that these tokens may come back. `None` if the cost is final.
    pub(super) hold: Option<Hold>,
    is_final: bool,
}

impl Charge {
    /// The charge itself if it is in memory. For a charge to Redis, it is the charge to this replica's
    /// share of the quota, which stands in during an outage.
    #[inline]
    pub(super) fn local(&self) -> &LocalCharge {
        match &self.store {
            Store::Memory(local) => local,
            Store::Redis(remote) => remote.share(),
        }
    }

    /// `None` if no store has answered.
    #[inline]
    pub(crate) fn decision(&self) -> Option<Decision> {
        match &self.store {
            Store::Memory(local) => local.decision(),
            Store::Redis(remote) => remote.decision(),
        }
    }

    /// How long a leaky bucket delays the request, if it does.
    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        match &self.store {
            // A demand that tolerates no wait needs no decision, which takes several divisions.
            Store::Memory(local) if local.demand?.tolerance == local.demand?.free => None,
            _ => self.decision()?.delay(),
        }
    }

    #[inline]
    pub(crate) fn is_refused(&self) -> bool {
        self.shortfall() > 0
    }

    /// The tokens that the bucket lacked for this charge; zero unless it was refused.
    #[inline]
    pub(super) fn shortfall(&self) -> u64 {
        match &self.store {
            Store::Memory(local) => local.shortfall(),
            Store::Redis(remote) => remote.shortfall(),
        }
    }

    /// Reads the bucket without charging it.
    pub(crate) async fn peek(mut self) -> Result<Decision, StoreError> {
        match &mut self.store {
            Store::Memory(local) => local.peek(),
            Store::Redis(remote) => remote.peek().await?,
        }
        Ok(self.decision().unwrap_or(Decision::untouched(self.local().tier.quota.burst())))
    }

    /// Refills the bucket.
    pub(crate) async fn reset(self) -> Result<(), StoreError> {
        self.local().reset();
        match &self.store {
            Store::Memory(_) => Ok(()),
            Store::Redis(remote) => remote.reset().await,
        }
    }

    /// Makes the charge final as it stands.
    #[inline]
    pub(crate) fn keep(&mut self) {
        (self.is_final, self.hold) = (true, None);
    }

    /// Makes the charge final at `cost`. It does not wait for Redis.
    #[inline]
    pub(crate) fn settle(&mut self, cost: u64) {
        let hold = self.hold.take();
        if !std::mem::replace(&mut self.is_final, true) {
            self.correct(cost, hold);
        }
    }

    /// Changes what was taken to `cost`, and drops `hold` once the store has done so.
    #[inline]
    pub(super) fn correct(&mut self, cost: u64, hold: Option<Hold>) {
        match &mut self.store {
            Store::Memory(local) => local.settle(cost),
            Store::Redis(remote) => remote.settle(cost, hold),
        }
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.settle(0);
    }
}
