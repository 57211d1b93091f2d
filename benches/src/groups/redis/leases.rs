//! Busy keys, which we decide from leases and trypema from a count that it syncs with Redis.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::Request;
use axum::http::Response;
use futures_util::future::join_all;
use limiter_core::{Gate, RedisLimiter};
use limiter_testkit::{Fault, FaultProxy, RedisServer};
use limiter_tower::GateLayer;
use redis::aio::ConnectionManager;
use tower::{Layer, Service, ServiceExt};
use trypema::hybrid::HybridRateLimiterProvider;
use trypema::redis::{RedisKey, RedisKeyRef};
use trypema::{RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize};

use super::clients;
use super::drive::{self, Client, Contender, Work};
use crate::groups::tower::{CLIENT, handler};
use crate::groups::{Load, policy};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing;

const TRYPEMA: &str = "trypema, hybrid";
/// No timed check comes near this many an hour.
const AMPLE: u64 = 1_000_000_000_000;
const TIGHT: u64 = 20_000;
/// Each turn spans several renewals.
const TURN: Duration = Duration::from_millis(500);
/// Leases lapse while the other contender has its turn, and are taken again in this time.
const RUN_UP: Duration = Duration::from_millis(700);
const GREED: Duration = Duration::from_secs(2);

pub(super) fn rows() -> Vec<Row> {
    let timed = |name, target, work: Work, run_up| {
        Row::new(format!("leases: {name}"), Unit::Nanoseconds, target, move || {
            let server = RedisServer::start();
            let ours = Contender::new(OURS, work, ours(&server, AMPLE));
            let peer = runs_trypema(&server)
                .then(|| Contender::new(TRYPEMA, work, trypema(&server, AMPLE)));
            drive::measure(
                &server,
                [ours].into_iter().chain(peer).map(|own| own.with_turns_of(TURN, run_up)).collect(),
            )
        })
    };
    let busy = Work { in_flight: 64, keys: 1, is_zipf: false, load: Load::ADMIT, threads: 1 };
    let zipf = Work { keys: 3_000, is_zipf: true, ..busy };
    let greed = "leases: passed by four greedy replicas, of 20,000 an hour";
    vec![
        timed("one busy key, 64 tasks", Target::Ratio(2.0), busy, RUN_UP),
        timed("3,000 keys, Zipf", Target::Ratio(2.0), zipf, RUN_UP),
        timed("3,000 keys, Zipf, the first half second", Target::None, zipf, Duration::ZERO),
        timed("one busy key, 2 threads", Target::None, Work { threads: 2, ..busy }, RUN_UP),
        timed("200 keys, evenly", Target::None, Work { keys: 200, ..busy }, RUN_UP),
        Row::new(
            "leases: time added by a layer, Redis 1 ms away",
            Unit::Nanoseconds,
            Target::AtMost(1_000.0),
            added_by_a_layer,
        ),
        Row::new(greed, Unit::Requests, Target::AtMost(TIGHT as f64 + 12.0), || {
            let server = RedisServer::start();
            let ours = Score::new(OURS, passed(async || ours(&server, TIGHT).await));
            let peer = runs_trypema(&server)
                .then(|| Score::new(TRYPEMA, passed(async || trypema(&server, TIGHT).await)));
            [ours].into_iter().chain(peer).collect()
        }),
    ]
}

/// The median of what one busy client's requests take with the layer, less that without it.
fn added_by_a_layer() -> Vec<Score> {
    let server = RedisServer::start();
    let proxy = FaultProxy::start(server.addr());
    proxy.set(Fault::Delay(Duration::from_millis(1)));
    let added = |lease| {
        let file = format!(
            r#"
            store = {{ url = "{url}", prefix = "bench", on_outage = "refuse" }}
            limits.api = {{ rate = "1000000/s", burst = {AMPLE}, key = "header:{CLIENT}", lease = {lease} }}
            routes."*".limits = ["api"]
            "#,
            url = proxy.url(),
        );
        let layer = GateLayer::new(&Gate::from_toml(&file).expect("a valid file"));
        median_time(layer.layer(handler())) - median_time(handler())
    };
    vec![Score::new(OURS, added(true)), Score::new("ours without leases", added(false))]
}

fn median_time<B>(
    mut service: impl Service<Request, Response = Response<B>, Error = Infallible>,
) -> f64 {
    drive::runtime(1).block_on(async {
        let (mut times, end) = (Vec::new(), Instant::now() + TURN + RUN_UP);
        while Instant::now() < end {
            let request = Request::get("/products").header(CLIENT, "ann").body(Body::empty());
            let (request, began) = (request.expect("a valid request"), Instant::now());
            let Ok(response) = (&mut service).oneshot(request).await;
            times.push(began.elapsed().as_nanos() as f64);
            assert!(response.status().is_success(), "a request was refused");
        }
        timing::median(times)
    })
}

/// What four replicas pass together when each asks for one key without a pause.
fn passed<C: Client>(connect: impl AsyncFn() -> C) -> f64 {
    drive::runtime(2).block_on(async {
        let replicas = join_all([(); 4].map(|()| connect())).await;
        let end = Instant::now() + GREED;
        let greed = |client: C| async move {
            let mut passed = 0.0;
            while Instant::now() < end {
                passed += f64::from(client.admits("ann").await);
                tokio::task::yield_now().await;
            }
            passed
        };
        join_all(replicas.into_iter().map(greed)).await.into_iter().sum()
    })
}

async fn ours(server: &RedisServer, per_hour: u64) -> RedisLimiter {
    // Redis counts at most a million tokens a second, so a large count is mostly burst.
    let quota = policy::quota(&format!("{}/h", per_hour.min(3_600_000_000))).with_burst(per_hour);
    RedisLimiter::new(&clients::store(server), "api", quota.expect("a valid burst"))
        .expect("a valid name")
}

/// trypema uses commands that came with Redis 7.2.
fn runs_trypema(server: &RedisServer) -> bool {
    let info: redis::InfoDict = server.query("INFO server");
    let version: String = info.get("redis_version").expect("a version");
    let runs = version.split('.').map_while(|part| part.parse::<u32>().ok()).ge([7, 2]);
    if !runs {
        eprintln!(
            "trypema is left out: it needs Redis 7.2. Set LIMITER_TEST_SERVER to a newer server."
        );
    }
    runs
}

struct Hybrid {
    provider: Arc<HybridRateLimiterProvider>,
    rate: RateLimit,
}

async fn trypema(server: &RedisServer, per_hour: u64) -> Hybrid {
    let connection = ConnectionManager::new(clients::client(server)).await.expect("Redis answers");
    let provider = HybridRateLimiterProvider::builder(connection)
        .window_size(WindowSize::hours_or_panic(1))
        .build();
    Hybrid {
        provider: provider.expect("valid settings"),
        rate: RateLimit::per_hour(per_hour as f64).expect("a valid rate"),
    }
}

impl Client for Hybrid {
    async fn admits(&self, key: &str) -> bool {
        let limiter = self.provider.absolute();
        let local = limiter.try_inc(RedisKeyRef::try_from(key).expect("a valid key"), 1);
        let decision = match local.expect("a valid count") {
            Some(decision) => decision,
            None => {
                let key = RedisKey::try_from(key).expect("a valid key");
                limiter.inc(&key, &self.rate, 1).await.expect("Redis answers")
            }
        };
        matches!(decision, RateLimitDecision::Allowed)
    }
}
