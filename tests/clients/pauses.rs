//! What a vendor's headers do.

use std::time::{Duration, Instant};

use limiter_tower::Reason;

use crate::support::*;

#[tokio::test]
async fn a_long_wait_is_passed_on_and_stops_further_calls() {
    let date = ("date", "Sun, 06 Nov 1994 08:49:37 GMT");
    let exhausted = [("X-RateLimit-Remaining", "0"), ("X-RateLimit-Reset", "120")];
    for kind in BOTH {
        for (status, headers, seconds) in [
            (429, &[("Retry-After", "120")][..], 120),
            (503, &[("retry-after", "Sun, 06 Nov 1994 08:51:37 GMT"), date], 120),
            (429, &[("retry-after", "99999999999999999999999")], 300),
            (200, &exhausted, 120),
            (200, &[("ratelimit", r#""a";r=5;t=9"#), ("ratelimit", r#""b";r=0;t=120"#)], 120),
        ] {
            let rig = Rig::new(kind, "").await;
            rig.will_answer([answer(status, headers)]);
            assert_eq!(rig.get().await, Ok(status));
            assert_eq!((rig.get().await, rig.calls()), (Err(Failure::Refused(Reason::Paused)), 1));
            let (left, asked) = (rig.backend.paused_for().unwrap(), Duration::from_secs(seconds));
            assert!(
                left <= asked + Duration::from_secs(10) && left > asked - PATIENCE,
                "{headers:?}: {left:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_short_wait_is_waited_out() {
    for kind in BOTH {
        let (rig, start) = (Rig::new(kind, "").await, Instant::now());
        rig.will_answer([answer(429, &[("retry-after", "1")])]);
        assert_eq!((rig.get().await, rig.calls()), (Ok(200), 2));
        assert!(start.elapsed() >= Duration::from_millis(990));
    }
}

#[tokio::test]
async fn a_malformed_wait_is_ignored() {
    for kind in BOTH {
        let rig = Rig::new(kind, "").await;
        rig.will_answer(["soon", "-120"].map(|value| answer(429, &[("retry-after", value)])));
        assert_eq!((rig.get().await, rig.backend.paused_for()), (Ok(200), None));
    }
}
