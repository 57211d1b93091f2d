//! `Backend::pause` on one replica.

use std::time::Duration;

use futures_util::future::join_all;
use limiter_core::{Backend, BackendConfig, BreakerState, Clock, Config, Reason};
use tokio::time::sleep;

use crate::support::*;

async fn passing(vendor: &Backend) -> usize {
    join_all((0..1_000).map(|_| try_call(vendor))).await.into_iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn calls_stop_and_then_resume_gradually() {
    fastrand::seed(3);
    let vendor = Backend::with_clock("vendor", BackendConfig::new(), Clock::tokio()).unwrap();
    vendor.pause(Duration::ZERO);
    assert_eq!((passing(&vendor).await, vendor.paused_for()), (1_000, None));
    vendor.pause(16 * SECOND);
    vendor.pause(SECOND);
    let refusal = try_call(&vendor.for_caller("ann")).await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.status()), (Reason::Paused, 503));
    assert_eq!(
        (refusal.retry_after(), vendor.paused_for()),
        (Some(20 * SECOND), Some(20 * SECOND))
    );
    sleep(15 * SECOND).await;
    for expected in [0..1, 0..1, 200..300, 440..560, 700..800, 1_000..1_001] {
        let passed = passing(&vendor).await;
        assert!(expected.contains(&passed), "{passed} is not in {expected:?}");
        sleep(SECOND).await;
    }
    assert_eq!(vendor.breaker_state(), BreakerState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_capped_and_outlasts_a_reload_unless_that_lowers_the_cap() {
    let gate = gate_on_tokio("backends.vendor.retry = true");
    let vendor = gate.backend("vendor").unwrap();
    vendor.pause(Duration::MAX);
    for (max, left) in [("1h", 310), ("10s", 13)] {
        let rules = format!("backends.vendor.max_pause = '{max}'");
        gate.reload(Config::from_toml(&rules).unwrap()).unwrap();
        assert_eq!(gate.snapshot().backends[0].paused_seconds, left);
    }
    sleep(13 * SECOND).await;
    assert_eq!(passing(&vendor).await, 1_000);
}

#[tokio::test(start_paused = true)]
async fn calls_that_were_waiting_for_a_turn_or_a_slot_stop_too() {
    let leaky = "limits.even = { algorithm = 'leaky_bucket', rate = '1/s', queue = 9 }
                 backends.vendor.limits = ['even']";
    for rules in [leaky, "backends.vendor = { concurrency = 1, queue = 9, retry = true }"] {
        let vendor = vendor(rules);
        let call = || async {
            sleep(SECOND / 2).await;
            vendor.pause(60 * SECOND);
            Ok::<_, ()>(())
        };
        let results = join_all((0..5).map(|_| vendor.call(call()))).await;
        assert_eq!(results.into_iter().flatten().count(), 1, "{rules}");
    }
}
