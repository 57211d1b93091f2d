//! Whether requests should try a server at all.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Endpoint;
use super::error::StoreError;
use crate::metrics::{self, Gauge, Histogram, Labels};

/// Timeouts in a row that mean an outage. Only a call sent after the last one failed adds to the
/// row, so one hiccup counts once however many calls it catches.
const STRIKES: u32 = 3;

#[derive(Debug)]
pub(super) struct Health {
    pub(super) endpoint: Endpoint,
    pub(super) latency: Histogram,
    up: Gauge,
    down: AtomicBool,
    strikes: AtomicU32,
    /// Counts outages; a connection from before the last one is not trusted.
    epoch: AtomicU32,
    trouble: Mutex<Trouble>,
}

#[derive(Debug, Default)]
struct Trouble {
    last_strike: Option<Instant>,
    last_warning: Option<Instant>,
    outage: Option<StoreError>,
}

impl Health {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        let (trouble, server) = (Mutex::default(), endpoint.address.to_string());
        let (latency, up) = (
            metrics::STORE_LATENCY.with(Labels::NONE),
            metrics::STORE_UP.with(&Labels::NONE.and("server", server)),
        );
        Self {
            endpoint,
            latency,
            up,
            down: false.into(),
            strikes: 0.into(),
            epoch: 0.into(),
            trouble,
        }
    }

    /// The cause of the outage, if there is one.
    pub(super) fn check(&self) -> Result<(), StoreError> {
        if self.down.load(Relaxed) {
            self.trouble.lock().outage.clone().map_or(Ok(()), Err)
        } else {
            Ok(())
        }
    }

    /// Continues the outage of `old`, if that is the same server, without reporting it again.
    pub(super) fn inherit(&self, old: &Self) {
        if let (true, Err(error)) = (self.endpoint.address == old.endpoint.address, old.check()) {
            self.trouble.lock().outage = Some(error);
            self.down.store(true, Relaxed);
        }
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }

    pub(super) fn answered(&self) {
        if self.strikes.load(Relaxed) > 0 {
            self.strikes.store(0, Relaxed);
        }
    }

    /// Takes note of a call that was begun at `began` and ended in `error`.
    pub(super) fn failed(&self, error: &StoreError, began: Instant) {
        metrics::STORE_ERRORS.with(&Labels::NONE.and("kind", error.kind().as_str())).increment(1);
        let mut trouble = self.trouble.lock();
        if error.may_be_chance() && trouble.outage.is_none() {
            if trouble.last_strike.is_some_and(|last| began < last) {
                return;
            }
            trouble.last_strike = Some(Instant::now());
            if self.strikes.fetch_add(1, Relaxed) + 1 < STRIKES {
                return;
            }
        }
        let before = trouble.outage.replace(error.clone());
        if !self.down.swap(true, Relaxed) {
            self.epoch.fetch_add(1, Relaxed);
            self.up.set(0.0);
            metrics::STORE_OUTAGES.with(Labels::NONE).increment(1);
        }
        drop(trouble);
        // A second cause is news, unless it is only what any sick server does now and then.
        if before.is_none_or(|before| before.kind() != error.kind() && !error.may_be_chance()) {
            let server = &self.endpoint.address;
            tracing::warn!(%server, %error, "Redis is unavailable; limits follow on_outage");
        }
    }

    /// Takes note of requests that got no verdict, which need not mean an outage.
    pub(super) fn missed(&self, error: &StoreError) {
        const WARN_EVERY: Duration = Duration::from_secs(60);
        let mut trouble = self.trouble.lock();
        if trouble.outage.is_none()
            && trouble.last_warning.is_none_or(|last| last.elapsed() >= WARN_EVERY)
        {
            trouble.last_warning = Some(Instant::now());
            drop(trouble);
            tracing::warn!(%error, "some requests followed on_outage; if this recurs, raise store.timeout");
        }
    }

    /// A probe has written to the server in time.
    pub(super) fn proved_well(&self) {
        self.answered();
        let mut trouble = self.trouble.lock();
        self.down.store(false, Relaxed);
        self.up.set(1.0);
        let outage = trouble.outage.take();
        drop(trouble);
        if outage.is_some() {
            tracing::info!(server = %self.endpoint.address, "Redis is back");
        }
    }
}
