//! One named limit, ready for requests.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::context::{Context, CostFn, Hooks};
use super::counters::LimitCounters;
use super::key::key_sources;
use super::registry::{Draft, LimitEntry};
use super::statuses::StatusSet;
use crate::config::{Allowance, Limit, Plan, Route, Size};
use crate::gate::identity::{Conditions, KeySource, LimitHints, Networks};
use crate::gate::respond::ietf_policy;
use crate::gate::routes::RouteId;
use crate::limit::{LimitStore, Plans, Tier, Turns, require_max_keys};
use crate::values::error::{ConfigError, field, require};
use crate::values::key_part::KeyPart;
use crate::values::problem;
use crate::values::rate::Rate;
use crate::values::refusal::{Reason, Refusal};

const MAX_PLANS: usize = 100;

pub(crate) struct LimitRule {
    pub(crate) store: LimitStore,
    pub(crate) base: PlanRule,
    /// By name; `None` for an unlimited plan.
    pub(crate) plans: Vec<(String, Option<PlanRule>)>,
    pub(crate) key: Vec<KeySource>,
    /// False if a request can have several keys, as it can send a cookie several times.
    pub(crate) has_one_key: bool,
    /// Whether a part of its key is in the request's body.
    pub(crate) needs_body: bool,
    pub(crate) except: Networks,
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
}

/// The quota of one of a limit's plans, or its base quota.
pub(crate) struct PlanRule {
    pub(crate) tier: Tier,
    rate: Rate,
    /// The value of `RateLimit-Policy`.
    pub(crate) ietf_policy: Bytes,
}

impl LimitRule {
    pub(super) fn new(
        name: &str,
        limit: &Limit,
        routes: &[(String, Route)],
        context: &Context,
        registry: &mut Draft<'_>,
    ) -> Result<Self, ConfigError> {
        let (_, quota) = limit.size.quota(limit.algorithm)?;
        require_max_keys(limit.max_keys)?;
        let lists_it = |route: &Route| {
            route.limits.iter().any(|(own, _)| own.trim().eq_ignore_ascii_case(name))
        };
        let key = key_sources("key", &limit.key, routes, lists_it, context)?;
        let except = Networks::parse("except", &limit.except)?;
        let LimitEntry { state, shared, hints, turns } = registry.limit(name, limit, quota);
        let rule = |size: &Size| {
            let (queue, max_wait) =
                (size.queue.or(limit.size.queue), size.max_wait.or(limit.size.max_wait));
            let (rate, quota) = Size { queue, max_wait, ..size.clone() }.quota(limit.algorithm)?;
            Ok(PlanRule { tier: state.tier(quota)?, rate, ietf_policy: ietf_policy(name, rate) })
        };
        let mut plans = Vec::<(String, _)>::new();
        require(limit.plans.len() <= MAX_PLANS, "plans", "must have at most 100 entries")?;
        for (plan, Plan(allowance)) in &limit.plans {
            let size = match allowance {
                Allowance::Sized(size) => Some(size),
                Allowance::Unlimited | Allowance::Blocked => None,
            };
            let is_new = plans.iter().all(|(known, _)| !known.eq_ignore_ascii_case(plan));
            let rule = require(is_new, "", "is defined twice; letter case makes no difference")
                .and_then(|()| size.map(rule).transpose());
            plans.push((plan.clone(), rule.map_err(|error| error.within(field("plans", plan)))?));
        }
        let status = limit.status.unwrap_or(429);
        require((400..600).contains(&status), "status", "must be from 400 to 599, such as 503")?;
        let status = status as u16;
        let listed_by = || {
            let users = RouteId::all().zip(routes).filter(|(_, (_, route))| lists_it(route));
            users.map(|(id, _)| id).collect()
        };
        let refusal = Refusal::new(Reason::RateLimited).by(&state.name).with_limit_status(status);
        Ok(Self {
            base: rule(&limit.size)?,
            key,
            has_one_key: !limit.key.iter().any(|part| matches!(part, KeyPart::Cookie(_))),
            needs_body: limit.key.iter().any(KeyPart::is_in_body),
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
            store: LimitStore {
                state,
                shared,
                on_outage: limit.on_outage,
                has_plans: !plans.is_empty(),
            },
            plans,
        })
    }

    /// Applies the limit's quotas to its buckets. It is called once all rules are known to be valid.
    pub(super) fn activate(&self) {
        let named =
            self.plans.iter().map(|(name, rule)| (name.clone(), rule.as_ref().map(|l| l.tier)));
        self.store
            .state
            .configure(Plans { base: self.base.tier, named: named.collect() }, self.max_keys);
    }

    #[inline]
    pub(crate) fn name(&self) -> &Arc<str> {
        &self.store.state.name
    }

    /// Whether the short path can charge this limit: it is in memory, and its charges are final.
    pub(super) fn suits_short_path(&self, hooks: &Hooks) -> bool {
        // A request that finds a leaky bucket busy is resolved again on the guarded path, which
        // would run the key and cost hooks of all its limits twice.
        let repeats_hooks = self.has_queue() && !(hooks.keys.is_empty() && hooks.costs.is_empty());
        !self.shadow
            && !self.needs_body
            && !self.is_settled_later()
            && self.store.shared.is_none()
            && !repeats_hooks
    }

    /// Whether requests may wait for it.
    #[inline]
    pub(crate) fn has_queue(&self) -> bool {
        self.base.tier.quota.is_leaky()
    }

    /// Whether the handler's answer can change the charge.
    #[inline]
    pub(crate) fn is_settled_later(&self) -> bool {
        self.metered || self.charge_on.is_some()
    }

    /// The quota of `plan`, or the base quota if the plan is unknown; `None` if it is unlimited.
    pub(crate) fn plan_named(&self, plan: &str) -> Option<&PlanRule> {
        let Some((_, rule)) = self.plans.iter().find(|(name, _)| name.eq_ignore_ascii_case(plan))
        else {
            self.hints.unknown_plan(self.name(), plan);
            return Some(&self.base);
        };
        rule.as_ref()
    }

    pub(super) fn check_cost(&self, cost: u64) -> Result<(), ConfigError> {
        let rules = self.plans.iter().filter_map(|(_, rule)| rule.as_ref()).chain([&self.base]);
        let (name, burst) =
            (self.name(), rules.map(|rule| rule.tier.quota.burst()).min().unwrap_or(0));
        require(cost > 0, "limits", format_args!("the cost for `{name}` must be at least 1"))?;
        let fix = "lower the cost or make the bucket larger";
        let never =
            format_args!("a cost of {cost} never fits the burst of `{name}`, {burst}; {fix}");
        require(cost <= burst, "limits", never)
    }
}

impl fmt::Display for LimitRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key: Vec<_> = self.key.iter().map(|source| source.part.to_string()).collect();
        let store = if self.store.shared.is_some() { "Redis" } else { "memory" };
        write!(f, "{}: {}, by {}, in {store}", self.name(), self.base, key.join(" + "))?;
        for (plan, rule) in &self.plans {
            match rule {
                Some(rule) => write!(f, "; {plan}: {rule}")?,
                None => write!(f, "; {plan}: unlimited")?,
            }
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

impl fmt::Display for PlanRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quota = &self.tier.quota;
        if quota.is_leaky() {
            write!(f, "{} evenly, queue {}", self.rate, quota.burst() - 1)
        } else {
            write!(f, "{}, burst {}", self.rate, quota.burst())
        }
    }
}
