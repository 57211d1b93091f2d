//! A configuration, checked and made ready for requests. The file and the builder both end here.

use std::sync::Arc;

use ahash::AHashMap;

use super::builder::Hooks;
use super::config::{Config, KeyPart, Route, field};
use super::counters::{LimitCounters, RouteCounters};
use super::headers::Families;
use super::identity::Clients;
use super::limit::LimitRule;
use super::request::is_token;
use super::routes::{Pattern, Routes};
use super::stale::Copies;
use super::terms::{Cost, Guards, Rule, Terms};
use crate::backend::Backend;
use crate::store::memory::Digester;
#[cfg(feature = "redis")]
use crate::store::redis::Redis;
use crate::values::error::{ConfigError, require, require_name, require_span};
use crate::values::time::Clock;

const MOST_NAMES: usize = 1_000;
const MOST_ROUTES: usize = 10_000;
const MOST_LIMITS_PER_REQUEST: usize = 64;

pub(super) struct Rules {
    pub(super) clients: Clients,
    pub(super) families: Families,
    /// Sorted by name, which is the order that their locks are taken in.
    pub(super) limits: Vec<LimitRule>,
    pub(super) backends: Vec<Backend>,
    pub(super) routes: Routes,
    pub(super) copies: Arc<Copies>,
    pub(super) limit_counters: Vec<LimitCounters>,
    /// The TOML that they were read from.
    pub(super) source: Option<Arc<str>>,
    pub(super) digester: Digester,
    pub(super) context: Context,
}

