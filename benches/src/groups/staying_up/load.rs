//! Generates load: in a closed loop to find the capacity, and in an open loop for everything else.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::client::{Client, Outcome};

/// A client leaves after this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);

/// This many clients saturate every server here, including those whose handlers wait.
const CLOSED_CLIENTS: usize = 64;
const CLOSED_SETTLE: Duration = Duration::from_millis(300);
const CLOSED_MEASURE: Duration = Duration::from_millis(1500);
/// Every contender gets the same arrivals.
const SEED: u64 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Crowd,
    HighPriority,
    Abuser,
}

/// One Poisson stream of arrivals.
pub(super) struct Source {
    pub(super) class: Class,
    pub(super) per_second: f64,
    /// Each arrival is one of these, at random.
    pub(super) requests: Vec<Rc<[u8]>>,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) class: Class,
    /// When the request was due, from the start of the load.
    pub(super) arrival: Duration,
    /// How long after `arrival` the generator started the request.
    pub(super) delay: Duration,
    /// The time from `arrival` to the outcome.
    pub(super) latency: Duration,
    pub(super) outcome: Outcome,
}

/// The answers a second to clients that each send their next request when the last is answered.
pub(super) async fn closed_loop(client: Rc<Client>, request: Rc<[u8]>) -> f64 {
    let answers = Rc::new(Cell::new(0_u32));
    for _ in 0..CLOSED_CLIENTS {
        let (client, request, answers) = (client.clone(), request.clone(), answers.clone());
        spawn_local(async move {
            while client.send(&request).await == Outcome::Answered {
                answers.set(answers.get() + 1);
            }
        });
    }
    sleep(CLOSED_SETTLE).await;
    answers.set(0);
    let start = Instant::now();
    sleep(CLOSED_MEASURE).await;
    f64::from(answers.get()) / start.elapsed().as_secs_f64()
}

/// Returns a sample for each arrival within `span`.
///
/// The load goes on until all of those have ended, so that the last ones have it no easier.
pub(super) async fn open_loop(
    client: Rc<Client>,
    sources: &[Source],
    span: Duration,
) -> Vec<Sample> {
    let arrivals = schedule(sources, span + PATIENCE);
    let wanted = arrivals.partition_point(|arrival| arrival.time < span);
    let samples = Rc::new(RefCell::new(Vec::with_capacity(wanted)));
    let finished = || samples.borrow().len() == wanted;
    let start = Instant::now();
    for Arrival { time, class, request } in arrivals {
        let due = start + time;
        if due > Instant::now() {
            sleep_until(due).await;
        }
        if finished() {
            break;
        }
        let (client, samples) = (client.clone(), samples.clone());
        spawn_local(async move {
            let delay = due.elapsed();
            let outcome = timeout_at(due + PATIENCE, client.send(&request)).await;
            let latency = due.elapsed();
            let outcome = outcome.ok().filter(|_| latency <= PATIENCE).unwrap_or(Outcome::Lost);
            if time < span {
                samples.borrow_mut().push(Sample { class, arrival: time, delay, latency, outcome });
            }
        });
    }
    // A sample is missing after this wait only if its task panicked.
    let deadline = Instant::now() + 10 * PATIENCE;
    while !finished() {
        assert!(Instant::now() < deadline, "a request ended without an outcome");
        sleep(Duration::from_millis(10)).await;
    }
    samples.take()
}

struct Arrival {
    time: Duration,
    class: Class,
    request: Rc<[u8]>,
}

/// The arrivals of all `sources` within `span`, in order.
fn schedule(sources: &[Source], span: Duration) -> Vec<Arrival> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut arrivals = Vec::new();
    for Source { class, per_second, requests } in sources {
        // A Poisson process with a given count has uniform arrivals. Fixing the count keeps a short
        // run's load at its nominal value.
        for _ in 0..(per_second * span.as_secs_f64()).round() as usize {
            let time = span.mul_f64(random.f64());
            let request = requests[random.usize(..requests.len())].clone();
            arrivals.push(Arrival { time, class: *class, request });
        }
    }
    arrivals.sort_by_key(|arrival| arrival.time);
    arrivals
}
