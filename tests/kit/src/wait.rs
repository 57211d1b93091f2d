//! Waiting for something that takes real time.

use std::time::{Duration, Instant};

/// Generous, because the machine may be loaded; only a broken test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Longer than any test of a calendar quota takes on a loaded machine.
const CALENDAR_MARGIN: Duration = Duration::from_secs(300);

const POLL_EVERY: Duration = Duration::from_millis(2);

/// Polls `holds` until it is true.
///
/// # Panics
///
/// If it is still false after `deadline`. The message names `what`.
#[track_caller]
pub fn eventually(what: &str, deadline: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        check_deadline(what, start, deadline);
        std::thread::sleep(POLL_EVERY);
    }
}

/// Like [`eventually`], but lets the other tasks of the tokio runtime run meanwhile. The deadline
/// is in real time.
pub async fn eventually_async(
    what: &str,
    deadline: Duration,
    mut holds: impl AsyncFnMut() -> bool,
) {
    let start = Instant::now();
    while !holds().await {
        check_deadline(what, start, deadline);
        tokio::time::sleep(POLL_EVERY).await;
    }
}

/// Waits for a calendar's next period if the present one, of which `left` remains, could end during the test.
///
/// Redis counts by its own clock, which no test can stop, and every count starts again when a period ends.
pub async fn avoid_period_end(left: Duration) {
    if left < CALENDAR_MARGIN {
        tokio::time::sleep(left + Duration::from_secs(1)).await;
    }
}

#[track_caller]
fn check_deadline(what: &str, start: Instant, deadline: Duration) {
    assert!(start.elapsed() < deadline, "still waiting after {deadline:?}: {what}");
}
