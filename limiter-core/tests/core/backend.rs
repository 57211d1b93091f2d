//! The breaker, the timeout and the slots of a `Backend`.

use std::future::{pending, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use limiter_core::BreakerState::{Closed, HalfOpen, Open};
use limiter_core::{
    Backend, BackendConfig, BreakerConfig, CallError, Concurrency, ManualClock, Outcome, Priority,
    Reason, Refusal,
};
use tokio::sync::oneshot;

use crate::support::*;

type Answer = Result<(), CallError<()>>;

fn backend(config: BackendConfig) -> (Backend, ManualClock) {
    let time = ManualClock::new();
    (Backend::with_clock("db", config, time.clock()).unwrap(), time)
}

fn breaker(config: BreakerConfig) -> (Backend, ManualClock) {
    backend(BackendConfig::new().breaker(config))
}

/// Opens at the first failure, for 10 s.
fn touchy() -> BreakerConfig {
    BreakerConfig::new().min_calls(1).probes(1).open_for(10 * SECOND)
}

fn half_open(config: BreakerConfig) -> (Backend, ManualClock) {
    let (db, time) = breaker(config);
    calls(&db, 1, Err(()));
    time.advance(10 * SECOND);
    assert_eq!(db.breaker_state(), HalfOpen);
    (db, time)
}

/// Makes calls that end at once, and asserts that they ran.
#[track_caller]
fn calls(db: &Backend, times: usize, result: Result<(), ()>) {
    for _ in 0..times {
        let expected = result.map_err(CallError::Failed);
        assert_eq!(Started::new(db.call(ready(result))).output(), Some(&expected));
    }
}

fn hang(db: &Backend) -> Started<'_, Answer> {
    Started::new(db.call(pending()))
}

/// Starts a call, and returns what ends it.
fn begin(db: &Backend) -> impl FnOnce(Result<(), ()>) {
    let (send, result) = oneshot::channel();
    let mut call = Started::new(db.call(async { result.await.unwrap() }));
    move |result| {
        send.send(result).unwrap();
        assert_eq!(call.output(), Some(&result.map_err(CallError::Failed)));
    }
}

fn refusal(call: &mut Started<'_, Answer>) -> Option<Refusal> {
    match call.output()? {
        Err(CallError::Refused(refusal)) => Some(refusal.clone()),
        _ => None,
    }
}

