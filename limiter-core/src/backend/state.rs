//! What all handles and routes of one backend share. It outlasts reloads.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::circuit::Circuit;
use super::config::BackendConfig;
use super::slots::{Slot, SlotOffer, Slots};
use crate::algorithms::slots::SlotRequest;
use crate::metrics::Labels;
use crate::values::refusal::Refusal;
use crate::values::time::{Clock, Moment, nanos};

#[derive(Debug)]
pub(crate) struct BackendState {
    pub(crate) name: Arc<str>,
    pub(super) clock: Clock,
    /// It is there even if the breaker is off, so that it can be forced open.
    pub(super) circuit: Circuit,
    pub(super) slots: Arc<Slots>,
    pub(super) timeout: OptionalSpan,
    /// `None` while the breaker is off.
    pub(super) slow_call: OptionalSpan,
}

/// A setting that calls read without a lock. Zero stands for `None`, and is never a valid span.
#[derive(Debug, Default)]
pub(super) struct OptionalSpan(AtomicU64);

impl OptionalSpan {
    /// The end of the span that begins at `start`.
    #[inline]
    pub(super) fn after(&self, start: Moment) -> Option<Moment> {
        let span = self.0.load(Relaxed);
        (span > 0).then_some(Moment(start.0.saturating_add(span)))
    }

    fn set(&self, span: Option<Duration>) {
        self.0.store(span.map_or(0, nanos), Relaxed);
    }
}

impl BackendState {
    /// A backend that guards nothing until it is [configured](Self::configure).
    pub(crate) fn new(name: &str, labels: &Labels, clock: Clock) -> Arc<Self> {
        let name = Arc::<str>::from(name);
        let labels = &labels.and("backend", name.clone());
        let slots = Slots::new(name.clone(), labels, clock.clone());
        Arc::new(Self {
            circuit: Circuit::new(name.clone(), labels, slots.clone()),
            slots,
            name,
            clock,
            timeout: OptionalSpan::default(),
            slow_call: OptionalSpan::default(),
        })
    }

    /// Puts valid settings in force. The breaker keeps its state, and calls their slots.
    pub(crate) fn configure(&self, config: &BackendConfig) {
        self.timeout.set(config.timeout);
        self.slow_call.set(config.breaker.map(|breaker| breaker.slow_call));
        self.circuit.configure(config.breaker, self.clock.now());
        self.slots.configure(config.pool());
    }

    /// Holds the breaker open or closed, or with `None` lets it judge for itself again.
    pub(crate) fn force(&self, open: Option<bool>) {
        self.circuit.force(open);
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    #[inline]
    pub(crate) fn check(&self, request: SlotRequest, now: Moment) -> Result<(), Refusal> {
        self.circuit.check(request.caller, now)?;
        self.slots.check(request, now)
    }

    /// Takes a slot, after a wait if the request is allowed one; `None` if concurrency is not
    /// limited. Also gives the time at which the call can start.
    #[inline]
    pub(crate) async fn take_slot(
        &self,
        request: SlotRequest,
    ) -> Result<(Option<Slot>, Moment), Refusal> {
        let now = self.clock.now();
        if !self.slots.are_limited() {
            return Ok((None, now));
        }
        self.circuit.check(request.caller, now)?;
        match self.slots.enter(request, now)? {
            SlotOffer::Now(slot) => Ok((Some(slot), now)),
            SlotOffer::Queued(queued) => {
                Ok((Some(Box::pin(queued.slot()).await?), self.clock.now()))
            }
        }
    }
}
