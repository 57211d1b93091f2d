//! An exporter on `metrics` 0.24.

mod cases;

use metrics_exporter_prometheus_0_18::PrometheusBuilder;
use metrics_util_0_20::MetricKindMask;

#[tokio::test]
async fn the_exporter_sees_the_series() {
    cases::run(|| {
        let builder =
            PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(cases::IDLE_TIMEOUT));
        let handle = builder.install_recorder().unwrap();
        move || handle.render()
    })
    .await;
}
