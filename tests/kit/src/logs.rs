//! `tracing` events as text.

use std::io;
use std::sync::{Arc, Once, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

/// One process-wide subscriber feeds them all. With a subscriber per test, `tracing`'s process-wide
/// cache of enabled call sites would lose events when tests run in parallel.
static CAPTURES: Mutex<Vec<Weak<Capture>>> = Mutex::new(Vec::new());

#[derive(Debug)]
struct Capture {
    only_from: Option<ThreadId>,
    text: Mutex<String>,
}

/// Collects `tracing` events of every level until it is dropped, one line each: level, target,
/// message, fields.
#[derive(Clone, Debug)]
pub struct Logs(Arc<Capture>);

impl Logs {
    /// Captures the calling thread's events, which include those of a current-thread runtime's
    /// tasks.
    pub fn this_thread() -> Self {
        Self::capture(Some(thread::current().id()))
    }

    /// Captures the events of the whole process. Those of tests that run in parallel are among
    /// them, so assert on something that only this test logs, such as the name of its limit.
    pub fn all_threads() -> Self {
        Self::capture(None)
    }

    fn capture(only_from: Option<ThreadId>) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let format =
                tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE).with_ansi(false);
            format.without_time().with_writer(|| Broadcast).init();
        });
        let capture = Arc::new(Capture { only_from, text: Mutex::default() });
        CAPTURES.lock().push(Arc::downgrade(&capture));
        Self(capture)
    }

    /// Everything captured so far.
    pub fn text(&self) -> String {
        self.0.text.lock().clone()
    }

    /// How many lines contain `needle`.
    pub fn count(&self, needle: &str) -> usize {
        self.0.text.lock().lines().filter(|line| line.contains(needle)).count()
    }

    /// Whether any line contains `needle`.
    pub fn contains(&self, needle: &str) -> bool {
        self.count(needle) > 0
    }
}

struct Broadcast;

impl io::Write for Broadcast {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        for capture in CAPTURES.lock().iter().filter_map(Weak::upgrade) {
            if capture.only_from.is_none_or(|id| id == thread::current().id()) {
                capture.text.lock().push_str(&String::from_utf8_lossy(line));
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
