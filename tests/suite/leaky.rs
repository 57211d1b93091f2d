//! The leaky bucket delays requests and releases them evenly.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use axum::{Router, body::Body, http::Request};
use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_tower::{Clock, Config, Gate, GateLayer, ManualClock, Peer};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceExt;

use crate::harness::{Rig, SECOND, one_limit};

cases!(memory:
    waiters_leave_one_per_interval_in_order,
    max_wait_bounds_the_queue,
    a_waiter_that_leaves_frees_its_place,
    a_waiter_meets_the_breaker_as_it_is_after_the_wait,
    the_wait_does_not_count_against_the_timeout,
    hooks_run_once_for_a_request_that_finds_the_bucket_busy,
);
cases!(redis: requests_that_redis_refuses_take_no_place_in_a_queue);
cases!(both_stores: requests_are_paced_in_real_time, a_full_queue_refuses);

fn leaky(settings: &str) -> String {
    one_limit(&format!("algorithm = 'leaky_bucket', {settings}"))
}

async fn waiters_leave_one_per_interval_in_order(rig: &Rig) {
    let server = rig.serve(&(leaky("rate = '1/s', queue = 3") + "routes.'/free'.exempt = true"));
    // Idling earns no credit.
    rig.time.advance(3_600 * SECOND);
    assert_eq!(server.get("/0").status().await, 200);
    let mut waiters = Vec::new();
    for path in ["/1", "/2", "/3"] {
        waiters.push(server.begin(server.get(path)).await);
    }
    let refused = server.get("/4").await;
    assert_eq!((refused.status, refused.number("retry-after")), (429, 1));

    for waiter in waiters {
        rig.time.advance(SECOND - SECOND / 1_000);
        // A waiter that left early would be likely to get in before this one.
        assert_eq!(server.get("/free").status().await, 200);
        rig.time.advance(SECOND / 1_000);
        assert_eq!(waiter.response().await.status, 200);
    }
    assert_eq!(server.handler.paths(), ["/0", "/free", "/1", "/free", "/2", "/free", "/3"]);
}

async fn hooks_run_once_for_a_request_that_finds_the_bucket_busy(rig: &Rig) {
    let rules = "limits.paced = { algorithm = 'leaky_bucket', rate = '1/s', queue = 1 }
                 limits.other = { rate = '9/day', key = 'custom:tenant' }
                 routes = { '*'.limits = ['other'], '/'.limits = ['paced'] }";
    let calls = Arc::new([0, 0].map(AtomicU32::new));
    let (keys, costs) = (calls.clone(), calls.clone());
    let builder = rig.builder(rules).key_fn("tenant", move |_| {
        keys[0].fetch_add(1, Relaxed);
        None
    });
    let server = rig.serve_built(builder.cost_fn("paced", move |_| {
        costs[1].fetch_add(1, Relaxed);
        None
    }));
    assert_eq!(server.get("/").status().await, 200);
    let waiter = server.begin(server.get("/")).await;
    assert_eq!(server.get("/").status().await, 429);
    rig.time.advance(SECOND);
    assert_eq!(waiter.response().await.status, 200);
    assert_eq!(calls.each_ref().map(|count| count.load(Relaxed)), [3, 3]);
}

#[test]
fn an_unreadable_address_counts_once_for_a_request_that_finds_the_bucket_busy() {
    let rules = leaky("rate = '1/s', queue = 1") + "client.trusted_proxies = '127.0.0.1'";
    let builder = Gate::builder().config(Config::from_toml(&rules).unwrap());
    let gate = builder.clock(ManualClock::new().clock()).build().unwrap();
    let app = Router::new().fallback(async || ()).layer(GateLayer::new(&gate));
    let is_served_at_once = || {
        let request = Request::get("/").header("x-forwarded-for", "unknown");
        let request = request.extension(Peer::Ip([127, 0, 0, 1].into())).body(Body::empty());
        app.clone().oneshot(request.unwrap()).now_or_never().is_some()
    };
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        assert_eq!([is_served_at_once(), is_served_at_once()], [true, false]);
    });
    let page = recorder.handle().render();
    assert!(page.contains("limiter_unreadable_addresses_total 2\n"), "{page}");
}

