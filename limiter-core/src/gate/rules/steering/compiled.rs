//! An operator's changes, checked against the settings and made ready for requests.

use std::net::IpAddr;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};

use super::action::{Action, BreakerHold, Who};
use super::label::Handle;
use super::top::TopKeys;
use super::traffic::Traffic;
use crate::config::{Limit, Settings, Size};
use crate::gate::identity::{Caller, Networks, RequestView};
use crate::gate::routes::Pattern;
use crate::gate::rules::plans::{Allowed, PlanRule, Salt};
use crate::gate::rules::quota::quota;
use crate::limit::{Digest, Tier};
use crate::values::error::{ConfigError, require};
use crate::values::key::Key;
use crate::values::quota::{Algorithm, Quota};

/// Whether a request for one of the console's paths may skip the rules, given its `Authorization` and its client.
pub(crate) type BypassFn = Arc<dyn Fn(Option<&str>, Option<IpAddr>) -> bool + Send + Sync>;

/// What a console lays over the settings.
#[derive(Clone)]
pub(crate) struct Overlay {
    /// Oldest first, each with the id of its change. Of two on the same thing, the later one holds.
    pub(crate) actions: Vec<(u64, Action)>,
    /// The whole paths of the console's own requests.
    pub(crate) paths: Vec<String>,
    pub(crate) bypass: BypassFn,
    pub(crate) traffic: Arc<Traffic>,
}

impl Overlay {
    /// Applies the actions, some of which change `settings`. One that does not suit them, as when its limit has
    /// gone, is left out so that it cannot fail a reload.
    pub(in crate::gate::rules) fn lay_over(&self, settings: &mut Settings) -> Steering {
        let mut collected = Collected::default();
        for (id, action) in &self.actions {
            drop(collected.add(*id, action, settings));
        }
        let steered = |(name, _): &(String, Limit)| {
            let name = name.to_ascii_lowercase();
            let (quotas, top) =
                (collected.quotas.remove(&name).unwrap_or_default(), self.traffic.top_of(&name));
            (name, Arc::new(LimitSteering { top, quotas }))
        };
        Steering {
            limits: settings.limits.iter().map(steered).collect(),
            blocked: Callers::of(&collected.blocked),
            allowed: Callers::of(&collected.allowed),
            forced: collected.forced,
            shortest_path: self.paths.iter().map(String::len).min().unwrap_or(usize::MAX),
            common_start: common_start(&self.paths).to_vec(),
            paths: self.paths.iter().cloned().collect(),
            bypass: self.bypass.clone(),
            traffic: self.traffic.clone(),
        }
    }

    /// Why `action` does not suit `settings`, if it does not.
    pub(crate) fn check(action: &Action, settings: &Settings) -> Result<(), ConfigError> {
        match action {
            Action::Block { .. } | Action::Allow { .. } => Ok(()),
            Action::Quota { limit, rate, burst, .. } => {
                allowance(settings, limit, rate, *burst).map(drop)
            }
            Action::Shadow { limit } | Action::Reset { limit, .. } => {
                find_limit(settings, limit).map(drop)
            }
            Action::Degrade { route } => route_position(settings, route).map(drop),
            Action::Breaker { backend, .. } => {
                position("backend", &settings.backends, backend).map(drop)
            }
        }
    }
}

fn common_start(paths: &[String]) -> &[u8] {
    let shared =
        |own: &[u8], other: &[u8]| own.iter().zip(other).take_while(|(a, b)| a == b).count();
    paths
        .iter()
        .map(String::as_bytes)
        .reduce(|own, other| &own[..shared(own, other)])
        .unwrap_or_default()
}

/// The actions so far, by kind. Names are in lower case.
#[derive(Default)]
struct Collected {
    blocked: Vec<Who>,
    allowed: Vec<Who>,
    quotas: AHashMap<String, Quotas>,
    forced: AHashMap<String, bool>,
}

