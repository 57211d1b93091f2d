//! Callers' shares of slots, of a leaky bucket and of the breaker, and the queue for slots.

use limiter_testkit::eventually_async;
use limiter_tower::BreakerState;

use crate::harness::{PATIENCE, Rig, SECOND, in_turn, one_backend, one_limit};

cases!(memory:
    a_caller_below_its_share_gets_the_next_free_slot,
    share_by_names_the_caller,
    a_slot_is_borrowed_from_a_caller_whose_calls_hang,
    a_queue_keeps_its_order_its_size_and_its_wait,
    a_full_queue_makes_room_for_a_lighter_caller_and_for_high_priority,
    slots_warm_up_after_start_and_after_the_breaker_closes,
    a_caller_that_fails_is_cut_off_until_it_succeeds,
);
cases!(both_stores: a_full_leaky_bucket_makes_room_and_uses_a_turn_that_was_given_up);

async fn a_caller_below_its_share_gets_the_next_free_slot(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_backend("concurrency = 2"));
    let first = server.begin(server.get("/1").user("greedy").hold("first")).await;
    let _second = server.begin(server.get("/2").user("greedy").hold("for ever")).await;
    let modest = server.begin(server.get("/modest").user("modest")).await;
    server.get("/3").user("greedy").await.assert_problem(503, "overloaded");
    let snapshot = gate.snapshot();
    assert_eq!((snapshot.backends[0].load.queued, snapshot.overload.over_share), (1, 1));
    server.handler.release("first");
    assert_eq!((first.response().await.status, modest.response().await.status), (200, 200));
}

async fn share_by_names_the_caller(rig: &Rig) {
    for (share_by, waits) in [("header:x-org", true), ("user", false), ("global", false)] {
        let server = rig.serve(&one_backend(&format!("concurrency = 2, share_by = '{share_by}'")));
        let of = |org: &str| server.get("/").header("x-org", org);
        let _held =
            [server.begin(of("a").hold("it")).await, server.begin(of("a").hold("it")).await];
        // A key that cannot be read is no reason to refuse, and stands for the address.
        let other = server.begin(of("b").header("x-org", "c")).await;
        server.handler.release("it");
        assert_eq!(other.response().await.status, if waits { 200 } else { 503 }, "{share_by}");
    }
}

async fn a_slot_is_borrowed_from_a_caller_whose_calls_hang(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("concurrency = 2"));
    let (modest, hung) =
        (server.get("/").user("modest"), server.get("/").user("x").hold("for ever"));
    assert_eq!(modest.clone().status().await, 200);
    let _held = [server.begin(hung.clone()).await, server.begin(hung.clone()).await];
    let waiter = server.begin(modest.clone()).await;
    rig.time.advance(SECOND / 2);
    assert_eq!(waiter.response().await.status, 200);
    assert_eq!(in_turn([modest.clone(), hung, modest]).await, [200, 503, 200]);
    assert_eq!(db.load().in_flight, 2);
}

async fn a_queue_keeps_its_order_its_size_and_its_wait(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("concurrency = 1, queue = 3, max_wait = '2s'"));
    let _busy = server.begin(server.get("/0").hold("busy")).await;
    let late = server.begin(server.get("/late")).await;
    rig.time.advance(SECOND);
    let waiters = [server.begin(server.get("/1")).await, server.begin(server.get("/2")).await];
    server.get("/3").await.assert_problem(503, "overloaded");
    rig.time.advance(SECOND);
    late.response().await.assert_problem(503, "overloaded");
    assert_eq!(db.load().queued, 2);
    server.handler.release("busy");
    for waiter in waiters {
        assert_eq!(waiter.response().await.status, 200);
    }
    assert_eq!(server.handler.paths(), ["/0", "/1", "/2"]);
}

