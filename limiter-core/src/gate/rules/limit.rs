//! One named limit, ready for requests.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::context::{Context, CostFn, Hooks};
use super::counters::LimitCounters;
use super::key::key_sources;
use super::plans::{Allowed, IdentityPlans, PlanRule, PlanRules};
use super::quota::{ban_rule, check_pairings, quota};
use super::registry::{Draft, LimitEntry};
use super::statuses::StatusSet;
use super::steering::{LimitSteering, Steering};
use crate::algorithms::ban::BanRule;
use crate::config::{Limit, Route};
use crate::gate::identity::{Clients, Conditions, KeySource, LimitHints, Networks};
use crate::gate::routes::RouteId;
use crate::limit::{Bans, Digest, LimitStore, Turns, require_max_keys};
use crate::values::error::{ConfigError, require};
use crate::values::key::Key;
use crate::values::key_part::KeyPart;
use crate::values::problem;
use crate::values::quota::Quota;
use crate::values::rate::Span;
use crate::values::refusal::{Reason, Refusal};

pub(crate) struct LimitRule {
    pub(crate) store: LimitStore,
    pub(crate) plans: PlanRules,
    pub(crate) key: Vec<KeySource>,
    /// False if a request can have several keys, as it can send a cookie several times.
    pub(crate) has_one_key: bool,
    /// Whether a part of its key is in the request's body.
    pub(crate) needs_body: bool,
    pub(crate) except: Networks,
    /// Whether an `except`, a condition or a plan can change what applies to a request.
    pub(crate) depends_on_caller: bool,
    /// Its `when` and `unless`, if it has either.
    pub(crate) conditions: Option<Box<Conditions>>,
    /// What its refusals have in place of 429.
    pub(crate) status: u16,
    pub(crate) shadow: bool,
    pub(crate) metered: bool,
    pub(crate) charge_on: Option<StatusSet>,
    pub(crate) cost_fn: Option<CostFn>,
    max_keys: u64,
    /// Counts the checks from a handler, which have no route.
    pub(crate) handler_counters: LimitCounters,
    /// The body of its usual refusal, made once because a flood is when speed matters.
    pub(super) problem: Bytes,
    pub(crate) hints: Arc<LimitHints>,
    pub(crate) turns: Arc<Turns>,
    pub(crate) is_keyed_by_user: bool,
    /// Set while the gate has a console.
    pub(crate) steering: Option<Arc<LimitSteering>>,
}

impl LimitRule {
    pub(super) fn new(
        name: &str,
        limit: &Limit,
        routes: &[(String, Route)],
        clients: &Clients,
        context: &Context,
        steering: Option<&Steering>,
        registry: &mut Draft<'_>,
    ) -> Result<Self, ConfigError> {
        let quota = quota(&limit.size, limit)?;
        check_pairings(limit)?;
        require_max_keys(limit.max_keys)?;
        let lists_it = |route: &Route| route.cost_for(name).is_some();
        let key = key_sources("key", &limit.key, routes, lists_it, context)?;
        let except = Networks::parse("except", &limit.except)?;
        let ban = limit.ban.map(ban_rule).transpose()?;
        let LimitEntry { keys, bans, holds, hints, turns } = registry.limit(name, limit, quota);
        let bans = bans.zip(ban).map(|(keys, rule)| Bans { keys, rule, holds });
        // Every request for a limit with bans must ask Redis anyway.
        let may_lease = limit.lease && ban.is_none();
        let store = LimitStore { keys, bans, on_outage: limit.on_outage, may_lease };
        let state = &store.keys.state;
        let status = limit.status.unwrap_or(429);
        require((400..600).contains(&status), "status", "must be from 400 to 599, such as 503")?;
        let status = status as u16;
        let listed_by = || {
            let users = RouteId::all().zip(routes).filter(|(_, (_, route))| lists_it(route));
            users.map(|(id, _)| id).collect()
        };
        let refusal = Refusal::new(Reason::RateLimited).by(&state.name).with_limit_status(status);
        Ok(Self {
            plans: PlanRules::new(limit, &store, &key, clients)?,
            key,
            has_one_key: !limit.key.iter().any(|part| matches!(part, KeyPart::Cookie(_))),
            needs_body: limit.key.iter().any(KeyPart::is_in_body),
            depends_on_caller: !(except.is_empty()
                && clients.except.is_empty()
                && limit.plans.is_empty())
                || steering.is_some_and(Steering::allows_some)
                || limit.when.is_some()
                || limit.unless.is_some(),
            except,
            conditions: Conditions::new(limit, listed_by)?.map(Box::new),
            status,
            shadow: limit.shadow,
            metered: limit.metered,
            charge_on: limit.charge_on.as_deref().map(StatusSet::new).transpose()?,
            cost_fn: context.hooks.costs.get(&name.to_ascii_lowercase()).cloned(),
            max_keys: limit.max_keys,
            handler_counters: LimitCounters::new(&state.labels, "handler", limit.shadow),
            problem: problem::body(&refusal),
            hints,
            turns,
            is_keyed_by_user: limit.key.contains(&KeyPart::User),
            steering: steering.and_then(|steering| steering.limit(name)),
            store,
        })
    }

    /// Applies the limit's quotas to its keys. It is called once all rules are known to be valid.
    pub(super) fn activate(&self) {
        self.store.keys.state.configure(self.plans.tiers(), self.max_keys);
        self.store.bans.iter().for_each(|bans| bans.keys.state.set_max_keys(self.max_keys));
    }

