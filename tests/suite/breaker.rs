//! A backend's breaker and timeout, as requests meet them.

use axum::http::Method;
use limiter_testkit::eventually_async;
use limiter_tower::BreakerState;

use crate::harness::{
    Ending, Layer, PATIENCE, Rig, SECOND, Server, Site, at_once, in_turn, one_backend, one_limit,
};

cases!(memory:
    it_opens_at_the_ratio_for_every_route_of_its_backend,
    a_4xx_is_no_failure,
    a_panic_is_a_failure,
    only_the_probes_run_and_all_must_succeed,
    a_failed_probe_opens_it_again,
    a_probe_whose_client_leaves_is_replaced,
    a_hung_probe_fails_at_slow_call,
    a_client_that_leaves_early_counts_for_nothing,
    a_result_from_before_the_last_change_is_ignored,
    a_timeout_cancels_the_handler_and_is_a_failure,
    a_stream_is_judged_at_its_head,
    a_stream_that_the_server_breaks_is_a_failure,
    preflights_are_not_judged,
    consecutive_failures_open_it_whatever_the_ratio,
    a_slow_upload_is_not_the_backends_failure,
    a_stalled_upload_does_not_keep_the_probe,
    a_broken_upload_is_not_the_backends_failure,
    a_slow_handler_fails_also_after_an_upload,
    the_refusals_of_an_inner_gate_count_for_nothing,
    it_can_be_turned_off,
    it_can_be_forced_either_way,
    it_waits_longer_when_it_keeps_reopening,
    a_shed_request_takes_no_probe_and_counts_for_nothing,
);
cases!(both_stores: an_open_breaker_refuses_uncharged, a_throttled_request_takes_no_probe);
cases!(redis: one_sick_replica_does_not_cut_off_the_rest);

/// Opens at the first failure, for five seconds, and closes after one probe.
const TOUCHY: &str =
    "breaker = { min_calls = 1, failure_ratio = 0.01, probes = 1, slow_call = '3s' }";

async fn make_half_open(rig: &Rig, server: &Server) {
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    rig.time.advance(5 * SECOND);
}

async fn it_opens_at_the_ratio_for_every_route_of_its_backend(rig: &Rig) {
    let server = rig.serve(
        "backends = { db.breaker = { min_calls = 4, open_for = '7s' }, mail = {} }
         routes = { '/a'.backend = 'db', '/b'.backend = 'db', '/mail'.backend = 'mail' }",
    );
    let statuses = [500, 200, 200, 502];
    assert_eq!(in_turn(statuses.map(|status| server.get("/a").answer(status))).await, statuses);
    let refused = server.get("/b").await;
    refused.assert_problem(503, "breaker_open");
    assert_eq!((refused.number("retry-after"), server.handler.runs()), (7, 4));
    assert_eq!(in_turn([server.get("/mail"), server.get("/")]).await, [200, 200]);
    rig.time.advance(7 * SECOND);
    assert_eq!(server.get("/b").status().await, 200);
}

async fn a_4xx_is_no_failure(rig: &Rig) {
    let server = rig.serve(&one_backend(TOUCHY));
    let statuses = [400, 404, 429, 200];
    assert_eq!(in_turn(statuses.map(|status| server.get("/").answer(status))).await, statuses);
}

async fn a_panic_is_a_failure(rig: &Rig) {
    let server = rig.serve(&one_backend(TOUCHY));
    assert!(server.get("/").panic().try_send().await.is_err());
    server.handler.until("the request is dropped", |seen| seen.departed == 1).await;
    server.get("/").await.assert_problem(503, "breaker_open");
}

async fn only_the_probes_run_and_all_must_succeed(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("breaker = { min_calls = 1, probes = 2 }"));
    make_half_open(rig, &server).await;
    let first = server.begin(server.get("/").hold("first")).await;
    let second = server.begin(server.get("/").hold("second")).await;
    assert_eq!(at_once(vec![server.get("/"); 20]).await, [503; 20]);

    server.handler.release("first");
    assert_eq!((first.response().await.status, db.breaker_state()), (200, BreakerState::HalfOpen));
    server.handler.release("second");
    assert_eq!((second.response().await.status, db.breaker_state()), (200, BreakerState::Closed));
    assert_eq!(at_once(vec![server.get("/"); 20]).await, [200; 20]);
}

