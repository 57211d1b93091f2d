//! Whether requests should try a server at all.
//!
//! A server is healthy, suspect or down. It is suspect from a request's timeout until its next
//! timely reply. Calls do not wait for a suspect server, so a request that passes two gates waits
//! once, and a probe is sent at once, so a short stall causes only a short fallback.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::batchable::Batchable;
use super::endpoint::Endpoint;
use super::error::{StoreError, StoreErrorKind};
use super::up_gauge::UpGauge;
use crate::metrics::{self, Histogram, Labels};

/// Timeouts in a row that mean an outage. Only a call sent after the last one failed adds to the
/// row, so one stall counts once however many calls it catches.
const STRIKES: u32 = 3;
/// How long a successful write makes a probe unnecessary. It is longer than the time between
/// heartbeats, so their server needs no probes while it is healthy.
const WRITE_VALIDITY: Duration = Duration::from_millis(1_500);

#[derive(Debug)]
pub(crate) struct Health {
    pub(super) endpoint: Endpoint,
    pub(super) latency: Histogram,
    timeout: Duration,
    /// Set once the server is known to be up or down. A sentinel or a seed never is.
    up: OnceLock<UpGauge>,
    /// Whether [`State::outage`] or [`State::suspicion`] is set, for reading without the lock.
    unhealthy: AtomicBool,
    strikes: AtomicU32,
    /// Counts outages and other reasons to dial again; a connection from before the last one is not trusted.
    /// A full server is not counted, because its connections work and are still in use.
    epoch: AtomicU32,
    state: Mutex<State>,
    /// Wakes the calls that are deferred when a suspicion ends.
    cleared: Notify,
    probe_wanted: Arc<Notify>,
}

/// At most one of `outage` and `suspicion` is set.
#[derive(Debug, Default)]
struct State {
    outage: Option<StoreError>,
    suspicion: Option<Suspicion>,
    outage_began: Option<Instant>,
    last_strike: Option<Instant>,
    last_warning: Option<Instant>,
    /// The last timely write in the background. `None` unless a probe has passed since any failure.
    last_write: Option<Instant>,
}

#[derive(Debug, Clone, Copy)]
struct Suspicion {
    since: Instant,
    /// Calls are deferred until then, in case the stall is over, and fail at once afterwards. The
    /// first of them sets it.
    defer_until: Option<Instant>,
}

impl Health {
    pub(super) fn new(endpoint: Endpoint, timeout: Duration, probe_wanted: Arc<Notify>) -> Self {
        Self {
            endpoint,
            latency: metrics::STORE_LATENCY.with(Labels::NONE),
            timeout,
            up: OnceLock::new(),
            unhealthy: false.into(),
            strikes: 0.into(),
            epoch: 0.into(),
            state: Mutex::default(),
            cleared: Notify::new(),
            probe_wanted,
        }
    }

    /// Continues the outage of `old`, if that is the same server, without reporting it again.
    pub(super) fn inherit(&self, old: &Self) {
        use StoreErrorKind::{Authentication, Permission};
        let applies = |error: &StoreError| match error.kind() {
            Authentication | Permission => self.endpoint == old.endpoint,
            _ => self.endpoint.address == old.endpoint.address,
        };
        if let Some(error) = old.check().err().filter(applies) {
            let mut state = self.state.lock();
            state.outage = Some(error);
            self.unhealthy.store(true, Relaxed);
            self.set_up(false);
        }
    }

    /// Why calls are not being sent, if they are not.
    pub(crate) fn check(&self) -> Result<(), StoreError> {
        if !self.unhealthy.load(Relaxed) {
            return Ok(());
        }
        let (state, now) = (self.state.lock(), Instant::now());
        match state.suspicion {
            Some(Suspicion { since, defer_until: Some(until) }) if until <= now => {
                let error = self.endpoint.timed_out();
                // The remaining strikes would have come by now, had the calls been sent.
                if now - since >= (STRIKES - 1) * self.timeout {
                    self.set_down(state, &error);
                }
                Err(error)
            }
            _ => state.outage.clone().map_or(Ok(()), Err),
        }
    }

    /// Why requests of the type `R` are not being sent, if they are not.
    pub(super) fn check_for<R: Batchable>(&self) -> Result<(), StoreError> {
        match self.check() {
            Err(error) if error.is_full() && !R::ERRORS_ARE_OUTAGES => Ok(()),
            verdict => verdict,
        }
    }

    /// Until when a new call is deferred, if the server is suspect.
    pub(super) fn defer_until(&self) -> Option<Instant> {
        if !self.unhealthy.load(Relaxed) {
            return None;
        }
        let mut state = self.state.lock();
        let until = &mut state.suspicion.as_mut()?.defer_until;
        Some(*until.get_or_insert_with(|| Instant::now() + self.timeout / 20))
    }

    /// Waits until the server is no longer suspect, or `deadline` has come.
    pub(super) async fn cleared_by(&self, deadline: Instant) {
        let cleared = self.cleared.notified();
        if self.is_suspect() {
            let left = deadline.saturating_duration_since(Instant::now());
            drop(tokio::time::timeout(left, cleared).await);
        }
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.state.lock().suspicion.is_some()
    }

