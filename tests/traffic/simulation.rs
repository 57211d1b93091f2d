//! Open-loop clients, a gate, and a handler that does what each request says.

use std::convert::Infallible;
use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{ConnectInfo, Request};
use axum::http::{Response, StatusCode};
use futures_util::stream;
use limiter_testkit::{Occupancy, p99};
use limiter_tower::{BreakerState, Clock, Config, Gate, GateLayer, Snapshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{Layer, ServiceExt, service_fn};

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// What becomes of a request that reaches the handler.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Work {
    /// It is answered after this many milliseconds.
    Takes(u64),
    Fails,
    /// It fails with this probability.
    Flaky(f64),
    Hangs,
    /// Its body is announced, and never sent.
    NeverUploads,
    /// Its answer is an endless stream, of which the client reads nothing more after the first chunk.
    NeverReads,
}

/// Poisson arrivals from a group of addresses. Times are in seconds.
#[derive(Debug, Clone)]
pub(crate) struct Clients {
    pub(crate) rate: f64,
    pub(crate) addresses: u32,
    /// The number of the group whose addresses these are; `None` for this group's own.
    pub(crate) network: Option<usize>,
    pub(crate) work: Work,
    pub(crate) during: Range<f64>,
    /// Before this, their requests are answered in 20 ms instead.
    pub(crate) work_from: f64,
    /// A client leaves after this long, which cancels its request.
    pub(crate) patience: Duration,
}

pub(crate) fn clients(rate: f64, addresses: u32, work: Work) -> Clients {
    Clients {
        rate,
        addresses,
        network: None,
        work,
        during: 0.0..30.0,
        work_from: 0.0,
        patience: ms(40_000),
    }
}

#[derive(Debug, Clone, Copy)]
struct Visit {
    group: usize,
    second: f64,
    /// `None` unless it got a whole 200.
    latency: Option<Duration>,
}

pub(crate) struct Record {
    visits: Vec<Visit>,
    /// The times at which requests reached the handler.
    pub(crate) starts: Vec<Duration>,
    pub(crate) most_at_once: u32,
    /// When the breaker was first seen open, in seconds.
    pub(crate) opened: Option<f64>,
    pub(crate) snapshot: Snapshot,
}

impl Record {
    fn visits(&self, group: usize, from: f64) -> impl Iterator<Item = &Visit> {
        self.visits.iter().filter(move |visit| visit.group == group && visit.second >= from)
    }

    /// The share of a group's requests, from this second on, that were answered.
    pub(crate) fn answered(&self, group: usize, from: f64) -> f64 {
        self.answers(group, from) as f64 / self.visits(group, from).count() as f64
    }

    pub(crate) fn answers(&self, group: usize, from: f64) -> usize {
        self.visits(group, from).filter(|visit| visit.latency.is_some()).count()
    }

    pub(crate) fn p99(&self, group: usize, from: f64) -> Duration {
        p99(self.visits(group, from).filter_map(|visit| visit.latency))
    }
}

#[derive(Default)]
struct Handler {
    running: Occupancy,
    starts: std::sync::Mutex<Vec<Instant>>,
}

async fn handle(handler: Arc<Handler>, request: Request) -> Result<Response<Body>, Infallible> {
    handler.starts.lock().unwrap().push(Instant::now());
    let (_running, mut response) = (handler.running.enter(), Response::new(Body::empty()));
    match *request.extensions().get::<Work>().unwrap() {
        Work::Takes(millis) => sleep(ms(millis)).await,
        Work::Fails | Work::Flaky(_) => *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR,
        Work::Hangs => pending().await,
        Work::NeverUploads => drop(to_bytes(request.into_body(), usize::MAX).await),
        Work::NeverReads => {
            *response.body_mut() = Body::from_stream(stream::repeat(Ok::<_, Infallible>("more")));
        }
    }
    Ok(response)
}

async fn visit(gate: Gate, handler: Arc<Handler>, address: Ipv4Addr, work: Work) -> bool {
    let mut request = Request::new(match work {
        Work::NeverUploads => Body::from_stream(stream::pending::<Result<Bytes, Infallible>>()),
        _ => Body::empty(),
    });
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from((address, 1))));
    request.extensions_mut().insert(work);
    let service = service_fn(move |request| handle(handler.clone(), request));
    let Ok(response) = GateLayer::new(&gate).layer(service).oneshot(request).await;
    let is_good = response.status() == StatusCode::OK;
    if is_good && matches!(work, Work::NeverReads) {
        let mut body = Body::new(response.into_body()).into_data_stream();
        futures_util::StreamExt::next(&mut body).await;
        pending::<()>().await;
    }
    is_good
}

/// Runs `groups` against a gate with these `rules`.
pub(crate) fn run(rules: &str, groups: &[Clients], seed: u64) -> Record {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(drive(rules, groups, seed))
}

async fn drive(rules: &str, groups: &[Clients], seed: u64) -> Record {
    let builder = Gate::builder().config(Config::from_toml(rules).unwrap()).clock(Clock::tokio());
    let (gate, mut random) = (builder.build().unwrap(), fastrand::Rng::with_seed(seed));
    let mut arrivals = Vec::new();
    for (group, clients) in groups.iter().enumerate() {
        let mut second = clients.during.start;
        while second < clients.during.end {
            arrivals.push((second, group));
            second -= (1.0 - random.f64()).ln() / clients.rate;
        }
    }
    arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));

    let (start, handler) = (Instant::now(), Arc::<Handler>::default());
    let (db, mut opened, mut visits) = (gate.backend("db"), None, JoinSet::new());
    for (second, group) in arrivals {
        let due = start + ms((second * 1e3) as u64);
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let is_open = db.as_ref().is_some_and(|db| db.breaker_state() == BreakerState::Open);
        opened = opened.or(is_open.then_some(second));
        let Clients { addresses, network, work, work_from, patience, .. } = groups[group];
        let address = Ipv4Addr::from_bits(
            ((10 + network.unwrap_or(group) as u32) << 24) + random.u32(..addresses),
        );
        let work = match work {
            _ if second < work_from => Work::Takes(20),
            Work::Flaky(share) if random.f64() >= share => Work::Takes(5),
            work => work,
        };
        let visit = timeout(patience, visit(gate.clone(), handler.clone(), address, work));
        visits.spawn(async move {
            let is_good = visit.await == Ok(true);
            Visit { group, second, latency: is_good.then(|| due.elapsed()) }
        });
    }
    let visits = visits.join_all().await;
    let snapshot = gate.snapshot();
    for backend in &snapshot.backends {
        assert_eq!((backend.load.in_flight, backend.load.queued), (0, 0), "a slot leaked");
    }
    let starts = handler.starts.lock().unwrap().iter().map(|at| *at - start).collect();
    Record { visits, starts, most_at_once: handler.running.peak(), opened, snapshot }
}

/// Rules with one backend, named `db`, on every path. `settings` is the inside of an inline table.
pub(crate) fn backend(settings: &str) -> String {
    format!("backends.db = {{ {settings} }}\nroutes.'*'.backend = 'db'")
}