impl Collected {
    fn add(
        &mut self,
        id: u64,
        action: &Action,
        settings: &mut Settings,
    ) -> Result<(), ConfigError> {
        match action {
            Action::Block { who } => self.blocked.push(who.clone()),
            Action::Allow { who } => self.allowed.push(who.clone()),
            Action::Quota { limit: name, rate, burst, key } => {
                let allowed = allowance(settings, name, rate, *burst)?;
                let limit = &find_limit(settings, name)?.1;
                let rule = || allowed.map(|own| rule(*own, id, limit, key.is_some()));
                let quotas = self.quotas.entry(name.to_ascii_lowercase()).or_default();
                match key {
                    Some(key) => {
                        quotas.by_key.extend(key.handles.iter().map(|handle| (*handle, rule())))
                    }
                    None => quotas.base = Some(rule()),
                }
            }
            Action::Shadow { limit } => {
                let at = position("limit", &settings.limits, limit)?;
                settings.limits[at].1.shadow = true;
            }
            Action::Degrade { route } => {
                let at = route_position(settings, route)?;
                settings.routes[at].1.degraded = Some(true);
            }
            Action::Breaker { backend, state } => {
                self.forced.insert(backend.to_ascii_lowercase(), *state == BreakerHold::Open);
            }
            Action::Reset { .. } => {}
        }
        Ok(())
    }
}

/// The rule for the quota `own`, which the change `id` sets. A bucket larger than the one that it replaces is
/// counted under a salted key, or what is spent from it would be a debt once the change ends.
/// A change for one key may replace any plan's quota, and one for all keys only the base quota.
fn rule(own: Quota, id: u64, limit: &Limit, is_for_a_key: bool) -> PlanRule {
    let plans = limit.plans.iter().chain(&limit.overrides.0).filter(|_| is_for_a_key);
    let others = plans.filter_map(|(_, plan)| plan.size());
    let mut usual = [&limit.size].into_iter().chain(others).flat_map(|size| quota(size, limit));
    let is_raise = own.is_bucket() && usual.any(|usual| own.burst() > usual.burst());
    PlanRule::new(Tier::unnumbered(own)).salted(if is_raise { Salt::new(id) } else { Salt::NONE })
}

fn position<T>(kind: &str, entries: &[(String, T)], name: &str) -> Result<usize, ConfigError> {
    let unknown =
        || ConfigError::unknown(kind, kind, name, entries.iter().map(|(own, _)| own.as_str()));
    entries.iter().position(|(own, _)| own.eq_ignore_ascii_case(name.trim())).ok_or_else(unknown)
}

/// The limit that an operator has `typed`, with its name as the settings spell it.
pub(crate) fn find_limit<'s>(
    settings: &'s Settings,
    typed: &str,
) -> Result<&'s (String, Limit), ConfigError> {
    Ok(&settings.limits[position("limit", &settings.limits, typed)?])
}

fn route_position(settings: &Settings, typed: &str) -> Result<usize, ConfigError> {
    let text = typed.parse::<Pattern>().map_err(|error| error.within("route"))?.text;
    let patterns = || settings.routes.iter().map(|(own, _)| own.as_str());
    let found = patterns().position(|own| own.parse::<Pattern>().is_ok_and(|own| own.text == text));
    found.ok_or_else(|| ConfigError::unknown("route", "route", &text, patterns()))
}

/// What `rate` and `burst` stand for under the limit `name`.
pub(crate) fn allowance(
    settings: &Settings,
    name: &str,
    rate: &str,
    burst: Option<u64>,
) -> Result<Allowed<Quota>, ConfigError> {
    let (name, limit) = find_limit(settings, name)?;
    let words = [("blocked", Allowed::Blocked), ("unlimited", Allowed::Unlimited)];
    if let Some((word, allowed)) =
        words.into_iter().find(|(word, _)| rate.trim().eq_ignore_ascii_case(word))
    {
        return require(burst.is_none(), "burst", format_args!("has no meaning with `{word}`"))
            .map(|()| allowed);
    }
    let size = match rate.trim().parse() {
        Ok(count) if limit.algorithm == Algorithm::Concurrency => {
            Size { in_flight: Some(count), burst, ..Size::default() }
        }
        _ => Size { rate: Some(rate.to_owned()), burst, ..Size::default() },
    };
    let own = quota(&size, limit)?;
    let cost = settings.routes.iter().filter_map(|(_, route)| route.cost_for(name)).max();
    let (cost, burst) = (cost.unwrap_or(1), own.burst());
    let never = format_args!(
        "a route's cost of {cost} never fits a burst of {burst}; give a larger rate or burst"
    );
    require(cost <= burst, "rate", never).map(|()| Allowed::Quota(own))
}

struct Callers {
    networks: Networks,
    users: AHashSet<String>,
}

impl Callers {
    fn of(all: &[Who]) -> Self {
        let (mut networks, mut users) = (Vec::new(), AHashSet::new());
        for who in all {
            match who {
                Who::Network(network) => networks.push(network.to_string()),
                Who::User(id) => _ = users.insert(id.clone()),
            }
        }
        Self { networks: Networks::parse("", &networks).unwrap_or_default(), users }
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.networks.is_empty() && self.users.is_empty()
    }

