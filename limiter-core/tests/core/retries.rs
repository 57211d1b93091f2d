//! `Backend::retry`, on a clock that jumps to the next timer.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use limiter_core::{Backend, BreakerState, CallError, Outcome, Priority, Reason, Retry};
use tokio::time::{Instant, sleep};

use crate::support::*;

fn backend(settings: &str) -> Backend {
    vendor(&format!("backends.vendor = {{ max_pause = '5min', {settings} }}"))
}

/// The result of a call whose attempts all fail with their number, and the time of each attempt.
async fn fail(vendor: &Backend, retry: Retry) -> (CallError<usize>, Vec<Duration>) {
    let (start, times) = (Instant::now(), RefCell::new(Vec::new()));
    let attempt = || async {
        times.borrow_mut().push(start.elapsed());
        Err::<(), _>(times.borrow().len())
    };
    let error = vendor.retry_as(Priority::Normal, attempt, |_| retry).await.unwrap_err();
    (error, times.into_inner())
}

fn reason<E>(error: &CallError<E>) -> Option<Reason> {
    if let CallError::Refused(refusal) = error { Some(refusal.reason()) } else { None }
}

#[tokio::test(start_paused = true)]
async fn it_stops_at_a_success_or_with_the_last_error_and_call_never_retries() {
    let (vendor, made) = (backend(""), Cell::new(0));
    let attempt = || async { if made.replace(made.get() + 1) == 1 { Ok("good") } else { Err(()) } };
    assert_eq!((vendor.retry(attempt).await, made.get()), (Ok("good"), 2));
    assert_eq!((vendor.call(attempt()).await, made.get()), (Err(CallError::Failed(())), 3));
    assert_eq!(fail(&vendor, Retry::Soon).await.0, CallError::Failed(3));
    assert_eq!(fail(&backend("retry.attempts = 5"), Retry::Soon).await.0, CallError::Failed(5));
    assert_eq!(fail(&backend("retry = false"), Retry::Soon).await.0, CallError::Failed(1));
}

#[tokio::test(start_paused = true)]
async fn each_backoff_is_spread_over_twice_the_range_of_the_last() {
    fastrand::seed(1);
    let mut gaps = [Vec::new(), Vec::new()];
    for _ in 0..200 {
        let (_, times) = fail(&backend("retry.backoff = '1s'"), Retry::Soon).await;
        (0..2).for_each(|at| gaps[at].push((times[at + 1] - times[at]).as_secs_f64()));
    }
    for (gaps, range) in gaps.iter().zip([1.0, 2.0]) {
        let in_quarter = |n| gaps.iter().filter(|gap| (*gap / range * 4.0) as u32 == n).count();
        assert!((0..4).all(|quarter| (25..75).contains(&in_quarter(quarter))), "{gaps:?}");
        assert!(gaps.iter().all(|gap| *gap <= range + 0.002));
    }
}

