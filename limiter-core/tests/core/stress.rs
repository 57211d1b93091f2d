//! Threads that race on shared state. Their choices are seeded, and the assertions hold for every
//! interleaving.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Barrier, Mutex, mpsc};
use std::task::Poll;
use std::{future, panic, thread};

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use limiter_core::{
    Backend, BackendConfig, BreakerConfig, BreakerState, CallError, Concurrency, Config, Gate,
    ManualClock, Outcome, Priority, Reason,
};
use limiter_testkit::Occupancy;
use tokio::task::yield_now;

use crate::request::Request;
use crate::support::{DAY, HOUR, MINUTE, NANO, SECOND, capped, ms, token};

const THREADS: usize = 4;

/// Fails instead of hanging if `test` deadlocks.
fn without_deadlock(test: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let test = thread::spawn(move || {
        let _alive = alive;
        test();
    });
    assert_eq!(ended.recv_timeout(2 * MINUTE), Err(mpsc::RecvTimeoutError::Disconnected));
    test.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
}

/// Starts `work` on all threads at once, each with a generator of its own.
fn race<T: Send>(rng: &mut Rng, work: impl Fn(&mut Rng) -> T + Sync) -> [T; THREADS] {
    let (start, work) = (&Barrier::new(THREADS), &work);
    thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| rng.fork()).map(|mut rng| {
            scope.spawn(move || {
                start.wait();
                work(&mut rng)
            })
        });
        threads.map(|thread| thread.join().unwrap())
    })
}

/// Each route's limits and their costs, in orders that would deadlock if locks followed them.
const ROUTES: [&[(&str, u64)]; 4] = [
    &[("a", 1), ("b", 2)],
    &[("c", 3), ("b", 1)],
    &[("c", 1), ("a", 2)],
    &[("b", 1), ("c", 1), ("a", 1)],
];
const BURST: u64 = 1_000;
const USERS: u8 = 2;

/// Versions differ in their quotas, and in the order and number of their limits.
fn config(version: u64) -> Config {
    let (rate, burst) = (1 + version, BURST + 100 * version);
    let names = [&["a", "b", "c"][..], &["c", "b", "a"], &["b", "aa", "c", "a"]][version as usize];
    let mut toml = String::from("limits.per_ip.rate = '1000000/s'\n");
    for name in names {
        toml +=
            &format!("limits.{name} = {{ rate = '{rate}/s', burst = {burst}, key = 'query:u' }}\n");
    }
    for (route, charges) in ROUTES.iter().enumerate() {
        let charges =
            charges.iter().map(|(name, cost)| format!("{{ name = '{name}', cost = {cost} }}"));
        let charges = charges.collect::<Vec<_>>().join(", ");
        toml += &format!("routes.'/{route}'.limits = ['per_ip', {charges}]\n");
    }
    toml += if names.contains(&"aa") { "routes.'*'.limits = ['per_ip', 'aa']" } else { "" };
    Config::from_toml(&toml).unwrap()
}

fn charge_several_limits(reloading: bool) {
    let mut rng = Rng::with_seed(1);
    for _ in 0..20 {
        let time = ManualClock::new();
        let gate = Gate::builder().config(config(0)).clock(time.clock()).build().unwrap();
        let answers = race(&mut rng, |rng| {
            let send = |_| {
                if reloading && rng.u8(..100) == 0 {
                    gate.reload(config(rng.u64(..3))).unwrap();
                }
                let (route, user) = (rng.usize(..ROUTES.len()), rng.u8(..USERS));
                (route, user, Request::get(&format!("/{route}?u={user}")).send(&gate).status)
            };
            (0..800).map(send).collect::<Vec<_>>()
        });
        let (passed, refused): (Vec<_>, Vec<_>) =
            answers.into_iter().flatten().partition(|(.., status)| *status == 200);

        let mut spent = HashMap::<_, u64>::new();
        for (route, user, _) in passed {
            for (name, cost) in ROUTES[route] {
                *spent.entry((*name, user)).or_default() += cost;
            }
        }
        // The largest quota shows all that was spent.
        gate.reload(config(2)).unwrap();
        // Restating a debt at another rate rounds it up by nanoseconds. A token takes 333 ms.
        time.advance(NANO * if reloading { 10_000 } else { 0 });
        let most = if reloading { BURST + 200 } else { BURST };
        for (&(name, user), &spent) in &spent {
            let left = gate.limit(name).unwrap().peek(user).now_or_never().unwrap().unwrap();
            assert!(spent <= most, "{name} passed {spent}");
            assert_eq!(left.remaining(), BURST + 200 - spent, "in {name}");
        }
        assert!(!refused.is_empty());
        for (route, user, status) in refused {
            assert_eq!(status, 429);
            let lacks_room = |&(name, cost): &(&str, u64)| spent[&(name, user)] + cost > BURST;
            assert!(
                ROUTES[route].iter().any(lacks_room),
                "/{route} was refused with room to spare"
            );
        }
    }
}

