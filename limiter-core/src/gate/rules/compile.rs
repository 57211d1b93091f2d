//! Checks settings and turns them into rules. The file and the builder both end here.

use std::borrow::Cow;
use std::sync::Arc;

use ahash::AHashMap;

use super::backend::{BackendLimit, BackendRule, MAX_LIMITS, apply_default_keys};
use super::context::Context;
use super::counters::{LimitCounters, RouteCounters};
use super::limit::LimitRule;
use super::registry::{Draft, Registry};
use super::route::{Cost, RouteOptions, RoutePolicy, RouteRule};
use super::set::Rules;
use super::steering::{Overlay, Steering};
use crate::config::{Route, Settings};
use crate::gate::identity::Clients;
use crate::gate::respond::{HeaderStyles, StalePolicy};
use crate::gate::routes::{Pattern, RouteId, Router};
use crate::values::error::{ConfigError, field, is_token, require, require_name, require_span};
use crate::values::key_part::KeyPart;

const MAX_NAMES: usize = 1_000;
const MAX_ROUTES: usize = 10_000;

const CREDENTIALS: [&str; 4] = ["authorization", "proxy-authorization", "cookie", "x-api-key"];

/// The names of one table, which are compared without letter case.
struct Names<'a> {
    kind: &'static str,
    names: Vec<&'a str>,
    index: AHashMap<String, usize>,
}

impl<'a> Names<'a> {
    /// Builds the entries in the order of their names.
    fn build<C, T>(
        kind: &'static str,
        entries: &'a [(String, C)],
        mut build: impl FnMut(&str, &'a C) -> Result<T, ConfigError>,
    ) -> Result<(Self, Vec<T>), ConfigError> {
        let table = format!("{kind}s");
        require(entries.len() <= MAX_NAMES, &table, "must have at most 1,000 entries")?;
        let mut sorted: Vec<_> = entries.iter().collect();
        sorted.sort_by_cached_key(|(name, _)| name.to_ascii_lowercase());
        let mut names = Self { kind, names: Vec::new(), index: AHashMap::new() };
        let built = sorted.into_iter().map(|(name, config)| {
            let is_new = names.index.insert(name.to_ascii_lowercase(), names.names.len()).is_none();
            names.names.push(name);
            require(is_new, "", "is defined twice; letter case makes no difference")
                .and_then(|()| require_name(name))
                .and_then(|()| build(name, config))
                .map_err(|error| error.within(field(&table, name)))
        });
        let built = built.collect::<Result<_, _>>()?;
        Ok((names, built))
    }

    fn find(&self, field: &str, name: &str) -> Result<usize, ConfigError> {
        let unknown = || ConfigError::unknown(field, self.kind, name, self.names.iter().copied());
        self.index.get(&name.trim().to_ascii_lowercase()).copied().ok_or_else(unknown)
    }
}

impl Rules {
    /// Makes rules from `settings`. Only if they are good is `registry` changed: the state that they
    /// name follows their settings from then on, and the rest is dropped from it.
    pub(crate) fn compile(
        settings: &Settings,
        overlay: Option<&Overlay>,
        context: &Arc<Context>,
        registry: &mut Registry,
        version: u64,
    ) -> Result<Self, ConfigError> {
        let (mut settings, mut draft) = (Cow::Borrowed(settings), registry.draft(context));
        apply_default_keys(&mut settings);
        let steering = overlay.map(|overlay| overlay.lay_over(settings.to_mut()));
        let rules = Self::check(&settings, steering, context, &mut draft, version)?;
        *registry = draft.finish();
        rules.limits.iter().for_each(|limit| limit.activate());
        for backend in &rules.backends {
            backend.state.configure(&backend.config, rules.redis.as_ref());
            let limits = Some(&backend.limits).filter(|limits| !limits.0.is_empty());
            backend.state.set_limits(limits.map(|limits| limits.clone() as _));
        }
        rules.stale.iter().for_each(|stale| stale.cache.set_max_bytes(stale.max_bytes));
        Ok(rules)
    }

