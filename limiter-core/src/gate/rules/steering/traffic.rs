//! What a gate counts for its console. It outlasts reloads.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::top::{PERIOD, TopKeys};
use crate::metrics::own::ThreadCounter;

/// Requests by what became of them. One that failed in its handler was admitted too.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) admitted: u64,
    pub(crate) refused: u64,
    pub(crate) degraded: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.admitted = self.admitted.saturating_add(more.admitted);
        self.refused = self.refused.saturating_add(more.refused);
        self.degraded = self.degraded.saturating_add(more.degraded);
    }
}

#[derive(Default)]
pub(crate) struct Traffic {
    pub(super) admitted: ThreadCounter,
    pub(super) refused: ThreadCounter,
    pub(super) degraded: ThreadCounter,
    /// By the name of the limit, in lower case. Each lives while some rules use it.
    tops: Mutex<HashMap<String, Weak<TopKeys>>>,
    /// The number of the period that is running.
    period: AtomicU64,
}

impl Traffic {
    pub(super) fn top_of(&self, limit: &str) -> Arc<TopKeys> {
        let mut tops = self.tops.lock();
        let known = tops.entry(limit.to_ascii_lowercase()).or_default();
        known.upgrade().unwrap_or_else(|| {
            let top = Arc::default();
            *known = Arc::downgrade(&top);
            top
        })
    }

    /// What has been counted since this was last called.
    pub(crate) fn take_totals(&self) -> Totals {
        let [admitted, refused, degraded] =
            [&self.admitted, &self.refused, &self.degraded].map(ThreadCounter::take);
        Totals { admitted, refused, degraded }
    }

    /// Ages the top keys, given the seconds since counting began. Returns the seconds that they then cover.
    pub(crate) fn advance_to(&self, seconds: u64) -> u64 {
        let now = seconds / PERIOD;
        let passed = now.saturating_sub(self.period.fetch_max(now, Relaxed)).min(60 / PERIOD);
        self.tops.lock().retain(|_, top| {
            top.upgrade().inspect(|top| (0..passed).for_each(|_| top.close_period())).is_some()
        });
        (seconds + 1).min(60 - PERIOD + seconds % PERIOD + 1)
    }
}
