//! The pipeline for whatever may have to wait, or holds something while its handler runs.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::claim::{Claim, Denial, Tightest};
use super::grant::Grant;
use super::settlement::{Open, Settlement, Shadow};
use super::usage::{Decisions, Usage};
use crate::backend::Call;
use crate::gate::identity::RequestView;
use crate::gate::routes::Matches;
use crate::gate::rules::{RouteOptions, RoutePolicy, Rules};
use crate::limit::{Charge, Charges};
use crate::values::key::Key;
use crate::values::refusal::{Reason, Refusal};

/// The keys of one request, over all its limits. It is what one call to Redis takes.
const MAX_CHARGES: usize = 128;
/// An operator's decision lasts longer than a hiccup.
const SWITCHED_OFF_WAIT: Duration = Duration::from_secs(5);

/// A request that has been resolved, and is yet to be charged.
pub(crate) struct Admission<'r> {
    rules: &'r Arc<Rules>,
    options: RouteOptions,
    /// One for each of the `charges`.
    claims: SmallVec<[Claim<'r>; 2]>,
    charges: Charges,
    /// Charges that are made once the others have been, and whose verdicts are only counted.
    shadows: Vec<(Claim<'r>, Charge)>,
    /// For all metered limits of the route, also those that leave this request alone: its handler
    /// expects a [`Usage`] either way.
    usage: Option<Usage>,
    /// Whether there is an answer for this request should Redis be unreachable.
    is_degradable: bool,
}

impl<'r> Admission<'r> {
    /// An admission that asks for nothing yet.
    #[inline]
    pub(crate) fn new(rules: &'r Arc<Rules>) -> Self {
        let (options, claims, charges, shadows, usage) = Default::default();
        Self { rules, options, claims, charges, shadows, usage, is_degradable: false }
    }

    /// Adds what `policy` asks of a request. `has_degraded_answer` is called only if that matters.
    ///
    /// # Errors
    ///
    /// If a key cannot be read, or the request is certain to get neither its handler nor a degraded
    /// answer. It is then not charged.
    #[inline]
    pub(crate) fn resolve(
        &mut self,
        request: &impl RequestView,
        matches: &Matches,
        policy: &RoutePolicy,
        has_degraded_answer: impl Fn() -> bool,
    ) -> Result<(), Refusal> {
        let rules = &**self.rules;
        self.options = policy.options;
        let mut available = self.check_switch();
        if let Some(backend) = rules.backend(&self.options) {
            let hook = rules.context.hooks.priority.as_ref();
            self.options.priority = hook.and_then(|hook| hook(request)).or(self.options.priority);
            let priority = self.options.priority.unwrap_or_default();
            available =
                available.and_then(|()| backend.state.check(priority, rules.context.clock.now()));
        }
        available.or_else(|refusal| if has_degraded_answer() { Ok(()) } else { Err(refusal) })?;

        let (caller, mut needs_redis) = (rules.caller(request, matches), false);
        if !rules.skips_short_path(&policy.options, request) {
            caller.skip_counting();
        }
        for cost in &policy.costs {
            let limit = &rules.limits[cost.limit as usize];
            needs_redis |= limit.store.shared.is_some();
            if limit.metered {
                self.usage.get_or_insert_with(Usage::new).meter(limit.name());
            }
            let resolved = rules.resolve(&caller, cost, |claim, key| {
                self.add(claim, key, limit.is_settled_later())
            });
            // Not even a key that cannot be read lets a shadow limit affect the response.
            resolved.or_else(|refusal| if limit.shadow { Ok(()) } else { Err(refusal) })?;
        }
        self.is_degradable = needs_redis && has_degraded_answer();
        if self.claims.len() > MAX_CHARGES {
            Err(Refusal::new(Reason::AmbiguousKey))
        } else {
            Ok(())
        }
    }

    /// Adds a charge of `claim` to `key`. A `provisional` one is settled by the handler's answer.
    #[inline]
    pub(crate) fn add(&mut self, claim: Claim<'r>, key: impl Key, provisional: bool) {
        let charge = |held| claim.limit.store.charge(claim.level.tier, key, claim.demand(), held);
        if claim.limit.shadow {
            self.shadows.push((claim, charge(None)));
        } else {
            self.claims.push(claim);
            self.charges.push(charge(provisional.then_some(claim.cost)));
        }
    }

    /// Reserves all charges or none, waits for the request's turn, and takes its backend's slot and
    /// permit. Dropping the future before that turn gives the charges back.
    #[inline]
    pub(crate) async fn admit(&mut self) -> Result<Grant<'r>, Denial<'r>> {
        let outage = self.charges.reserve(self.is_degradable).await.is_err();
        let taken = !self.charges.is_refused() && (!outage || self.is_degradable);
        let mut tightest = None;
        for (claim, decision) in self.claims.iter().zip(self.charges.decisions()) {
            let Some(decision) = decision else { continue };
            claim.count(decision.is_allowed(), taken);
            tightest = Some(Tightest::of(tightest, claim, decision));
        }
        if let Some(refusal) = tightest.and_then(Tightest::refusal) {
            return Err(Denial { tightest, ..refusal.into() });
        }
        let unreachable = || Refusal::new(Reason::StoreUnavailable).retry_in(Refusal::SOON);
        if !taken {
            return Err(unreachable().into());
        }

        if let Some(delay) = self.charges.delay() {
            Box::pin(self.charges.wait(delay)).await;
        }
        let decisions = (self.options.expose == Some(true)).then(|| self.decisions());
        let settlement = self.keep();
        if outage {
            return Err(Denial {
                refusal: unreachable(),
                route: None,
                tightest: None,
                is_charged: true,
            });
        }

        let deny = |refusal| Denial { refusal, route: None, tightest, is_charged: true };
        self.check_switch().map_err(deny)?;
        let mut call = None;
        if let Some(backend) = self.rules.backend(&self.options) {
            let priority = self.options.priority.unwrap_or_default();
            let (slot, now) = backend.state.take_slot(priority).await.map_err(deny)?;
            call = Some(Call::start(backend.state.clone(), slot, now).map_err(deny)?);
        }
        Ok(Grant { tightest, call, settlement, decisions })
    }

    /// Fails if the route has `degraded = true`.
    #[inline]
    fn check_switch(&self) -> Result<(), Refusal> {
        match self.options.degraded {
            Some(true) => Err(Refusal::new(Reason::SwitchedOff).retry_in(SWITCHED_OFF_WAIT)),
            _ => Ok(()),
        }
    }

    fn decisions(&self) -> Decisions {
        let decisions = self.claims.iter().zip(self.charges.decisions());
        Decisions(
            decisions
                .filter_map(|(claim, decision)| Some((claim.limit.name().clone(), decision?)))
                .collect(),
        )
    }

    /// Makes the charges final, but for those that the handler's answer may change, and makes the
    /// shadow charges.
    #[inline]
    fn keep(&mut self) -> Option<Box<Settlement>> {
        let mut settlement = self.usage.take().map(|usage| Settlement::new(Some(usage)));
        let mut open = |claim: &Claim<'_>, charge| {
            settlement.get_or_insert_with(|| Settlement::new(None)).open(claim, charge);
        };
        // A handler's own check has no answer to wait for.
        let stays_open =
            |claim: &Claim<'_>| self.options.route.is_some() && claim.limit.is_settled_later();
        for (at, (claim, charge)) in self.claims.iter().zip(self.charges.iter_mut()).enumerate() {
            if stays_open(claim) { open(claim, Open::Own(at)) } else { charge.keep() }
        }
        for (claim, charge) in std::mem::take(&mut self.shadows) {
            let shadow = Shadow::reserve(&claim, charge);
            if stays_open(&claim) {
                open(&claim, Open::Shadow(shadow))
            } else {
                shadow.settle(claim.cost)
            }
        }
        if let Some(settlement) = &mut settlement {
            std::mem::swap(&mut settlement.charges, &mut self.charges);
        }
        settlement
    }
}
