//! The pipeline for a request whose limits all answer at once from memory. Nothing outlives the
//! decision, so everything is borrowed and stays on the stack.

use smallvec::SmallVec;

use super::claim::{Claim, Denial, Tightest};
use crate::algorithms::bucket::Demand;
use crate::gate::identity::{Caller, RequestView};
use crate::gate::respond::{QuotaStatus, may_write};
use crate::gate::routes::Matches;
use crate::gate::rules::{Cost, RoutePolicy, Rules};
use crate::store::memory::{BucketRef, Digest, Reservation, reserve_all};

/// What the short path makes of a request.
#[allow(clippy::large_enum_variant, reason = "it is never moved")]
pub(crate) enum AtOnce<'r> {
    Admitted(Option<QuotaStatus>),
    Denied(Denial<'r>),
    /// Nothing has been charged or counted: the request needs the guarded path.
    Guarded(Matches),
}

impl Rules {
    /// Charges all of the request's limits or none, if that is all there is to do.
    #[inline(never)]
    pub(crate) fn admit_at_once<'r>(&'r self, request: &impl RequestView) -> AtOnce<'r> {
        if let Some(header) = self.clients.ignored_header() {
            self.context.hints.search_headers(request, header, false);
        }
        let (matches, mut merged) = (self.router.find(|| (request.method(), request.path())), None);
        let RoutePolicy { costs, options } = self.policy(&matches, &mut merged);
        // A write on any route can outdate a stale copy, so its answer is watched.
        if options.is_guarded || (self.stale.is_some() && may_write(request.method())) {
            return AtOnce::Guarded(matches);
        }
        let caller = self.caller(request, &matches);
        let decided = match &costs[..] {
            [cost] if self.limits[cost.limit as usize].has_one_key => {
                self.reserve_one(&caller, cost)
            }
            costs => self.reserve_several(&caller, costs),
        };
        match decided {
            Some(Ok(quota)) => {
                options.route.inspect(|id| self.route(*id).counters.admitted.increment(1));
                AtOnce::Admitted(quota)
            }
            Some(Err(denial)) => AtOnce::Denied(Denial { route: options.route, ..denial }),
            None => {
                drop(caller);
                AtOnce::Guarded(matches)
            }
        }
    }

    /// Like [`Self::reserve_several`], without the lists.
    #[inline(always)]
    fn reserve_one<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        cost: &Cost,
    ) -> Decided<'r> {
        let mut only = None;
        if let Err(refusal) = self.resolve(caller, cost, |claim, key| {
            only = Some((claim, claim.limit.store.state.digester.digest(key)))
        }) {
            return Some(Err(refusal.into()));
        }
        let Some((claim, digest)) = only else { return Some(Ok(None)) };
        self.reserve(&[claim], &mut [reservation(&claim, digest)])
    }

    #[inline(never)]
    fn reserve_several<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        costs: &[Cost],
    ) -> Decided<'r> {
        let mut claims = SmallVec::<[Claim<'r>; 4]>::new();
        let mut reservations = SmallVec::<[Reservation<'r>; 4]>::new();
        for cost in costs {
            let resolved = self.resolve(caller, cost, |claim, key| {
                reservations
                    .push(reservation(&claim, claim.limit.store.state.digester.digest(key)));
                claims.push(claim);
            });
            if let Err(refusal) = resolved {
                return Some(Err(refusal.into()));
            }
        }
        self.reserve(&claims, &mut reservations)
    }

    #[inline(always)]
    fn reserve<'r>(
        &'r self,
        claims: &[Claim<'r>],
        reservations: &mut [Reservation<'r>],
    ) -> Decided<'r> {
        let taken = reserve_all(reservations, self.context.clock.now());
        if !taken && claims.iter().any(|claim| claim.level.tier.quota.is_leaky()) {
            return None;
        }
        let decisions = reservations.iter().map(|reservation| reservation.decision(taken));
        let tightest = Tightest::of(claims.iter().copied().zip(decisions), taken);
        Some(tightest.map(|tightest| tightest?.status(self)))
    }
}

/// `None` if a leaky bucket may let the request pass after a wait.
type Decided<'r> = Option<Result<Option<QuotaStatus>, Denial<'r>>>;

/// The reservation of a request that does not wait.
#[inline(always)]
fn reservation<'r>(claim: &Claim<'r>, digest: Digest) -> Reservation<'r> {
    let bucket =
        BucketRef { buckets: &claim.limit.store.state.buckets, tier: &claim.level.tier, digest };
    Reservation::new(
        bucket,
        claim.demand().map(|demand| Demand { tolerance: demand.free, ..demand }),
    )
}