    /// A request without an address is in no network, so that one block cannot refuse all such requests.
    fn include(&self, caller: &Caller<'_, impl RequestView>) -> bool {
        (!self.networks.is_empty()
            && caller.known_address().is_some_and(|own| self.networks.contains(own)))
            || (!self.users.is_empty()
                && caller.identity().is_some_and(|own| self.users.contains(own.user())))
    }
}

/// The part of the rules that comes from a console. Names are in lower case.
pub(crate) struct Steering {
    blocked: Callers,
    allowed: Callers,
    limits: AHashMap<String, Arc<LimitSteering>>,
    /// Whether each backend's breaker is held open, or else closed.
    forced: AHashMap<String, bool>,
    paths: AHashSet<String>,
    /// The length of the shortest of `paths`, and the prefix that all share. They spare most requests a lookup.
    shortest_path: usize,
    common_start: Vec<u8>,
    bypass: BypassFn,
    traffic: Arc<Traffic>,
}

impl Steering {
    /// Whether the request is for the console, which no rule may keep from its operator.
    #[inline(always)]
    pub(crate) fn is_console(
        &self,
        request: &impl RequestView,
        client: impl FnOnce() -> Option<IpAddr>,
    ) -> bool {
        let path = request.path();
        path.len() >= self.shortest_path
            && path.bytes().zip(&self.common_start).all(|(own, common)| own == *common)
            && self.paths.contains(path)
            && (self.bypass)(request.header("authorization"), client())
    }

    #[inline(always)]
    pub(crate) fn blocks(&self, caller: &Caller<'_, impl RequestView>) -> bool {
        !self.blocked.is_empty() && self.blocked.include(caller)
    }

    /// Whether no limit applies to `caller`.
    pub(crate) fn allows(&self, caller: &Caller<'_, impl RequestView>) -> bool {
        self.allowed.include(caller)
    }

    #[inline(always)]
    pub(crate) fn count_admitted(&self) {
        self.traffic.admitted.add(1);
    }

    pub(crate) fn count_unserved(&self, is_degraded: bool) {
        if is_degraded { &self.traffic.degraded } else { &self.traffic.refused }.add(1);
    }

    pub(crate) fn forced(&self, backend: &str) -> Option<bool> {
        self.forced.get(&backend.to_ascii_lowercase()).copied()
    }

    pub(in crate::gate::rules) fn allows_some(&self) -> bool {
        !self.allowed.is_empty()
    }

    pub(in crate::gate::rules) fn limit(&self, name: &str) -> Option<Arc<LimitSteering>> {
        self.limits.get(&name.to_ascii_lowercase()).cloned()
    }
}

#[derive(Default)]
struct Quotas {
    /// In place of the limit's base quota.
    base: Option<Allowed<PlanRule>>,
    by_key: AHashMap<Handle, Allowed<PlanRule>>,
}

pub(crate) struct LimitSteering {
    pub(crate) top: Arc<TopKeys>,
    quotas: Quotas,
}

impl LimitSteering {
    #[inline(always)]
    pub(crate) fn has_quotas(&self) -> bool {
        self.quotas.base.is_some() || !self.quotas.by_key.is_empty()
    }

    /// What an operator has put in place of the base quota.
    pub(crate) fn base(&self) -> Option<Allowed<Quota>> {
        Some(self.quotas.base.as_ref()?.map(|rule| rule.tier.quota))
    }

    #[inline(always)]
    pub(in crate::gate::rules) fn see(&self, digest: Digest, key: impl Key) {
        self.top.see(digest, key);
    }

    /// Counts a decision on a key that has been seen.
    #[inline(always)]
    pub(crate) fn count(&self, digest: Digest, is_admitted: bool) {
        self.top.count(digest, is_admitted);
    }

    /// What an operator has allowed `key`, which otherwise has the base quota if `is_on_base`.
    #[inline(never)]
    pub(in crate::gate::rules) fn allowed(
        &self,
        key: impl Key,
        is_on_base: bool,
    ) -> Option<Allowed<&PlanRule>> {
        let Quotas { base, by_key } = &self.quotas;
        let own = if by_key.is_empty() { None } else { by_key.get(&Handle::of(key)) };
        Some(own.or(base.as_ref().filter(|_| is_on_base))?.map(|rule| rule))
    }
}
