//! The pages that sit outside the gate, in no framework's terms.

use std::error::Error;
use std::thread;
use std::time::Duration;

use limiter_tower::Gate;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

pub(crate) const METRICS_PATH: &str = "/_metrics";
pub(crate) const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
pub(crate) const CONSOLE_PATH: &str = "/_limiter";
pub(crate) const STATUS_PATH: &str = "/_status";
pub(crate) const STATUS_TYPE: &str = "application/json";

/// In seconds, from a nearby Redis's reply to a long wait in a leaky bucket.
const BUCKETS: [f64; 12] =
    [0.000_25, 0.001, 0.002_5, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// Installs the recorder that `/_metrics` is rendered from.
pub(crate) fn install_recorder() -> Result<PrometheusHandle, Box<dyn Error>> {
    let metrics = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    let kept = metrics.clone();
    // Without upkeep, a histogram holds every sample until the next scrape.
    thread::Builder::new().name("metrics-upkeep".into()).spawn(move || {
        loop {
            thread::sleep(UPKEEP_EVERY);
            kept.run_upkeep();
        }
    })?;
    Ok(metrics)
}

pub(crate) fn new_token() -> Result<String, getrandom::Error> {
    Ok(format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?))
}

pub(crate) fn status(gate: &Gate) -> String {
    serde_json::to_string_pretty(&gate.snapshot()).expect("a snapshot is plain data") + "\n"
}
