//! What the limits say about a request.

use futures_util::future::BoxFuture;

use super::Claim;
use crate::algorithms::decision::Decision;
use crate::backend::Slot;
use crate::gate::grpc;
use crate::gate::headers::Report;
use crate::gate::limit::{Level, LimitRule};
use crate::gate::reply::retry_seconds;
use crate::gate::request::RequestView;
use crate::gate::rules::Rules;
use crate::gate::settlement::Settlement;
use crate::gate::terms::{Cost, Guards};
use crate::values::refusal::{Reason, Refusal};

pub(crate) struct Verdict {
    pub(crate) refusal: Option<Refusal>,
    pub(crate) guards: Guards,
    pub(crate) report: Option<Report>,
    /// Set if the request has waited for one.
    pub(crate) slot: Option<Slot>,
    pub(crate) settlement: Option<Box<Settlement>>,
}

pub(crate) type Wait = BoxFuture<'static, Verdict>;

pub(crate) enum Admission {
    /// Admitted, with nothing left to do but add headers.
    Open(Option<Report>),
    /// Over the limit with this index, and due the usual 429. A flood is when speed matters most.
    Throttled {
        limit: usize,
        retry_after: u64,
        report: Report,
    },
    Now(Verdict),
    /// After Redis or a leaky bucket's delay. Dropping it gives the charges back.
    Later(Wait),
}

impl Admission {
    #[inline(always)]
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self, Self::Throttled { .. } | Self::Now(Verdict { refusal: Some(_), .. }))
    }
}

impl Verdict {
    fn admitting(guards: Guards) -> Self {
        Self { refusal: None, guards, report: None, slot: None, settlement: None }
    }

    pub(super) fn refusing(refusal: Refusal, guards: Guards) -> Self {
        Self { refusal: Some(refusal), ..Self::admitting(guards) }
    }

    #[inline]
    pub(super) fn of(
        rules: &Rules,
        limit: &LimitRule,
        level: &Level,
        decision: &Decision,
        guards: Guards,
    ) -> Self {
        let report = rules.report(limit, level, decision);
        Self { refusal: limit.refusal_for(decision), report, ..Self::admitting(guards) }
    }
}

impl Rules {
    /// The admission of a request that `limit` has refused.
    #[inline(never)]
    pub(super) fn throttle(
        &self,
        request: &impl RequestView,
        limit: &LimitRule,
        level: &Level,
        decision: &Decision,
        guards: Guards,
    ) -> Admission {
        let is_usual = self.context.hooks.reply.is_none() && !grpc::is_call(request);
        let Some(wait) = decision.retry_after().filter(|_| is_usual) else {
            return Admission::Now(Verdict::of(self, limit, level, decision, guards));
        };
        self.rule(guards.route).inspect(|rule| rule.counters.unserved(Reason::RateLimited, false));
        let report = Report::new(self.families, &limit.meter.name, &level.policy, decision);
        Admission::Throttled { limit: limit.index, retry_after: retry_seconds(wait), report }
    }

    #[inline(always)]
    pub(crate) fn report(
        &self,
        limit: &LimitRule,
        level: &Level,
        decision: &Decision,
    ) -> Option<Report> {
        self.families
            .any()
            .then(|| Report::new(self.families, &limit.meter.name, &level.policy, decision))
    }

    #[inline(always)]
    pub(super) fn count(&self, cost: Cost, allowed: bool) {
        self.limit_counters[cost.counters].count(allowed);
        if !allowed {
            self.limits[cost.limit].meter.count_refusal();
        }
    }
}

/// Picks the limit that a response describes: the refusal with the longest wait or, with none, the
/// bucket with the least left.
#[derive(Default)]
pub(super) struct Tightest(Option<(Claim, Decision)>);

impl Tightest {
    /// Also counts the decision. A limit that would have allowed a request that is not `taken` has
    /// done nothing.
    #[inline]
    pub(super) fn offer(&mut self, rules: &Rules, claim: Claim, decision: Decision, taken: bool) {
        if taken || !decision.is_allowed() {
            rules.count(claim.cost, taken);
        }
        let rank = |decision: &Decision| {
            let never = decision.reason() == Some(Reason::CostTooHigh);
            let left = std::cmp::Reverse(decision.remaining());
            (never, decision.retry_after(), left, decision.reset_after())
        };
        let matters = !taken || rules.families.any();
        if matters && self.0.as_ref().is_none_or(|(_, known)| rank(&decision) > rank(known)) {
            self.0 = Some((claim, decision));
        }
    }

    #[inline]
    pub(super) fn verdict(&self, rules: &Rules, guards: Guards) -> Verdict {
        let Some((claim, decision)) = &self.0 else { return Verdict::admitting(guards) };
        let limit = &rules.limits[claim.cost.limit];
        Verdict::of(rules, limit, &limit.levels[claim.level], decision, guards)
    }
}
