//! The pipeline for a request whose limits all answer at once, from memory or a lease. Nothing outlives the
//! decision, so everything is borrowed and stays on the stack.

use smallvec::SmallVec;

use super::claim::{Arrival, Claim, Denial, Tightest};
use crate::gate::identity::{Caller, Client, Identity, RequestView};
use crate::gate::respond::{QuotaStatus, may_write};
use crate::gate::routes::RouteId;
use crate::gate::rules::{Cost, RoutePolicy, Rules};
use crate::limit::{Reservation, reserve_all};
use crate::overload;
use crate::values::refusal::{Reason, Refusal};

/// What the short path makes of a request.
#[allow(clippy::large_enum_variant, reason = "it is never moved")]
pub(crate) enum AtOnce<'r> {
    Admitted(Option<QuotaStatus>),
    Denied(Denial<'r>),
    /// Nothing has been charged, and no decision counted: the request needs the guarded path.
    Guarded,
}

impl Rules {
    /// Routes the request, and charges all of its limits or none unless it needs the guarded path.
    /// What it finds out is written to `arrival`, because returning that would take a tenth of the time.
    #[inline(never)]
    pub(crate) fn admit_at_once<'r>(
        &'r self,
        request: &impl RequestView,
        arrival: &mut Arrival,
    ) -> AtOnce<'r> {
        match self.clients.ignored_header() {
            Some(header) => self.context.hints.search_headers(request, header, false),
            None => arrival.client = Client::resolve(request, &self.clients, &self.context.hints),
        }
        let client =
            || Some(self.clients.client(self.caller(request, arrival).address().ok()?).into());
        if self.steering.as_ref().is_some_and(|steering| steering.is_console(request, client)) {
            return AtOnce::Admitted(None);
        }
        self.router.find(|| (request.method(), request.path()), &mut arrival.matches);
        let mut merged = None;
        let RoutePolicy { costs, options } = self.policy(&arrival.matches, &mut merged);
        let caller = self.caller(request, arrival);
        if !self.clients.deny.is_empty()
            && let Err(reason) = self.check_denied(&caller)
        {
            return AtOnce::Denied(Denial { route: options.route, ..Refusal::new(reason).into() });
        }
        if self.steering.as_ref().is_some_and(|steering| steering.blocks(&caller)) {
            return AtOnce::Denied(Denial {
                route: options.route,
                ..Refusal::new(Reason::Blocked).into()
            });
        }
        // A write on any route can outdate a stale copy, so its answer is watched.
        if options.is_guarded
            || (self.stale.is_some() && may_write(request.method()))
            || (self.shed == Some(true) && !overload::is_calm(self.context.clock.now()))
            || (Identity::quotas_are_in_use()
                && caller.identity().is_some_and(Identity::has_quotas))
        {
            return AtOnce::Guarded;
        }
        match &costs[..] {
            costs if options.is_shared => self.take_leased(&caller, costs, options.route),
            [cost] if self.limits[cost.limit as usize].has_one_key => {
                self.reserve_one(&caller, cost, options.route)
            }
            costs => self.reserve_several(&caller, costs, options.route),
        }
    }

    /// Charges a request's only limit to a lease. With several, one might have to be given back.
    #[inline(never)]
    fn take_leased<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        costs: &[Cost],
        route: Option<RouteId>,
    ) -> AtOnce<'r> {
        let [cost] = costs else { return AtOnce::Guarded };
        let (limit, mut only) = (&self.limits[cost.limit as usize], None);
        if limit.has_one_key
            && limit.store.has_leases()
            && let Err(refusal) = self
                .resolve(caller, cost, None, |claim, key| only = Some((claim, claim.digest(key))))
        {
            return AtOnce::Denied(Denial { route, ..refusal.into() });
        }
        let Some((claim, digest)) = only else { return AtOnce::Guarded };
        let Some(decision) = limit.store.take_leased(digest, &claim.plan.tier.quota, claim.cost)
        else {
            return AtOnce::Guarded;
        };
        claim.count(true, true);
        self.count_admitted(route);
        AtOnce::Admitted(Tightest::of(None, &claim, decision).status(self))
    }

    /// [`Self::reserve_several`] for one limit with one key, which needs no lists.
    #[inline(always)]
    fn reserve_one<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        cost: &Cost,
        route: Option<RouteId>,
    ) -> AtOnce<'r> {
        let mut only = None;
        let resolved = self.resolve(
            caller,
            cost,
            None,
            #[inline(always)]
            |claim, key| only = Some((claim, claim.digest(key))),
        );
        match (resolved, only) {
            (Ok(()), Some((claim, digest))) => {
                self.reserve(&[claim], &mut [claim.reservation(digest)], route)
            }
            (Ok(()), None) => self.reserve_several(caller, &[], route),
            (Err(refusal), _) => AtOnce::Denied(Denial { route, ..refusal.into() }),
        }
    }

    #[inline(never)]
    fn reserve_several<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        costs: &[Cost],
        route: Option<RouteId>,
    ) -> AtOnce<'r> {
        let mut claims = SmallVec::<[Claim<'r>; 4]>::new();
        let mut reservations = SmallVec::<[Reservation<'r>; 4]>::new();
        for cost in costs {
            let resolved = self.resolve(caller, cost, None, |claim, key| {
                reservations.push(claim.reservation(claim.digest(key)));
                claims.push(claim);
            });
            if let Err(refusal) = resolved {
                return AtOnce::Denied(Denial { route, ..refusal.into() });
            }
        }
        self.reserve(&claims, &mut reservations, route)
    }

    /// `reservations` has one entry for each of `claims`.
    #[inline(always)]
    fn reserve<'r>(
        &'r self,
        claims: &[Claim<'r>],
        reservations: &mut [Reservation<'r>],
        route: Option<RouteId>,
    ) -> AtOnce<'r> {
        let taken = reserve_all(reservations, self.context.clock.now());
        if !taken && reservations.iter().any(Reservation::may_pass_later) {
            return AtOnce::Guarded;
        }
        let mut tightest = None;
        for (claim, reservation) in claims.iter().zip(reservations) {
            claim.count(reservation.fits(), taken);
            // A decision takes several divisions, and is of use only to a refusal or a header.
            if !taken || self.header_styles.any() {
                tightest = Some(Tightest::of(tightest, claim, reservation.decision(taken)));
            }
        }
        if !taken && let Some(refusal) = tightest.and_then(Tightest::refusal) {
            return AtOnce::Denied(Denial { refusal, route, tightest, is_charged: false });
        }
        self.count_admitted(route);
        AtOnce::Admitted(tightest.and_then(|tightest| tightest.status(self)))
    }
}
