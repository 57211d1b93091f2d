//! The charges of a request that has to wait, or that are settled after its handler.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Admission, Claim, Tightest, Verdict};
use crate::gate::rules::Rules;
use crate::gate::settlement::{Account, Decisions, Payee, Settlement, Usage};
use crate::gate::terms::Guards;
use crate::limit::{Charge, Pending};
use crate::values::refusal::{Reason, Refusal};

#[derive(Default)]
pub(super) struct Held {
    charges: Pending,
    /// One for each charge.
    claims: SmallVec<[Claim; 2]>,
    /// Made once the real limits have agreed.
    pub(super) shadows: Vec<(Claim, Charge)>,
    /// The route's metered limits, also those that leave this request alone: its handler expects
    /// a [`Usage`] either way.
    pub(super) metered: Vec<Arc<str>>,
}

impl Held {
    pub(super) fn push(&mut self, claim: Claim, charge: Charge) {
        self.claims.push(claim);
        self.charges.0.push(charge);
    }

    /// `degradable` says whether the request has a stand-in.
    pub(super) fn admit(
        mut self: Box<Self>,
        rules: &Arc<Rules>,
        guards: Guards,
        degradable: bool,
    ) -> Admission {
        if self.charges.0.iter().all(|charge| charge.decision().is_some())
            && self.charges.delay().is_none()
        {
            let verdict = self.verdict(rules, guards);
            return Admission::Now(Verdict { settlement: self.keep(rules, guards), ..verdict });
        }
        let rules = rules.clone();
        Admission::Later(Box::pin(async move {
            // A degraded answer is throttled like any other, as far as that is possible.
            let outage = self.charges.make(degradable).await.is_err();
            let mut verdict = self.verdict(&rules, guards);
            if verdict.refusal.is_some() {
                return verdict;
            }
            if !outage || degradable {
                self.charges.turn().await;
                verdict.settlement = self.keep(&rules, guards);
            }
            if outage {
                let refusal = Refusal::new(Reason::StoreUnavailable).retry_in(Refusal::SOON);
                return Verdict::refusing(refusal, guards);
            }
            verdict
        }))
    }

    fn verdict(&self, rules: &Rules, guards: Guards) -> Verdict {
        let (mut tightest, taken) = (Tightest::default(), !self.charges.is_refused());
        for (charge, claim) in self.charges.0.iter().zip(&self.claims) {
            if let Some(decision) = charge.decision() {
                tightest.offer(rules, *claim, decision, taken);
            }
        }
        tightest.verdict(rules, guards)
    }

    /// Makes the charges final, but for those that the handler's answer may change.
    fn keep(&mut self, rules: &Arc<Rules>, guards: Guards) -> Option<Box<Settlement>> {
        let charges = std::mem::take(&mut self.charges).keep();
        let decisions = (guards.expose == Some(true)).then(|| Decisions::of(&charges));
        let own = self.claims.iter().copied().zip(charges.into_iter().map(Payee::Own));
        let shadows =
            self.shadows.drain(..).map(|(claim, charge)| (claim, shadow(rules, claim, charge)));
        let accounts = own.chain(shadows).filter_map(|(Claim { cost, .. }, payee)| {
            let limit = &rules.limits[cost.limit];
            limit.is_settled_later().then(|| Account::new(limit, cost.tokens, payee))
        });
        let accounts: Vec<_> = accounts.collect();
        let usage = (!self.metered.is_empty()).then(|| Usage::new(self.metered.drain(..)));
        let needed = !accounts.is_empty() || usage.is_some() || decisions.is_some();
        needed.then(|| Box::new(Settlement::new(accounts, usage, decisions)))
    }
}

/// Charges a shadow limit. Its request waits neither for a leaky bucket nor for Redis.
fn shadow(rules: &Arc<Rules>, claim: Claim, mut charge: Charge) -> Payee {
    #[cfg(feature = "redis")]
    if let Some(runtime) = charge.meter.shared.as_ref().map(|shared| shared.redis.runtime()) {
        let (rules, (payee, cost)) = (rules.clone(), tokio::sync::oneshot::channel());
        runtime.spawn(async move {
            let mut pending = Pending([charge].into());
            if pending.make(false).await.is_ok() {
                rules.count(claim.cost, !pending.is_refused());
            }
            if let (mut charges, Ok(cost)) = (pending.keep(), cost.await) {
                charges.iter_mut().for_each(|charge| charge.settle(cost));
            }
        });
        return Payee::Task(payee);
    }
    rules.count(claim.cost, charge.make_in_memory());
    Payee::Own(charge)
}
