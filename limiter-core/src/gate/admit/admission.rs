//! Admission on the guarded path, and for checks from a handler: `resolve`, then `admit`.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::claim::{Claim, Denial, Tightest};
use super::grant::Grant;
use super::settlement::{ChargeRef, Settlement, ShadowCharge};
use super::usage::{Decisions, Usage};
use crate::backend::Call;
use crate::gate::identity::RequestView;
use crate::gate::routes::Matches;
use crate::gate::rules::{RouteOptions, RoutePolicy, Rules};
use crate::limit::{Charge, Charges};
use crate::values::key::Key;
use crate::values::refusal::{Reason, Refusal};

/// A request has at most this many keys over all its limits, which is what one call to Redis takes.
const MAX_CHARGES: usize = 128;
/// The `Retry-After` under `degraded = true`. It is long, because only an operator turns that off.
const SWITCHED_OFF_WAIT: Duration = Duration::from_secs(5);

/// Collects what one request asks of its limits and its backend, and then asks for it.
pub(crate) struct Admission<'r> {
    rules: &'r Arc<Rules>,
    options: RouteOptions,
    /// One for each of the `charges`.
    claims: SmallVec<[Claim<'r>; 2]>,
    charges: Charges,
    /// Charges that are made once the others have been, and whose verdicts are only counted.
    shadows: Vec<(Claim<'r>, Charge)>,
    /// Takes the handler's reports. It covers every metered limit of the route, even one that does
    /// not apply to this caller, because the handler expects a [`Usage`] either way.
    usage: Option<Usage>,
    /// Whether a limit is in Redis and the request has a degraded answer to get in an outage. It
    /// has no bearing on the breaker or the slots.
    degrades_in_outage: bool,
}

impl<'r> Admission<'r> {
    /// An admission that asks for nothing yet.
    #[inline]
    pub(crate) fn new(rules: &'r Arc<Rules>) -> Self {
        let (options, claims, charges, shadows, usage) = Default::default();
        Self { rules, options, claims, charges, shadows, usage, degrades_in_outage: false }
    }

    /// Adds what `policy` asks of a request. `has_degraded_answer` is called only if that matters.
    ///
    /// # Errors
    ///
    /// If a key cannot be read. Also if the route is switched off, its breaker is open or its backend
    /// is full, and the request has no degraded answer. Nothing has been charged in either case.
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
        // A request with a degraded answer goes on, so that its limits throttle that answer too.
        // `admit` then meets the same refusal, after it has charged them.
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
        self.degrades_in_outage = needs_redis && has_degraded_answer();
        if self.claims.len() > MAX_CHARGES {
            Err(Refusal::new(Reason::AmbiguousKey))
        } else {
            Ok(())
        }
    }

    /// Adds a charge of `claim` to `key`. A `provisional` one is settled by the handler's answer.
    #[inline]
    pub(crate) fn add(&mut self, claim: Claim<'r>, key: impl Key, provisional: bool) {
        let charge =
            |provisional| claim.limit.store.charge(claim.plan.tier, key, claim.cost, provisional);
        if claim.limit.shadow {
            self.shadows.push((claim, charge(false)));
        } else {
            self.claims.push(claim);
            self.charges.push(charge(provisional));
        }
    }

    /// Reserves all charges or none, waits for the request's turn, and takes its backend's slot and
    /// permit. The charges are given back if the admission is dropped before that turn.
    ///
    /// # Errors
    ///
    /// If a limit refuses, Redis is unreachable under `on_outage = "refuse"`, or the handler is
    /// unavailable. Only a denial that [is charged](Denial::is_charged) may get a degraded answer.
    #[inline]
    pub(crate) async fn admit(&mut self) -> Result<Grant<'r>, Denial<'r>> {
        let outage = self.charges.reserve(self.degrades_in_outage).await.is_err();
        let taken = !self.charges.is_refused() && (!outage || self.degrades_in_outage);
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
        // From here on a denial leaves the plain limits charged. It drops `settlement`, which gives
        // back what is held for `metered` and `charge_on`, as the handler never ran.
        let settlement = self.commit();
        if outage {
            return Err(Denial { is_charged: true, ..unreachable().into() });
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

    /// Charges the shadow limits, and makes every charge final unless the handler's answer may change
    /// it. Those that stay open move to the settlement, which is returned.
    #[inline]
    fn commit(&mut self) -> Option<Box<Settlement>> {
        let mut settlement = self.usage.take().map(|usage| Settlement::new(Some(usage)));
        let mut open = |claim: &Claim<'_>, charge| {
            settlement.get_or_insert_with(|| Settlement::new(None)).add(claim, charge);
        };
        // A check from a handler has no route, and no answer that could settle it.
        let stays_open =
            |claim: &Claim<'_>| self.options.route.is_some() && claim.limit.is_settled_later();
        for (at, (claim, charge)) in self.claims.iter().zip(self.charges.iter_mut()).enumerate() {
            if stays_open(claim) { open(claim, ChargeRef::Index(at)) } else { charge.keep() }
        }
        for (claim, charge) in std::mem::take(&mut self.shadows) {
            let shadow = ShadowCharge::reserve(&claim, charge);
            if stays_open(&claim) {
                open(&claim, ChargeRef::Shadow(shadow))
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