#[test]
fn by_default_it_opens_at_half_of_twenty_calls_and_closes_after_three_probes() {
    let (db, time) = backend(BackendConfig::new());
    calls(&db, 10, Ok(()));
    calls(&db, 10, Err(()));
    time.advance(SECOND);
    let refusal =
        refusal(&mut Started::new(db.call(async { unreachable!("it is open") }))).unwrap();
    assert_eq!((refusal.reason(), refusal.name()), (Reason::BreakerOpen, Some("db")));
    assert_eq!(refusal.retry_after(), Some(4 * SECOND));

    time.advance(4 * SECOND);
    calls(&db, 2, Ok(()));
    assert_eq!(db.breaker_state(), HalfOpen);
    calls(&db, 1, Ok(()));
    calls(&db, 19, Err(()));
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn a_success_that_reaches_min_calls_opens_it_too() {
    let (db, _) = backend(BackendConfig::new());
    calls(&db, 10, Err(()));
    calls(&db, 10, Ok(()));
    assert_eq!(db.breaker_state(), Open);
}

#[test]
fn calls_leave_the_window() {
    let (db, time) = backend(BackendConfig::new());
    calls(&db, 1_000, Ok(()));
    calls(&db, 19, Err(()));
    time.advance(10 * SECOND);
    calls(&db, 19, Err(()));
    assert_eq!(db.breaker_state(), Closed);
    time.advance(8 * SECOND);
    calls(&db, 1, Err(()));
    assert_eq!(db.breaker_state(), Open);
}

#[test]
fn a_tiny_error_rate_leaves_it_closed() {
    let (db, time) = backend(BackendConfig::new());
    for _ in 0..150 {
        calls(&db, 1, Err(()));
        calls(&db, 199, Ok(()));
        time.advance(ms(200));
    }
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn one_failed_probe_opens_it_again() {
    let (db, _) = half_open(touchy().probes(3));
    calls(&db, 2, Ok(()));
    calls(&db, 1, Err(()));
    assert_eq!(refusal(&mut hang(&db)).unwrap().retry_after(), Some(10 * SECOND));
}

#[test]
fn a_dropped_or_ignored_probe_makes_way_for_the_next() {
    let (db, time) = half_open(touchy());
    let probe = hang(&db);
    time.advance(ms(10));
    drop(probe);
    let mut ignored =
        Started::new(db.call_as(Priority::Normal, ready(Err::<(), _>(())), |_| Outcome::Ignore));
    assert_eq!(ignored.output(), Some(&Err(CallError::Failed(()))));
    assert_eq!(db.breaker_state(), HalfOpen);
    calls(&db, 1, Ok(()));
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn a_hung_probe_fails_at_slow_call() {
    let (db, time) = half_open(touchy().slow_call(5 * SECOND));
    let mut probe = hang(&db);
    time.advance(5 * SECOND);
    assert!(probe.output().is_none());
    assert_eq!(refusal(&mut hang(&db)).unwrap().retry_after(), Some(10 * SECOND));
    time.advance(10 * SECOND);
    calls(&db, 1, Ok(()));
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn half_open_lets_only_its_probes_through() {
    let (db, _) = half_open(touchy().probes(2));
    let mut calls = Vec::from_iter((0..100).map(|_| hang(&db)));
    let refusals = Vec::from_iter(calls.iter_mut().filter_map(refusal));
    assert_eq!(refusals.len(), 98);
    assert!(refusals.iter().all(|refusal| refusal.retry_after() > Some(Duration::ZERO)));
}

#[test]
fn callers_that_leave_count_only_after_slow_call() {
    for (callers, patience, state) in [(100, ms(10), Closed), (20, 3 * SECOND, Open)] {
        let (db, time) = breaker(BreakerConfig::new().slow_call(2 * SECOND));
        let calls = Vec::from_iter((0..callers).map(|_| hang(&db)));
        time.advance(patience);
        drop(calls);
        assert_eq!(db.breaker_state(), state);
    }
}

#[test]
fn a_slow_success_is_returned_but_counts_as_a_failure() {
    let (db, time) = breaker(touchy().slow_call(2 * SECOND));
    let end = begin(&db);
    time.advance(2 * SECOND);
    end(Ok(()));
    assert_eq!(db.breaker_state(), Open);
}

#[test]
fn a_timeout_cancels_the_call_and_counts_as_a_failure() {
    let (db, time) = backend(BackendConfig::new().timeout(2 * SECOND).breaker(touchy()));
    let (send, never) = oneshot::channel();
    let mut call = Started::new(db.call(async { never.await.unwrap() }));
    assert!(call.ends_after(&time, 2 * SECOND));
    assert_eq!(refusal(&mut call).unwrap().reason(), Reason::Timeout);
    assert!(send.is_closed());
    assert_eq!(db.breaker_state(), Open);
}

#[test]
fn a_call_that_is_slow_and_then_times_out_counts_once() {
    let config = touchy().min_calls(2).slow_call(SECOND);
    let (db, time) = backend(BackendConfig::new().timeout(2 * SECOND).breaker(config));
    assert!(hang(&db).ends_after(&time, 2 * SECOND));
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn a_panic_counts_as_a_failure() {
    let (db, _) = breaker(touchy());
    let call = || Started::<Answer>::new(db.call(async { panic!("on purpose") }));
    assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
    assert_eq!(db.breaker_state(), Open);
}

#[test]
fn results_from_before_a_state_change_are_ignored() {
    let (db, time) = breaker(touchy());
    let [first, second, third] = [(); 3].map(|()| begin(&db));
    calls(&db, 1, Err(()));
    time.advance(10 * SECOND);
    assert_eq!(db.breaker_state(), HalfOpen);
    first(Ok(()));
    second(Err(()));
    assert_eq!(db.breaker_state(), HalfOpen);
    calls(&db, 1, Ok(()));
    third(Err(()));
    assert_eq!(db.breaker_state(), Closed);
}

#[test]
fn without_a_breaker_only_the_timeout_applies() {
    let (db, time) = backend(BackendConfig::new().timeout(HOUR).breaker(None));
    calls(&db, 100, Err(()));
    assert!(hang(&db).ends_after(&time, HOUR));
}

/// How long each of `count` openings in a row lasts, the first included.
fn openings(db: &Backend, time: &ManualClock, count: usize) -> Vec<Duration> {
    let opening = |_| {
        calls(db, 1, Err(()));
        let wait = refusal(&mut hang(db)).unwrap().retry_after().unwrap();
        time.advance(wait - NANO);
        assert_eq!(db.breaker_state(), Open);
        time.advance(NANO);
        wait
    };
    (0..count).map(opening).collect()
}

#[test]
fn each_reopening_lasts_longer_up_to_a_cap_until_it_closes() {
    let (db, time) = breaker(touchy());
    for _ in 0..2 {
        let waits = openings(&db, &time, 100);
        assert_eq!(waits[..2], [10 * SECOND; 2]);
        for (wait, doublings) in waits[2..].iter().zip(1..) {
            let full = 10 * SECOND * (1 << doublings.min(4));
            assert!((full * 3 / 4..=full).contains(wait), "{waits:?}");
        }
        calls(&db, 1, Ok(()));
        time.advance(HOUR);
    }
}

#[test]
fn replicas_do_not_probe_in_step() {
    let [one, other] = [(); 2].map(|()| {
        let (db, time) = breaker(touchy());
        openings(&db, &time, 20)
    });
    assert_ne!(one, other);
}

#[test]
fn a_forced_state_lasts_until_it_is_lifted() {
    for config in [Some(touchy()), None] {
        let (db, time) = backend(BackendConfig::new().breaker(config));
        db.force_open();
        time.advance(DAY);
        assert_eq!(refusal(&mut hang(&db)).unwrap().reason(), Reason::BreakerOpen);
        assert_eq!(db.breaker_state(), Open);
        db.force_closed();
        calls(&db, 100, Err(()));
        assert_eq!(db.breaker_state(), Closed);
        db.unforce();
        calls(&db, 1, Ok(()));
        assert_eq!(db.breaker_state(), Closed, "forced calls are not held against it");
    }
}

fn one_slot() -> BackendConfig {
    BackendConfig::new().concurrency(Concurrency::Fixed(1))
}

#[test]
fn a_call_keeps_its_slot_until_any_exit() {
    let (db, time) = backend(one_slot().timeout(SECOND).breaker(None));
    let end = begin(&db);
    let refusal = refusal(&mut hang(&db)).unwrap();
    assert_eq!((refusal.reason(), refusal.name()), (Reason::Overloaded, Some("db")));
    assert_eq!((db.load().in_flight, db.load().limit), (1, Some(1)));
    end(Err(()));
    for _ in 0..100 {
        assert!(hang(&db).output().is_none());
        let call = || Started::<Answer>::new(db.call(async { panic!("on purpose") }));
        assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
        assert!(hang(&db).ends_after(&time, SECOND));
    }
    calls(&db, 1, Ok(()));
    assert_eq!((db.load().in_flight, db.load().expired), (0, 0));
}

#[test]
fn a_slot_that_expired_is_not_freed_again() {
    let (db, time) = backend(one_slot().breaker(None));
    let end = begin(&db);
    time.advance(MINUTE - SECOND);
    assert!(refusal(&mut hang(&db)).is_some());
    time.advance(SECOND);
    let mut next = hang(&db);
    assert!(next.output().is_none());
    end(Ok(()));
    assert!(refusal(&mut hang(&db)).is_some());
    assert_eq!((db.load().in_flight, db.load().expired), (1, 1));
}

#[test]
fn a_call_that_the_breaker_refuses_keeps_no_slot() {
    let (db, time) =
        backend(BackendConfig::new().concurrency(Concurrency::Fixed(2)).breaker(touchy()));
    calls(&db, 1, Err(()));
    time.advance(10 * SECOND);
    let _probe = hang(&db);
    for _ in 0..3 {
        assert_eq!(refusal(&mut hang(&db)).unwrap().reason(), Reason::BreakerOpen);
    }
    assert_eq!(db.load().in_flight, 1);
}

#[tokio::test]
async fn the_timeout_fires_on_real_time() {
    let db = Backend::new("db", BackendConfig::new().timeout(ms(5))).unwrap();
    let answer: Answer = db.call(pending()).await;
    assert!(matches!(answer, Err(CallError::Refused(r)) if r.reason() == Reason::Timeout));
}
