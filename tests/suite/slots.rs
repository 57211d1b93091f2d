//! A backend's slots: who shares them, when they are taken, and every way that they come back.

use axum::http::Method;
use limiter_testkit::eventually_async;
use limiter_tower::{Backend, BreakerState};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::harness::{
    Ending, Endpoint, PATIENCE, Rig, SECOND, Site, at_once, in_turn, one_backend, one_limit,
};

cases!(memory:
    the_routes_of_a_backend_share_them,
    a_layer_on_one_route_admits_no_more_than_the_cap,
    a_request_that_fails_panics_leaves_or_times_out_frees_its_slot,
    a_complete_body_frees_its_slot_unread,
    a_stream_keeps_its_slot_until_any_ending,
    a_client_that_never_reads_loses_its_slot_at_max_hold,
    a_handler_past_max_hold_runs_on_without_its_slot,
    events_arrive_as_they_are_sent,
    a_websocket_passes_and_is_no_failure,
    content_length_is_kept,
    a_waiter_in_a_leaky_bucket_takes_its_slot_after_the_wait,
);
cases!(both_stores:
    with_no_slot_a_request_is_refused_uncharged,
    a_throttled_request_keeps_no_slot,
);
cases!(redis: an_exempt_probe_passes_a_full_and_broken_backend_without_redis);

const ONE: &str = "concurrency = 1, breaker = false";

async fn until_idle(db: &Backend) {
    eventually_async("every slot is free", PATIENCE, async || db.load().in_flight == 0).await;
}

async fn the_routes_of_a_backend_share_them(rig: &Rig) {
    let (server, db) = rig.serve_db(
        "backends = { db.concurrency = 2, mail.concurrency = 1 }
         routes = { '/a'.backend = 'db', '/b'.backend = 'db', '/mail'.backend = 'mail' }",
    );
    let first = server.begin(server.get("/a").hold("first")).await;
    let _second = server.begin(server.get("/b").hold("for ever")).await;
    let refused = server.get("/a").await;
    refused.assert_problem(503, "overloaded");
    assert!(refused.number("retry-after") >= 1);
    assert_eq!((db.load().in_flight, db.load().limit), (2, Some(2)));
    assert_eq!(in_turn(["/b", "/mail", "/"].map(|path| server.get(path))).await, [503, 200, 200]);
    server.handler.release("first");
    assert_eq!(first.response().await.status, 200);
    assert_eq!(server.get("/b").status().await, 200);
}

async fn a_layer_on_one_route_admits_no_more_than_the_cap(rig: &Rig) {
    let gate = rig.gate(&one_backend("concurrency = 5"));
    let endpoint = Endpoint::new("GET /").layers([(&gate).into()]);
    let server = rig.serve_site(Site::default().endpoint(endpoint));
    let (statuses, ()) = tokio::join!(at_once(vec![server.get("/").hold("all"); 50]), async {
        server.handler.until("all are decided", |seen| seen.departed + seen.running == 50).await;
        server.handler.release("all");
    });
    assert_eq!(statuses, [&[200; 5][..], &[503; 45]].concat());
}

async fn a_request_that_fails_panics_leaves_or_times_out_frees_its_slot(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("{ONE}, timeout = '1s'")));
    for _ in 0..25 {
        assert_eq!(server.get("/").answer(500).status().await, 500);
        assert!(server.get("/").panic().try_send().await.is_err());
        server.handler.until("it is dropped", |seen| seen.departed == seen.arrived).await;
        server.hang_up(server.begin(server.get("/").hold("for ever")).await).await;
        let slow = server.begin(server.get("/").hold("for ever")).await;
        rig.time.advance(SECOND);
        assert_eq!(slow.response().await.status, 504);
    }
    assert_eq!(server.get("/").await.body, "run 101");
    assert_eq!((db.load().in_flight, db.load().expired), (0, 0));
}

async fn a_complete_body_frees_its_slot_unread(rig: &Rig) {
    let server = rig.serve(&one_backend(ONE));
    // More than the sockets' buffers hold.
    let _unread = server.get("/").size(16 << 20).open().await.unwrap();
    assert_eq!(server.get("/").status().await, 200);
}

async fn a_stream_keeps_its_slot_until_any_ending(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(ONE));
    for ending in [Ending::Clean, Ending::Error, Ending::Panic, Ending::Never] {
        let name = format!("{ending:?}");
        let stream = server.get("/").stream(&name).ending(ending).open().await.unwrap();
        rig.time.advance(SECOND);
        server.get("/").await.assert_problem(503, "overloaded");
        server.handler.release(&name);
        match ending {
            Ending::Clean => assert_eq!(stream.finish().await.unwrap().body, "run 1, end"),
            Ending::Error | Ending::Panic => assert!(stream.finish().await.is_err()),
            Ending::Never => drop(stream),
        }
        until_idle(&db).await;
    }
    assert_eq!((server.get("/").status().await, db.load().expired), (200, 0));
}