    pub(super) fn needs_probe(&self) -> bool {
        self.state.lock().last_write.is_none_or(|last| last.elapsed() >= WRITE_VALIDITY)
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }

    /// Has all connections of `epoch` made again, because one of them leads to a replica or is no longer logged
    /// in. The others probably are too, but one that only reads would never get the error.
    pub(super) fn distrust(&self, epoch: u32) {
        if self.epoch.compare_exchange(epoch, epoch.wrapping_add(1), Relaxed, Relaxed).is_ok() {
            self.wrote(false);
        }
    }

    /// Takes note of a timely reply to a request.
    pub(super) fn answered(&self) {
        if self.strikes.load(Relaxed) > 0 {
            self.strikes.store(0, Relaxed);
        }
        if self.unhealthy.load(Relaxed) {
            let mut state = self.state.lock();
            if state.suspicion.take().is_some() {
                self.unhealthy.store(false, Relaxed);
                self.cleared.notify_waiters();
            }
        }
    }

    /// Takes note of a call that was begun at `began` and ended in `error`.
    pub(super) fn failed(&self, error: &StoreError, began: Instant) {
        metrics::STORE_ERRORS.with(&Labels::NONE.and("kind", error.kind().as_str())).increment(1);
        let mut state = self.state.lock();
        state.last_write = None;
        if error.is_transient() && state.outage.is_none() {
            if state.last_strike.is_some_and(|last| began < last) {
                return;
            }
            state.last_strike = Some(Instant::now());
            if self.strikes.fetch_add(1, Relaxed) + 1 < STRIKES {
                return;
            }
        }
        self.set_down(state, error);
    }

    fn set_down(&self, mut state: MutexGuard<'_, State>, error: &StoreError) {
        let before = state.outage.replace(error.clone());
        (state.suspicion, state.last_write) = (None, None);
        self.unhealthy.store(true, Relaxed);
        if !error.is_full() && before.as_ref().is_none_or(StoreError::is_full) {
            self.epoch.fetch_add(1, Relaxed);
        }
        if before.is_none() {
            state.outage_began = Some(Instant::now());
            self.set_up(false);
            metrics::STORE_OUTAGES.with(Labels::NONE).increment(1);
        }
        drop(state);
        self.cleared.notify_waiters();
        // A change of cause is logged too, unless the new one is a timeout or a lost connection.
        if before.is_none_or(|before| before.kind() != error.kind() && !error.is_transient()) {
            let server = &self.endpoint.address;
            let hint = (error.kind() == StoreErrorKind::Timeout).then(|| {
                format!("if it is only distant, raise store.timeout from {:?}", self.timeout)
            });
            tracing::warn!(%server, %error, hint, "Redis is unavailable; limits follow on_outage");
        }
    }

    /// Takes note of requests that got no verdict, which need not mean an outage.
    pub(super) fn missed(&self, error: &StoreError) {
        const WARN_EVERY: Duration = Duration::from_secs(60);
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.outage.is_some() {
            return;
        }
        if error.kind() == StoreErrorKind::Timeout && state.suspicion.is_none() {
            state.suspicion = Some(Suspicion { since: now, defer_until: None });
            state.last_write = None;
            self.unhealthy.store(true, Relaxed);
            self.probe_wanted.notify_one();
        }
        if state.last_warning.is_none_or(|last| now - last >= WARN_EVERY) {
            state.last_warning = Some(now);
            drop(state);
            tracing::warn!(%error, "some requests followed on_outage; if this recurs, raise store.timeout");
        }
    }

    /// Takes note of a background write other than a probe. A timely one postpones the next probe,
    /// and any other brings it forward. Only the probe judges, as the fault may be the write's own.
    pub(super) fn wrote(&self, in_time: bool) {
        let mut state = self.state.lock();
        if in_time {
            state.last_write = state.last_write.map(|_| Instant::now());
        } else if state.last_write.take().is_some() {
            self.probe_wanted.notify_one();
        }
    }

    /// Takes note of a probe that has written to the server in time. One that was `sent` before an
    /// outage began cannot end it.
    pub(super) fn passed_probe(&self, sent: Instant) {
        let mut state = self.state.lock();
        if state.outage_began.is_some_and(|began| sent < began) {
            return;
        }
        let outage = state.outage.take();
        (state.suspicion, state.last_write) = (None, Some(Instant::now()));
        self.strikes.store(0, Relaxed);
        self.unhealthy.store(false, Relaxed);
        self.set_up(true);
        drop(state);
        self.cleared.notify_waiters();
        if outage.is_some() {
            tracing::info!(server = %self.endpoint.address, "Redis is back");
        }
    }

    /// Sets the gauge again, for a recorder that was installed late or drops idle series.
    pub(crate) fn publish(&self) {
        let state = self.state.lock();
        if let Some(gauge) = self.up.get() {
            gauge.set(state.outage.is_none());
        }
    }

    fn set_up(&self, up: bool) {
        self.up.get_or_init(|| UpGauge::new(self.endpoint.address.to_string())).set(up);
    }
}
