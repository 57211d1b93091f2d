//! Paces the rebuilds that a filter starts by itself.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The pause after a rebuild. It doubles with each failure in a row, because a failed scan may
/// still have read a whole table.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

/// Allows one rebuild at a time, with pauses between them.
#[derive(Default)]
pub(super) struct Pacer(Mutex<Pace>);

#[derive(Default)]
struct Pace {
    is_running: bool,
    not_before: Option<Instant>,
    failures: u32,
}

impl Pacer {
    /// Begins an attempt, unless one is running or ended too recently.
    pub(super) fn try_begin(self: &Arc<Self>) -> Option<Attempt> {
        let mut pace = self.0.lock();
        if pace.is_running || pace.not_before.is_some_and(|until| Instant::now() < until) {
            return None;
        }
        pace.is_running = true;
        Some(Attempt { pacer: self.clone(), has_failed: true })
    }
}

/// One rebuild. It counts as failed if it is dropped, as by a panic of the source.
pub(super) struct Attempt {
    pacer: Arc<Pacer>,
    has_failed: bool,
}

impl Attempt {
    pub(super) fn succeed(mut self) {
        self.has_failed = false;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let mut pace = self.pacer.0.lock();
        let failures = if self.has_failed { pace.failures.saturating_add(1) } else { 0 };
        let pause = MIN_PAUSE.saturating_mul(2_u32.saturating_pow(failures)).min(MAX_PAUSE);
        *pace = Pace { is_running: false, not_before: Some(Instant::now() + pause), failures };
    }
}