async fn requests_are_paced_in_real_time(rig: &Rig) {
    let builder = rig.builder(&leaky("rate = '20/s', queue = 10")).clock(Clock::system());
    let server = rig.serve_built(builder);
    let start = Instant::now();
    let mut times = join_all((0..8).map(async |_| {
        assert_eq!(server.get("/").status().await, 200);
        start.elapsed()
    }))
    .await;
    times.sort();
    // Load can only make a request later. The millisecond allows for three different clocks.
    for (turn, time) in (0..).zip(&times) {
        assert!(*time + SECOND / 1_000 >= turn * SECOND / 20, "{times:?}");
    }
}

async fn a_full_queue_refuses(rig: &Rig) {
    let server = rig.serve(&leaky("rate = '1/h', queue = 2"));
    assert_eq!(server.get("/").status().await, 200);
    // Whichever of the three comes last is answered; the clock keeps the other two waiting.
    let requests = (0..3).map(|_| server.get("/").into_future());
    let (refused, ..) = futures_util::future::select_all(requests).await;
    refused.assert_limited_by("only");
    assert_eq!(server.handler.runs(), 1);
}

async fn max_wait_bounds_the_queue(rig: &Rig) {
    let server = rig.serve(&leaky("rate = '1/s', max_wait = '1.5s'"));
    assert_eq!(server.get("/").status().await, 200);
    let waiter = server.begin(server.get("/")).await;
    assert_eq!(server.get("/").status().await, 429);
    rig.time.advance(SECOND);
    assert_eq!(waiter.response().await.status, 200);
}

async fn a_waiter_that_leaves_frees_its_place(rig: &Rig) {
    let server = rig.serve(&leaky("rate = '1/s', queue = 1"));
    assert_eq!(server.get("/first").status().await, 200);
    server.hang_up(server.begin(server.get("/gone")).await).await;
    let newcomer = server.begin(server.get("/new")).await;
    rig.time.advance(SECOND);
    assert_eq!(newcomer.response().await.status, 200);
    assert_eq!(server.handler.paths(), ["/first", "/new"]);
}

async fn a_waiter_meets_the_breaker_as_it_is_after_the_wait(rig: &Rig) {
    let backend = "backends.db.breaker.min_calls = 1\nroutes.'/db'.backend = 'db'";
    let server = rig.serve(&(leaky("rate = '1/s', queue = 1") + backend));
    let failing = server.begin(server.get("/db").hold("failing").answer(500)).await;
    let waiter = server.begin(server.get("/db")).await;
    server.handler.release("failing");
    assert_eq!(failing.response().await.status, 500);
    rig.time.advance(SECOND);
    waiter.response().await.assert_problem(503, "breaker_open");
    assert_eq!(server.handler.runs(), 1);
}

async fn the_wait_does_not_count_against_the_timeout(rig: &Rig) {
    let backend = "backends.db.timeout = '2s'\nroutes.'/db'.backend = 'db'";
    let server = rig.serve(&(leaky("rate = '1/min', queue = 1") + backend));
    assert_eq!(server.get("/db").status().await, 200);
    let waiter = server.begin(server.get("/db").hold("waiter")).await;
    rig.time.advance(60 * SECOND);
    server.handler.until("the waiter runs", |seen| seen.running == 1).await;
    rig.time.advance(SECOND);
    server.handler.release("waiter");
    assert_eq!(waiter.response().await.status, 200);
}

async fn requests_that_redis_refuses_take_no_place_in_a_queue(rig: &Rig) {
    let server = rig.serve(
        "limits.user = { rate = '1/day', key = 'user' }
         limits.pace = { algorithm = 'leaky_bucket', rate = '1/s', queue = 5, key = 'global', store = 'memory' }
         routes.'*'.limits = ['user', 'pace']",
    );
    assert_eq!(server.get("/").user("ann").status().await, 200);
    let flood = crate::harness::at_once((0..20).map(|_| server.get("/").user("ann"))).await;
    assert_eq!(flood, [429; 20]);
    // The gate's clock stands still from here, so any wait would last for ever.
    rig.time.advance(std::time::Duration::from_secs(1));
    assert_eq!(server.get("/").user("bob").status().await, 200);
}
