//! Charges a request's limits: all of them, or none.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;

use smallvec::SmallVec;

use super::headers::Report;
use super::hints::Hints;
use super::identity::Caller;
use super::limit::{Level, LimitRule};
use super::plan::{Cost, Guards, Plan};
use super::request::RequestView;
use super::routes::Matches;
use super::rules::Rules;
use crate::decisions::bucket::Demand;
use crate::decisions::decision::Decision;
use crate::stores::memory::{Place, Request, reserve_all};
use crate::tools::backend::Slot;
use crate::tools::meter::{Charge, Pending};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Moment;

/// What the limits have said about a request.
pub(super) struct Verdict {
    pub(super) refusal: Option<Refusal>,
    pub(super) guards: Guards,
    pub(super) report: Option<Report>,
    /// Set if the request has waited for one.
    pub(super) slot: Option<Slot>,
}

impl Verdict {
    #[inline(always)]
    fn of(
        rules: &Rules,
        limit: &LimitRule,
        level: &Level,
        decision: &Decision,
        guards: Guards,
    ) -> Self {
        let refusal = |reason| limit.refusal(reason).retry_in(decision.retry_after());
        let report = || Report::new(rules.families, &limit.meter.name, &level.policy, decision);
        Self {
            refusal: decision.reason().map(refusal),
            guards,
            report: rules.families.any().then(report),
            slot: None,
        }
    }

    fn refusing(refusal: Refusal, guards: Guards) -> Self {
        Self { refusal: Some(refusal), guards, report: None, slot: None }
    }
}

pub(super) type Wait = Pin<Box<dyn Future<Output = Verdict> + Send>>;

pub(super) enum Admission {
    /// Admitted, to a route with no guards.
    Open(Option<Report>),
    Now(Verdict),
    /// After Redis or a leaky bucket's delay. Dropping it gives the charges back.
    Later(Wait),
}

impl From<Verdict> for Admission {
    #[inline(always)]
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict { refusal: None, guards, report, .. } if guards == Guards::default() => {
                Self::Open(report)
            }
            _ => Self::Now(verdict),
        }
    }
}

/// Picks the limit that a response describes: the refusal with the longest wait or, with none, the
/// bucket with the least left.
#[derive(Default)]
struct Tightest<'a>(Option<(&'a LimitRule, &'a Level, Decision)>);

impl<'a> Tightest<'a> {
    #[inline]
    fn offer(&mut self, limit: &'a LimitRule, level: &'a Level, decision: Decision) {
        let rank = |decision: &Decision| {
            let never = decision.reason() == Some(Reason::CostTooHigh);
            let left = std::cmp::Reverse(decision.remaining());
            (never, decision.retry_after(), left, decision.reset_after())
        };
        if self.0.as_ref().is_none_or(|(.., known)| rank(&decision) > rank(known)) {
            self.0 = Some((limit, level, decision));
        }
    }

    #[inline]
    fn verdict(&self, rules: &Rules, guards: Guards) -> Verdict {
        match &self.0 {
            Some((limit, level, decision)) => Verdict::of(rules, limit, level, decision, guards),
            None => Verdict { refusal: None, guards, report: None, slot: None },
        }
    }
}

impl Rules {
    #[inline(always)]
    pub(super) fn admit(self: &Arc<Self>, request: &impl RequestView, hints: &Hints) -> Admission {
        let now = self.context.clock.now();
        let mut matches = Matches::default();
        self.routes.find(request, &mut matches);
        let caller = Caller::new(request, &self.clients, &matches, hints);
        // The commonest case needs none of the bookkeeping for several limits.
        let Some(Cost { limit, tokens }) = matches.only().and_then(|rule| rule.sole_cost) else {
            return self.charge_all(&caller, now);
        };
        let limit = &self.limits[limit];
        let mut request = match self.local_request(&caller, limit, tokens) {
            Ok(request) => request,
            Err(reason) => {
                return Verdict::refusing(limit.refusal(reason), Guards::default()).into();
            }
        };
        request.found = request.place.reserve(request.demand.as_ref(), now, |_| true);
        let decision = request.decision();
        limit.note(&caller, !decision.is_allowed());
        Verdict::of(self, limit, &limit.level, &decision, Guards::default()).into()
    }

    #[inline(never)]
    fn charge_all(
        self: &Arc<Self>,
        caller: &Caller<'_, '_, impl RequestView>,
        now: Moment,
    ) -> Admission {
        let mut merged = Plan::default();
        let plan = Plan::of(caller.matches, &mut merged);
        let mut guards = plan.guards;
        if let (Some(_), Some(hook)) = (guards.backend, &self.context.hooks.priority) {
            guards.priority = hook(caller.request).or(guards.priority);
        }
        self.charge(caller, plan, guards, now).unwrap_or_else(|refusal| {
            // It is uncharged, so a stand-in would be unthrottled.
            Verdict::refusing(refusal, Guards::default()).into()
        })
    }