    fn check(
        settings: &Settings,
        steering: Option<Steering>,
        context: &Arc<Context>,
        registry: &mut Draft<'_>,
        version: u64,
    ) -> Result<Self, ConfigError> {
        let redis = registry.store(settings.store.as_ref())?;
        let client = settings.client();
        let clients = Clients::new(&client).map_err(|error| error.within("client"))?;
        let (limit_names, limits) = Names::build("limit", &settings.limits, |name, limit| {
            LimitRule::new(
                name,
                limit,
                &settings.routes,
                &clients,
                context,
                steering.as_ref(),
                registry,
            )
            .map(|rule| (Arc::new(rule), limit))
        })?;
        context
            .hooks
            .costs
            .keys()
            .try_for_each(|name| limit_names.find("cost_fn", name).map(drop))?;
        let (backend_names, backends) =
            Names::build("backend", &settings.backends, |name, config| {
                let named = config.limits.iter().map(|name| {
                    let (rule, limit) = &limits[limit_names.find("limits", name)?];
                    BackendLimit::new(rule, limit)
                });
                let named = named.collect::<Result<_, _>>()?;
                BackendRule::new(name, config, named, &settings.routes, context, registry)
            })?;
        let mut rules = Self {
            version,
            context: context.clone(),
            redis,
            clients,
            header_styles: HeaderStyles::new(settings.headers()),
            shed: if context.clock.is_system() { settings.shed } else { Some(false) },
            limits: limits.into_iter().map(|(rule, _)| rule).collect(),
            backends,
            steering,
            router: Router::default(),
            routes: Vec::new(),
            limit_counters: Vec::new(),
            stale: stale_policy(settings, &client.credential_headers, registry)?,
        };
        let none = r#"there are none, so nothing would be limited; add one, such as [routes."*"], or give a backend whose calls go out a `retry`"#;
        let needs_none = settings.shed == Some(true)
            || !rules.clients.deny.is_empty()
            || rules.backends.iter().any(|backend| backend.config.is_outgoing());
        require(!settings.routes.is_empty() || needs_none, "routes", none)?;
        require(settings.routes.len() <= MAX_ROUTES, "routes", "must have at most 10,000 entries")?;
        for (pattern, route) in &settings.routes {
            let added = rules.add_route(pattern, route, &limit_names, &backend_names);
            added.map_err(|error| error.within(field("routes", pattern)))?;
        }
        let limits_of = |id| rules.route(id).policy.costs.iter().map(|cost| cost.limit);
        let most = rules.limits.len().min(rules.router.max_per_request(&limits_of));
        require(most <= MAX_LIMITS, "routes", "one request may be charged to at most 64 limits")?;
        rules.check_params()?;
        rules.check_tested_params()?;
        rules.check_fallback_fns()?;
        Ok(rules)
    }

    fn add_route(
        &mut self,
        pattern: &str,
        route: &Route,
        limits: &Names<'_>,
        backends: &Names<'_>,
    ) -> Result<(), ConfigError> {
        let (pattern, mut policy) = (pattern.parse::<Pattern>()?, RoutePolicy::default());
        for (name, tokens) in &route.limits {
            let index = limits.find("limits", name)?;
            let limit = &self.limits[index];
            limit.check_cost(*tokens)?;
            policy.add(Cost {
                tokens: *tokens,
                limit: index as u32,
                counters: self.limit_counters.len() as u32,
            });
            self.limit_counters.push(LimitCounters::new(
                &limit.store.keys.state.labels,
                &pattern.text,
                limit.shadow,
            ));
        }
        let backend =
            route.backend.as_ref().map(|name| backends.find("backend", name)).transpose()?;
        if let Some(fallback) = &route.fallback {
            fallback.validate().map_err(|error| error.within("fallback"))?;
        }
        let is_own =
            |typed: &str| typed.parse::<Pattern>().is_ok_and(|typed| typed.text == pattern.text);
        let fallback_fn = self.context.hooks.fallbacks.iter().rfind(|(typed, _)| is_own(typed));
        if let Some(stale) = &route.stale {
            let only_get = "only answers to GET are kept; remove it, or make this a GET route";
            require(matches!(pattern.method, None | Some("GET")), "stale", only_get)?;
            require_span(stale.max_age, "stale.max_age")?;
        }
        let counters = RouteCounters::new(&self.context.labels, &pattern.text);
        let is_degradable =
            route.fallback.is_some() || fallback_fn.is_some() || route.stale.is_some();
        policy.options = RouteOptions {
            route: Some(self.router.add(pattern, route.exempt)?),
            backend: backend.map(|index| index as u16),
            priority: route.priority,
            degraded: route.degraded,
            expose: route.expose,
            is_shared: policy
                .costs
                .iter()
                .any(|cost| self.limits[cost.limit as usize].store.keys.shared.is_some()),
            is_guarded: is_degradable
                || backend.is_some()
                || route.degraded == Some(true)
                || route.expose == Some(true)
                || !policy.costs.iter().all(|cost| {
                    self.limits[cost.limit as usize].suits_short_path(&self.context.hooks)
                }),
        };
        self.routes.push(RouteRule {
            policy,
            fallback: route.fallback.clone(),
            fallback_fn: fallback_fn.map(|(_, code)| code.clone()),
            stale: route.stale,
            counters,
            forbids_copies: Default::default(),
        });
        Ok(())
    }

