//! The one place where a drop blocks.
//!
//! A request is often the last owner of rules that a reload has replaced, so dropping a limit or a
//! handle only starts its last calls. They are awaited when the last handle of all goes, because the
//! process may then be about to end.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;

/// How long an exit waits for a task, counted from its start.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// Dropping it waits for its tasks. A handle shares its own with those that were reconfigured from it.
pub(crate) struct ExitTasks {
    background: Handle,
    /// For each task, a channel that closes when it ends, and the time after which nobody waits.
    running: Mutex<Vec<(Receiver<()>, Instant)>>,
}

impl ExitTasks {
    pub(crate) fn new(background: Handle) -> Self {
        Self { background, running: Mutex::default() }
    }

    pub(crate) fn spawn(&self, task: impl Future + Send + 'static) {
        let ((done, ended), now) = (mpsc::channel(), Instant::now());
        self.background.spawn(async move {
            task.await;
            drop(done);
        });
        let mut running = self.running.lock();
        running.retain(|(_, deadline)| now < *deadline);
        running.push((ended, now + EXIT_WAIT));
    }
}

impl Drop for ExitTasks {
    fn drop(&mut self) {
        // The tasks could not run while their own thread waited for them.
        if Handle::try_current().is_ok_and(|own| own.id() == self.background.id()) {
            return;
        }
        for (ended, deadline) in self.running.get_mut() {
            _ = ended.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