async fn a_full_queue_makes_room_for_a_lighter_caller_and_for_high_priority(rig: &Rig) {
    let rules = one_backend("concurrency = 1, queue = 3") + "routes.'/high'.priority = 'high'";
    let (server, mut greedy) = (rig.serve(&rules), Vec::new());
    for path in ["/0", "/1", "/2", "/3"] {
        greedy.push(server.begin(server.get(path).user("greedy").hold("it")).await);
    }
    let modest = server.begin(server.get("/modest").user("modest")).await;
    let high = server.begin(server.get("/high").user("greedy")).await;
    for displaced in greedy.drain(2..) {
        displaced.response().await.assert_problem(503, "overloaded");
    }
    server.handler.release("it");
    for served in greedy.into_iter().chain([modest, high]) {
        assert_eq!(served.response().await.status, 200);
    }
    assert_eq!(server.handler.paths(), ["/0", "/high", "/modest", "/1"]);
}

async fn slots_warm_up_after_start_and_after_the_breaker_closes(rig: &Rig) {
    let settings = "concurrency = 20, warm_up = '10s', breaker = { min_calls = 1, probes = 1 }";
    let (server, db) = rig.serve_db(&one_backend(settings));
    for round in ["start-up", "closed"] {
        let mut limits = Vec::new();
        for _ in 0..4 {
            limits.extend(db.load().limit);
            rig.time.advance(5 * SECOND);
        }
        assert_eq!(limits, [2, 10, 20, 20], "{round}");
        assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
        rig.time.advance(5 * SECOND);
        assert_eq!(server.get("/").status().await, 200);
    }
    let held = server.get("/").hold("for ever");
    let _held = [server.begin(held.clone()).await, server.begin(held).await];
    server.get("/").await.assert_problem(503, "overloaded");
}

async fn a_caller_that_fails_is_cut_off_until_it_succeeds(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("breaker.min_calls = 4"));
    let (good, bad) = (server.get("/").user("good"), server.get("/").user("bad"));
    let fails = bad.clone().answer(500);
    let requests = [&fails, &good, &fails, &fails, &bad, &good].map(Clone::clone);
    assert_eq!(in_turn(requests).await, [500, 200, 500, 500, 503, 200]);
    assert_eq!((db.breaker_state(), db.cut_off()), (BreakerState::Closed, 1));
    rig.time.advance(5 * SECOND);
    assert_eq!(fails.times(2).await, [500, 503]);
    rig.time.advance(5 * SECOND);
    let preflight = server.request(axum::http::Method::OPTIONS, "/").user("bad");
    assert_eq!(preflight.header("access-control-request-method", "GET").status().await, 200);
    assert_eq!((bad.times(3).await, db.cut_off()), (vec![200; 3], 0));
}

async fn a_full_leaky_bucket_makes_room_and_uses_a_turn_that_was_given_up(rig: &Rig) {
    let limit = "algorithm = 'leaky_bucket', rate = '1/h', queue = 3, key = 'global'";
    let (server, gate) = rig.serve_gate(&one_limit(limit));
    let (greedy, mut waiters) = (|path| server.get(path).user("greedy"), Vec::new());
    assert_eq!(greedy("/0").status().await, 200);
    let queued = async |count| {
        let is_there = async || gate.snapshot().limits[0].waiting == count;
        eventually_async("they wait", PATIENCE, is_there).await;
    };
    for (count, path) in (1..).zip(["/1", "/2", "/3"]) {
        waiters.push(server.begin(greedy(path)).await);
        queued(count).await;
    }
    let modest = server.begin(server.get("/modest").user("modest")).await;
    waiters.pop().unwrap().response().await.assert_limited_by("only");
    greedy("/4").await.assert_limited_by("only");

    drop(waiters.remove(0));
    queued(2).await;
    let heir = server.begin(greedy("/5")).await;
    queued(3).await;
    for waiter in [modest, waiters.remove(0), heir] {
        rig.time.advance(3_600 * SECOND);
        assert_eq!(waiter.response().await.status, 200);
    }
    assert_eq!(server.handler.paths(), ["/0", "/modest", "/2", "/5"]);
}
