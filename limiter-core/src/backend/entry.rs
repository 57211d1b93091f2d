//! The steps before every call, from a route or from a handle: the pause, the limits, a slot and the
//! breaker's permit.

use std::borrow::Borrow;

use super::call::Call;
use super::state::BackendState;
use crate::algorithms::pause::RampPoint;
use crate::algorithms::slots::SlotRequest;
use crate::limit::Charges;
use crate::values::refusal::Refusal;

/// What one call asks of its backend.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) request: SlotRequest,
    /// Whether the backend's limits are not charged.
    pub(crate) is_free: bool,
    /// Whether the call waits to hear of a pause on another replica, if this one has not asked lately.
    pub(crate) awaits_fleet: bool,
    /// For a retry, the point on a pause's ramp that it has waited for.
    pub(crate) point: Option<RampPoint>,
}

impl Entry {
    #[inline]
    pub(crate) fn new(request: SlotRequest) -> Self {
        Self { request, is_free: false, awaits_fleet: true, point: None }
    }

    /// Starts the call once nothing keeps it out. A call that is refused is charged nothing.
    #[inline]
    pub(crate) async fn start<B: Borrow<BackendState>>(
        self,
        backend: B,
    ) -> Result<Call<B>, Refusal> {
        let Self { request, is_free, awaits_fleet, point } = self;
        let state = backend.borrow();
        if let Some(answer) = state.ask_fleet(awaits_fleet) {
            answer.await;
        }
        let (asked, mut charges) = (state.clock.now(), None);
        state.pause.check(|| point.unwrap_or_else(RampPoint::random), asked)?;
        let mut now = asked;
        if let Some(limits) = state.limits().filter(|_| !is_free) {
            state.check(request, now)?;
            charges = Some(limits.charge(request.caller).await?);
            now = state.clock.now();
        }
        let (slot, mut now) = state.take_slot(request, now).await?;
        // A pause may have begun while the call was waiting.
        if now != asked {
            if let Some(answer) = state.ask_fleet(awaits_fleet) {
                answer.await;
                now = state.clock.now();
            }
            state.pause.check(|| RampPoint::START, now)?;
        }
        let mut call = Call::start(backend, request.caller, slot, now)?;
        call.places = charges.and_then(Charges::keep);
        Ok(call)
    }
}
