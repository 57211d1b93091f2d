//! False positives at a million ids. `--nocapture` shows the rates.

use limiter_core::Filter;

use crate::support::{Every, absent};

const IDS: u64 = 1_000_000;

async fn measure(what: &str, filter: &Filter, configured: f64) {
    let probes = if filter.is_shared() { 30_000 } else { IDS };
    filter.rebuild(0..IDS).await.unwrap();
    assert_eq!(absent(filter, (0..IDS).step_by(199)).await, 0);
    let wrong = probes - absent(filter, IDS..IDS + probes).await as u64;
    let rate = wrong as f64 / probes as f64;
    println!("{what} {filter:?} at {configured}: {wrong} of {probes}");
    assert!(rate <= 1.5 * configured, "{what}: {rate}");
}

#[tokio::test]
async fn bloom_filters_keep_their_error_rate() {
    for filter in &Every::of(IDS).blooms {
        measure("Bloom", filter, 0.01).await;
    }
    measure("Bloom", &Filter::bloom(IDS, 0.001).unwrap(), 0.001).await;
}

#[tokio::test]
async fn cuckoo_filters_keep_their_error_rate() {
    for filter in &Every::of(IDS).cuckoos {
        measure("cuckoo", filter, 0.01).await;
    }
}
