//! The rules in words.

use std::collections::HashSet;
use std::fmt::{self, Display};

use super::backend::BackendRule;
use super::route::{Cost, RoutePolicy};
use super::set::Rules;
use crate::gate::routes::{Matches, RouteId};
use crate::values::rate::Span;

/// The overlapping rules that are listed for one route.
const MAX_LISTED: usize = 8;

/// Each route with all that applies to it, what it inherits included.
impl Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.clients.lists)?;
        if self.shed == Some(true) {
            writeln!(f, "all but exempt routes are shed when the process falls behind")?;
        }
        self.router.ids().try_for_each(|id| self.describe_route(id, f))?;
        let mut unused: Vec<_> = self.limits.iter().map(Some).collect();
        let costs = self.routes.iter().flat_map(|route| &route.policy.costs);
        costs.for_each(|cost| unused[cost.limit as usize] = None);
        let is_routed = |at: usize| {
            self.routes.iter().any(|route| route.policy.options.backend == Some(at as u16))
        };
        for (at, backend) in self.backends.iter().enumerate() {
            if backend.config.is_outgoing() && !is_routed(at) {
                writeln!(f, "calls that go out")?;
                describe_backend(backend, f)?;
            }
        }
        let of_backends: HashSet<_> =
            self.backends.iter().flat_map(|own| &own.limits.0).map(|own| own.rule.name()).collect();
        unused
            .into_iter()
            .flatten()
            .filter(|limit| !of_backends.contains(limit.name()))
            .try_for_each(|limit| writeln!(f, "named by no route: limit {limit}"))
    }
}

fn describe_backend(backend: &BackendRule, f: &mut impl fmt::Write) -> fmt::Result {
    writeln!(f, "  backend {}: {}", backend.state.name, backend.config.describe())?;
    backend.limits.0.iter().try_for_each(|limit| writeln!(f, "    each call: limit {}", limit.rule))
}

impl Rules {
    fn describe_route(&self, id: RouteId, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (router, mut merged) = (&self.router, None);
        let (pattern, exempt) = (router.pattern(id), router.is_exempt(id));
        let inherited = router.find_for(pattern);
        let RoutePolicy { costs, .. } = self.policy(&inherited, &mut merged);
        // A narrower rule has a section of its own, but under an exemption it would be a surprise.
        let overlaps = router.overlapping(pattern, MAX_LISTED + 1, |other| {
            let theirs = router.pattern(other);
            let is_narrower = pattern.covers(theirs) && pattern.covers_method(theirs);
            pattern.shares_method(theirs)
                && (exempt || !is_narrower)
                && inherited.routes().all(|own| own != other)
                && !self.summary(other).is_empty()
        });
        let may_be_limited = |other: &RouteId| {
            !router.drops(id, *other) && !self.route(*other).policy.costs.is_empty()
        };

        writeln!(f, "{}{}", pattern.text, if exempt { "  (exempt)" } else { "" })?;
        if costs.is_empty() && !overlaps.iter().any(may_be_limited) {
            writeln!(f, "  no limits")?;
        }
        self.describe_matches(&inherited, f)?;
        for &other in overlaps.iter().take(MAX_LISTED) {
            let (text, summary) = (&router.pattern(other).text, self.summary(other).join(", "));
            match inherited.routes().any(|own| router.drops(own, other)) {
                true => writeln!(f, "  drops from {text:?}: {summary}")?,
                false => writeln!(f, "  where {text:?} matches too: {summary}")?,
            }
        }
        if overlaps.len() > MAX_LISTED {
            writeln!(f, "  and more overlapping rules")
        } else {
            Ok(())
        }
    }

    /// All that the rules in `matches` ask for together, a line for each.
    pub(crate) fn describe_matches(
        &self,
        matches: &Matches,
        f: &mut impl fmt::Write,
    ) -> fmt::Result {
        let (router, mut merged) = (&self.router, None);
        let RoutePolicy { costs, options } = self.policy(matches, &mut merged);
        for Cost { limit, tokens, .. } in costs {
            write!(f, "  limit {}", self.limits[*limit as usize])?;
            if *tokens == 1 { writeln!(f) } else { writeln!(f, ", cost {tokens}") }?;
        }
        if let Some(backend) = self.backend(options) {
            describe_backend(backend, f)?;
        }
        if let Some(priority) = options.priority {
            writeln!(f, "  priority {}", format!("{priority:?}").to_lowercase())?;
        }
        if let Some(stale) = options.route.and_then(|id| self.route(id).stale) {
            let audience = format!("{:?}", stale.audience).to_lowercase();
            writeln!(f, "  stale for {}, {audience}", Span(stale.max_age))?;
        }
        let mut rules = matches.routes().map(|id| (self.route(id), router.pattern(id)));
        if let Some((rule, from)) =
            rules.find(|(rule, _)| rule.fallback.is_some() || rule.fallback_fn.is_some())
        {
            if rule.fallback_fn.is_some() {
                writeln!(f, "  fallback in code")?;
            }
            if let Some(reply) = &rule.fallback {
                let scope = if from.method.is_none() && reply.status < 300 {
                    ", not for writes"
                } else {
                    ""
                };
                writeln!(f, "  fallback {}, {} bytes{scope}", reply.status, reply.body.len())?;
            }
        }
        if options.degraded == Some(true) {
            writeln!(f, "  degraded")?;
        }
        Ok(())
    }

    /// What one rule adds to a request, by name.
    fn summary(&self, id: RouteId) -> Vec<String> {
        let rule = self.route(id);
        let RoutePolicy { costs, options } = &rule.policy;
        let limits =
            costs.iter().map(|cost| format!("limit {}", self.limits[cost.limit as usize].name()));
        let backend =
            self.backend(options).map(|backend| format!("backend {}", backend.state.name));
        let has_fallback = rule.fallback.is_some() || rule.fallback_fn.is_some();
        let flags = [(has_fallback, "fallback"), (options.degraded == Some(true), "degraded")];
        let flags = flags.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag.to_owned());
        limits.chain(backend).chain(flags).collect()
    }
}
