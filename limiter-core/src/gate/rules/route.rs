//! What a route's rule asks for, and how the rules that match one request add up.

use smallvec::SmallVec;

use super::context::FallbackFn;
use super::counters::RouteCounters;
use crate::algorithms::slots::Priority;
use crate::config::Stale;
use crate::gate::identity::Once;
use crate::gate::routes::RouteId;
use crate::values::reply::Reply;

/// One entry of `[routes]`.
pub(crate) struct RouteRule {
    pub(crate) policy: RoutePolicy,
    pub(crate) fallback: Option<Reply>,
    pub(crate) fallback_fn: Option<FallbackFn>,
    /// Used for the requests whose most specific rule this is.
    pub(crate) stale: Option<Stale>,
    pub(crate) counters: RouteCounters,
    /// Ensures that only the first answer which forbids a stale copy is logged.
    pub(crate) forbids_copies: Once,
}

/// What one rule asks for, or all that match a request.
#[derive(Debug, Default, Clone)]
pub(crate) struct RoutePolicy {
    /// Sorted by limit, each once.
    pub(crate) costs: SmallVec<[Cost; 4]>,
    pub(crate) options: RouteOptions,
}

/// What a route charges to one limit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) tokens: u64,
    /// An index into [`Rules::limits`](super::Rules::limits).
    pub(crate) limit: u32,
    /// An index into [`Rules::limit_counters`](super::Rules::limit_counters).
    pub(crate) counters: u32,
}

/// The settings for which the most specific rule wins.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RouteOptions {
    /// The most specific rule.
    pub(crate) route: Option<RouteId>,
    /// An index into [`Rules::backends`](super::Rules::backends).
    pub(crate) backend: Option<u16>,
    pub(crate) priority: Option<Priority>,
    /// The manual switch, `degraded = true`, which keeps requests from the handler.
    pub(crate) degraded: Option<bool>,
    pub(crate) expose: Option<bool>,
    /// Whether some rule asks for more than limits that may answer at once. If none does, the request tries the
    /// short path.
    pub(crate) is_guarded: bool,
    /// Whether a limit is in Redis, so that the short path needs a lease.
    pub(crate) is_shared: bool,
}

impl RoutePolicy {
    /// A limit that is named twice is charged once, at the larger cost.
    #[inline]
    pub(super) fn add(&mut self, cost: Cost) {
        match self.costs.binary_search_by_key(&cost.limit, |known| known.limit) {
            Ok(at) => self.costs[at].tokens = self.costs[at].tokens.max(cost.tokens),
            Err(at) if at == self.costs.len() => self.costs.push(cost),
            Err(at) => self.costs.insert(at, cost),
        }
    }

    /// The sum of `policies`, which start with the most specific.
    #[inline]
    pub(super) fn merged<'a>(policies: impl Iterator<Item = &'a Self>) -> Self {
        let mut merged = Self::default();
        for Self { costs, options: broader } in policies {
            costs.iter().for_each(|cost| merged.add(*cost));
            let own = merged.options;
            merged.options = RouteOptions {
                route: own.route.or(broader.route),
                backend: own.backend.or(broader.backend),
                priority: own.priority.or(broader.priority),
                degraded: own.degraded.or(broader.degraded),
                expose: own.expose.or(broader.expose),
                is_guarded: own.is_guarded || broader.is_guarded,
                is_shared: own.is_shared || broader.is_shared,
            };
        }
        merged
    }
}
