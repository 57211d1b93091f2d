//! What a vendor on loopback sees of its callers' retries, and what those get.

mod clients;

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::get;
use limiter_testkit::RedisServer;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::sleep_until;

use self::clients::{Client, Kind};
use crate::row::{Row, Score, Target, Unit};
use crate::timing;

const DEFAULTS: &str = "backends.vendor.retry = true";
const NO_BREAKER: &str = "backends.vendor = { retry = true, breaker = false }";
const SECOND: Duration = Duration::from_secs(1);
const REPLICAS: usize = 8;
const QUOTA: usize = 20;

pub(super) fn rows() -> Vec<Row> {
    use Target::AtMost;
    use Unit::{Nanoseconds, Requests};
    vec![
        row("2% of calls fail: failed requests of 10,000", Requests, AtMost(10.0), flaky),
        row("every call fails: calls for 1,000 requests", Requests, AtMost(1_150.0), |kind| {
            chain(kind, 1)
        }),
        row(
            "every call fails, through three services: calls for 1,000 requests",
            Requests,
            AtMost(1_500.0),
            |kind| chain(kind, 3),
        ),
        row(
            "8 replicas share 20 a second: 429s in 10,000 calls",
            Requests,
            AtMost(10.0),
            async |kind| shared_quota(kind).await.refused * 10_000.0,
        ),
        row("the same: calls left unused of 1,000", Requests, AtMost(50.0), async |kind| {
            shared_quota(kind).await.unused * 1_000.0
        }),
        row(
            "Retry-After 4 to one of 8 replicas: the last call",
            Nanoseconds,
            AtMost(250e6),
            async |kind| {
                let calls = after_retry_after(kind).await.into_iter();
                calls.filter(|at| *at < 4 * SECOND).max().unwrap_or_default().as_nanos() as f64
            },
        ),
        row("the same: calls in the first 100 ms after it", Requests, Target::None, async |kind| {
            let calls = after_retry_after(kind).await.into_iter();
            calls.filter(|at| (4_000..4_100).contains(&at.as_millis())).count() as f64
        }),
        Row::new("outgoing: a whole good request", Nanoseconds, Target::None, good_request),
    ]
}

fn row(
    name: &str,
    unit: Unit,
    target: Target,
    measure: impl AsyncFn(Kind) -> f64 + 'static,
) -> Row {
    Row::new(format!("outgoing: {name}"), unit, target, move || {
        Kind::ALL.map(|kind| Score::new(kind.name(), runtime().block_on(measure(kind)))).into()
    })
}

/// Dropping it ends the servers.
fn runtime() -> tokio::runtime::Runtime {
    Builder::new_current_thread().enable_all().build().expect("a runtime")
}

/// Serves `answer`, and returns the URL.
async fn serve<F: Future<Output: IntoResponse> + Send + 'static>(
    answer: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}/", listener.local_addr().expect("a bound socket"));
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(answer))).into_future());
    url
}

fn status(is_good: bool) -> StatusCode {
    if is_good { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR }
}

/// Sends `count` requests at random times, `rate` a second, each from a random one of `fleet`. Returns how many
/// succeed.
async fn send(fleet: &[Client], url: &str, rate: f64, count: usize) -> usize {
    let (mut rng, mut at, mut requests) =
        (fastrand::Rng::with_seed(1), Instant::now(), JoinSet::new());
    for _ in 0..count {
        at += SECOND.mul_f64(-(1.0 - rng.f64()).ln() / rate);
        sleep_until(at.into()).await;
        requests.spawn(fleet[rng.usize(..fleet.len())](url));
    }
    requests.join_all().await.into_iter().filter(|is_good| *is_good).count()
}

async fn flaky(kind: Kind) -> f64 {
    let url = serve(|| async { status(fastrand::f64() >= 0.02) }).await;
    (10_000 - send(&[kind.client(DEFAULTS)], &url, 2_000.0, 10_000).await) as f64
}

