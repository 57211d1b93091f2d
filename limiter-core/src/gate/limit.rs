//! One named limit, ready for requests.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::config::{KeyPart, Limit, Plan, Size, field};
use super::counters::LimitCounters;
use super::hints::IdentityHint;
use super::identity::{Caller, Networks, Source};
use super::reply::problem_body;
use super::request::{Identity, RequestView, is_token};
use super::rules::Context;
use super::terms::Rule;
use crate::algorithms::decision::Decision;
use crate::limit::Meter;
use crate::store::memory::{Tier, require_max_keys};
use crate::values::error::{ConfigError, require};
use crate::values::quota::Quota;
use crate::values::rate::Rate;
use crate::values::refusal::{Reason, Refusal};
#[cfg(feature = "redis")]
use crate::{
    algorithms::bucket::Demand,
    limit::{Charge, Remote, Shared},
    store::memory::Digester,
    store::redis::{EncodedKey, OnOutage},
};

const MOST_KEY_PARTS: usize = 16;
const MOST_PLANS: usize = 100;

pub(super) type CostFn = Arc<dyn Fn(&dyn RequestView) -> Option<u64> + Send + Sync>;

pub(super) struct LimitRule {
    /// Its place in the gate's list of limits.
    pub(super) index: usize,
    pub(super) meter: Arc<Meter>,
    /// The base quota, then those of the plans.
    pub(super) levels: Vec<Level>,
    /// By name: an index into `levels`, or `None` if unlimited.
    plans: Vec<(String, Option<usize>)>,
    pub(super) shadow: bool,
    pub(super) metered: bool,
    pub(super) charge_on: Option<Arc<[u16]>>,
    pub(super) cost_fn: Option<CostFn>,
    max_keys: u64,
    /// For checks from a handler.
    pub(super) own_counters: LimitCounters,
    pub(super) key: Vec<Source>,
    pub(super) except: Networks,
    /// The body of its 429, made once because a flood is when speed matters.
    pub(super) problem: Bytes,
    /// Set if the key has the user in it.
    pub(super) identity_hint: Option<IdentityHint>,
    #[cfg(feature = "redis")]
    on_outage: OnOutage,
}

/// A quota, and how it is told to clients.
pub(super) struct Level {
    pub(super) tier: Tier,
    rate: Rate,
    pub(super) policy: Bytes,
}

