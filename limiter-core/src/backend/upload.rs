//! Tells a slow client from a slow backend.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;

use crate::values::time::{Clock, Moment};

/// Measures how long a handler has waited for its request body.
#[derive(Debug, Clone)]
pub struct Upload(Arc<UploadState>);

#[derive(Debug)]
struct UploadState {
    clock: Clock,
    progress: Mutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    waiting_since: Option<Moment>,
    waited: Duration,
    broken: bool,
}

impl Upload {
    pub(crate) fn new(clock: Clock) -> Self {
        Self(Arc::new(UploadState { clock, progress: Mutex::default() }))
    }

    /// Takes note of one poll of the body.
    pub fn observe<T, E>(&self, poll: &Poll<Option<Result<T, E>>>) {
        let now = self.0.clock.now();
        let mut progress = self.0.progress.lock();
        if poll.is_pending() {
            progress.waiting_since.get_or_insert(now);
        } else if let Some(since) = progress.waiting_since.take() {
            progress.waited += now.since(since);
        }
        progress.broken |= matches!(poll, Poll::Ready(Some(Err(_))));
    }

    /// Takes note of a body that cannot be watched: all of the call's time may be the client's.
    pub fn assume_waiting(&self) {
        self.observe::<(), ()>(&Poll::Pending);
    }

    pub(super) fn waited(&self, now: Moment) -> Duration {
        let progress = self.0.progress.lock();
        progress.waited + progress.waiting_since.map_or(Duration::ZERO, |since| now.since(since))
    }

    /// Whether the body ended in an error, which handlers often pass on as a 500.
    pub(super) fn is_broken(&self) -> bool {
        self.0.progress.lock().broken
    }
}