#[tokio::test(start_paused = true)]
async fn the_caller_can_make_an_error_final_or_give_its_wait() {
    let vendor = backend("breaker.consecutive_failures = 1");
    assert_eq!(fail(&vendor, Retry::Never(Outcome::Ignore)).await.1.len(), 1);
    let (_, times) = fail(&vendor, Retry::After(4 * SECOND)).await;
    assert!((4 * SECOND..4 * SECOND + ms(102)).contains(&times[1]), "{times:?}");
    assert_eq!((vendor.breaker_state(), vendor.paused_for()), (BreakerState::Closed, None));
    for too_long in [11 * SECOND, Duration::MAX] {
        assert_eq!(fail(&vendor, Retry::After(too_long)).await.1, [Duration::ZERO]);
    }
    assert_eq!(fail(&backend("timeout = '30s'"), Retry::After(20 * SECOND)).await.1.len(), 2);
    fail(&vendor, Retry::Never(Outcome::Failure)).await;
    assert_eq!(vendor.breaker_state(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn no_retry_outlasts_the_timeout() {
    let (vendor, made, start) = (backend("timeout = '2s'"), Cell::new(0), Instant::now());
    let attempt = || async {
        if made.replace(made.get() + 1) == 0 {
            sleep(ms(1_500)).await
        } else {
            pending().await
        }
        Err::<(), ()>(())
    };
    assert_eq!(reason(&vendor.retry(attempt).await.unwrap_err()), Some(Reason::Timeout));
    assert_eq!((made.get(), start.elapsed()), (2, 2 * SECOND));
    assert_eq!(fail(&vendor, Retry::After(2 * SECOND)).await.0, CallError::Failed(1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_hangs_is_a_failure() {
    let (vendor, made) =
        (backend("timeout = '2s', breaker.consecutive_failures = 1"), Cell::new(false));
    let attempt = || async { if made.replace(true) { pending().await } else { Err::<(), ()>(()) } };
    let result = vendor.retry_as(Priority::Normal, attempt, |_| Retry::After(Duration::ZERO)).await;
    assert_eq!(
        (reason(&result.unwrap_err()), vendor.breaker_state()),
        (Some(Reason::Timeout), BreakerState::Open)
    );
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_wakes_after_the_timeout_is_not_made() {
    let vendor = backend("timeout = '2s'");
    let ((error, _), ()) =
        tokio::join!(biased; fail(&vendor, Retry::After(SECOND)), tokio::time::advance(3 * SECOND));
    assert_eq!(error, CallError::Failed(1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_a_limit_only_until_the_timeout() {
    let vendor = vendor(
        "limits.slow = { algorithm = 'leaky_bucket', rate = '1/5s', queue = 2 }
         backends.vendor = { limits = 'slow', timeout = '2s' }",
    );
    let start = Instant::now();
    let (error, times) = fail(&vendor, Retry::Soon).await;
    assert_eq!((reason(&error), times.len(), start.elapsed()), (None, 1, 2 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn the_backends_own_refusal_is_never_retried() {
    let vendor = backend("breaker.consecutive_failures = 2");
    assert_eq!(fail(&vendor, Retry::Soon).await.0, CallError::Failed(2));
    let start = Instant::now();
    let (error, times) = fail(&vendor, Retry::Soon).await;
    assert_eq!((reason(&error), times.len()), (Some(Reason::BreakerOpen), 0));
    vendor.unforce();
    vendor.pause(SECOND);
    assert_eq!(reason(&fail(&vendor, Retry::Soon).await.0), Some(Reason::Paused));
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_out_a_pause_that_grows_and_holds_no_slot_meanwhile() {
    let (vendor, start) = (backend("concurrency = 1"), Instant::now());
    let attempt = || async {
        (start.elapsed() > SECOND).then(|| start.elapsed()).ok_or_else(|| vendor.pause(4 * SECOND))
    };
    let meanwhile = async {
        sleep(3 * SECOND).await;
        assert_eq!(vendor.load().in_flight, 0);
        vendor.pause(4 * SECOND);
    };
    let (made_at, ()) = tokio::join!(vendor.retry(attempt), meanwhile);
    assert!((7 * SECOND..=8 * SECOND + ms(1)).contains(&made_at.unwrap()));
}

/// Makes `rate` calls a second for `seconds`, and returns the share that succeeds and the attempts for each.
async fn load(vendor: &Backend, rate: u32, seconds: u32, fails: f64) -> (f64, f64) {
    let (made, count) = (Cell::new(0), rate * seconds);
    let attempt = || async {
        made.set(made.get() + 1);
        sleep(ms(20)).await;
        if fastrand::f64() < fails { Err(()) } else { Ok(()) }
    };
    let call = async |number| {
        sleep(SECOND * number / rate).await;
        vendor.retry(attempt).await.is_ok()
    };
    let good = join_all((0..count).map(call)).await.into_iter().filter(|is_ok| *is_ok).count();
    (good as f64 / f64::from(count), f64::from(made.get()) / f64::from(count))
}

#[tokio::test(start_paused = true)]
async fn a_few_failures_are_hidden_and_an_outage_is_not_multiplied() {
    fastrand::seed(2);
    for rate in [5, 70, 1_000] {
        let vendor = backend("breaker = false");
        assert!(load(&vendor, rate, 5_000 / rate, 0.02).await.0 >= 0.999, "{rate}");
        let (_, attempts) = load(&vendor, rate, 20, 1.0).await;
        assert!(attempts > 1.09 && attempts <= 1.11 + 3.0 / f64::from(rate), "{rate}: {attempts}");
    }
}
