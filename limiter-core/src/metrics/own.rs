//! The recorder behind a console's Prometheus text. It is fed beside the app's, and only while a console exists.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock};

use metrics::{Counter, CounterFn, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use parking_lot::Mutex;
use thread_local::ThreadLocal;

/// In seconds, from a nearby Redis's reply to a long wait in a leaky bucket.
const BUCKETS: [f64; 12] =
    [0.000_25, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

/// The number of live [`Exporter`]s.
static USERS: AtomicUsize = AtomicUsize::new(0);
static RECORDER: LazyLock<PrometheusRecorder> = LazyLock::new(|| {
    PrometheusBuilder::new().set_buckets(&BUCKETS).unwrap_or_default().build_recorder()
});
/// Each buffer that requests count in, with the recorder's counter that it is flushed to.
static COUNTERS: Mutex<Vec<(Arc<ThreadCounter>, Counter)>> = Mutex::new(Vec::new());

/// A count to which each thread adds in a cache line of its own, without a locked instruction.
#[derive(Default)]
pub(crate) struct ThreadCounter {
    parts: ThreadLocal<Part>,
    /// The sum when it was last taken.
    taken: Mutex<u64>,
}

#[derive(Default)]
#[repr(align(64))]
struct Part(AtomicU64);

impl ThreadCounter {
    #[inline(always)]
    pub(crate) fn add(&self, count: u64) {
        let Part(own) = self.parts.get_or_default();
        own.store(own.load(Relaxed).wrapping_add(count), Relaxed);
    }

    /// What has been added since this was last called.
    pub(crate) fn take(&self) -> u64 {
        let mut taken = self.taken.lock();
        let sum = self.parts.iter().fold(0, |sum, part| part.0.load(Relaxed).wrapping_add(sum));
        sum.wrapping_sub(std::mem::replace(&mut taken, sum))
    }
}

impl CounterFn for ThreadCounter {
    fn increment(&self, count: u64) {
        self.add(count);
    }

    /// No counter of this crate is ever set.
    fn absolute(&self, _: u64) {}
}

/// A faster stand-in for one of the recorder's counters.
pub(super) fn buffered(counter: Counter) -> Counter {
    let buffer = Arc::<ThreadCounter>::default();
    COUNTERS.lock().push((buffer.clone(), counter));
    Counter::from_arc(buffer)
}

fn flush_counters() {
    COUNTERS.lock().retain_mut(|(buffer, counter)| {
        let is_in_use = Arc::get_mut(buffer).is_none();
        counter.increment(buffer.take());
        is_in_use
    });
}

#[inline(always)]
pub(super) fn is_on() -> bool {
    USERS.load(Relaxed) > 0
}

pub(super) fn recorder() -> &'static dyn Recorder {
    &*RECORDER
}

/// Keeps the recorder on while it lives.
pub(crate) struct Exporter(());

impl Exporter {
    pub(crate) fn new() -> Self {
        USERS.fetch_add(1, Relaxed);
        Self(())
    }

    pub(crate) fn render(&self) -> String {
        flush_counters();
        RECORDER.handle().render()
    }

    /// Flushes the counters and folds the histograms. Call it about once a second, as samples pile up until then.
    pub(crate) fn tidy(&self) {
        flush_counters();
        RECORDER.handle().run_upkeep();
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        USERS.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_among_threads_that_come_and_go() {
        let (counter, mut total) = (ThreadCounter::default(), 0);
        for _ in 0..3 {
            std::thread::scope(|scope| {
                (0..4).for_each(|_| _ = scope.spawn(|| (0..50_000).for_each(|_| counter.add(1))));
                total += counter.take();
            });
        }
        assert_eq!(total + counter.take(), 600_000);
    }
}
