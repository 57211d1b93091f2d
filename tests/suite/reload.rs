//! New rules for a running gate.

use limiter_tower::Route;

use crate::harness::{Rig, one_backend, one_limit, until_left};

cases!(both_stores:
    a_changed_quota_applies_at_once_and_keeps_what_was_spent,
    buckets_follow_their_limits_name,
    a_bad_configuration_changes_nothing,
    an_open_breaker_stays_open,
    taken_slots_stay_taken,
    stale_copies_are_kept,
    a_request_from_before_is_settled,
);

async fn a_changed_quota_applies_at_once_and_keeps_what_was_spent(rig: &Rig) {
    let rules = |count| one_limit(&format!("rate = '{count}/day'"));
    let (server, gate) = rig.serve_gate(&rules(3));
    assert_eq!(server.get("/").times(4).await, [200, 200, 200, 429]);
    for left in [6, 5, 4] {
        gate.reload(rig.config(&rules(10))).unwrap();
        assert_eq!(server.get("/").await.left_of(), (left, 10));
        gate.reload(rig.config(&rules(3))).unwrap();
        server.get("/").await.assert_limited_by("only");
    }
    assert_eq!(gate.snapshot().reloads, 6);
}

async fn buckets_follow_their_limits_name(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '5/day'"));
    assert_eq!(server.get("/").times(2).await, [200, 200]);
    let rules = "limits = { added.rate = '5/day', only.rate = '5/day' }
                 routes = { '/new'.limits = ['added'], '/old'.limits = ['only'] }";
    gate.reload(rig.config(rules)).unwrap();
    assert_eq!(server.get("/new").await.left_of(), (4, 5));
    assert_eq!(server.get("/old").await.left_of(), (2, 5));
    assert_eq!(server.get("/").await.header("x-ratelimit-limit"), None);
}

async fn a_bad_configuration_changes_nothing(rig: &Rig) {
    let rules =
        |n| one_limit(&format!("rate = '{n}/day'")) + &one_backend(&format!("concurrency = {n}"));
    let (server, gate) = rig.serve_gate(&rules(5));
    assert_eq!(server.get("/").await.left_of(), (4, 5));
    let bad = rig.config(&rules(50)).route("/a", Route::new().limit("unknown"));
    let error = gate.reload(bad).unwrap_err();
    assert_eq!(server.get("/").await.left_of(), (3, 5));
    assert_eq!(gate.backend("db").unwrap().load().limit, Some(5));
    let snapshot = gate.snapshot();
    assert_eq!((snapshot.reloads, snapshot.reload_error), (0, Some(error.to_string())));
    gate.reload(rig.config(&rules(5))).unwrap();
    assert_eq!(gate.snapshot().reload_error, None);
}

async fn an_open_breaker_stays_open(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_backend("breaker.min_calls = 1"));
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    gate.reload(rig.config(&one_backend("breaker.min_calls = 9, timeout = '1s'"))).unwrap();
    server.get("/").await.assert_problem(503, "breaker_open");
}

async fn taken_slots_stay_taken(rig: &Rig) {
    let rules = |slots| one_backend(&format!("concurrency = {slots}"));
    let (server, gate) = rig.serve_gate(&rules(1));
    let first = server.begin(server.get("/").hold("first")).await;
    gate.reload(rig.config(&rules(2))).unwrap();
    let _second = server.begin(server.get("/").hold("for ever")).await;
    server.get("/").await.assert_problem(503, "overloaded");
    server.handler.release("first");
    assert_eq!(first.response().await.status, 200);
    assert_eq!(server.get("/").status().await, 200);
}

async fn stale_copies_are_kept(rig: &Rig) {
    let rules = "routes.'GET /a'.stale = { max_age = '1h', audience = 'public' }";
    let (server, gate) = rig.serve_gate(rules);
    assert_eq!(server.get("/a").await.body, "run 1");
    gate.reload(rig.config(&format!("{}{rules}", one_limit("rate = '9/day'")))).unwrap();
    server.get("/a").answer(500).await.assert_degraded("handler_failed", "run 1");
}

async fn a_request_from_before_is_settled(rig: &Rig) {
    let rules = |n| one_limit(&format!("rate = '{n}/100day', key = 'user', metered = true"));
    let (server, gate) = rig.serve_gate(&rules(10));
    let held = server.begin(server.get("/").user("ann").used(7).hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    gate.reload(rig.config(&rules(100))).unwrap();
    until_left(&gate, "ann", 99).await;
    server.handler.release("it");
    assert_eq!(held.response().await.status, 200);
    until_left(&gate, "ann", 93).await;
}
