//! The clock that a pipeline's timeouts run on.

use std::pin::Pin;
use std::task::Context;
use std::time::{Duration, Instant};

use tokio::time::Sleep;

/// Counts only the time in which the pipeline could have heard from Redis. When a burst of tasks
/// keeps the runtime from polling it, the silence is not Redis's, and must not start the fallback.
pub(super) struct Stopwatch {
    pub(super) elapsed: Duration,
    pub(super) last_poll: Instant,
    /// What the last poll added.
    lap: Duration,
    /// A busy pipeline asks to be polled this often.
    tick: Duration,
    timer: Pin<Box<Sleep>>,
}

impl Stopwatch {
    pub(super) fn new(timeout: Duration) -> Self {
        Self {
            elapsed: Duration::ZERO,
            last_poll: Instant::now(),
            lap: Duration::ZERO,
            tick: (timeout / 20).max(Duration::from_millis(2)),
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        }
    }

    pub(super) fn advance(&mut self) -> Instant {
        let now = Instant::now();
        self.lap = (now - self.last_poll).min(2 * self.tick);
        self.elapsed += self.lap;
        self.last_poll = now;
        now
    }

    /// Counts the last lap, which ended in a reply, for only an eighth. A burst that Redis is busily working
    /// through thus gets time to drain: falling back would over-admit just when it matters.
    pub(super) fn saw_reply(&mut self) {
        self.elapsed -= std::mem::take(&mut self.lap) * 7 / 8;
    }

    pub(super) fn wake_by(&mut self, deadline: Duration, cx: &mut Context<'_>) {
        while self.timer.as_mut().poll(cx).is_ready() {
            let wait =
                deadline.saturating_sub(self.elapsed).clamp(Duration::from_millis(1), self.tick);
            self.timer.as_mut().reset(tokio::time::Instant::now() + wait);
        }
    }
}
