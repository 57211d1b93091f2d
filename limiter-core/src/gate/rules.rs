//! A configuration, checked and made ready for requests. The file and the builder both end here.

use std::fmt::{self, Display};
use std::sync::Arc;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::builder::Hooks;
use super::config::{Config, Route, field};
use super::headers::Families;
use super::identity::Clients;
use super::limit::LimitRule;
use super::reply::Reply;
use super::routes::{Matches, Pattern, Routes};
use crate::stores::memory::Digester;
#[cfg(feature = "redis")]
use crate::stores::redis::Redis;
use crate::tools::backend::Backend;
use crate::tools::meter::require_name;
use crate::values::error::{ConfigError, require};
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

/// One entry of `[routes]`.
#[derive(Debug)]
pub(crate) struct Rule {
    pub(super) pattern: Pattern,
    pub(super) exempt: bool,
    pub(super) plan: Plan,
    /// Set if the whole plan is one limit that answers at once, from memory.
    pub(super) sole_cost: Option<Cost>,
    pub(super) fallback: Option<Reply>,
}

impl Rule {
    pub(super) fn lists(&self, limit: usize) -> bool {
        self.plan.costs.iter().any(|cost| cost.limit == limit)
    }
}

/// What one rule, or all that match a request, ask for.
#[derive(Debug, Default, Clone)]
pub(super) struct Plan {
    /// Sorted by limit, each once.
    pub(super) costs: SmallVec<[Cost; 4]>,
    pub(super) guards: Guards,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    /// An index into [`Rules::limits`].
    pub(super) limit: usize,
    pub(super) tokens: u64,
}

/// The settings for which the most specific rule wins.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Guards {
    /// An index into [`Rules::backends`].
    pub(super) backend: Option<u16>,
    /// The index of the rule whose fallback applies.
    pub(super) fallback: Option<u16>,
}

impl Plan {
    #[inline]
    fn add(&mut self, cost: Cost) {
        match self.costs.binary_search_by_key(&cost.limit, |known| known.limit) {
            Ok(at) => self.costs[at].tokens = self.costs[at].tokens.max(cost.tokens),
            Err(at) => self.costs.insert(at, cost),
        }
    }

    /// The plan of all `matches`. `merged` is used if there is more than one.
    #[inline]
    pub(super) fn of<'a, 'r: 'a>(matches: &Matches<'r>, merged: &'a mut Self) -> &'a Self {
        if let Some(only) = matches.only() {
            return &only.plan;
        }
        for Rule { plan, .. } in matches.rules() {
            plan.costs.iter().for_each(|cost| merged.add(*cost));
            let Guards { backend, fallback } = merged.guards;
            merged.guards = Guards {
                backend: backend.or(plan.guards.backend),
                fallback: fallback.or(plan.guards.fallback),
            };
        }
        merged
    }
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
    pub(super) fn new(config: &Config, context: Context) -> Result<Self, ConfigError> {
        let clients = Clients::new(&config.client).map_err(|error| error.within("client"))?;
        let (limit_names, limits) = Names::build("limit", &config.limits, |index, name, limit| {
            LimitRule::new(index, name, limit, &context)
        })?;
        let (backend_names, backends) =
            Names::build("backend", &config.backends, |_, name, backend| {
                Backend::with_clock(name, *backend, context.clock.clone())
            })?;
        let mut rules = Self {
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
                .rule(pattern, route, &limit_names, &backend_names)
                .and_then(|rule| rules.routes.add(rule))
                .map_err(|error| error.within(field("routes", pattern)))?;
        }
        let few = rules.limits.len().min(rules.routes.most_limits()) <= MOST_LIMITS_PER_REQUEST;
        require(few, "routes", "one request may be charged to at most 64 limits")?;
        for limit in &rules.limits {
            let within = |error: ConfigError| error.within(field("limits", &limit.meter.name));
            limit.check_params(rules.routes.rules()).map_err(within)?;
        }
        Ok(rules)
    }

    fn rule(
        &self,
        pattern: &str,
        route: &Route,
        limits: &Names<'_>,
        backends: &Names<'_>,
    ) -> Result<Rule, ConfigError> {
        let pattern = pattern.parse()?;
        let mut plan = Plan::default();
        for (name, tokens) in &route.limits {
            let limit = limits.find("limits", name)?;
            self.limits[limit].check_cost(*tokens)?;
            plan.add(Cost { limit, tokens: *tokens });
        }
        if let Some(name) = &route.backend {
            plan.guards.backend = Some(backends.find("backend", name)? as u16);
        }
        if let Some(fallback) = &route.fallback {
            fallback.validate().map_err(|error| error.within("fallback"))?;
            plan.guards.fallback = Some(self.routes.rules().len() as u16);
        }
        let is_all = |cost: &Cost| {
            plan.costs.len() == 1
                && plan.guards == Guards::default()
                && self.limits[cost.limit].is_immediate()
        };
        let sole_cost = plan.costs.first().copied().filter(is_all);
        Ok(Rule {
            pattern,
            exempt: route.exempt,
            plan,
            sole_cost,
            fallback: route.fallback.clone(),
        })
    }

    #[inline]
    pub(super) fn backend(&self, guards: Guards) -> Option<&Backend> {
        self.backends.get(usize::from(guards.backend?))
    }

    #[inline]
    pub(super) fn fallback(&self, guards: Guards) -> Option<&Reply> {
        self.routes.rules().get(usize::from(guards.fallback?))?.fallback.as_ref()
    }
}

/// Each route with all that applies to it, what it inherits included.
impl Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rule in self.routes.rules() {
            let (matches, mut merged) = (self.routes.find_for(&rule.pattern), Plan::default());
            let Plan { costs, guards } = Plan::of(&matches, &mut merged);
            writeln!(f, "{}{}", rule.pattern.text, if rule.exempt { "  (exempt)" } else { "" })?;
            if costs.is_empty() {
                writeln!(f, "  no limits")?;
            }
            for Cost { limit, tokens } in costs {
                write!(f, "  limit {}", self.limits[*limit])?;
                if *tokens == 1 { writeln!(f) } else { writeln!(f, ", cost {tokens}") }?;
            }
            if let Some(backend) = self.backend(*guards) {
                writeln!(f, "  backend {backend}")?;
            }
            if let Some(reply) = self.fallback(*guards) {
                writeln!(f, "  fallback {}, {} bytes", reply.status, reply.body.len())?;
            }
        }
        for limit in &self.limits {
            if !self.routes.rules().iter().any(|rule| rule.lists(limit.index)) {
                writeln!(f, "named by no route: limit {limit}")?;
            }
        }
        Ok(())
    }
}
