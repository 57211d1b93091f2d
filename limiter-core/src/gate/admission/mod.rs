//! Charges a request's limits: all of them, or none.

mod held;
mod verdict;

use std::sync::Arc;

use smallvec::SmallVec;

use self::held::Held;
use self::verdict::Tightest;
pub(super) use self::verdict::{Admission, Verdict, Wait};
use super::hints::Hints;
use super::identity::Caller;
use super::limit::{Level, LimitRule};
use super::request::RequestView;
use super::routes::Matches;
use super::rules::Rules;
use super::terms::{Cost, Guards, Terms};
use crate::algorithms::bucket::Demand;
use crate::limit::Charge;
use crate::store::memory::{Place, Request, reserve_all};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Moment;

/// A limit as it applies to one request.
#[derive(Debug, Clone, Copy)]
struct Claim {
    cost: Cost,
    /// An index into the limit's levels.
    level: usize,
}

impl Rules {
    #[inline(always)]
    pub(super) fn admit(self: &Arc<Self>, request: &impl RequestView, hints: &Hints) -> Admission {
        let now = self.context.clock.now();
        let mut matches = Matches::default();
        self.routes.find(request, &mut matches);
        let caller = Caller::new(request, &self.clients, &matches, hints);
        // The commonest case needs none of the bookkeeping for several limits.
        if let Some(rule) = matches.only()
            && let Some(cost) = rule.sole_cost
            && let limit = &self.limits[cost.limit]
            && let Some(level) = limit.level_for(&caller).map(|level| &limit.levels[level])
            && let Ok(mut request) = self.local_request(&caller, limit, level, cost.tokens)
        {
            request.found = request.place.reserve(request.demand.as_ref(), now, |_| true);
            let decision = request.decision();
            limit.note(&caller, !decision.is_allowed());
            self.count(cost, decision.is_allowed());
            if !decision.is_allowed() {
                return self.throttle(caller.request, limit, level, &decision, rule.terms.guards);
            }
            rule.counters.admitted.increment(1);
            return Admission::Open(self.report(limit, level, &decision));
        }
        self.charge_all(&caller, now)
    }

    #[inline(never)]
    fn charge_all(
        self: &Arc<Self>,
        caller: &Caller<'_, '_, impl RequestView>,
        now: Moment,
    ) -> Admission {
        let mut merged = Terms::default();
        let terms = Terms::of(caller.matches, &mut merged);
        let mut guards = terms.guards;
        if let (Some(_), Some(hook)) = (guards.backend, &self.context.hooks.priority) {
            guards.priority = hook(caller.request).or(guards.priority);
        }
        self.charge(caller, terms, guards, now).unwrap_or_else(|refusal| {
            // It is uncharged, so a stand-in would be unthrottled.
            Admission::Now(Verdict::refusing(
                refusal,
                Guards { route: guards.route, ..Guards::default() },
            ))
        })
    }