#[test]
fn racing_requests_charge_all_of_their_limits_or_none() {
    without_deadlock(|| charge_several_limits(false));
}

#[test]
fn reloads_among_racing_requests_neither_lose_nor_add_a_charge() {
    without_deadlock(|| charge_several_limits(true));
}

/// Every round makes sweeps due, and finds some buckets full and others in use.
fn sweep_among_checks(max_keys: u64) {
    const KEYS: usize = 400;
    // A key that is at most half spent may make room, which a burst of 1 never is.
    let burst: usize = if max_keys >= KEYS as u64 { 3 } else { 1 };
    let mut rng = Rng::with_seed(2);
    let (limiter, time) = capped(token(1, SECOND, burst as u64), max_keys);
    let has_room = max_keys >= KEYS as u64;
    let mut tokens = [burst; KEYS];
    for _ in 0..200 {
        let keys: HashSet<_> = (0..KEYS / 2).map(|_| rng.usize(..KEYS)).collect();
        let passed = race(&mut rng, |rng| {
            let mut keys = Vec::from_iter(keys.iter().copied());
            keys.sort_unstable();
            rng.shuffle(&mut keys);
            keys.retain(|key| limiter.check(*key as u64).is_allowed());
            keys
        });
        for key in passed.into_iter().flatten() {
            tokens[key] = tokens[key].checked_sub(1).expect("a spent token was forgiven");
        }
        assert!(!has_room || keys.iter().all(|key| tokens[*key] == 0), "a token was lost");
        assert!(limiter.keys() as u64 <= max_keys);

        let seconds = rng.usize(1..=burst);
        time.advance(SECOND * seconds as u32);
        tokens = tokens.map(|tokens| burst.min(tokens + seconds));
    }
    assert_eq!(limiter.overflowed() == 0, has_room);

    time.advance(HOUR);
    assert!((0..2_000_u64).all(|key| limiter.peek(key).remaining() == burst as u64));
    assert_eq!(limiter.keys(), 0);
}

#[test]
fn cleaning_among_racing_checks_keeps_every_bucket_exact() {
    without_deadlock(|| sweep_among_checks(10_000));
}

#[test]
fn cleaning_a_full_table_among_racing_checks_forgives_nobody() {
    without_deadlock(|| sweep_among_checks(50));
}

/// A call that the breaker let through, which ends with `outcome` when it is next polled.
fn begin<'a>(
    backend: &'a Backend,
    calls: &'a Occupancy,
    outcome: Outcome,
) -> Option<BoxFuture<'a, ()>> {
    let work = async {
        let _occupant = calls.enter();
        yield_now().await;
        Ok::<_, ()>(())
    };
    let mut call = backend.call_as(Priority::Normal, work, move |_| outcome).map(drop).boxed();
    call.as_mut().now_or_never().is_none().then_some(call)
}

fn finish(call: BoxFuture<'_, ()>) {
    call.now_or_never().unwrap();
}

