//! The limits to which a backend's calls are charged.

use std::cell::Cell;
use std::future::pending;
use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_core::{Backend, BackendConfig, CallError, Config, Gate, Reason};
use tokio::time::Instant;

use crate::support::*;

fn rules(limit: &str, backend: &str) -> String {
    format!(
        "limits.quota = {{ {limit} }}\nbackends.vendor = {{ limits = ['Quota '], {backend} }}\n"
    )
}

async fn passes(vendor: &Backend, tries: usize) -> usize {
    join_all((0..tries).map(|_| try_call(vendor))).await.into_iter().flatten().count()
}

#[tokio::test(start_paused = true)]
async fn every_attempt_is_charged_and_the_refusal_is_a_503() {
    for algorithm in ["token_bucket", "sliding_window", "calendar"] {
        let vendor = vendor(&rules(&format!("algorithm = '{algorithm}', rate = '5/year'"), ""));
        let made = Cell::new(0);
        let attempt = || async { Err::<(), _>(made.replace(made.get() + 1)) };
        assert_eq!(vendor.for_caller("ann").retry(attempt).await, Err(CallError::Failed(2)));
        assert_eq!(vendor.retry(attempt).await, Err(CallError::Failed(4)));
        let refusal = try_call(&vendor).await.unwrap_err();
        assert_eq!((made.get(), refusal.name()), (5, Some("quota")));
        assert_eq!((refusal.reason(), refusal.status()), (Reason::BackendLimited, 503));
        assert!(refusal.retry_after().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_not_made_is_not_charged() {
    let vendor = vendor(&rules("rate = '3/day'", "concurrency = 1, queue = 5, max_wait = '1s'"));
    {
        let mut busy = pin!(vendor.call(pending::<Result<(), ()>>()));
        assert!(busy.as_mut().now_or_never().is_none());
        assert_eq!(try_call(&vendor).await.unwrap_err().reason(), Reason::Overloaded);
        assert!(try_call(&vendor).now_or_never().is_none());
    }
    vendor.force_open();
    assert_eq!(passes(&vendor, 5).await, 0);
    vendor.unforce();
    assert_eq!(passes(&vendor, 5).await, 2);
}

#[tokio::test(start_paused = true)]
async fn several_limits_are_charged_together_and_a_shadow_refuses_nothing() {
    let gate = gate_on_tokio(
        "limits = { a.rate = '9/day', b.rate = '3/day', c = { rate = '1/day', shadow = true } }
         backends.vendor.limits = ['a', 'b', 'c']",
    );
    assert_eq!(passes(&gate.backend("vendor").unwrap(), 6).await, 3);
    assert_eq!(gate.limit("a").unwrap().peek(()).await.unwrap().remaining(), 6);
    assert_eq!(Vec::from_iter(gate.snapshot().limits.iter().map(|own| own.refused)), [0, 3, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_spaces_the_calls() {
    let vendor = vendor(&rules("algorithm = 'leaky_bucket', rate = '1/s', queue = 3", ""));
    let start = Instant::now();
    let call = |_| vendor.call(async { Ok::<_, ()>(start.elapsed().as_secs()) });
    assert_eq!(
        Vec::from_iter(join_all((0..6).map(call)).await.into_iter().flatten()),
        [0, 1, 2, 3]
    );
}

#[tokio::test(start_paused = true)]
async fn calls_that_have_queued_for_a_slot_are_spaced_too() {
    let limit = "algorithm = 'leaky_bucket', rate = '10/s', queue = 50";
    let (vendor, start) = (vendor(&rules(limit, "concurrency = 2, queue = 50")), Instant::now());
    let call = |number| {
        vendor.call(async move {
            let began = start.elapsed();
            tokio::time::sleep(if number < 2 { 2 * SECOND } else { ms(1) }).await;
            Ok::<_, ()>(began)
        })
    };
    let mut times =
        Vec::from_iter(join_all((0..20).map(call)).await.into_iter().map(Result::unwrap));
    times.sort();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= ms(99)), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_place_in_flight_is_held_for_the_call() {
    let vendor = vendor(&rules("algorithm = 'concurrency', in_flight = 1", ""));
    let inner = vendor.call(async { Ok::<_, ()>(try_call(&vendor).await) }).await.unwrap();
    assert_eq!(inner.unwrap_err().reason(), Reason::BackendLimited);
    assert_eq!(passes(&vendor, 3).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_handle_follows_reloads_and_keeps_its_limits_while_the_backend_is_gone() {
    let gate = gate_on_tokio("backends.vendor.retry = true");
    let vendor = gate.backend("vendor").unwrap();
    let steps = [
        (rules("rate = '2/day'", ""), 2),
        ("backends.vendor.retry = true".to_owned(), 9),
        (rules("rate = '4/day'", ""), 4),
        ("routes.'*' = {}".to_owned(), 0),
    ];
    for (rules, passed) in steps {
        gate.reload(Config::from_toml(&rules).unwrap()).unwrap();
        assert_eq!(passes(&vendor, 9).await, passed, "{rules}");
    }
}

#[test]
fn the_description_lists_them() {
    let gate = Gate::from_toml(&rules("rate = '20/s'", "retry = false")).unwrap();
    let text = gate.to_string();
    assert!(
        text.contains("backend vendor: breaker, no retries\n    each call: limit quota"),
        "{text}"
    );
    assert!(text.contains("by global") && !text.contains("named by no route"), "{text}");
}

#[test]
fn mistakes_name_their_place_and_fix() {
    let on_route = rules("rate = '1/s'", "") + "routes.'*'.limits = ['quota']";
    for (rules, field, words) in [
        (rules("rate = '1/s', key = 'ip'", ""), "limits", r#"the key "global""#),
        (on_route, "limits", r#"the key "global""#),
        (rules("rate = '1/s', metered = true", ""), "limits", "has `metered`"),
        (rules("rate = '1/s', when.user = true", ""), "limits", "has `when`"),
        (rules("rate = '1/s'", "").replace("'Quota '", "'qouta'"), "limits", "quota"),
        (rules("rate = '1/s'", "").replace("'Quota '", "'quota', 'QUOTA'"), "limits", "twice"),
        (rules("rate = '1/s'", "retry.attempts = 11"), "retry.attempts", "1 to 10"),
        (rules("rate = '1/s'", "retry.budget = 10"), "retry.budget", "0.1 allows"),
        (rules("rate = '1/s'", "retry.backoff = '1min'"), "retry.backoff", "10s"),
        (rules("rate = '1/s'", "retry = 3"), "retry", "{ attempts = 3 }"),
        (rules("rate = '1/s'", "max_pause = '0s'"), "max_pause", "1ms"),
    ] {
        let error = Gate::from_toml(&rules).unwrap_err();
        assert_eq!(error.field(), format!("backends.vendor.{field}"), "{error}");
        assert!(error.to_string().contains(words), "{error}");
    }
    let alone = Backend::new("vendor", BackendConfig::new().limits(["quota"]));
    assert!(alone.unwrap_err().to_string().contains("gate.backend"));
}
