//! The charge of one call to its backend's own limits.

use std::sync::Arc;

use super::claim::Claim;
use super::settlement::ShadowCharge;
use super::turns::{Asker, Claims};
use crate::algorithms::fair::CallerId;
use crate::backend::{CallLimits, Charging};
use crate::gate::rules::{Allowed, BackendLimit, BackendLimits};

impl CallLimits for BackendLimits {
    fn charge(self: Arc<Self>, caller: CallerId) -> Charging {
        Box::pin(async move {
            let (mut claimed, mut shadows) = (Claims::default(), Vec::new());
            for BackendLimit { rule, counters } in &self.0 {
                let base =
                    Claim { counters, seen: rule.see(()), ..Claim::new(rule, &rule.plans.base, 1) };
                match rule.allowed_for((), Allowed::Quota(base.plan)) {
                    Allowed::Quota(plan) if rule.shadow => shadows.push(Claim { plan, ..base }),
                    Allowed::Quota(plan) => {
                        let claim = Claim { plan, ..base };
                        claimed.charges.push(claim.charge((), false));
                        claimed.claims.push(claim);
                    }
                    Allowed::Blocked if rule.shadow => drop(base.block()),
                    Allowed::Blocked => return Err(base.block().for_backend()),
                    Allowed::Unlimited => {}
                }
            }
            let asker = Asker { caller, despite_outage: false, is_last: true };
            claimed.reserve(asker, None).await.map_err(|denial| denial.refusal.for_backend())?;
            for claim in shadows {
                ShadowCharge::reserve(&claim, claim.charge((), false)).settle(claim.cost);
            }
            Ok(Box::new(claimed.charges))
        })
    }
}
