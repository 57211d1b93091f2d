//! No sequence of reloads wedges a backend.

use std::time::Duration;

use limiter_core::{Backend, CallError, Config, Gate, ManualClock};
use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use tokio::sync::oneshot;

use crate::request::Request;
use crate::support::{SECOND, Started, ms};

#[derive(Debug, Clone, Copy)]
struct Settings {
    /// `min_calls`, `probes`, and `open_for` and `window` in seconds.
    breaker: Option<(u64, u64, u32, u32)>,
    slots: Option<u32>,
}

#[derive(Debug, Clone, Copy)]
enum Step {
    /// `None` removes the backend.
    Reload(Option<Settings>),
    /// Starts a call on the handle with this index, among all that were ever taken.
    Start(usize),
    End {
        call: usize,
        succeeds: bool,
    },
    Abandon(usize),
    Wait(Duration),
}

fn settings() -> impl Strategy<Value = Settings> {
    let open_for = prop_oneof![1..4_u32, Just(3_600)];
    (option::weighted(0.85, (1..3_u64, 1..4_u64, open_for.clone(), open_for)), option::of(1..4_u32))
        .prop_map(|(breaker, slots)| Settings { breaker, slots })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => option::weighted(0.9, settings()).prop_map(Step::Reload),
        5 => any::<usize>().prop_map(Step::Start),
        5 => (any::<usize>(), any::<bool>()).prop_map(|(call, succeeds)| Step::End { call, succeeds }),
        1 => any::<usize>().prop_map(Step::Abandon),
        2 => (0..4_000_u64).prop_map(|millis| Step::Wait(ms(millis))),
    ]
}

fn config(settings: Option<Settings>) -> Config {
    let Some(Settings { breaker, slots }) = settings else {
        return Config::from_toml("routes.'*'.exempt = true").unwrap();
    };
    let breaker = breaker.map_or("false".to_owned(), |(calls, probes, open, window)| {
        format!("{{ min_calls = {calls}, probes = {probes}, open_for = '{open}s', window = '{window}s' }}")
    });
    let slots = slots.map(|slots| format!("concurrency = {slots}")).unwrap_or_default();
    Config::from_toml(&format!(
        "routes.'*'.backend = 'db'\n[backends.db]\nbreaker = {breaker}\n{slots}"
    ))
    .unwrap()
}

type Running = (oneshot::Sender<bool>, Started<'static, Result<(), CallError<()>>>);

fn start(backend: Backend) -> Running {
    let (end, succeeds) = oneshot::channel::<bool>();
    let work = async { succeeds.await.unwrap().then_some(()).ok_or(()) };
    (end, Started::new(async move { backend.call(work).await }))
}

proptest! {
    #![proptest_config(proptest_config(512))]

    #[test]
    fn a_healthy_backend_is_served_again_within_its_open_for(first in settings(), steps in vec(step(), 0..60), last in settings()) {
        let time = ManualClock::new();
        let gate = Gate::builder().config(config(Some(first))).clock(time.clock()).build().unwrap();
        let (mut handles, mut calls) = (Vec::from_iter(gate.backend("db")), Vec::<Running>::new());
        // Failed probes lengthen the wait, as documented, until the settings change.
prop_assume!(first.breaker != last.breaker);
for step in steps.into_iter().chain([first, last].map(|own| Step::Reload(Some(own)))) {
            match step {
                Step::Reload(settings) => {
                    gate.reload(config(settings)).unwrap();
                    handles.extend(gate.backend("db"));
                }
                Step::Start(handle) => calls.push(start(handles[handle % handles.len()].clone())),
                Step::End { call, succeeds } if !calls.is_empty() => {
                    let (end, mut call) = calls.swap_remove(call % calls.len());
                    let _ = end.send(succeeds);
                    prop_assert!(call.output().is_some());
                }
                Step::Abandon(call) if !calls.is_empty() => drop(calls.swap_remove(call % calls.len())),
                Step::Wait(span) => time.advance(span),
                Step::End { .. } | Step::Abandon(_) => {}
            }
        }
        drop(calls);
// The failures that are still in its window may open it at the call that reaches `min_calls`.
(0..3).for_each(|_| _ = Request::get("/").send(&gate));
        time.advance(SECOND * last.breaker.map_or(0, |(_, _, open_for, _)| open_for));
        for handle in handles {
            prop_assert_eq!(Request::get("/").send(&gate).status, 200);
            let mut call = Started::new(handle.call(async { Ok::<_, ()>(()) }));
            prop_assert_eq!(call.output(), Some(&Ok(())));
        }
    }
}
