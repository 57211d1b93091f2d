//! Admission in two steps, for a request with limits whose keys are in its body.
//!
//! The other limits are reserved first, so that a client whom they refuse costs no reading. They are
//! given back if a limit on the body refuses, and stay charged if the body is bad or never arrives.

use std::mem;

use super::admission::Admission;
use super::claim::{Arrival, Denial};
use super::grant::Grant;
use super::turns::{Claims, Reserved};
use crate::gate::identity::{BodyFields, RequestView};
use crate::gate::rules::Cost;
use crate::values::refusal::{Reason, Refusal};

/// An admission whose limits that need no body have been reserved.
pub(crate) struct AwaitingBody<'a, 'r> {
    admission: &'a mut Admission<'r>,
    reserved: Reserved<'r>,
    /// The charges that have been made, while the admission collects those for the body.
    first: Claims<'r>,
    /// The status at which dropping this keeps the charges; `None` once the body has proved good.
    bad_status: Option<u16>,
}

impl<'r> Admission<'r> {
    /// Whether a limit that applies has its key in the body. [`Self::reserve_before_body`] then takes
    /// the place of [`Self::admit`].
    #[inline]
    pub(crate) fn needs_body(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub(crate) async fn reserve_before_body(&mut self) -> Result<AwaitingBody<'_, 'r>, Denial<'r>> {
        let reserved = self.reserve(None).await?;
        let (first, bad_status) = (Claims::default(), Some(Reason::MalformedBody.status()));
        Ok(AwaitingBody { admission: self, reserved, first, bad_status })
    }
}

impl<'r> AwaitingBody<'_, 'r> {
    /// False if the request cannot reach its handler anyway, so that its body need not be read.
    pub(crate) fn may_be_served(&self) -> bool {
        !self.reserved.outage
    }

    /// Adds what the deferred limits ask of a request with this `body`.
    ///
    /// # Errors
    ///
    /// If the body is bad for a limit that is not a shadow.
    pub(crate) fn resolve(
        &mut self,
        request: &impl RequestView,
        arrival: &Arrival,
        body: Result<&[u8], Reason>,
    ) -> Result<(), Denial<'r>> {
        let (rules, deferred) = (&**self.admission.rules, mem::take(&mut self.admission.deferred));
        let limit = |cost: &Cost| &rules.limits[cost.limit as usize];
        self.first = mem::take(&mut self.admission.claimed);
        // Shadow limits get a parse of their own, in which the body counts as it would if they were
        // enforced, and which can refuse nothing.
        for shadow in [false, true] {
            let costs = || deferred.iter().filter(|cost| limit(cost).shadow == shadow);
            let Some(blamed) = costs().next().map(limit) else { continue };
            let readers = deferred.iter().map(limit).filter(|limit| shadow || !limit.shadow);
            let parts = readers.flat_map(|limit| &limit.key).map(|source| &source.part);
            let resolved = body
                .and_then(|body| BodyFields::parse(request, body, parts))
                .map_err(|reason| Refusal::new(reason).by(blamed.name()))
                .and_then(|fields| {
                    let caller = rules.caller(request, arrival).with_body(&fields);

                    costs().try_for_each(|cost| self.admission.claim(&caller, cost))
                });
            if let (Err(refusal), false) = (resolved, shadow) {
                // A key that is blocked is a limit's decision, and not a fault of the body.
                let is_bad = refusal.reason() != Reason::Blocked;
                self.bad_status = is_bad.then(|| refusal.status());
                self.admission.claimed = mem::take(&mut self.first);
                let tightest = self.reserved.tightest.filter(|_| is_bad);
                return Err(Denial { tightest, ..refusal.into() });
            }
        }
        self.bad_status = None;
        Ok(())
    }

    /// Reserves the charges for the body, and goes on as [`Admission::admit`] does.
    pub(crate) async fn admit(mut self) -> Result<Grant<'r>, Denial<'r>> {
        self.bad_status = None;
        if self.may_be_served() {
            self.reserved = self.admission.reserve(self.reserved.tightest).await?;
        } else {
            self.first = mem::take(&mut self.admission.claimed);
        }
        for claim in self.first.claims.drain(..) {
            claim.count(true, true);
            self.admission.claimed.claims.push(claim);
            self.admission.claimed.charges.push(self.first.charges.remove(0));
        }
        self.admission.grant(self.reserved).await
    }
}

impl Drop for AwaitingBody<'_, '_> {
    fn drop(&mut self) {
        let Some(status) = self.bad_status else { return };
        self.admission.claimed.claims.iter().for_each(|claim| claim.count(true, true));
        // `charge_on` goes by the refusal's status, and nothing has been used of what is metered.
        if let Some(mut settlement) = self.admission.commit() {
            settlement.begin().inspect(|usage| usage.report(0));
            settlement.answered(status);
            settlement.end();
        }
    }
}
