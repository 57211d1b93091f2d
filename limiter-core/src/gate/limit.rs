//! One named limit, ready for requests.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::config::{KeyPart, Limit};
use super::hints::IdentityHint;
use super::identity::{Caller, Networks, Source};
use super::plan::Rule;
use super::reply::problem_body;
use super::request::{RequestView, is_token};
use super::rules::Context;
use crate::stores::memory::{Table, Tier, require_max_keys};
#[cfg(feature = "redis")]
use crate::stores::redis::OnOutage;
use crate::tools::meter::Meter;
use crate::values::error::{ConfigError, require};
use crate::values::rate::Rate;
use crate::values::refusal::{Reason, Refusal};

const MOST_KEY_PARTS: usize = 16;

pub(super) struct LimitRule {
    /// Its place in the gate's list of limits.
    pub(super) index: usize,
    pub(super) meter: Arc<Meter>,
    pub(super) level: Level,
    pub(super) key: Vec<Source>,
    pub(super) except: Networks,
    /// The body of its 429, made once because a flood is when speed matters.
    pub(super) problem: Bytes,
    /// Set if the key has the user in it.
    pub(super) identity_hint: Option<IdentityHint>,
    #[cfg(feature = "redis")]
    pub(super) on_outage: OnOutage,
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
    ) -> Result<Self, ConfigError> {
        let (rate, quota) = limit.size.quota(limit.leaky)?;
        require_max_keys(limit.max_keys)?;
        let parts = (1..=MOST_KEY_PARTS).contains(&limit.key.len());
        require(parts, "key", r#"must have 1 to 16 parts; "global" is one bucket for everyone"#)?;
        let key =
            limit.key.iter().map(|part| source(part, index, context)).collect::<Result<_, _>>()?;
        let except = Networks::parse("except", &limit.except)?;

        #[cfg(feature = "redis")]
        let redis = context.redis.as_ref().filter(|_| !limit.in_memory);
        let (table, tier) = Table::new(quota, limit.max_keys);
        let meter = Arc::new(Meter {
            name: name.into(),
            table,
            clock: context.clock.clone(),
            #[cfg(feature = "redis")]
            shared: redis.map(|redis| crate::tools::meter::Shared::new(redis, name)),
        });
        Ok(Self {
            index,
            level: Level { tier, rate, policy: super::headers::policy(name, rate) },
            key,
            except,
            problem: problem_body(&Refusal::new(Reason::RateLimited).by(&meter.name)),
            identity_hint: limit.key.contains(&KeyPart::User).then(IdentityHint::default),
            #[cfg(feature = "redis")]
            on_outage: limit.on_outage.or(redis.map(|r| r.config().on_outage)).unwrap_or_default(),
            meter,
        })
    }

    /// Whether it answers every request from memory, without a wait.
    #[inline]
    pub(super) fn is_immediate(&self) -> bool {
        !self.meter.is_shared() && !self.level.tier.quota.leaky && self.except.is_empty()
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
        let (name, burst) = (&self.meter.name, self.level.tier.quota.burst());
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
        write!(f, "{}: {}, by {}, in {store}", self.meter.name, self.level, key.join(" + "))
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
