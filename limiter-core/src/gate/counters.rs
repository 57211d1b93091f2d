//! The gate's counters in the `metrics` facade. Their labels come from the configuration alone, so
//! traffic cannot add a series.

use std::sync::{Arc, OnceLock};

use crate::metrics::{self, Counter, Labels};
use crate::values::refusal::Reason;

/// The decisions of one limit on one route.
pub(super) struct LimitCounters {
    allowed: Counter,
    refused: Counter,
}

impl LimitCounters {
    pub(super) fn new(limit: &Arc<str>, route: &str, shadow: bool) -> Self {
        let of = |outcome: &'static str| {
            metrics::DECISIONS.with(
                &Labels::NONE
                    .and("limit", limit.clone())
                    .and("route", route.to_owned())
                    .and("outcome", outcome),
            )
        };
        Self {
            allowed: of("allowed"),
            refused: of(if shadow { "would_refuse" } else { "refused" }),
        }
    }

    #[inline(always)]
    pub(super) fn count(&self, allowed: bool) {
        if allowed { &self.allowed } else { &self.refused }.increment(1);
    }
}

/// What became of the requests whose most specific rule is this one.
pub(crate) struct RouteCounters {
    route: String,
    pub(super) admitted: Counter,
    /// By reason, then by whether a stand-in was sent. Most never occur, so each appears when it does.
    unserved: Box<[[OnceLock<Counter>; 2]; Reason::COUNT]>,
}

impl RouteCounters {
    pub(super) fn new(route: &str) -> Self {
        let admitted = metrics::ADMITTED.with(&Labels::NONE.and("route", route.to_owned()));
        Self { route: route.to_owned(), admitted, unserved: Box::default() }
    }

    #[inline]
    pub(super) fn unserved(&self, reason: Reason, degraded: bool) {
        let metric = if degraded { metrics::DEGRADED } else { metrics::REFUSED };
        let register =
            || metric.with(&Labels::NONE.and("route", &*self.route).and("reason", reason.as_str()));
        self.unserved[reason as usize][usize::from(degraded)].get_or_init(register).increment(1);
    }
}
