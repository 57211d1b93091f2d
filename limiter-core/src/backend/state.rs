//! What all handles and routes of one backend share. It outlasts reloads.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::future::BoxFuture;

use super::circuit::Circuit;
use super::config::BackendConfig;
use super::pause::PauseState;
use super::retries::Retries;
use super::shared_pause::SharedPause;
use super::slots::{SlotOffer, Slots};
use crate::algorithms::fair::CallerId;
use crate::algorithms::pause::{Pause, RampPoint};
use crate::algorithms::slots::SlotRequest;
use crate::limit::Charges;
use crate::metrics::Labels;
use crate::store::redis::Redis;
use crate::values::refusal::Refusal;
use crate::values::time::{Clock, Moment, nanos};

/// The charge of one call to its backend's limits, and the wait for its turn. Dropping the result gives
/// that back.
pub(crate) type Charging = BoxFuture<'static, Result<Box<Charges>, Refusal>>;

/// A backend's limits. They belong to its gate, which knows how to charge them.
pub(crate) trait CallLimits: Send + Sync {
    fn charge(self: Arc<Self>, caller: CallerId) -> Charging;
}

impl fmt::Debug for dyn CallLimits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CallLimits")
    }
}

#[derive(Debug)]
pub(crate) struct BackendState {
    pub(crate) name: Arc<str>,
    pub(super) clock: Clock,
    /// The circuit exists even if the breaker is off, so that it can be forced open.
    pub(super) circuit: Circuit,
    pub(super) slots: Arc<Slots>,
    pub(super) timeout: OptionalSpan,
    /// `None` while the breaker is off.
    pub(super) slow_call: OptionalSpan,
    pub(super) retries: Retries,
    pub(super) pause: Arc<PauseState>,
    /// Set while the gate has a store.
    shared_pause: Optional<SharedPause>,
    limits: Optional<Arc<dyn CallLimits>>,
}

/// A part that a reload can replace. Calls find out that there is none with one plain load.
#[derive(Debug)]
struct Optional<T> {
    is_set: AtomicBool,
    part: ArcSwapOption<T>,
}

impl<T> Optional<T> {
    fn none() -> Self {
        Self { is_set: false.into(), part: ArcSwapOption::empty() }
    }

    #[inline]
    fn with<R>(&self, read: impl FnOnce(&Arc<T>) -> Option<R>) -> Option<R> {
        read(self.is_set.load(Relaxed).then(|| self.part.load())?.as_ref()?)
    }

    fn set(&self, part: Option<Arc<T>>) {
        self.is_set.store(part.is_some(), Relaxed);
        self.part.store(part);
    }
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
            retries: Retries::new(labels),
            pause: PauseState::new(name.clone(), labels, clock.clone()),
            shared_pause: Optional::none(),
            limits: Optional::none(),
            name,
            clock,
            timeout: OptionalSpan::default(),
            slow_call: OptionalSpan::default(),
        })
    }

    /// Puts valid settings in force. The breaker keeps its state, and calls their slots.
    pub(crate) fn configure(&self, config: &BackendConfig, redis: Option<&Redis>) {
        self.timeout.set(config.timeout);
        self.slow_call.set(config.breaker.map(|breaker| breaker.slow_call));
        self.circuit.configure(config.breaker, self.clock.now());
        self.slots.configure(config.pool());
        self.retries.configure(config.retry.unwrap_or_default());
        self.shared_pause.set(redis.map(|redis| {
            let known = self.shared_pause.with(|known| known.is_on(redis).then(|| known.clone()));
            known.unwrap_or_else(|| SharedPause::new(redis, &self.name, self.pause.clone()))
        }));
        let max_pause = config.max_pause.unwrap_or(BackendConfig::DEFAULT_MAX_PAUSE);
        if self.pause.set_max(max_pause) {
            self.shared_pause.part.load().iter().for_each(|shared| shared.cut(max_pause));
        }
    }

    pub(crate) fn set_limits(&self, limits: Option<Arc<dyn CallLimits>>) {
        self.limits.set(limits.map(Arc::new));
    }

    #[inline]
    pub(super) fn limits(&self) -> Option<Arc<dyn CallLimits>> {
        self.limits.with(|limits| Some(Arc::clone(&**limits)))
    }

    /// Pauses calls here at once, and then on the other replicas.
    pub(super) fn pause_for(&self, length: Duration) {
        if !length.is_zero() {
            self.pause.add(Pause::of(length, self.clock.now()));
            self.shared_pause.part.load().iter().for_each(|shared| shared.publish());
        }
    }

    /// See [`SharedPause::refresh`].
    #[inline]
    pub(super) fn refresh_pause(&self, waits: bool) -> Option<BoxFuture<'static, ()>> {
        self.shared_pause.with(|shared| shared.refresh(waits))
    }

    /// Holds the breaker open or closed, or with `None` lets it judge for itself again.
    pub(crate) fn force(&self, open: Option<bool>) {
        self.circuit.force(open);
    }

    /// Whether a call would be let through, without taking a slot or a permit.
    #[inline]
    pub(crate) fn check(&self, request: SlotRequest, now: Moment) -> Result<(), Refusal> {
        self.pause.check(|| RampPoint::START, now)?;
        self.circuit.check(request.caller, now)?;
        self.slots.check(request, now)
    }

    /// A slot, or a place in the queue for one; `None` if concurrency is not limited.
    #[inline(always)]
    pub(super) fn offer_slot(
        &self,
        request: SlotRequest,
        now: Moment,
    ) -> Result<Option<SlotOffer>, Refusal> {
        if !self.slots.are_limited() {
            return Ok(None);
        }
        self.circuit.check(request.caller, now)?;
        self.slots.enter(request, now).map(Some)
    }
}
