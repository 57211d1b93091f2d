//! How replicas hear of each other's changes: by polling a short log while the cache is in use.
//!
//! The log names *stripes*, groups of keys, so it holds no key and needs no index. A change makes
//! a replica read the whole stripe from Redis again.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32};
use std::time::Duration;

use tokio::sync::Notify;

use crate::cache::entry::Version;
use crate::store::redis::{Redis, Script};
use crate::values::store_error::StoreError;

static LOG: Script = Script::new(include_str!("log.lua"));

const POLL_EVERY: Duration = Duration::from_millis(100);
/// Polling stops after this many polls without a use of the cache.
const IDLE_POLLS: u32 = 10;
/// A poll reads at most this many changes.
const PAGE: usize = 1024;

pub(super) struct ChangeLog {
    redis: Redis,
    key: String,
    /// The number of changes heard of, by stripe.
    changes: Box<[AtomicU32]>,
    /// Counts the times that polling stopped. An entry from an earlier epoch may have changed
    /// unheard.
    epoch: AtomicU16,
    /// Whether the cache was used since the last poll.
    used: AtomicBool,
    wake: Notify,
}

impl ChangeLog {
    pub(super) fn new(redis: &Redis, name: &str) -> Self {
        Self {
            redis: redis.detached(),
            key: redis.stem("cache-log", name) + "{log}",
            changes: (0..=u16::MAX).map(|_| AtomicU32::new(0)).collect(),
            epoch: AtomicU16::new(0),
            used: AtomicBool::new(false),
            wake: Notify::new(),
        }
    }

    /// The stripe's version, which starts the polling. Take it before a read, so that a change
    /// during the read shows as a later version.
    pub(super) fn version(&self, stripe: u16) -> Version {
        let epoch = self.epoch.load(SeqCst);
        if !self.used.swap(true, SeqCst) {
            self.wake.notify_one();
        }
        Version { stripe, epoch, changes: self.changes[usize::from(stripe)].load(Relaxed) }
    }

    /// Whether no change to the stripe has been heard of since `version`.
    #[inline]
    pub(super) fn is_current(&self, version: Version) -> bool {
        self.changes[usize::from(version.stripe)].load(Relaxed) == version.changes
    }

    /// Whether the log has been polled ever since `version`. Asking keeps the polling going.
    #[inline]
    pub(super) fn is_followed_since(&self, version: Version) -> bool {
        let is_followed = self.epoch.load(Relaxed) == version.epoch;
        // Hits on all cores read the flag, and only the first after each poll writes it.
        if is_followed && !self.used.load(Relaxed) {
            self.version(version.stripe);
        }
        is_followed
    }

    pub(super) async fn announce(&self, stripe: u16) -> Result<(), StoreError> {
        self.redis.call(LOG.call(&[&self.key]).arg("add").arg(stripe)).await
    }

    /// Polls whenever the cache is in use, until the task is aborted.
    pub(super) async fn follow(self: Arc<Self>) {
        let mut last_id = "0-0".to_owned();
        loop {
            while !self.used.load(SeqCst) {
                self.wake.notified().await;
            }
            let mut idle_polls = 0;
            while idle_polls < IDLE_POLLS {
                if self.poll(&mut last_id).await.unwrap_or(0) < PAGE {
                    tokio::time::sleep(POLL_EVERY).await;
                }
                idle_polls = if self.used.swap(false, SeqCst) { 0 } else { idle_polls + 1 };
            }
            self.epoch.fetch_add(1, SeqCst);
        }
    }

    /// Takes in the changes after `last_id`, and returns their number.
    async fn poll(&self, last_id: &mut String) -> Result<usize, StoreError> {
        let call = LOG.call(&[&self.key]).arg("read").arg(&*last_id).arg(PAGE);
        let (id, stripes): (String, Vec<u16>) = self.redis.call(call).await?;
        *last_id = id;
        for stripe in &stripes {
            self.changes[usize::from(*stripe)].fetch_add(1, Relaxed);
        }
        Ok(stripes.len())
    }
}
