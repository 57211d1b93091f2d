//! The recorder behind a console's Prometheus text. It is fed beside the app's, and only while a console exists.

use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use metrics::Recorder;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

/// In seconds, from a nearby Redis's reply to a long wait in a leaky bucket.
const BUCKETS: [f64; 12] =
    [0.000_25, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];

static USERS: AtomicUsize = AtomicUsize::new(0);
static RECORDER: LazyLock<PrometheusRecorder> = LazyLock::new(|| {
    PrometheusBuilder::new().set_buckets(&BUCKETS).unwrap_or_default().build_recorder()
});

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
        RECORDER.handle().render()
    }

    /// To be called every second or so: a histogram holds each sample until then.
    pub(crate) fn tidy(&self) {
        RECORDER.handle().run_upkeep();
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        USERS.fetch_sub(1, Relaxed);
    }
}