    /// A `param:` key on a route that can never have that parameter would silently count by address.
    fn check_params(&self) -> Result<(), ConfigError> {
        let router = &self.router;
        let limits = self.limits.iter().map(|own| (field("limits", own.name()), "key", &own.key));
        let backends = self.backends.iter();
        let backends =
            backends.map(|own| (field("backends", &own.state.name), "share_by", &own.share_by));
        for (place, key, sources) in limits.chain(backends) {
            for source in sources {
                let KeyPart::Param(name) = &source.part else { continue };
                let has_it = |id: RouteId| router.pattern(id).position_of(name).is_some();
                for &id in source.listed_by.iter().filter(|id| !has_it(**id)) {
                    let pattern = router.pattern(id);
                    let message =
                        format_args!("the route {:?} has no `{{{name}}}`; add it", pattern.text);
                    require(!router.overlapping(pattern, 1, has_it).is_empty(), key, message)
                        .map_err(|error| error.within(&place))?;
                }
            }
        }
        Ok(())
    }

    /// A condition on a parameter that none of its limit's requests can have is a mistake.
    fn check_tested_params(&self) -> Result<(), ConfigError> {
        let router = &self.router;
        for limit in &self.limits {
            let Some(conditions) = &limit.conditions else { continue };
            for (place, name) in conditions.params() {
                let has_it = |id: RouteId| router.pattern(id).position_of(name).is_some();
                let may_have_it =
                    |id: &RouteId| !router.overlapping(router.pattern(*id), 1, has_it).is_empty();
                let message =
                    format_args!("no route of this limit has `{{{name}}}`; add it to one");
                require(conditions.listed_by.iter().any(may_have_it), &place, message)
                    .map_err(|error| error.within(field("limits", limit.name())))?;
            }
        }
        Ok(())
    }

    /// Finds a `fallback_fn` for a route that does not exist.
    fn check_fallback_fns(&self) -> Result<(), ConfigError> {
        self.context.hooks.fallbacks.iter().try_for_each(|(typed, _)| {
            let text = typed.parse::<Pattern>().map_err(|error| error.within("fallback_fn"))?.text;
            let known = || self.router.ids().map(|id| self.router.pattern(id).text.as_str());
            match known().any(|known| known == text) {
                true => Ok(()),
                false => Err(ConfigError::unknown("fallback_fn", "route", &text, known())),
            }
        })
    }
}

/// The policy for stale copies; `None` if no route keeps any. It takes for credentials the usual headers, those
/// that are `named`, and those that a limit is keyed by.
fn stale_policy(
    settings: &Settings,
    named: &[String],
    registry: &mut Draft<'_>,
) -> Result<Option<StalePolicy>, ConfigError> {
    let named = named.iter().map(|name| name.trim());
    require(
        named.clone().all(is_token),
        "client.credential_headers",
        "each must be a header's name",
    )?;
    let max_bytes = settings.stale_max_bytes();
    let in_range = (1 << 10..=1 << 40).contains(&max_bytes);
    require(in_range, "responses.stale_max_bytes", "must be from 1,024 to 2^40")?;
    if settings.routes.iter().all(|(_, route)| route.stale.is_none()) {
        return Ok(None);
    }
    // Every request has a host, and copies are kept apart by it already.
    let keys =
        settings.limits.iter().flat_map(|(_, limit)| &limit.key).filter_map(|part| match part {
            KeyPart::Header(name) if !name.eq_ignore_ascii_case("host") => Some(name.as_str()),
            _ => None,
        });
    let mut credentials: Vec<_> =
        named.chain(keys).chain(CREDENTIALS).map(str::to_ascii_lowercase).collect();
    credentials.sort_unstable();
    credentials.dedup();
    Ok(Some(StalePolicy { cache: registry.stale(max_bytes)?, max_bytes, credentials }))
}
