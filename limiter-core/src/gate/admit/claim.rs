//! What a request asks of each limit, and what the limits' decisions add up to.

use crate::gate::identity::{Caller, Client, Identity, RequestKey, RequestView};
use crate::gate::respond::QuotaStatus;
use crate::gate::routes::{Matches, RouteId};
use crate::gate::rules::{
    Allowed, Cost, IdentityPlans, LimitCounters, LimitRule, PlanRule, Rules, Salt,
};
use crate::limit::{Charge, Digest, Reservation, Terms};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::refusal::{Reason, Refusal};

/// What is found out about every request first, on either path.
#[derive(Default)]
pub(crate) struct Arrival {
    pub(crate) matches: Matches,
    pub(crate) client: Client,
}

/// One limit as it applies to one request.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'r> {
    pub(crate) limit: &'r LimitRule,
    /// The quota that applies to the request.
    pub(crate) plan: &'r PlanRule,
    pub(crate) cost: u64,
    pub(crate) counters: &'r LimitCounters,
    /// For a request to a limit that is keyed by `user`: whether it has an `Identity`.
    pub(crate) has_identity: Option<bool>,
    /// See [`LimitRule::see`].
    pub(crate) seen: Digest,
}

impl<'r> Claim<'r> {
    /// A claim without a route, which is counted as a handler's.
    pub(crate) fn new(limit: &'r LimitRule, plan: &'r PlanRule, cost: u64) -> Self {
        let (counters, seen) = (&limit.handler_counters, Digest::default());
        Self { limit, plan, cost, counters, has_identity: None, seen }
    }

    /// What stands for `key` in memory, under this claim's quota.
    #[inline(always)]
    pub(super) fn digest(&self, key: impl Key) -> Digest {
        match self.limit.steering {
            // The top keys have hashed it already.
            Some(_) if self.plan.salt == Salt::NONE => self.seen,
            _ => self.limit.store.digest((key, self.plan.salt)),
        }
    }

    /// The attempt to take the cost at once from the key with this `digest`.
    #[inline(always)]
    pub(super) fn reservation(&self, digest: Digest) -> Reservation<'r> {
        self.limit.store.reservation(&self.plan.tier, digest, self.cost)
    }

    /// The charge to `key`, which is yet to be made.
    #[inline(always)]
    pub(crate) fn charge(&self, key: impl Key, is_provisional: bool) -> Charge {
        let quota_varies = self.limit.plans.has_plans()
            || self.limit.has_changed_quotas()
            || Identity::quotas_are_in_use();
        self.limit.store.charge(
            (key, self.plan.salt),
            Terms { is_provisional, quota_varies, ..Terms::new(self.plan.tier, self.cost) },
        )
    }

    /// Counts the refusal of a caller whose plan or override is blocked, and returns it.
    #[cold]
    pub(crate) fn block(&self) -> Refusal {
        self.count(false, false);
        Refusal::new(Reason::Blocked).by(self.limit.name())
    }

    /// Counts the limit's decision in the metrics. `taken` is whether all of the request's limits
    /// were charged: a limit that allowed a request which another refused is not counted.
    #[inline(always)]
    pub(super) fn count(&self, allowed: bool, taken: bool) {
        if taken || !allowed {
            self.counters.count(&self.limit.store.keys.state, allowed);
            self.limit.steering.iter().for_each(|steering| steering.count(self.seen, allowed));
        }
        if let Some(has_identity) = self.has_identity {
            self.limit.hints.saw_request(self.limit.name(), has_identity, !allowed);
        }
    }
}

/// The limit that came closest to refusing a request, or refused it, and its decision. The quota
/// headers describe this one.
#[derive(Clone, Copy)]
pub(crate) struct Tightest<'r> {
    pub(crate) limit: &'r LimitRule,
    plan: &'r PlanRule,
    pub(crate) decision: Decision,
}

impl<'r> Tightest<'r> {
    /// The tighter of `known` and the `decision` on `claim`.
    #[inline(always)]
    pub(super) fn of(known: Option<Self>, claim: &Claim<'r>, decision: Decision) -> Self {
        match known {
            Some(known) if !decision.is_tighter_than(&known.decision) => known,
            _ => Self { limit: claim.limit, plan: claim.plan, decision },
        }
    }

    /// `None` if the limit has allowed the request.
    #[inline(always)]
    pub(super) fn refusal(self) -> Option<Refusal> {
        Some(self.decision.refusal()?.by(self.limit.name()).with_limit_status(self.limit.status))
    }

    /// `None` if the gate sends no quota headers.
    #[inline(always)]
    pub(crate) fn status(&self, rules: &Rules) -> Option<QuotaStatus> {
        QuotaStatus::new(
            rules.header_styles,
            self.limit.name(),
            || self.plan.ietf_policy(self.limit.name()),
            &self.decision,
        )
    }
}