async fn a_failed_probe_opens_it_again(rig: &Rig) {
    let server = rig.serve(&one_backend("breaker = { min_calls = 1, probes = 2 }"));
    make_half_open(rig, &server).await;
    assert_eq!(in_turn([server.get("/"), server.get("/").answer(500)]).await, [200, 500]);
    assert_eq!(server.get("/").await.number("retry-after"), 5);
}

async fn a_probe_whose_client_leaves_is_replaced(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(TOUCHY));
    make_half_open(rig, &server).await;
    server.hang_up(server.begin(server.get("/").hold("for ever")).await).await;
    assert_eq!(db.breaker_state(), BreakerState::HalfOpen);
    assert_eq!((server.get("/").status().await, db.breaker_state()), (200, BreakerState::Closed));
}

async fn a_hung_probe_fails_at_slow_call(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(TOUCHY));
    make_half_open(rig, &server).await;
    let hung = server.begin(server.get("/").hold("hung")).await;
    rig.time.advance(3 * SECOND);
    eventually_async("it opens", PATIENCE, async || db.breaker_state() == BreakerState::Open).await;
    rig.time.advance(5 * SECOND);
    assert_eq!(server.get("/").status().await, 200);
    server.handler.release("hung");
    assert_eq!(hung.response().await.status, 200, "a slow call runs on");
}

async fn a_client_that_leaves_early_counts_for_nothing(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(TOUCHY));
    for (stay, state) in [(2, BreakerState::Closed), (3, BreakerState::Open)] {
        let request = server.begin(server.get("/").hold("for ever")).await;
        rig.time.advance(stay * SECOND);
        server.hang_up(request).await;
        assert_eq!(db.breaker_state(), state, "after {stay} s");
    }
}

async fn a_result_from_before_the_last_change_is_ignored(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("breaker = { min_calls = 1, probes = 1 }"));
    let success = server.begin(server.get("/").hold("success")).await;
    let failure = server.begin(server.get("/").hold("failure").answer(500)).await;
    make_half_open(rig, &server).await;
    server.handler.release("success");
    assert_eq!(
        (success.response().await.status, db.breaker_state()),
        (200, BreakerState::HalfOpen)
    );

    assert_eq!(server.get("/").status().await, 200);
    server.handler.release("failure");
    assert_eq!((failure.response().await.status, db.breaker_state()), (500, BreakerState::Closed));
}

async fn a_timeout_cancels_the_handler_and_is_a_failure(rig: &Rig) {
    let rules = one_backend(&format!("timeout = '2s', {TOUCHY}")) + &one_limit("rate = '5/day'");
    let (server, db) = rig.serve_db(&rules);
    let request = server.begin(server.get("/").hold("for ever")).await;
    rig.time.advance(2 * SECOND);
    let response = request.response().await;
    response.assert_problem(504, "timeout");
    assert_eq!((response.header("retry-after"), response.left_of()), (None, (4, 5)));
    server.handler.until("the handler is dropped", |seen| seen.running == 0).await;
    assert_eq!(db.breaker_state(), BreakerState::Open);
}

async fn a_stream_is_judged_at_its_head(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("timeout = '2s', {TOUCHY}")));
    make_half_open(rig, &server).await;
    let stream = server.get("/").stream("body").open().await.unwrap();
    assert_eq!(db.breaker_state(), BreakerState::Closed);
    rig.time.advance(60 * SECOND);
    server.handler.release("body");
    assert_eq!(stream.finish().await.unwrap().body, "run 2, end");
    assert_eq!(db.breaker_state(), BreakerState::Closed);
}

