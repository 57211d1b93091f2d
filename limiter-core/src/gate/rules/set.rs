//! One version of a gate's rules. It never changes: a reload makes the next one.

use std::sync::Arc;

use super::backend::BackendRule;
use super::context::Context;
use super::counters::LimitCounters;
use super::limit::LimitRule;
use super::route::{RouteOptions, RoutePolicy, RouteRule};
use super::steering::Steering;
use crate::algorithms::slots::Concurrency;
use crate::gate::identity::Clients;
use crate::gate::respond::{HeaderStyles, StalePolicy};
use crate::gate::routes::{Matches, RouteId, Router};
use crate::metrics;
use crate::store::redis::Redis;
use crate::values::problem;
use crate::values::refusal::{Reason, Refusal};
use crate::values::reply::Reply;

pub(crate) struct Rules {
    /// The number of reloads before these rules.
    pub(crate) version: u64,
    pub(crate) context: Arc<Context>,
    pub(crate) redis: Option<Redis>,
    pub(crate) clients: Clients,
    pub(crate) header_styles: HeaderStyles,
    /// `[overload] shed`. It is off under a clock that tests control, since lag is real time.
    pub(crate) shed: Option<bool>,
    /// Sorted by name.
    pub(crate) limits: Vec<Arc<LimitRule>>,
    /// Sorted by name.
    pub(crate) backends: Vec<BackendRule>,
    pub(crate) router: Router,
    /// By [`RouteId`].
    pub(crate) routes: Vec<RouteRule>,
    /// One for each limit of each route.
    pub(crate) limit_counters: Vec<LimitCounters>,
    /// `None` if no route keeps stale copies.
    pub(crate) stale: Option<StalePolicy>,
    /// Set while the gate has a console.
    pub(crate) steering: Option<Steering>,
}

impl Rules {
    #[inline]
    pub(crate) fn route(&self, id: RouteId) -> &RouteRule {
        &self.routes[id.index()]
    }

    #[inline(always)]
    pub(crate) fn count_admitted(&self, route: Option<RouteId>) {
        self.steering.iter().for_each(Steering::count_admitted);
        if let Some(id) = route
            && metrics::is_recorded()
        {
            self.route(id).counters.admitted.increment(1);
        }
    }

    /// What all of `matches` ask for together. `merged` is room for the result, unless exactly
    /// one rule matches.
    #[inline(always)]
    pub(crate) fn policy<'a>(
        &'a self,
        matches: &Matches,
        merged: &'a mut Option<RoutePolicy>,
    ) -> &'a RoutePolicy {
        match matches.only() {
            Some(only) => &self.route(only).policy,
            None => merged
                .insert(RoutePolicy::merged(matches.routes().map(|id| &self.route(id).policy))),
        }
    }

    #[inline]
    pub(crate) fn backend(&self, options: &RouteOptions) -> Option<&BackendRule> {
        self.backends.get(usize::from(options.backend?))
    }

    /// Whether requests with these options are shed for lag, unless they are exempt.
    #[inline]
    pub(crate) fn sheds(&self, options: &RouteOptions) -> bool {
        let is_auto = |backend: &BackendRule| backend.config.concurrency == Some(Concurrency::Auto);
        self.shed.unwrap_or_else(|| self.backend(options).is_some_and(is_auto))
    }

    pub(crate) fn backend_named(&self, name: &str) -> Option<&BackendRule> {
        self.backends.iter().find(|backend| backend.state.name.eq_ignore_ascii_case(name))
    }

    pub(crate) fn limit_named(&self, name: &str) -> Option<&Arc<LimitRule>> {
        let lower = |name| str::bytes(name).map(|byte| byte.to_ascii_lowercase());
        let at = self.limits.binary_search_by(|limit| lower(limit.name()).cmp(lower(name)));
        self.limits.get(at.ok()?)
    }

    /// The gate's reply to `refusal`, after the user's `reply_fn`. `limit` is the one that refused.
    #[inline]
    pub(crate) fn reply(&self, refusal: &Refusal, limit: Option<&LimitRule>) -> Reply {
        let body = match limit.filter(|_| refusal.reason() == Reason::RateLimited) {
            Some(limit) => limit.problem.clone(),
            None => problem::body(refusal),
        };
        let usual = Reply::problem(refusal, body);
        let Some(hook) = &self.context.hooks.reply else { return usual };
        Reply {
            retry_after: usual.retry_after,
            refusal: Some(refusal.clone()),
            ..hook(refusal, usual)
        }
    }
}