async fn a_client_that_never_reads_loses_its_slot_at_max_hold(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("{ONE}, max_hold = '30s'")));
    server.handler.release("flood");
    let _unread = server.get("/").stream("flood").ending(Ending::Never).open().await.unwrap();
    rig.time.advance(29 * SECOND);
    assert_eq!(server.get("/").status().await, 503);
    rig.time.advance(SECOND);
    assert_eq!(server.get("/").status().await, 200);
    assert_eq!((db.load().in_flight, db.load().expired), (0, 1));
}

async fn a_handler_past_max_hold_runs_on_without_its_slot(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("{ONE}, max_hold = '30s'")));
    let late = server.begin(server.get("/").hold("late")).await;
    rig.time.advance(30 * SECOND);
    let _next = server.begin(server.get("/").hold("for ever")).await;
    server.handler.release("late");
    assert_eq!(late.response().await.body, "run 1");
    server.get("/").await.assert_problem(503, "overloaded");
    assert_eq!((db.load().in_flight, db.load().expired), (1, 1));
}

/// One slot, and a route that keeps copies, so that every wrapper of a body is in the way.
fn watched() -> String {
    one_backend("concurrency = 1, timeout = '2s', breaker = { min_calls = 1, slow_call = '1s' }")
        + "routes.'GET /kept'.stale = { max_age = '1h', audience = 'public' }"
}

async fn events_arrive_as_they_are_sent(rig: &Rig) {
    let server = rig.serve(&watched());
    for (path, first) in [("/", "run 1"), ("/kept", "run 2")] {
        let request = server.get(path).stream(path).answer_with("content-type: text/event-stream");
        let mut events = request.open().await.unwrap();
        assert_eq!(events.chunk().await, first);
        rig.time.advance(3_600 * SECOND);
        server.handler.release(path);
        let rest = events.finish().await.unwrap();
        assert_eq!(
            (&*rest.body, rest.header("content-type")),
            (", end", Some("text/event-stream"))
        );
    }
}

async fn a_websocket_passes_and_is_no_failure(rig: &Rig) {
    const MASKED_HI: [u8; 8] = [0x81, 0x82, 1, 2, 3, 4, b'h' ^ 1, b'i' ^ 2];
    let (server, db) = rig.serve_db(&watched());
    for path in ["/", "/kept"] {
        let mut socket = server.get(path).websocket().await;
        for pause in [3_600 * SECOND, SECOND] {
            let mut echo = [0; 8];
            socket.write_all(&MASKED_HI).await.unwrap();
            timeout(PATIENCE, socket.read_exact(&mut echo)).await.unwrap().unwrap();
            assert_eq!(echo, MASKED_HI);
            assert_eq!(server.get("/").status().await, 200, "a socket keeps no slot");
            rig.time.advance(pause);
        }
    }
    assert_eq!(db.breaker_state(), BreakerState::Closed);
}

async fn content_length_is_kept(rig: &Rig) {
    let server = rig.serve(&watched());
    for path in ["/", "/kept"] {
        for method in [Method::GET, Method::HEAD] {
            let response = server.request(method, path).size(5_000).await;
            assert_eq!((response.status, response.number("content-length")), (200, 5_000));
            assert_eq!(response.header("transfer-encoding"), None);
        }
    }
}

async fn a_waiter_in_a_leaky_bucket_takes_its_slot_after_the_wait(rig: &Rig) {
    let (server, db) = rig.serve_db(
        &(one_backend(ONE)
            + "limits.paced = { algorithm = 'leaky_bucket', rate = '1/s', queue = 5 }
               routes.'/paced'.limits = ['paced']"),
    );
    assert_eq!(server.get("/paced").status().await, 200);
    let waiter = server.begin(server.get("/paced")).await;
    assert_eq!(db.load().in_flight, 0);
    let _busy = server.begin(server.get("/").hold("for ever")).await;
    rig.time.advance(SECOND);
    waiter.response().await.assert_problem(503, "overloaded");
}

async fn with_no_slot_a_request_is_refused_uncharged(rig: &Rig) {
    let server = rig.serve(&(one_backend(ONE) + &one_limit("rate = '3/day'")));
    let busy = server.get("/").stream("body").open().await.unwrap();
    assert_eq!(server.get("/").times(5).await, [503; 5]);
    server.handler.release("body");
    busy.finish().await.unwrap();
    assert_eq!(server.get("/").await.left_of(), (1, 3));
}

async fn a_throttled_request_keeps_no_slot(rig: &Rig) {
    let server = rig.serve(&(one_backend(ONE) + &one_limit("rate = '1/day', key = 'user'")));
    assert_eq!(server.get("/").user("ann").times(3).await, [200, 429, 429]);
    assert_eq!(server.get("/").user("bob").status().await, 200);
}

async fn an_exempt_probe_passes_a_full_and_broken_backend_without_redis(rig: &Rig) {
    let rules = one_backend("concurrency = 1") + &one_limit("rate = '1/day'");
    let (server, db) = rig.serve_db(&(rules + "routes.'/healthz'.exempt = true"));
    let _busy = server.get("/").stream("for ever").open().await.unwrap();
    db.force_open();
    assert_eq!(server.get("/").status().await, 503);
    assert_eq!(server.get("/healthz").times(3).await, [200; 3], "Redis would refuse it");
}