/// A [`Refusal`], with what its response needs: the route to count it on, and the quota to report.
pub(crate) struct Denial<'r> {
    pub(crate) refusal: Refusal,
    /// The request's most specific rule.
    pub(crate) route: Option<RouteId>,
    pub(crate) tightest: Option<Tightest<'r>>,
    /// Whether the request has passed its limits, and so may get a degraded answer, which would
    /// otherwise be unthrottled. Limits with `metered` or `charge_on` are given back all the same if
    /// the handler never ran.
    pub(crate) is_charged: bool,
}

impl From<Refusal> for Denial<'_> {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, route: None, tightest: None, is_charged: false }
    }
}

impl Rules {
    #[inline(always)]
    pub(crate) fn caller<'a, R: RequestView>(
        &'a self,
        request: &'a R,
        arrival: &'a Arrival,
    ) -> Caller<'a, R> {
        Caller::new(
            request,
            &self.router,
            &arrival.matches,
            &self.clients,
            &self.context.hints,
            arrival.client,
        )
    }

    /// Fails for a client in `client.deny`, and for one whose address is unknown, as it may be there.
    #[inline(never)]
    pub(super) fn check_denied(&self, caller: &Caller<'_, impl RequestView>) -> Result<(), Reason> {
        if self.clients.deny.contains(caller.address()?) { Err(Reason::Blocked) } else { Ok(()) }
    }

    /// What `limit` allows this caller, whatever its key; `None` if the limit does not apply.
    #[inline(never)]
    fn allowed<'r>(
        &self,
        limit: &'r LimitRule,
        caller: &Caller<'_, impl RequestView>,
        identity_plans: Option<&'r IdentityPlans>,
    ) -> Result<Option<Allowed<&'r PlanRule>>, Reason> {
        let except = &self.clients.except;
        if (!except.is_empty() && caller.address().is_ok_and(|address| except.contains(address)))
            || self.steering.as_ref().is_some_and(|steering| steering.allows(caller))
            || limit.conditions.as_ref().is_some_and(|conditions| !conditions.hold(caller))
            || (!limit.except.is_empty() && limit.except.contains(caller.address()?))
        {
            return Ok(None);
        }
        let own_quota =
            identity_plans.and_then(|room| Some((caller.identity()?.quota(limit.name())?, room)));
        let plan = limit.plans.has_plans().then(|| caller.identity()?.plan()).flatten();
        // Without overrides, the key of an unlimited caller cannot matter, and need not be readable.
        let may_count = |own: &Allowed<_>| {
            !matches!(own, Allowed::Unlimited)
                || limit.plans.has_overrides()
                || limit.has_changed_quotas()
        };
        Ok(Some(limit.allowed(plan, own_quota)).filter(may_count))
    }

    /// Calls `visit` with what `cost` asks of its limit for this caller, once for each key. It is
    /// not called for a caller in an `except`, unless the limit's conditions hold, or if the caller's quota is
    /// unlimited. An identity's own quota counts only if there is room to keep it, in `identity_plans`.
    #[inline(always)]
    pub(crate) fn resolve<'r>(
        &'r self,
        caller: &Caller<'_, impl RequestView>,
        cost: &Cost,
        identity_plans: Option<&'r IdentityPlans>,
        mut visit: impl FnMut(Claim<'r>, RequestKey<'_>),
    ) -> Result<(), Refusal> {
        let limit = &self.limits[cost.limit as usize];
        let blame = |reason: Reason| Refusal::new(reason).by(limit.name());
        let identity_plans = identity_plans.filter(|_| Identity::quotas_are_in_use());
        let mut allowed = Allowed::Quota(&limit.plans.base);
        if limit.depends_on_caller || identity_plans.is_some() {
            let Some(own) = self.allowed(limit, caller, identity_plans).map_err(blame)? else {
                return Ok(());
            };
            allowed = own;
        }
        let claim = Claim {
            limit,
            plan: &limit.plans.base,
            cost: limit
                .cost_fn
                .as_ref()
                .and_then(|cost| cost(caller.request))
                .unwrap_or(cost.tokens),
            counters: &self.limit_counters[cost.counters as usize],
            has_identity: limit.is_keyed_by_user.then(|| caller.identity().is_some()),
            seen: Digest::default(),
        };
        let mut blocked = matches!(allowed, Allowed::Blocked).then_some(claim.seen);
        if blocked.is_none() {
            let visited = caller.keys(
                &limit.key,
                #[inline(always)]
                |key| match (limit.allowed_for(key, allowed), limit.see(key)) {
                    (Allowed::Quota(plan), seen) => visit(Claim { plan, seen, ..claim }, key),
                    (Allowed::Unlimited, _) => {}
                    (Allowed::Blocked, seen) => blocked = Some(seen),
                },
            );
            visited.map_err(blame)?;
        }
        match blocked {
            Some(seen) => Err(Claim { seen, ..claim }.block()),
            None => Ok(()),
        }
    }
}
