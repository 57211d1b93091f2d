//! The steps before every call, from a route or from a handle: the pause, the limits, a slot and the
//! breaker's permit.

use std::borrow::Borrow;
use std::future::{Ready, ready};
use std::sync::Arc;

use futures_util::future::{BoxFuture, Either, OptionFuture};

use super::call::Call;
use super::slots::SlotOffer;
use super::state::{BackendState, CallLimits};
use crate::algorithms::pause::RampPoint;
use crate::algorithms::slots::SlotRequest;
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

/// What one call asks of its backend.
#[derive(Clone, Copy)]
pub(crate) struct CallRequest {
    pub(crate) request: SlotRequest,
    /// Whether the call waits to hear of a pause on another replica, if this one has not asked lately.
    pub(crate) awaits_fleet: bool,
    /// For a retry, the point on a pause's ramp that it has waited for.
    pub(crate) point: Option<RampPoint>,
}

impl CallRequest {
    #[inline]
    pub(crate) fn new(request: SlotRequest) -> Self {
        Self { request, awaits_fleet: true, point: None }
    }

    /// Starts `call`, after any wait that it needs. A call that is refused is charged nothing.
    ///
    /// `call` is filled in where it lies, since moving it takes as long as all the checks. This is no `async fn`,
    /// so that those are inlined into the caller.
    #[inline(always)]
    pub(crate) fn enter<B: Borrow<BackendState> + Send>(
        self,
        call: &mut Call<B>,
    ) -> Either<Ready<Result<(), Refusal>>, Wait<'_>> {
        match self.start(call) {
            Ok(None) => Either::Left(ready(Ok(()))),
            Ok(Some(wait)) => Either::Right(wait),
            Err(refusal) => Either::Left(ready(Err(refusal))),
        }
    }

    /// Starts `call` at once, or returns the wait that will start it.
    #[inline(always)]
    fn start<B: Borrow<BackendState> + Send>(
        self,
        call: &mut Call<B>,
    ) -> Result<Option<Wait<'_>>, Refusal> {
        let state = call.backend();
        let (answer, limits) = (state.refresh_pause(self.awaits_fleet), state.limits());
        if answer.is_some() || limits.is_some() {
            return Ok(Some(Box::pin(self.start_slowly(call, answer, limits))));
        }
        let now = state.clock.now();
        self.check_pause(state, now)?;
        match state.offer_slot(self.request, now)? {
            None => {}
            Some(SlotOffer::Now(slot)) => call.slot = Some(slot),
            queued => return Ok(Some(Box::pin(self.start_with(call, queued)))),
        }
        call.start(self.request.caller, now).map(|()| None)
    }

    #[inline(always)]
    fn check_pause(self, state: &BackendState, now: Moment) -> Result<(), Refusal> {
        state.pause.check(|| self.point.unwrap_or_else(RampPoint::random), now)
    }

    async fn start_slowly<B: Borrow<BackendState>>(
        self,
        call: &mut Call<B>,
        refreshed: Option<BoxFuture<'static, ()>>,
        limits: Option<Arc<dyn CallLimits>>,
    ) -> Result<(), Refusal> {
        OptionFuture::from(refreshed).await;
        let now = call.backend().clock.now();
        self.check_pause(call.backend(), now)?;
        call.backend().check(self.request, now)?;
        let mut offer = call.backend().offer_slot(self.request, now)?;
        // The charge is the last wait before the call. Calls that queued for a slot after their turns would
        // leave together.
        if let Some(limits) = limits {
            if !matches!(offer, Some(SlotOffer::Queued(_))) {
                drop(offer);
                call.charges = Some(limits.clone().charge(self.request.caller).await?);
                offer = call.backend().offer_slot(self.request, call.backend().clock.now())?;
            }
            if let Some(SlotOffer::Queued(queued)) = offer {
                call.charges = None;
                let mut slot = queued.slot().await?;
                slot.await_client();
                call.charges = Some(limits.charge(self.request.caller).await?);
                slot.resume();
                offer = Some(SlotOffer::Now(slot));
            }
        }
        self.start_with(call, offer).await
    }

    async fn start_with<B: Borrow<BackendState>>(
        self,
        call: &mut Call<B>,
        offer: Option<SlotOffer>,
    ) -> Result<(), Refusal> {
        call.slot = match offer {
            Some(SlotOffer::Queued(queued)) => Some(queued.slot().await?),
            Some(SlotOffer::Now(slot)) => Some(slot),
            None => None,
        };
        // A pause may have begun while the call was waiting.
        OptionFuture::from(call.backend().refresh_pause(self.awaits_fleet)).await;
        let now = call.backend().clock.now();
        call.backend().pause.check(|| RampPoint::START, now)?;
        call.start(self.request.caller, now)
    }
}

/// The steps of a call that cannot start at once.
type Wait<'c> = BoxFuture<'c, Result<(), Refusal>>;
