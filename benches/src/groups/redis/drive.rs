//! Keeps a number of checks in flight, and measures their time and their cost to Redis.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use limiter_testkit::RedisServer;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use crate::groups::Load;
use crate::keys::{self, Keys};
use crate::row::{RedisCost, Score};
use crate::timing;

/// Long enough that filling and draining the pipeline is a small part of it.
const TURN: Duration = Duration::from_millis(40);
/// Checks between two looks at the clock.
const STRIDE: usize = 64;
/// Checks that never wait must still let the other tasks and a peer's upkeep run.
const YIELD_EVERY: usize = 1_024;

#[derive(Clone, Copy)]
pub(crate) struct Work {
    /// Tasks, each of which awaits one check after another.
    pub(crate) in_flight: usize,
    pub(crate) keys: u32,
    /// Whether the nth key is asked for 1/n as often as the first, and not all equally often.
    pub(crate) is_zipf: bool,
    pub(in crate::groups) load: Load,
    pub(crate) threads: usize,
}

impl Work {
    pub(crate) fn keys(self) -> Keys<String> {
        let keys = keys::texts(self.keys, 16);
        if self.is_zipf { keys::zipf(&keys) } else { keys }
    }
}

/// A limiter, or another tool, that is connected to Redis.
pub(crate) trait Client: Send + Sync + 'static {
    /// Whether the request may pass or, for another tool, whether its answer was right. Panics if
    /// Redis fails.
    fn admits(&self, key: &str) -> impl Future<Output = bool> + Send;
}

/// One crate in one set-up, on a runtime of its own.
pub(crate) struct Contender {
    name: &'static str,
    turn: Box<dyn FnMut(Duration) -> Tally>,
    turn_length: Duration,
    /// Untimed work before each turn.
    run_up: Duration,
}

impl Contender {
    pub(crate) fn new<C: Client>(
        name: &'static str,
        work: Work,
        connect: impl Future<Output = C>,
    ) -> Self {
        let (runtime, keys) = (runtime(work.threads), work.keys());
        let client = runtime.block_on(async {
            let client = connect.await;
            for key in keys.iter() {
                assert!(client.admits(key).await, "{name} refused a new key");
            }
            client
        });
        let (next, stop) = Default::default();
        let driver = Arc::new(Driver { name, work, client, keys, next, stop });
        Self {
            name,
            turn: Box::new(move |length| runtime.block_on(driver.turn(length))),
            turn_length: TURN,
            run_up: Duration::ZERO,
        }
    }

    pub(super) fn with_turns_of(self, turn_length: Duration, run_up: Duration) -> Self {
        Self { turn_length, run_up, ..self }
    }
}

pub(super) fn runtime(threads: usize) -> Runtime {
    match threads {
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
    .expect("a runtime")
}

struct Tally {
    time: Duration,
    checks: usize,
    /// The checks that had no verdict at their first poll.
    waited: usize,
}

struct Driver<C> {
    name: &'static str,
    work: Work,
    client: C,
    keys: Keys<String>,
    /// The tasks go round the keys together.
    next: AtomicUsize,
    stop: AtomicBool,
}

impl<C: Client> Driver<C> {
    async fn turn(self: &Arc<Self>, length: Duration) -> Tally {
        self.stop.store(false, Relaxed);
        let (first, start) = (self.next.load(Relaxed), Instant::now());
        let tasks: JoinSet<_> =
            (0..self.work.in_flight).map(|_| self.clone().keep_checking(start + length)).collect();
        let waited = tasks.join_all().await.into_iter().sum();
        Tally { time: start.elapsed(), checks: self.next.load(Relaxed) - first, waited }
    }

    /// Returns how many of its checks waited.
    async fn keep_checking(self: Arc<Self>, end: Instant) -> usize {
        let mut waited = 0;
        while !self.stop.load(Relaxed) {
            let number = self.next.fetch_add(1, Relaxed);
            let mut check = pin!(self.client.admits(&self.keys[number % self.keys.len()]));
            let mut polls = 0;
            let counted = poll_fn(|cx| {
                polls += 1;
                check.as_mut().poll(cx)
            });
            assert_eq!(
                counted.await,
                self.work.load.admitted,
                "{} gave a wrong verdict",
                self.name
            );
            waited += usize::from(polls > 1);
            if polls == 1 && number.is_multiple_of(YIELD_EVERY) {
                tokio::task::yield_now().await;
            }
            if number.is_multiple_of(STRIDE) && Instant::now() >= end {
                self.stop.store(true, Relaxed);
            }
        }
        waited
    }
}

struct Turn {
    tally: Tally,
    redis_cpu: Duration,
}

/// Each contender's time per decision: a turn's length divided by its decisions.
pub(crate) fn measure(server: &RedisServer, mut contenders: Vec<Contender>) -> Vec<Score> {
    let turns = timing::alternate(&mut contenders, |contender| {
        if !contender.run_up.is_zero() {
            (contender.turn)(contender.run_up);
        }
        let before = server.cpu_time();
        Turn {
            tally: (contender.turn)(contender.turn_length),
            redis_cpu: server.cpu_time() - before,
        }
    });
    contenders.iter().zip(turns).map(|(contender, turns)| score(contender.name, &turns)).collect()
}

fn score(name: &str, turns: &[Turn]) -> Score {
    let per_check = |time: fn(&Turn) -> Duration| {
        let nanos = |turn| time(turn).as_nanos() as f64 / turn.tally.checks as f64;
        timing::median(turns.iter().map(nanos).collect())
    };
    // A median would hide the few turns in which a refusal is confirmed with Redis.
    let total = |count: fn(&Turn) -> usize| turns.iter().map(count).sum::<usize>() as f64;
    let cost = RedisCost {
        cpu: per_check(|turn| turn.redis_cpu),
        reached: total(|turn| turn.tally.waited) / total(|turn| turn.tally.checks),
    };
    Score { redis: Some(cost), ..Score::new(name, per_check(|turn| turn.tally.time)) }
}
