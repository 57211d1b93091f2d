//! The counters of routes, and of limits on routes.

use std::sync::{Arc, OnceLock};

use crate::gate::identity::Once;
use crate::limit::LimitState;
use crate::metrics::{self, Counter, Labels};
use crate::values::refusal::Reason;

/// The decisions of one limit on one route.
#[derive(Clone)]
pub(crate) struct LimitCounters(Arc<Outcomes>);

struct Outcomes {
    allowed: Counter,
    refused: Counter,
    announced: Once,
}

impl LimitCounters {
    /// `labels` are the limit's.
    pub(super) fn new(labels: &Labels, route: &str, shadow: bool) -> Self {
        let labels = labels.and("route", route);
        let of = |outcome: &str| metrics::DECISIONS.with(&labels.and("outcome", outcome));
        let refused = of(if shadow { "would_refuse" } else { "refused" });
        Self(Arc::new(Outcomes { allowed: of("allowed"), refused, announced: Once::default() }))
    }

    /// Counts one decision, also for the snapshot of `limit`.
    #[inline(always)]
    pub(crate) fn count(&self, limit: &LimitState, allowed: bool) {
        if !allowed {
            limit.count_refusal();
        }
        if metrics::is_recorded() {
            self.0.record(allowed);
        }
    }
}

impl Outcomes {
    #[inline(never)]
    fn record(&self, allowed: bool) {
        if allowed { &self.allowed } else { &self.refused }.increment(1);
        if self.announced.is_first() {
            self.refused.announce();
        }
    }
}

/// What became of the requests whose most specific rule is this one.
pub(crate) struct RouteCounters {
    labels: Labels,
    pub(crate) admitted: Counter,
    pub(crate) over_share: Counter,
    /// By reason, then by whether a degraded answer was sent. Most never occur.
    unserved: [[OnceLock<Box<Counter>>; 2]; Reason::COUNT],
}

impl RouteCounters {
    /// `labels` are the gate's.
    pub(super) fn new(labels: &Labels, route: &str) -> Self {
        let labels = labels.and("route", route);
        Self {
            admitted: metrics::ADMITTED.with(&labels),
            over_share: metrics::OVER_SHARE.with(&labels),
            labels,
            unserved: Default::default(),
        }
    }

    #[inline]
    pub(crate) fn count_unserved(&self, reason: Reason, degraded: bool) {
        let metric = if degraded { metrics::DEGRADED } else { metrics::REFUSED };
        let series = || Box::new(metric.with(&self.labels.and("reason", reason.as_str())));
        self.unserved[reason as usize][usize::from(degraded)].get_or_init(series).increment(1);
    }
}