    #[inline]
    pub(crate) fn name(&self) -> &Arc<str> {
        &self.store.keys.state.name
    }

    /// Whether the short path can charge this limit: it is in memory or may be leased, has no bans, and its
    /// charges are final.
    pub(super) fn suits_short_path(&self, hooks: &Hooks) -> bool {
        // A request that finds a leaky bucket busy, or no lease, is resolved again on the guarded path, which
        // would run the key and cost hooks of all its limits twice.
        let is_shared = self.store.keys.shared.is_some();
        let repeats_hooks =
            (self.has_queue() || is_shared) && !(hooks.keys.is_empty() && hooks.costs.is_empty());
        !self.shadow
            && !self.needs_body
            && !self.is_settled_later()
            && (!is_shared || self.store.may_lease)
            && self.store.bans.is_none()
            && !repeats_hooks
    }

    /// Whether requests may wait for it.
    #[inline]
    pub(crate) fn has_queue(&self) -> bool {
        self.plans.base.tier.quota.is_leaky()
    }

    /// Whether the handler's answer can change the charge.
    #[inline]
    pub(crate) fn is_provisional(&self) -> bool {
        self.metered || self.charge_on.is_some()
    }

    /// Whether the charge is a place in flight.
    #[inline]
    pub(crate) fn has_places(&self) -> bool {
        self.plans.base.tier.quota.is_concurrency()
    }

    /// Whether the charge stays open while the handler runs.
    #[inline]
    pub(crate) fn is_settled_later(&self) -> bool {
        self.is_provisional() || self.has_places()
    }

    /// What applies on `plan`, which is the base quota if the plan is unknown. An identity's `own_quota`, which comes
    /// with a place to keep it, stands in for any but a blocked one.
    #[inline]
    pub(crate) fn allowed<'r>(
        &'r self,
        plan: Option<&str>,
        own_quota: Option<(Quota, &'r IdentityPlans)>,
    ) -> Allowed<&'r PlanRule> {
        let named = plan.and_then(|plan| self.plans.named(plan));
        if let Some((quota, room)) = own_quota.filter(|_| !matches!(named, Some(Allowed::Blocked)))
        {
            match quota.adapted_to(&self.plans.base.tier.quota) {
                Ok(quota) => return Allowed::Quota(room.keep(quota)),
                Err(error) => self.hints.unfit_quota(self.name(), &quota, &error),
            }
        }
        if let (Some(plan), None) = (plan, &named) {
            self.hints.unknown_plan(self.name(), plan);
        }
        named.unwrap_or(Allowed::Quota(&self.plans.base))
    }

    /// What applies to `key`, where `allowed` applies to its caller's other keys. No override lifts a block.
    #[inline(always)]
    pub(crate) fn allowed_for<'r>(
        &'r self,
        key: impl Key,
        allowed: Allowed<&'r PlanRule>,
    ) -> Allowed<&'r PlanRule> {
        let allowed = match self.plans.overriding(|| self.store.digest(&key)) {
            Some(own) if !matches!(allowed, Allowed::Blocked) => own,
            _ => allowed,
        };
        match &self.steering {
            Some(steering) if steering.has_quotas() && !matches!(allowed, Allowed::Blocked) => {
                let is_on_base =
                    matches!(allowed, Allowed::Quota(own) if std::ptr::eq(own, &self.plans.base));
                steering.allowed(key, is_on_base).unwrap_or(allowed)
            }
            _ => allowed,
        }
    }

    /// Whether an operator has changed the quota of some keys.
    #[inline(always)]
    pub(crate) fn has_changed_quotas(&self) -> bool {
        self.steering.as_ref().is_some_and(|steering| steering.has_quotas())
    }

    /// Shows `key` to the top keys, if they are collected, and returns what its decision is counted under.
    #[inline(always)]
    pub(crate) fn see(&self, key: impl Key) -> Digest {
        let Some(steering) = &self.steering else { return Digest::default() };
        let digest = self.store.digest(&key);
        steering.see(digest, key);
        digest
    }

    pub(super) fn check_cost(&self, cost: u64) -> Result<(), ConfigError> {
        let (name, burst) = (self.name(), self.plans.smallest_burst);
        require(cost > 0, "limits", format_args!("the cost for `{name}` must be at least 1"))?;
        let fix = "lower the cost or make the quota larger";
        let never =
            format_args!("a cost of {cost} never fits the burst of `{name}`, {burst}; {fix}");
        require(cost <= burst, "limits", never)
    }
}

impl fmt::Display for LimitRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key: Vec<_> = self.key.iter().map(|source| source.part.to_string()).collect();
        let store = if self.store.keys.shared.is_some() { "Redis" } else { "memory" };
        write!(
            f,
            "{}: {}, by {}, in {store}",
            self.name(),
            self.plans.base.tier.quota,
            key.join(" + ")
        )?;
        write!(f, "{}", self.plans)?;
        if let Some(Bans { rule: BanRule { first, max }, .. }) = self.store.bans {
            write!(f, "; bans for {} up to {}", Span(first), Span(max))?;
        }
        if let Some(statuses) = &self.charge_on {
            write!(f, "; charged on {statuses}")?;
        }
        if let Some(conditions) = &self.conditions {
            write!(f, "{conditions}")?;
        }
        if self.status != 429 {
            write!(f, "; status {}", self.status)?;
        }
        let flags = [(self.metered, "; metered"), (self.shadow, "; shadow")];
        flags.into_iter().filter(|(on, _)| *on).try_for_each(|(_, flag)| f.write_str(flag))
    }
}
