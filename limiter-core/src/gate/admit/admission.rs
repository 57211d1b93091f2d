//! Admission on the guarded path, and for checks from a handler: `resolve`, then `admit`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::claim::{Arrival, Claim, Denial, Tightest};
use super::grant::Grant;
use super::settlement::{ChargeRef, Settlement, ShadowCharge};
use super::turns::{Asker, Claims, Reserved};
use super::usage::{Decisions, Usage};
use crate::algorithms::fair::CallerId;
use crate::algorithms::slots::SlotRequest;
use crate::backend::{Call, CallRequest};
use crate::gate::identity::{Caller, RequestView};
use crate::gate::rules::{Cost, IdentityPlans, RouteOptions, RoutePolicy, Rules};
use crate::limit::{Charge, Charges};
use crate::overload::{self, Ticker};
use crate::values::key::Key;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Moment;

/// A request has at most this many keys over all its limits, which is what one call to Redis takes.
const MAX_CHARGES: usize = 128;
/// The `Retry-After` under `degraded = true`. It is long, because only an operator turns that off.
const SWITCHED_OFF_WAIT: Duration = Duration::from_secs(5);

/// Collects what one request asks of its limits and its backend, and then asks for it.
pub(crate) struct Admission<'r> {
    pub(super) rules: &'r Arc<Rules>,
    identity_plans: &'r IdentityPlans,
    options: RouteOptions,
    caller: CallerId,
    /// Set if the request is not to reach its handler, whatever its limits say.
    unavailable: Option<Refusal>,
    is_preflight: bool,
    pub(super) claimed: Claims<'r>,
    /// The costs whose keys are in the body, until that has been read.
    pub(super) deferred: Vec<Cost>,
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
    pub(crate) fn new(rules: &'r Arc<Rules>, identity_plans: &'r IdentityPlans) -> Self {
        Self {
            rules,
            identity_plans,
            options: RouteOptions::default(),
            caller: CallerId::UNNAMED,
            unavailable: None,
            is_preflight: false,
            claimed: Claims::default(),
            deferred: Vec::new(),
            shadows: Vec::new(),
            usage: None,
            degrades_in_outage: false,
        }
    }

    /// Adds what `policy` asks of a request. `spawn` is its framework's way to start the lag's ticker.
    /// `has_degraded_answer` is called only if that matters.
    ///
    /// # Errors
    ///
    /// If a key cannot be read. Also if the route is switched off, the process is overloaded, the
    /// breaker is open or the backend is full, and the request has no degraded answer. Nothing has been
    /// charged in either case.
    #[inline]
    pub(crate) fn resolve(
        &mut self,
        request: &impl RequestView,
        arrival: &Arrival,
        spawn: fn(Ticker),
        policy: &RoutePolicy,
        has_degraded_answer: impl Fn() -> bool,
    ) -> Result<(), Refusal> {
        let (rules, mut needs_redis) = (&**self.rules, false);
        let caller = rules.caller(request, arrival);
        self.options = policy.options;
        // A request with a degraded answer goes on, so that its limits throttle that answer too.
        // `admit` then meets the same refusal, after it has charged them.
        let unavailable = match self.check_availability(&caller, policy, arrival, spawn) {
            Err(refusal) if !has_degraded_answer() => return Err(refusal),
            available => available.err(),
        };

        for cost in &policy.costs {
            let limit = &rules.limits[cost.limit as usize];
            needs_redis |= limit.store.keys.shared.is_some();
            if limit.metered {
                self.usage.get_or_insert_with(Usage::new).meter(limit.name());
            }
            self.claim(&caller, cost)?;
        }
        self.is_preflight = self.options.backend.is_some()
            && request.method() == "OPTIONS"
            && request.header("access-control-request-method").is_some();
        self.degrades_in_outage = needs_redis && has_degraded_answer();
        // The body is not read for a degraded answer, so the request must not reach a handler that
        // has become available meanwhile.
        if unavailable.is_some() && !std::mem::take(&mut self.deferred).is_empty() {
            self.unavailable = unavailable;
        }
        Ok(())
    }

    /// Adds what `cost` asks of `caller`, or defers it if its key is in a body that is still unread.
    #[inline]
    pub(super) fn claim(
        &mut self,
        caller: &Caller<'_, impl RequestView>,
        cost: &Cost,
    ) -> Result<(), Refusal> {
        let rules = &**self.rules;
        let limit = &rules.limits[cost.limit as usize];
        let resolved = rules.resolve(caller, cost, Some(self.identity_plans), |claim, key| {
            self.add(claim, key, limit.is_provisional())
        });
        match resolved {
            Err(refusal) if refusal.reason() == Reason::UnreadableBody => self.deferred.push(*cost),
            // Not even a key that cannot be read lets a shadow limit affect the response.
            Err(refusal) if !limit.shadow => return Err(refusal),
            _ => {}
        }
        if self.claimed.charges.keys() > MAX_CHARGES {
            Err(Refusal::new(Reason::AmbiguousKey))
        } else {
            Ok(())
        }
    }

    /// Whether the request's handler could take it now.
    #[inline]
    fn check_availability(
        &mut self,
        caller: &Caller<'_, impl RequestView>,
        policy: &RoutePolicy,
        arrival: &Arrival,
        spawn: fn(Ticker),
    ) -> Result<(), Refusal> {
        let rules = &**self.rules;
        let (backend, sheds) = (rules.backend(&self.options), rules.sheds(&self.options));
        let needs_time = sheds || backend.is_some();
        let now = if needs_time { rules.context.clock.now() } else { Moment::default() };
        let is_lagging = sheds
            && !overload::is_calm(now)
            && !rules.router.exempts(&arrival.matches, caller.request.path());
        self.rank(caller, policy, is_lagging || backend.is_some());
        if self.options.degraded == Some(true) {
            self.unavailable = Some(Refusal::new(Reason::SwitchedOff).retry_in(SWITCHED_OFF_WAIT));
        } else if is_lagging {
            self.unavailable = self.shed(spawn, now);
        }
        match (&self.unavailable, backend) {
            (Some(refusal), _) => Err(refusal.clone()),
            (None, Some(backend)) => backend.state.check(self.slot_request(), now),
            (None, None) => Ok(()),
        }
    }

    /// Finds the caller and the priority of a request that `competes` for a backend or the CPU. One that may
    /// only queue at a leaky bucket needs just its caller.
    #[inline]
    fn rank(
        &mut self,
        caller: &Caller<'_, impl RequestView>,
        policy: &RoutePolicy,
        competes: bool,
    ) {
        let rules = &**self.rules;
        if competes || policy.costs.iter().any(|own| rules.limits[own.limit as usize].has_queue()) {
            let share_by = rules.backend(&self.options).map(|backend| &*backend.share_by);
            self.caller = caller.id(share_by, &rules.context.digester);
        }
        if let Some(hook) = rules.context.hooks.priority.as_ref().filter(|_| competes) {
            self.options.priority = hook(caller.request).or(self.options.priority);
        }
    }

    /// The refusal of this request, if a runtime that lags has no time for it.
    fn shed(&self, spawn: fn(Ticker), now: Moment) -> Option<Refusal> {
        let SlotRequest { priority, caller } = self.slot_request();
        let shed = overload::admit(priority, caller, spawn, now).err()?;
        self.rules.context.overload.shed.fetch_add(1, Relaxed);
        let refusal = Refusal::new(Reason::Overloaded).retry_in(Refusal::SOON);
        Some(refusal.over_share(shed.is_over_share))
    }

    #[inline]
    fn slot_request(&self) -> SlotRequest {
        SlotRequest { priority: self.options.priority.unwrap_or_default(), caller: self.caller }
    }

    /// Adds a charge of `claim` to `key`. A `provisional` one is settled by the handler's answer.
    #[inline]
    pub(crate) fn add(&mut self, claim: Claim<'r>, key: impl Key, provisional: bool) {
        let charge = |provisional| claim.charge(key, provisional);
        if claim.limit.shadow {
            self.shadows.push((claim, charge(false)));
        } else {
            self.claimed.claims.push(claim);
            self.claimed.charges.push(charge(provisional));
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
        let reserved = self.reserve(None).await?;
        self.grant(reserved).await
    }

    /// Reserves what has been claimed, and waits for its turns. `tightest` is from earlier claims.
    #[inline]
    pub(super) fn reserve(
        &mut self,
        tightest: Option<Tightest<'r>>,
    ) -> impl Future<Output = Result<Reserved<'r>, Denial<'r>>> {
        let (despite_outage, is_last) = (self.degrades_in_outage, self.deferred.is_empty());
        self.claimed.reserve(Asker { caller: self.caller, despite_outage, is_last }, tightest)
    }

    /// Commits the charges, and takes the backend's slot and permit.
    #[inline]
    pub(super) async fn grant(&mut self, reserved: Reserved<'r>) -> Result<Grant<'r>, Denial<'r>> {
        let Reserved { tightest, outage } = reserved;
        let decisions = (self.options.expose == Some(true)).then(|| self.decisions());
        // From here on a denial leaves the plain limits charged. It drops `settlement`, which gives
        // back what is held for `metered` and `charge_on`, as the handler never ran.
        let settlement = self.commit();
        if outage {
            return Err(Denial { is_charged: true, ..Refusal::store_unavailable().into() });
        }

        let deny = |refusal| Denial { refusal, route: None, tightest, is_charged: true };
        self.unavailable.take().map_or(Ok(()), Err).map_err(deny)?;
        let mut call = None;
        if let Some(backend) = self.rules.backend(&self.options) {
            let request = CallRequest {
                // A request for a backend that nobody is likely to pause does not wait for Redis.
                awaits_fleet: backend.config.is_outgoing(),
                ..CallRequest::new(self.slot_request())
            };
            let call = call.insert(Call::new(backend.state.clone()));
            request.enter(call).await.map_err(deny)?;
            // A CORS layer answers a preflight, and its success would hide the failures that follow.
            if self.is_preflight {
                call.disregard();
            }
        }
        Ok(Grant { tightest, call, settlement, decisions })
    }

    /// The charges of an admission that has no route. Dropping them frees their places in flight.
    pub(crate) fn into_charges(self) -> Charges {
        self.claimed.charges
    }

    fn decisions(&self) -> Decisions {
        let decisions = self.claimed.claims.iter().zip(self.claimed.charges.decisions());
        Decisions(
            decisions
                .filter_map(|(claim, decision)| Some((claim.limit.name().clone(), decision?)))
                .collect(),
        )
    }

    /// Charges the shadow limits, and makes every charge final unless the handler's answer may change
    /// it. Those that stay open move to the settlement, which is returned.
    #[inline]
    pub(super) fn commit(&mut self) -> Option<Box<Settlement>> {
        let mut settlement = self.usage.take().map(|usage| Settlement::new(Some(usage)));
        let mut open = |claim: &Claim<'_>, charge| {
            settlement.get_or_insert_with(|| Settlement::new(None)).add(claim, charge);
        };
        // A check from a handler has no route, and no answer that could settle it.
        let stays_open =
            |claim: &Claim<'_>| self.options.route.is_some() && claim.limit.is_settled_later();
        for (at, (claim, charge)) in
            self.claimed.claims.iter().zip(self.claimed.charges.iter_mut()).enumerate()
        {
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
            std::mem::swap(&mut settlement.charges, &mut self.claimed.charges);
        }
        settlement
    }
}
