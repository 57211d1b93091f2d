//! The clients, and what they saw.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};
use tower::ServiceExt;

use super::POOL;
use super::contenders::{self, Protected, Verdict};

/// A client leaves after this long, which cancels its request.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
const CALIBRATE: Duration = Duration::from_secs(2);
const SETTLE: Duration = Duration::from_secs(10);
const MEASURE: Duration = Duration::from_secs(10);
/// The share of the capacity that high-priority requests need, at any load.
const HIGH_NEED: f64 = 0.45;
/// Every contender meets the same arrivals.
const SEED: u64 = 1;

/// The backend when it is fully used and nothing queues.
#[derive(Clone, Copy)]
pub(super) struct Baseline {
    /// Answers a second.
    pub(super) capacity: f64,
    pub(super) latency: Duration,
}

/// Measured and not computed, because a timer always runs a little over.
pub(super) async fn baseline() -> Baseline {
    let (service, start) = (contenders::unprotected(), Instant::now());
    let client = |_| {
        let service = service.clone();
        async move {
            let mut answers = 0;
            while start.elapsed() < CALIBRATE {
                let Ok(_) = service.clone().oneshot(contenders::request(false)).await;
                answers += 1;
            }
            start.elapsed() / answers
        }
    };
    let means = (0..POOL).map(client).collect::<JoinSet<_>>().join_all().await;
    let latency = means.into_iter().sum::<Duration>() / POOL as u32;
    Baseline { capacity: POOL as f64 / latency.as_secs_f64(), latency }
}

/// Sends Poisson arrivals at `load` times the capacity. None waits for an earlier one's answer.
pub(super) async fn flood(service: Protected, baseline: Baseline, load: u32) -> Tally {
    let rate = baseline.capacity * f64::from(load);
    let mut random = fastrand::Rng::with_seed(SEED);
    let (mut clients, mut tally) = (JoinSet::new(), Tally::default());
    let start = Instant::now();
    let mut due = start;
    while due < start + SETTLE + MEASURE {
        due += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let high = random.f64() < HIGH_NEED / f64::from(load);
        let counts = due >= start + SETTLE;
        let visit = visit(service.clone(), high);
        clients.spawn(async move { Some(visit.await).filter(|_| counts) });
        while let Some(ended) = clients.try_join_next() {
            tally.visits.extend(ended.expect("a client ends"));
        }
    }
    tally.visits.extend(clients.join_all().await.into_iter().flatten());
    tally
}

struct Visit {
    high: bool,
    /// None if it was shed. At least `PATIENCE` if the client left.
    latency: Option<Duration>,
}

impl Visit {
    fn in_time(&self) -> bool {
        self.latency.is_some_and(|latency| latency < PATIENCE)
    }
}

async fn visit(service: Protected, high: bool) -> Visit {
    let sent = Instant::now();
    let verdict = timeout_at(sent + PATIENCE, service.oneshot(contenders::request(high))).await;
    Visit { high, latency: (verdict != Ok(Ok(Verdict::Shed))).then(|| sent.elapsed()) }
}

/// The requests that arrived after the time to settle.
#[derive(Default)]
pub(super) struct Tally {
    visits: Vec<Visit>,
}

impl Tally {
    pub(super) fn answered_per_second(&self) -> f64 {
        self.visits.iter().filter(|visit| visit.in_time()).count() as f64 / MEASURE.as_secs_f64()
    }

    /// Of the requests that were not shed.
    pub(super) fn p99(&self) -> Duration {
        let mut latencies: Vec<_> = self.visits.iter().filter_map(|visit| visit.latency).collect();
        latencies.sort_unstable();
        *latencies.get(latencies.len() * 99 / 100).expect("a contender admits something")
    }

    /// The share of high-priority requests that were answered in time.
    pub(super) fn high_answered(&self) -> f64 {
        let high = || self.visits.iter().filter(|visit| visit.high);
        high().filter(|visit| visit.in_time()).count() as f64 / high().count() as f64
    }
}