    #[inline(always)]
    fn charge(
        self: &Arc<Self>,
        caller: &Caller<'_, '_, impl RequestView>,
        terms: &Terms,
        guards: Guards,
        now: Moment,
    ) -> Result<Admission, Refusal> {
        let has_stand_in = || self.has_stand_in(guards, caller.request);
        if guards.fallback.is_none() {
            let backend =
                self.backend(guards).map(|b| b.check(guards.priority.unwrap_or_default(), now));
            let unserved = guards.switch().and(backend.unwrap_or(Ok(())));
            unserved.or_else(|refusal| if has_stand_in() { Ok(()) } else { Err(refusal) })?;
        }

        // Memory goes first: what it refuses never reaches Redis.
        let mut local = SmallVec::<[Request<'_>; 4]>::new();
        let mut claims = SmallVec::<[Claim; 4]>::new();
        let (mut held, mut outlives) = (None::<Box<Held>>, guards.expose == Some(true));
        for cost in &terms.costs {
            let limit = &self.limits[cost.limit];
            if limit.metered {
                held.get_or_insert_default().metered.push(limit.meter.name.clone());
            }
            if limit.shadow {
                // Not even a key that cannot be read may affect the response.
                if let Ok(Some(claim)) = self.claim(caller, *cost)
                    && let Ok(charge) = self.owned_charge(caller, claim)
                {
                    held.get_or_insert_default().shadows.push((claim, charge));
                }
                continue;
            }
            let blame = |reason| limit.refusal(reason);
            let Some(claim) = self.claim(caller, *cost).map_err(blame)? else { continue };
            if limit.meter.is_shared() {
                limit.note(caller, false);
                held.get_or_insert_default()
                    .push(claim, self.owned_charge(caller, claim).map_err(blame)?);
                continue;
            }
            let level = &limit.levels[claim.level];
            let request =
                self.local_request(caller, limit, level, claim.cost.tokens).map_err(blame)?;
            if level.tier.quota.leaky
                && terms.costs.iter().any(|other| self.limits[other.limit].meter.is_shared())
                && request.place.peek(request.demand.as_ref(), now).is_allowed()
            {
                // Its place in the queue is taken once Redis has agreed.
                held.get_or_insert_default().push(claim, Charge::like(&limit.meter, &request));
                continue;
            }
            outlives |= limit.is_settled_later();
            local.push(request);
            claims.push(claim);
        }
        let taken = reserve_all(&mut local, now);

        let at_once =
            held.is_none() && !outlives && local.iter().all(|r| r.decision().delay().is_none());
        if !taken || at_once {
            let mut tightest = Tightest::default();
            for (request, claim) in local.iter().zip(claims) {
                let decision = request.decision();
                self.limits[claim.cost.limit].note(caller, !decision.is_allowed());
                tightest.offer(self, claim, decision, taken);
            }
            return Ok(Admission::Now(tightest.verdict(self, guards)));
        }
        let mut held = held.unwrap_or_default();
        for (request, claim) in local.iter().zip(claims) {
            let limit = &self.limits[claim.cost.limit];
            limit.note(caller, false);
            held.push(claim, Charge::like(&limit.meter, request).taken_at(request.found));
        }
        let degradable = guards.fallback.is_some() || (guards.stale.is_some() && has_stand_in());
        Ok(held.admit(self, guards, degradable))
    }

    /// `None` if the limit leaves this request alone.
    #[inline(always)]
    fn claim(
        &self,
        caller: &Caller<'_, '_, impl RequestView>,
        cost: Cost,
    ) -> Result<Option<Claim>, Reason> {
        let limit = &self.limits[cost.limit];
        if !limit.except.is_empty() && limit.except.contains(caller.address()?) {
            return Ok(None);
        }
        let tokens =
            || limit.cost_fn.as_ref().and_then(|cost| cost(caller.request)).unwrap_or(cost.tokens);
        Ok(limit
            .level_for(caller)
            .map(|level| Claim { cost: Cost { tokens: tokens(), ..cost }, level }))
    }

    #[inline(always)]
    fn local_request<'a>(
        &self,
        caller: &Caller<'_, '_, impl RequestView>,
        limit: &'a LimitRule,
        Level { tier, .. }: &'a Level,
        cost: u64,
    ) -> Result<Request<'a>, Reason> {
        let mut key = self.digester.writer();
        caller.write_key(&limit.key, &mut key)?;
        let place = Place { table: &limit.meter.table, tier, digest: key.finish() };
        Ok(Request::new(place, Demand::new(&tier.quota, cost)))
    }

    /// A charge that is yet to be made.
    fn owned_charge(
        &self,
        caller: &Caller<'_, '_, impl RequestView>,
        claim: Claim,
    ) -> Result<Charge, Reason> {
        let limit = &self.limits[claim.cost.limit];
        let level = &limit.levels[claim.level];
        #[cfg(feature = "redis")]
        if limit.meter.is_shared() {
            let mut key = crate::store::redis::EncodedKey::default();
            caller.write_key(&limit.key, &mut key)?;
            return Ok(limit.remote_charge(level, key, claim.cost.tokens, &self.digester));
        }
        Ok(Charge::like(
            &limit.meter,
            &self.local_request(caller, limit, level, claim.cost.tokens)?,
        ))
    }
}