async fn a_stream_that_the_server_breaks_is_a_failure(rig: &Rig) {
    for breaker in ["min_calls = 3, failure_ratio = 1", "consecutive_failures = 3"] {
        let (server, db) = rig.serve_db(&one_backend(&format!("breaker = {{ {breaker} }}")));
        for name in ["a", "b", "c"] {
            assert_eq!(db.breaker_state(), BreakerState::Closed, "{breaker}");
            let stream = server.get("/").stream(name).ending(Ending::Error).open().await.unwrap();
            server.handler.release(name);
            assert!(stream.finish().await.is_err());
        }
        server.get("/").await.assert_problem(503, "breaker_open");
    }
}

async fn preflights_are_not_judged(rig: &Rig) {
    let server = rig.serve(&one_backend("breaker = { min_calls = 3, failure_ratio = 0.9 }"));
    let preflight =
        server.request(Method::OPTIONS, "/").header("access-control-request-method", "PUT");
    for _ in 0..3 {
        assert_eq!(in_turn([preflight.clone(), server.get("/").answer(500)]).await, [200, 500]);
    }
    server.get("/").await.assert_problem(503, "breaker_open");
    rig.time.advance(5 * SECOND);
    assert_eq!(preflight.times(5).await, [200; 5]);
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503], "it is still probing");
}

async fn consecutive_failures_open_it_whatever_the_ratio(rig: &Rig) {
    let server = rig.serve(&one_backend("breaker.consecutive_failures = 3"));
    let statuses = [200, 200, 500, 500, 200, 500, 500, 404, 500, 502, 500];
    assert_eq!(in_turn(statuses.map(|status| server.get("/").answer(status))).await, statuses);
    server.get("/").await.assert_problem(503, "breaker_open");
}

async fn a_slow_upload_is_not_the_backends_failure(rig: &Rig) {
    for (timeout, status) in [("", 200), ("timeout = '2s',", 504)] {
        let (server, db) = rig.serve_db(&one_backend(&format!("{timeout} {TOUCHY}")));
        let (request, stall) = server.post("/").slow_upload();
        let request = server.begin(request).await;
        server.handler.until("the handler reads", |seen| seen.running == 1).await;
        rig.time.advance(4 * SECOND);
        let _stalled_to_the_end = (status == 504).then_some(stall);
        assert_eq!(request.response().await.status, status);
        assert_eq!(db.breaker_state(), BreakerState::Closed, "{timeout}");
    }
}

async fn a_stalled_upload_does_not_keep_the_probe(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend("breaker = { min_calls = 1, probes = 1 }"));
    assert_eq!(server.get("/").answer(500).status().await, 500);
    rig.time.advance(5 * SECOND);
    let (request, _stall) = server.post("/").slow_upload();
    let _stalled = server.begin(request).await;
    assert_eq!(server.get("/").status().await, 503);
    // The clock moves by at most 10 s, so it is not `slow_call` that ends the stalled probe.
    let mut steps = 0..1_000;
    let served = async || {
        if steps.next().is_some() {
            rig.time.advance(SECOND / 100);
        }
        server.get("/").status().await == 200
    };
    eventually_async("another call probes", PATIENCE, served).await;
    assert_eq!(db.breaker_state(), BreakerState::Closed);
}

async fn a_broken_upload_is_not_the_backends_failure(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(TOUCHY));
    let (request, _stall) = server.post("/").slow_upload();
    server.hang_up(server.begin(request).await).await;
    assert_eq!(db.breaker_state(), BreakerState::Closed);
}

async fn a_slow_handler_fails_also_after_an_upload(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("timeout = '2s', {TOUCHY}")));
    let (request, _) = server.post("/").hold("for ever").slow_upload();
    let request = server.begin(request).await;
    server.handler.until("the upload is read", |seen| seen.uploads_read == 1).await;
    rig.time.advance(2 * SECOND);
    assert_eq!((request.response().await.status, db.breaker_state()), (504, BreakerState::Open));
}

