//! A metrics recorder that keeps one gauge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;

/// Records the series of one gauge, and ignores every other metric.
#[derive(Debug)]
pub struct Gauges {
    name: &'static str,
    /// The bits of each value, by the value of the series's first label.
    series: Mutex<BTreeMap<String, Arc<AtomicU64>>>,
}

impl Gauges {
    /// A recorder for the gauge `name`.
    pub const fn named(name: &'static str) -> Self {
        Self { name, series: Mutex::new(BTreeMap::new()) }
    }

    /// The value of each series, by the value of its first label.
    pub fn values(&self) -> BTreeMap<String, f64> {
        let value = |bits: &AtomicU64| f64::from_bits(bits.load(SeqCst));
        self.series.lock().iter().map(|(label, bits)| (label.clone(), value(bits))).collect()
    }

    /// Overwrites the value of every series.
    pub fn fill(&self, value: f64) {
        self.series.lock().values().for_each(|bits| bits.store(value.to_bits(), SeqCst));
    }

    /// Deletes every series, as an exporter's idle timeout does.
    pub fn clear(&self) {
        self.series.lock().clear();
    }
}

impl Recorder for Gauges {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
        Counter::noop()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        let label = key.labels().next().filter(|_| key.name() == self.name);
        label.map_or_else(Gauge::noop, |label| {
            Gauge::from_arc(self.series.lock().entry(label.value().into()).or_default().clone())
        })
    }

    fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::noop()
    }
}