/// What a gate has besides its configuration.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) clock: Clock,
    pub(super) hooks: Arc<Hooks>,
    #[cfg(feature = "redis")]
    pub(super) redis: Option<Redis>,
}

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
        build: impl Fn(usize, &str, &C) -> Result<T, ConfigError>,
    ) -> Result<(Self, Vec<T>), ConfigError> {
        let table = format!("{kind}s");
        require(entries.len() <= MOST_NAMES, &table, "must have at most 1,000 entries")?;
        let mut sorted: Vec<_> = entries.iter().collect();
        sorted.sort_by_cached_key(|(name, _)| name.to_ascii_lowercase());
        let mut names = Self { kind, names: Vec::new(), index: AHashMap::new() };
        let built = sorted.into_iter().map(|(name, config)| {
            let is_new = names.index.insert(name.to_ascii_lowercase(), names.names.len()).is_none();
            names.names.push(name);
            require(is_new, "", "is defined twice; letter case makes no difference")
                .and_then(|()| require_name(name))
                .and_then(|()| build(names.names.len() - 1, name, config))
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
    /// Shares the state of `old`, and changes nothing of it that a request could notice.
    pub(super) fn new(
        config: &Config,
        context: Context,
        old: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        Self::build(config, context, old).map_err(|error| config.locate(error))
    }

    fn build(
        config: &Config,
        #[allow(unused_mut)] mut context: Context,
        old: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        #[cfg(feature = "redis")]
        if context.redis.as_ref().map(Redis::config) != config.store.as_ref() {
            let redis = config.store.clone().map(Redis::new).transpose();
            context.redis = redis.map_err(|error| error.within("store"))?;
        }
        let clients = Clients::new(&config.client).map_err(|error| error.within("client"))?;
        let (limit_names, limits) = Names::build("limit", &config.limits, |index, name, limit| {
            LimitRule::new(index, name, limit, &context, old.and_then(|old| old.limit(name)))
        })?;
        context
            .hooks
            .costs
            .keys()
            .try_for_each(|name| limit_names.find("cost_fn", name).map(drop))?;
        let (backend_names, backends) =
            Names::build("backend", &config.backends, |_, name, backend| {
                let old = old.and_then(|old| old.backend_named(name));
                Backend::succeeding(old, name, *backend, context.clock.clone())
            })?;
        let (max_bytes, credentials) = (config.stale_max_bytes, credentials(config)?);
        let copies = match old.filter(|old| old.copies.suits(max_bytes, &credentials)) {
            Some(old) => old.copies.clone(),
            None => Arc::new(Copies::new(max_bytes, credentials, context.clock.clone())?),
        };
        let mut rules = Self {
            copies,
            limit_counters: Vec::new(),
            source: config.source(),
            clients,
            families: Families::new(&config.headers),
            limits,
            backends,
            routes: Routes::default(),
            digester: Digester::new(),
            context,
        };

        let none = r#"there are none, so nothing would be limited; add one, such as [routes."*"]"#;
        require(!config.routes.is_empty(), "routes", none)?;
        require(config.routes.len() <= MOST_ROUTES, "routes", "must have at most 10,000 entries")?;
        for (pattern, route) in &config.routes {
            rules
                .compile(pattern, route, &limit_names, &backend_names)
                .and_then(|rule| rules.routes.add(rule))
                .map_err(|error| error.within(field("routes", pattern)))?;
        }
        let few = rules.limits.len().min(rules.routes.most_limits()) <= MOST_LIMITS_PER_REQUEST;
        require(few, "routes", "one request may be charged to at most 64 limits")?;
        for limit in &rules.limits {
            let within = |error: ConfigError| error.within(field("limits", &limit.meter.name));
            limit.check_params(rules.routes.rules()).map_err(within)?;
        }
        rules.check_references()?;
        Ok(rules)
    }

    /// Finds settings that no request could bring into effect.
    fn check_references(&self) -> Result<(), ConfigError> {
        let rules = self.routes.rules();
        let guarded: Vec<_> =
            rules.iter().filter(|rule| rule.terms.guards.backend.is_some()).collect();
        for Rule { pattern, terms, .. } in rules {
            let has_backend = || {
                terms.guards.backend.is_some()
                    || guarded.iter().any(|rule| rule.pattern.overlaps(pattern))
            };
            let fix =
                "ranks requests for a backend's slots, but this route has no backend; add one";
            require(terms.guards.priority.is_none() || has_backend(), "priority", fix)
                .map_err(|error| error.within(field("routes", &pattern.text)))?;
        }
        self.context.hooks.fallbacks.iter().try_for_each(|(typed, _)| {
            let text = typed.parse::<Pattern>().map_err(|error| error.within("fallback_fn"))?.text;
            let known = rules.iter().map(|rule| rule.pattern.text.as_str());
            match known.clone().any(|known| known == text) {
                true => Ok(()),
                false => Err(ConfigError::unknown("fallback_fn", "route", &text, known)),
            }
        })
    }

    fn compile(
        &mut self,
        pattern: &str,
        route: &Route,
        limits: &Names<'_>,
        backends: &Names<'_>,
    ) -> Result<Rule, ConfigError> {
        let pattern: Pattern = pattern.parse()?;
        let (mut terms, index) = (Terms::default(), Some(self.routes.rules().len() as u16));
        for (name, tokens) in &route.limits {
            let limit = limits.find("limits", name)?;
            self.limits[limit].check_cost(*tokens)?;
            let LimitRule { meter, shadow, .. } = &self.limits[limit];
            terms.add(Cost { limit, tokens: *tokens, counters: self.limit_counters.len() });
            self.limit_counters.push(LimitCounters::new(&meter.name, &pattern.text, *shadow));
        }
        if let Some(name) = &route.backend {
            terms.guards.backend = Some(backends.find("backend", name)? as u16);
        }
        if let Some(fallback) = &route.fallback {
            fallback.validate().map_err(|error| error.within("fallback"))?;
        }
        let is_own =
            |typed: &str| typed.parse::<Pattern>().is_ok_and(|typed| typed.text == pattern.text);
        let fallback_fn = self.context.hooks.fallbacks.iter().rfind(|(typed, _)| is_own(typed));
        let fallback_fn = fallback_fn.map(|(_, code)| code.clone());
        if let Some(stale) = &route.stale {
            let only_get = "only answers to GET are kept; remove it, or make this a GET route";
            require(matches!(pattern.method, None | Some("GET")), "stale", only_get)?;
            require_span(stale.max_age, "stale.max_age")?;
        }
        terms.guards.fallback = index.filter(|_| route.fallback.is_some() || fallback_fn.is_some());
        terms.guards.stale = route.stale.and(index);
        (terms.guards.priority, terms.guards.degraded) = (route.priority, route.degraded);
        (terms.guards.route, terms.guards.expose) = (index, route.expose);
        let is_all = |cost: &Cost| {
            terms.costs.len() == 1
                && terms.guards == Guards { route: index, ..Guards::default() }
                && self.limits[cost.limit].is_immediate()
        };
        let sole_cost = terms.costs.first().copied().filter(is_all);
        Ok(Rule {
            counters: RouteCounters::new(&pattern.text),
            pattern,
            exempt: route.exempt,
            terms,
            sole_cost,
            fallback: route.fallback.clone(),
            fallback_fn,
            stale: route.stale,
        })
    }

    #[inline]
    pub(super) fn backend(&self, guards: Guards) -> Option<&Backend> {
        self.backends.get(usize::from(guards.backend?))
    }

    #[inline]
    pub(super) fn rule(&self, index: Option<u16>) -> Option<&Rule> {
        self.routes.rules().get(usize::from(index?))
    }

    pub(super) fn has_store(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.context.redis.is_some();
        #[cfg(not(feature = "redis"))]
        false
    }

    pub(super) fn backend_named(&self, name: &str) -> Option<&Backend> {
        self.backends.iter().find(|backend| backend.name().eq_ignore_ascii_case(name))
    }

    pub(super) fn limit(&self, name: &str) -> Option<&LimitRule> {
        let lower = |name| str::bytes(name).map(|byte| byte.to_ascii_lowercase());
        let at = self.limits.binary_search_by(|limit| lower(&limit.meter.name).cmp(lower(name)));
        self.limits.get(at.ok()?)
    }
}

/// The configured headers that make a request someone's: those named so, and those that are keys.
fn credentials(config: &Config) -> Result<Vec<String>, ConfigError> {
    let named = config.client.credential_headers.iter().map(|name| name.trim());
    require(
        named.clone().all(is_token),
        "client.credential_headers",
        "each must be a header's name",
    )?;
    let keys =
        config.limits.iter().flat_map(|(_, limit)| &limit.key).filter_map(|part| match part {
            KeyPart::Header(name) => Some(name.as_str()),
            _ => None,
        });
    Ok(named.chain(keys).map(str::to_ascii_lowercase).collect())
}