/// The calls that reach a failing vendor through this many `services`, each of which retries.
async fn chain(kind: Kind, services: usize) -> f64 {
    let calls = Arc::new(AtomicUsize::new(0));
    let seen = calls.clone();
    let mut url = serve(move || {
        seen.fetch_add(1, Relaxed);
        async { status(false) }
    })
    .await;
    for _ in 1..services {
        let client = kind.client(NO_BREAKER);
        url = serve(move || futures_util::FutureExt::map(client(&url), status)).await;
    }
    assert_eq!(send(&[kind.client(NO_BREAKER)], &url, 100.0, 1_000).await, 0);
    calls.load(Relaxed) as f64
}

fn fleet(kind: Kind, redis: &RedisServer, rules: &str) -> [Client; REPLICAS] {
    let rules = format!("store = {{ url = '{}', prefix = 'bench' }}\n{rules}", redis.url());
    [(); REPLICAS].map(|()| kind.client(&rules))
}

/// Shares from 0 to 1.
struct QuotaUse {
    /// Of the calls.
    refused: f64,
    /// Of the quota.
    unused: f64,
}

/// Twice the demand that a vendor allows. It takes at most 20 calls in any second, and refuses the rest.
async fn shared_quota(kind: Kind) -> QuotaUse {
    let (redis, verdicts) = (RedisServer::start(), Arc::new(Mutex::new(Vec::new())));
    let (log, window) = (verdicts.clone(), Arc::new(Mutex::new(VecDeque::new())));
    let url = serve(move || {
        let (mut window, now) = (window.lock().expect("no panic"), Instant::now());
        window.retain(|at| now - *at < SECOND);
        let is_taken = window.len() < QUOTA;
        window.extend(is_taken.then_some(now));
        log.lock().expect("no panic").push((now, is_taken));
        async move {
            is_taken.then_some(()).ok_or((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]))
        }
    })
    .await;
    let rules = "limits.rate = { algorithm = 'leaky_bucket', rate = '19.5/s', max_wait = '2s' }
                 backends.vendor.limits = ['rate']";
    send(&fleet(kind, &redis, rules), &url, 2.0 * QUOTA as f64, 2 * QUOTA * 60).await;
    let verdicts = verdicts.lock().expect("no panic");
    let taken = verdicts.iter().filter(|(_, is_taken)| *is_taken).count() as f64;
    let seconds = (verdicts[verdicts.len() - 1].0 - verdicts[0].0).as_secs_f64();
    QuotaUse {
        refused: 1.0 - taken / verdicts.len() as f64,
        unused: (1.0 - taken / (seconds * QUOTA as f64)).max(0.0),
    }
}

/// The times of a fleet's calls, 200 a second, since the one answer with `Retry-After: 4`.
async fn after_retry_after(kind: Kind) -> Vec<Duration> {
    const TOLD: usize = 200;
    let (redis, times) = (RedisServer::start(), Arc::new(Mutex::new(Vec::new())));
    let log = times.clone();
    let url = serve(move || {
        let mut times = log.lock().expect("no panic");
        let is_good = times.len() != TOLD;
        times.push(Instant::now());
        async move {
            is_good.then_some(()).ok_or((StatusCode::TOO_MANY_REQUESTS, [("retry-after", "4")]))
        }
    })
    .await;
    send(&fleet(kind, &redis, DEFAULTS), &url, 200.0, 1_500).await;
    let times = times.lock().expect("no panic");
    assert!(times.len() > TOLD + 200, "the calls did not resume");
    times[TOLD..].iter().map(|at| *at - times[TOLD]).collect()
}

/// One request after another, with the vendor on the same thread.
fn good_request() -> Vec<Score> {
    let runtime = runtime();
    let url = runtime.block_on(serve(|| async {}));
    let turns = timing::alternate(&mut Kind::ALL.map(|kind| kind.client(DEFAULTS)), |client| {
        let began = Instant::now();
        runtime.block_on(async {
            for _ in 0..timing::BATCH {
                assert!(client(&url).await);
            }
        });
        began.elapsed().as_nanos() as f64 / timing::BATCH as f64
    });
    Kind::ALL
        .iter()
        .zip(turns)
        .map(|(kind, turns)| Score::new(kind.name(), timing::median(turns)))
        .collect()
}
