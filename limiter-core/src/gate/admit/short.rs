//! The pipeline for a request whose limits all answer at once from memory. Nothing outlives the
//! decision, so everything is borrowed and stays on the stack.

use smallvec::SmallVec;

use super::claim::{Claim, Denial, Tightest};
use crate::gate::identity::RequestView;
use crate::gate::respond::QuotaStatus;
use crate::gate::routes::Matches;
use crate::gate::rules::{RoutePolicy, Rules};
use crate::store::memory::{BucketRef, Reservation, reserve_all};

impl Rules {
    /// Charges all of the limits in `policy`, which must not be guarded, or none.
    #[inline(always)]
    pub(crate) fn admit_at_once<'r>(
        &'r self,
        request: &impl RequestView,
        matches: &Matches,
        policy: &RoutePolicy,
    ) -> Result<Option<QuotaStatus>, Denial<'r>> {
        let caller = self.caller(request, matches);
        let mut claims = SmallVec::<[Claim<'r>; 4]>::new();
        let mut reservations = SmallVec::<[Reservation<'r>; 4]>::new();
        for cost in &policy.costs {
            self.resolve(&caller, cost, |claim, key| {
                let state = &claim.limit.store.state;
                let digest = state.digester.digest(key);
                let bucket = BucketRef { buckets: &state.buckets, tier: &claim.level.tier, digest };
                reservations.push(Reservation::new(bucket, claim.demand()));
                claims.push(claim);
            })?;
        }
        let taken = reserve_all(&mut reservations, self.context.clock.now());
        let decisions = reservations.iter().map(|reservation| reservation.decision(taken));
        let tightest = Tightest::of(claims.iter().copied().zip(decisions), taken)?;
        Ok(tightest.and_then(|tightest| tightest.status(self)))
    }
}