    #[inline(always)]
    fn charge(
        self: &Arc<Self>,
        caller: &Caller<'_, '_, impl RequestView>,
        plan: &Plan,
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
        let mut local_limits = SmallVec::<[usize; 4]>::new();
        let mut held = Held::default();
        for cost in &plan.costs {
            let limit = &self.limits[cost.limit];
            let blame = |reason| limit.refusal(reason);
            if !limit.except.is_empty() && limit.except.contains(caller.address().map_err(blame)?) {
                continue;
            }
            #[cfg(feature = "redis")]
            if limit.meter.is_shared() {
                held.push(
                    cost.limit,
                    self.remote_charge(caller, limit, cost.tokens).map_err(blame)?,
                );
                continue;
            }
            let request = self.local_request(caller, limit, cost.tokens).map_err(blame)?;
            if limit.level.tier.quota.leaky
                && plan.costs.iter().any(|other| self.limits[other.limit].meter.is_shared())
                && request.place.peek(request.demand.as_ref(), now).is_allowed()
            {
                // Its place in the queue is taken once Redis has agreed.
                held.push(cost.limit, Charge::like(&limit.meter, &request));
                continue;
            }
            local.push(request);
            local_limits.push(cost.limit);
        }
        let taken = reserve_all(&mut local, now);

        let (mut tightest, mut delayed) = (Tightest::default(), false);
        for (request, limit) in local.iter().zip(&local_limits) {
            let (limit, decision) = (&self.limits[*limit], request.decision());
            delayed |= decision.delay().is_some();
            limit.note(caller, !decision.is_allowed());
            if !taken || self.families.any() {
                tightest.offer(limit, &limit.level, decision);
            }
        }
        if !taken || (!delayed && held.limits.is_empty()) {
            return Ok(tightest.verdict(self, guards).into());
        }
        for (request, limit) in local.iter().zip(local_limits) {
            held.push(
                limit,
                Charge::like(&self.limits[limit].meter, request).taken_at(request.found),
            );
        }
        let degradable = guards.fallback.is_some() || (guards.stale.is_some() && has_stand_in());
        Ok(Admission::Later(Box::pin(self.clone().wait(held, guards, degradable))))
    }

    #[inline(always)]
    fn local_request<'a>(
        &self,
        caller: &Caller<'_, '_, impl RequestView>,
        limit: &'a LimitRule,
        cost: u64,
    ) -> Result<Request<'a>, Reason> {
        let (tier, mut key) = (&limit.level.tier, self.digester.writer());
        caller.write_key(&limit.key, &mut key)?;
        let place = Place { table: &limit.meter.table, tier, digest: key.finish() };
        Ok(Request::new(place, Demand::new(&tier.quota, cost)))
    }

    #[cfg(feature = "redis")]
    fn remote_charge(
        &self,
        caller: &Caller<'_, '_, impl RequestView>,
        limit: &LimitRule,
        cost: u64,
    ) -> Result<Charge, Reason> {
        let demand = Demand::new(&limit.level.tier.quota, cost);
        let mut key = crate::stores::redis::EncodedKey::default();
        caller.write_key(&limit.key, &mut key)?;
        limit.note(caller, false);
        let digest = self.digester.digest(key.as_bytes());
        let remote =
            crate::tools::meter::Remote { key, on_outage: limit.on_outage, backdate: true };
        Ok(Charge::new(limit.meter.clone(), limit.level.tier, digest, demand).remote(remote))
    }

    async fn wait(
        self: Arc<Self>,
        #[allow(unused_mut)] mut held: Held,
        guards: Guards,
        degradable: bool,
    ) -> Verdict {
        #[cfg(feature = "redis")]
        let outage = {
            use crate::tools::meter::{charge_queues, charge_remote};
            let outage = charge_remote(&mut held.charges.0).await.is_err();
            if !outage || degradable {
                charge_queues(&mut held.charges.0);
            }
            outage
        };
        #[cfg(not(feature = "redis"))]
        let outage = false;
        let mut tightest = Tightest::default();
        for (charge, limit) in held.charges.0.iter().zip(&held.limits) {
            let limit = &self.limits[*limit];
            if let Some(decision) = charge.decision() {
                tightest.offer(limit, &limit.level, decision);
            }
        }
        let verdict = tightest.verdict(&self, guards);
        // A degraded answer is throttled like any other, as far as that is possible.
        if verdict.refusal.is_none() && (!outage || degradable) {
            if let Some(delay) = held.charges.delay() {
                self.context.clock.timer(self.context.clock.now() + delay).await;
            }
            held.charges.keep();
        }
        if outage && verdict.refusal.is_none() {
            let refusal = Refusal::new(Reason::StoreUnavailable).retry_in(Refusal::SOON);
            return Verdict::refusing(refusal, guards);
        }
        verdict
    }
}

/// The charges of a request that has to wait.
#[derive(Default)]
struct Held {
    charges: Pending,
    /// For each charge, an index into [`Rules::limits`].
    limits: SmallVec<[usize; 2]>,
}

impl Held {
    fn push(&mut self, limit: usize, charge: Charge) {
        self.limits.push(limit);
        self.charges.0.push(charge);
    }
}