#[test]
fn a_breaker_admits_exactly_its_probes_among_racing_calls() {
    const PROBES: u32 = 3;
    without_deadlock(|| {
        let (mut rng, time) = (Rng::with_seed(3), ManualClock::new());
        let breaker = BreakerConfig::new().min_calls(20).probes(PROBES.into()).slow_call(DAY);
        let config = BackendConfig::new().breaker(breaker.open_for(SECOND));
        let backend = Backend::with_clock("db", config, time.clock()).unwrap();
        let (ordinary, probes) = (Occupancy::default(), Occupancy::default());
        for _ in 0..100 {
            // Calls from before the breaker opened. Their results must not count as probes'.
            let late = [Outcome::Success, Outcome::Failure].repeat(THREADS).into_iter();
            let late = late.filter_map(|outcome| begin(&backend, &ordinary, outcome));
            let late = Mutex::new(late.collect::<Vec<_>>());
            race(&mut rng, |_| {
                (0..10)
                    .filter_map(|_| begin(&backend, &ordinary, Outcome::Failure))
                    .for_each(finish);
            });
            assert_eq!(backend.breaker_state(), BreakerState::Open);

            // Probes that are dropped or say nothing hand their place on.
            time.advance(HOUR);
            race(&mut rng, |rng| {
                for _ in 0..200 {
                    let probe = begin(&backend, &probes, Outcome::Ignore);
                    let late = (rng.u8(..20) == 0).then(|| late.lock().unwrap().pop()).flatten();
                    late.into_iter().chain(probe.filter(|_| rng.bool())).for_each(finish);
                }
            });
            assert_eq!(backend.breaker_state(), BreakerState::HalfOpen);

            let admitted = race(&mut rng, |rng| {
                let probe = |_| {
                    let outcome =
                        if rng.u8(..5) == 0 { Outcome::Failure } else { Outcome::Success };
                    Some((begin(&backend, &probes, outcome)?, outcome))
                };
                (0..PROBES).filter_map(probe).collect::<Vec<_>>()
            });
            let (calls, outcomes): (Vec<_>, Vec<_>) = admitted.into_iter().flatten().unzip();
            assert_eq!(calls.len(), PROBES as usize);
            let calls = Mutex::new(calls);
            race(&mut rng, |_| {
                let call = calls.lock().unwrap().pop();
                call.map(finish)
            });
            let failed = outcomes.contains(&Outcome::Failure);
            let expected = if failed { BreakerState::Open } else { BreakerState::Closed };
            assert_eq!(backend.breaker_state(), expected);
        }
        assert_eq!(probes.peak(), PROBES);
    });
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Fate {
    Served,
    ServedAfterWaiting,
    Shed,
    ShedAfterWaiting,
    LeftTheQueue,
    LeftItsSlot,
}

async fn compete(backend: &Backend, calls: &Occupancy, rng: &mut Rng) -> Fate {
    let pause = async |turns| {
        for _ in 0..turns {
            yield_now().await;
        }
    };
    let priority = [Priority::Low, Priority::Normal, Priority::High][rng.usize(..3)];
    let (length, patience) = (rng.u8(1..4), rng.bool().then(|| rng.u8(..8)));
    let began = AtomicU32::new(0);
    let work = async {
        let _occupant = calls.enter();
        began.store(1, SeqCst);
        pause(length).await;
        Ok::<_, ()>(())
    };
    let has_begun = || began.load(SeqCst) == 1;
    let mut call = backend.call_as(priority, work, |_| Outcome::Success).boxed();
    if let Poll::Ready(result) = future::poll_fn(|cx| Poll::Ready(call.poll_unpin(cx))).await {
        assert!(matches!(result, Err(CallError::Refused(r)) if r.reason() == Reason::Overloaded));
        return Fate::Shed;
    }
    let waited = !has_begun();
    let leaving = patience.map_or(future::pending().boxed(), |turns| pause(turns).boxed());
    // Leaving comes first, so that some leave with a slot granted but not yet seen.
    match select(leaving, call).await {
        Either::Left(_) if has_begun() => Fate::LeftItsSlot,
        Either::Left(_) => Fate::LeftTheQueue,
        Either::Right((Ok(()), _)) if waited => Fate::ServedAfterWaiting,
        Either::Right((Ok(()), _)) => Fate::Served,
        Either::Right((Err(_), _)) => Fate::ShedAfterWaiting,
    }
}

/// While time stands still no waiter times out, so one that is never woken hangs the test.
fn compete_for_slots(time_passes: bool) {
    const SLOTS: u32 = 3;
    let (mut rng, time) = (Rng::with_seed(4), ManualClock::new());
    let config = BackendConfig::new().breaker(None).concurrency(Concurrency::Fixed(SLOTS));
    let backend = Backend::with_clock("db", config.max_hold(DAY), time.clock()).unwrap();
    let calls = Occupancy::default();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).build();
    let runtime = runtime.unwrap();
    let clients = [(); 24].map(|()| {
        let (backend, calls, time) = (backend.clone(), calls.clone(), time.clone());
        let mut rng = rng.fork();
        runtime.spawn(async move {
            let mut fates = HashSet::new();
            for _ in 0..2_000 {
                fates.insert(compete(&backend, &calls, &mut rng).await);
                if time_passes {
                    time.advance(ms(rng.u64(..4)));
                }
                yield_now().await;
            }
            fates
        })
    });
    let fates: HashSet<_> =
        clients.into_iter().flat_map(|client| runtime.block_on(client).unwrap()).collect();

    assert_eq!(calls.peak(), SLOTS);
    assert_eq!((backend.load().in_flight, backend.load().expired), (0, 0));
    assert_eq!(fates.contains(&Fate::ShedAfterWaiting), time_passes);
    assert_eq!(fates.len(), 5 + usize::from(time_passes), "not every path was taken: {fates:?}");
}

#[test]
fn racing_calls_never_exceed_the_slots_and_every_waiter_is_woken() {
    without_deadlock(|| compete_for_slots(false));
}

#[test]
fn waiters_that_time_out_among_racing_calls_leak_no_slot() {
    without_deadlock(|| compete_for_slots(true));
}
