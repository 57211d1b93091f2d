//! A route's fixed fallback, and its `degraded` switch.

use crate::harness::{Rig, SECOND, in_turn};

cases!(memory:
    it_stands_in_for_a_5xx_and_then_for_the_open_breaker,
    it_stands_in_for_a_timeout,
    it_needs_no_backend_and_leaves_other_statuses_alone,
    the_most_specific_rule_supplies_it,
    it_stands_in_for_a_missing_slot_and_is_charged,
    the_switch_skips_the_handler_of_its_route_only,
);
cases!(both_stores: it_is_throttled_and_never_stands_in_for_a_429);

const EMPTY: &str = r#"{"items":[]}"#;
const RULES: &str = r#"
    limits.few.rate = "3/day"
    backends.db = { timeout = "2s", breaker.min_calls = 1 }

    [routes."/products"]
    limits = ["few"]
    backend = "db"
    fallback = { status = 200, content_type = "application/json", body = '{"items":[]}' }
"#;

async fn it_stands_in_for_a_5xx_and_then_for_the_open_breaker(rig: &Rig) {
    let server = rig.serve(RULES);
    server.get("/products").answer(500).await.assert_degraded("handler_failed", EMPTY);
    let response = server.get("/products").await;
    response.assert_degraded("breaker_open", EMPTY);
    assert_eq!(response.header("content-type"), Some("application/json"));
    assert_eq!((response.header("retry-after"), server.handler.runs()), (None, 1));

    rig.time.advance(5 * SECOND);
    let recovered = server.get("/products").await;
    assert_eq!((&*recovered.body, recovered.header("x-degraded")), ("run 2", None));
}

async fn it_stands_in_for_a_timeout(rig: &Rig) {
    let server = rig.serve(RULES);
    let request = server.begin(server.get("/products").hold("for ever")).await;
    rig.time.advance(2 * SECOND);
    request.response().await.assert_degraded("timeout", EMPTY);
}

async fn it_is_throttled_and_never_stands_in_for_a_429(rig: &Rig) {
    let server = rig.serve(RULES);
    for left in [2, 1, 0] {
        let response = server.get("/products").answer(503).await;
        assert_eq!((&*response.body, response.left_of()), (EMPTY, (left, 3)));
    }
    let refused = server.get("/products").await;
    refused.assert_limited_by("few");
    assert_eq!(refused.header("x-degraded"), None);
}

async fn it_needs_no_backend_and_leaves_other_statuses_alone(rig: &Rig) {
    let server = rig.serve("routes.'*'.fallback = { status = 200, body = 'later' }");
    let response = server.get("/").answer(502).await;
    response.assert_degraded("handler_failed", "later");
    assert_eq!(response.header("x-endpoint"), None, "nothing of the failed answer is left");
    let statuses = [302, 404, 429];
    assert_eq!(in_turn(statuses.map(|status| server.get("/").answer(status))).await, statuses);
}

async fn the_most_specific_rule_supplies_it(rig: &Rig) {
    let patterns = ["*", "/a/{*rest}", "/{x}/b", "/a/{y}", "/a/c", "POST /a/c"];
    let rule =
        |pattern| format!("routes.'{pattern}'.fallback = {{ status = 200, body = '{pattern}' }}\n");
    let server = rig.serve(&patterns.map(rule).concat());
    for (request, pattern) in [
        (server.get("/z"), "*"),
        (server.get("/a/b/c"), "/a/{*rest}"),
        (server.get("/z/b"), "/{x}/b"),
        (server.get("/a/b"), "/a/{y}"),
        (server.get("/a/c"), "/a/c"),
        (server.post("/a/c"), "POST /a/c"),
    ] {
        request.answer(500).await.assert_degraded("handler_failed", pattern);
    }
}

async fn it_stands_in_for_a_missing_slot_and_is_charged(rig: &Rig) {
    let server = rig.serve(&RULES.replace("timeout", "concurrency = 1, timeout"));
    let _busy = server.begin(server.get("/products").hold("for ever")).await;
    server.get("/products").await.assert_degraded("overloaded", EMPTY);
    assert_eq!(server.get("/products").times(2).await, [200, 429]);
}

async fn the_switch_skips_the_handler_of_its_route_only(rig: &Rig) {
    let server = rig.serve(&format!(
        "{RULES}degraded = true
         [routes]
         '/bare/{{*rest}}' = {{ backend = 'db', limits = ['few'], degraded = true }}
         '/bare/on'.degraded = false"
    ));
    for _ in 0..5 {
        server.get("/bare/off").await.assert_problem(503, "switched_off");
    }
    server.get("/products").await.assert_degraded("switched_off", EMPTY);
    assert_eq!(server.get("/bare/on").await.left_of(), (1, 3));
    assert_eq!(server.get("/products").times(2).await, [200, 429]);
    assert_eq!(server.handler.paths(), ["/bare/on"]);
}