async fn the_refusals_of_an_inner_gate_count_for_nothing(rig: &Rig) {
    let outer = rig.gate(&one_backend(TOUCHY));
    let inner = rig.gate(
        "limits.once.rate = '1/day'
         backends.mail.breaker = { min_calls = 1, open_for = '1h' }
         routes = { '/mail'.backend = 'mail', '/once'.limits = ['once'] }",
    );
    let server = rig.serve_site(Site::default().layers([Layer::from(&outer), Layer::Gate(inner)]));
    assert_eq!(in_turn([server.get("/once"), server.get("/mail").answer(500)]).await, [200, 500]);
    rig.time.advance(5 * SECOND);
    assert_eq!(in_turn([server.get("/mail"), server.get("/once")]).await, [503, 429]);
    assert_eq!(outer.backend("db").unwrap().breaker_state(), BreakerState::HalfOpen);
}

async fn it_can_be_turned_off(rig: &Rig) {
    let server = rig.serve(&one_backend("breaker = false"));
    assert_eq!(server.get("/").answer(500).times(25).await, [500; 25]);
}

async fn an_open_breaker_refuses_uncharged(rig: &Rig) {
    let server = rig.serve(&(one_backend(TOUCHY) + &one_limit("rate = '3/day'")));
    assert_eq!(server.get("/").answer(500).times(5).await, [500, 503, 503, 503, 503]);
    rig.time.advance(5 * SECOND);
    assert_eq!(server.get("/").await.left_of(), (1, 3));
}

async fn a_throttled_request_takes_no_probe(rig: &Rig) {
    let (server, db) =
        rig.serve_db(&(one_backend(TOUCHY) + &one_limit("rate = '1/day', key = 'user'")));
    make_half_open(rig, &server).await;
    assert_eq!(server.get("/").times(3).await, [429; 3]);
    assert_eq!(db.breaker_state(), BreakerState::HalfOpen);
    let probe = server.get("/").user("ann").status().await;
    assert_eq!((probe, db.breaker_state()), (200, BreakerState::Closed));
}

async fn one_sick_replica_does_not_cut_off_the_rest(rig: &Rig) {
    let rules = one_backend(TOUCHY) + &one_limit("rate = '9/day'");
    let (sick, healthy) = (rig.serve(&rules), rig.serve(&rules));
    assert_eq!(sick.get("/").answer(500).times(2).await, [500, 503]);
    assert_eq!(healthy.get("/").await.left_of(), (7, 9));
}

async fn it_can_be_forced_either_way(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(TOUCHY));
    db.force_open();
    rig.time.advance(3_600 * SECOND);
    let refused = server.get("/").await;
    refused.assert_problem(503, "breaker_open");
    assert!((1..=3_600).contains(&refused.number("retry-after")), "{refused:?}");
    db.force_closed();
    assert_eq!(server.get("/").answer(500).times(3).await, [500; 3]);
    db.unforce();
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
}

async fn it_waits_longer_when_it_keeps_reopening(rig: &Rig) {
    let server = rig.serve(&one_backend("breaker = { min_calls = 1, open_for = '4s' }"));
    for seconds in [4..=4, 4..=4, 6..=8, 12..=16, 24..=32, 48..=64, 48..=64] {
        assert_eq!(server.get("/").answer(500).status().await, 500);
        let wait = server.get("/").await.number("retry-after");
        assert!(seconds.contains(&wait), "{wait} is outside {seconds:?}");
        rig.time.advance(u32::try_from(wait).unwrap() * SECOND);
    }
}

async fn a_shed_request_takes_no_probe_and_counts_for_nothing(rig: &Rig) {
    let (server, db) = rig.serve_db(&one_backend(&format!("concurrency = 1, {TOUCHY}")));
    let stream = server.get("/").answer(500).stream("body").open().await.unwrap();
    rig.time.advance(5 * SECOND);
    server.get("/").await.assert_problem(503, "overloaded");
    assert_eq!(db.breaker_state(), BreakerState::HalfOpen);
    server.handler.release("body");
    stream.finish().await.unwrap();
    assert_eq!((server.get("/").status().await, db.breaker_state()), (200, BreakerState::Closed));
}