impl LimitRule {
    pub(super) fn new(
        index: usize,
        name: &str,
        limit: &Limit,
        context: &Context,
        old: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        let (rate, quota) = limit.size.quota(limit.leaky)?;
        require_max_keys(limit.max_keys)?;
        let parts = (1..=MOST_KEY_PARTS).contains(&limit.key.len());
        require(parts, "key", r#"must have 1 to 16 parts; "global" is one bucket for everyone"#)?;
        let key =
            limit.key.iter().map(|part| source(part, index, context)).collect::<Result<_, _>>()?;
        let except = Networks::parse("except", &limit.except)?;

        let meter = meter(name, limit, quota, context, old);
        let level = |rate, quota| {
            Ok(Level {
                tier: meter.table.tier(quota)?,
                rate,
                policy: super::headers::policy(name, rate),
            })
        };
        let (mut levels, mut plans) = (vec![level(rate, quota)?], Vec::<(String, _)>::new());
        require(limit.plans.len() <= MOST_PLANS, "plans", "must have at most 100 entries")?;
        for (plan, Plan(size)) in &limit.plans {
            let within = |error: ConfigError| error.within(field("plans", plan));
            let is_new = plans.iter().all(|(known, _)| !known.eq_ignore_ascii_case(plan));
            require(is_new, "", "is defined twice; letter case makes no difference")
                .map_err(within)?;
            plans.push((plan.clone(), size.as_ref().map(|_| levels.len())));
            if let Some(size) = size {
                let (queue, max_wait) =
                    (size.queue.or(limit.size.queue), size.max_wait.or(limit.size.max_wait));
                let (rate, quota) =
                    Size { queue, max_wait, ..size.clone() }.quota(limit.leaky).map_err(within)?;
                levels.push(level(rate, quota)?);
            }
        }
        let statuses = limit.charge_on.as_ref();
        let valid = statuses
            .is_none_or(|all| !all.is_empty() && all.iter().all(|s| (100..600).contains(s)));
        require(valid, "charge_on", "must list statuses from 100 to 599, such as [401, 403]")?;
        #[cfg(feature = "redis")]
        let store = context.redis.as_ref().map(|redis| redis.config().on_outage);
        Ok(Self {
            index,
            levels,
            plans,
            shadow: limit.shadow,
            metered: limit.metered,
            charge_on: statuses.map(|all| all.iter().map(|status| *status as u16).collect()),
            cost_fn: context.hooks.costs.get(&name.to_ascii_lowercase()).cloned(),
            max_keys: limit.max_keys,
            own_counters: LimitCounters::new(&meter.name, "handler", limit.shadow),
            key,
            except,
            problem: problem_body(&Refusal::new(Reason::RateLimited).by(&meter.name)),
            identity_hint: limit.key.contains(&KeyPart::User).then(IdentityHint::default),
            #[cfg(feature = "redis")]
            on_outage: limit.on_outage.or(store).unwrap_or_default(),
            meter,
        })
    }

    /// Whether it answers every request from memory, without a wait.
    #[inline]
    pub(super) fn is_immediate(&self) -> bool {
        let plain = !self.shadow
            && !self.is_settled_later()
            && self.cost_fn.is_none()
            && self.except.is_empty();
        plain && !self.meter.is_shared() && !self.levels[0].tier.quota.leaky
    }

    #[inline]
    pub(super) fn is_settled_later(&self) -> bool {
        self.metered || self.charge_on.is_some()
    }

    /// An index into `levels`; `None` if the caller's plan is unlimited.
    #[inline(always)]
    pub(super) fn level_for(&self, caller: &Caller<'_, '_, impl RequestView>) -> Option<usize> {
        if self.plans.is_empty() {
            Some(0)
        } else {
            self.level_of(caller.identity().and_then(Identity::plan))
        }
    }

    pub(super) fn level_of(&self, plan: Option<&str>) -> Option<usize> {
        let known = plan
            .and_then(|plan| self.plans.iter().find(|(name, _)| name.eq_ignore_ascii_case(plan)));
        known.map_or(Some(0), |(_, level)| *level)
    }

    #[cfg(feature = "redis")]
    pub(super) fn remote_charge(
        &self,
        level: &Level,
        key: EncodedKey,
        cost: u64,
        digester: &Digester,
    ) -> Charge {
        let (digest, demand) =
            (digester.digest(key.as_bytes()), Demand::new(&level.tier.quota, cost));
        let remote = Remote { key, on_outage: self.on_outage, backdate: self.plans.is_empty() };
        Charge::new(self.meter.clone(), level.tier, digest, demand).remote(remote)
    }

    /// Moves the buckets whose quota is gone to the one that their plan has now.
    pub(super) fn take_over_from(&self, old: &Self) {
        if !Arc::ptr_eq(&self.meter, &old.meter) {
            return;
        }
        let plans = old.plans.iter().map(|(name, level)| (*level, self.level_of(Some(name))));
        let moves = [(Some(0), Some(0))].into_iter().chain(plans).filter_map(|(from, to)| {
            let (from, to) = (old.levels[from?].tier, self.levels[to?].tier);
            self.levels.iter().all(|level| level.tier != from).then_some((from, to))
        });
        self.meter.table.set_max_keys(self.max_keys);
        self.meter.table.restate(&moves.collect::<Vec<_>>(), self.meter.clock.now());
    }

    #[inline]
    pub(super) fn refusal_for(&self, decision: &Decision) -> Option<Refusal> {
        decision.reason().map(|reason| self.refusal(reason).retry_in(decision.retry_after()))
    }

    pub(super) fn refusal(&self, reason: Reason) -> Refusal {
        Refusal::new(reason).by(&self.meter.name)
    }

    #[inline]
    pub(super) fn note(&self, caller: &Caller<'_, '_, impl RequestView>, refused: bool) {
        if let Some(hint) = &self.identity_hint {
            hint.saw(&self.meter.name, caller.identity().is_some(), refused);
        }
    }

    pub(super) fn check_cost(&self, cost: u64) -> Result<(), ConfigError> {
        let bursts = self.levels.iter().map(|level| level.tier.quota.burst());
        let (name, burst) = (&self.meter.name, bursts.min().unwrap_or(0));
        require(cost > 0, "limits", format_args!("the cost for `{name}` must be at least 1"))?;
        let fix = "lower the cost or make the bucket larger";
        let never =
            format_args!("a cost of {cost} never fits the burst of `{name}`, {burst}; {fix}");
        require(cost <= burst, "limits", never)
    }

    /// A parameter that a route can never have would silently count by address.
    pub(super) fn check_params(&self, rules: &[Rule]) -> Result<(), ConfigError> {
        self.key.iter().try_for_each(|source| match &source.part {
            KeyPart::Param(name) => {
                let has_it = |rule: &&Rule| rule.pattern.position_of(name).is_some();
                let sources: Vec<_> = rules.iter().filter(has_it).collect();
                let mut needy = rules.iter().filter(|rule| rule.lists(self.index) && !has_it(rule));
                needy.try_for_each(|Rule { pattern, .. }| {
                    let known = sources.iter().any(|source| source.pattern.overlaps(pattern));
                    let message =
                        format_args!("the route {:?} has no `{{{name}}}`; add it", pattern.text);
                    require(known, "key", message)
                })
            }
            _ => Ok(()),
        })
    }
}

/// The old one, unless the limit has moved to another store.
#[cfg_attr(not(feature = "redis"), allow(unused_mut))]
fn meter(
    name: &str,
    limit: &Limit,
    quota: Quota,
    context: &Context,
    old: Option<&LimitRule>,
) -> Arc<Meter> {
    #[cfg(feature = "redis")]
    let redis = context.redis.as_ref().filter(|_| !limit.in_memory);
    #[cfg(feature = "redis")]
    let old = old.filter(|old| {
        old.meter.shared.as_ref().map(|s| s.redis.config()) == redis.map(|r| r.config())
    });
    old.map(|old| old.meter.clone()).unwrap_or_else(|| {
        let (mut meter, _) = Meter::new(name, quota, limit.max_keys, context.clock.clone());
        #[cfg(feature = "redis")]
        {
            meter.shared = redis.map(|redis| Shared::new(redis, name));
        }
        Arc::new(meter)
    })
}

fn source(part: &KeyPart, limit: usize, context: &Context) -> Result<Source, ConfigError> {
    let mut source = Source { part: part.clone(), limit, closure: None };
    match &mut source.part {
        KeyPart::Header(name) => {
            require(is_token(name), "key", format_args!("{name:?} is not the name of a header"))?;
            name.make_ascii_lowercase();
        }
        KeyPart::Custom(name) => {
            let known = &context.hooks.keys;
            let unknown =
                || ConfigError::unknown("key", "key_fn", name, known.keys().map(|n| &**n));
            source.closure = Some(known.get(&name.to_lowercase()).ok_or_else(unknown)?.clone());
        }
        _ => {}
    }
    Ok(source)
}

impl fmt::Display for LimitRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key: Vec<_> = self.key.iter().map(|source| source.part.to_string()).collect();
        let store = if self.meter.is_shared() { "Redis" } else { "memory" };
        write!(f, "{}: {}, by {}, in {store}", self.meter.name, self.levels[0], key.join(" + "))?;
        for (plan, level) in &self.plans {
            match level {
                Some(level) => write!(f, "; {plan}: {}", self.levels[*level])?,
                None => write!(f, "; {plan}: unlimited")?,
            }
        }
        if let Some(statuses) = &self.charge_on {
            write!(f, "; charged on {statuses:?}")?;
        }
        let flags = [(self.metered, "; metered"), (self.shadow, "; shadow")];
        flags.into_iter().filter(|(on, _)| *on).try_for_each(|(_, flag)| f.write_str(flag))
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quota = &self.tier.quota;
        if quota.leaky {
            write!(f, "{} evenly, queue {}", self.rate, quota.burst() - 1)
        } else {
            write!(f, "{}, burst {}", self.rate, quota.burst())
        }
    }
}
