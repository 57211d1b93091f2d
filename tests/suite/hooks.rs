//! Fallbacks and judgements that are written in code.

use limiter_tower::{GateBuilder, Outcome, Reply, RequestView};

use crate::harness::{Rig, SECOND, in_turn, one_backend, one_limit};

cases!(memory:
    a_fallback_sees_the_request_and_each_reason,
    a_fallback_comes_after_the_copy_and_before_the_fixed_one,
    a_fallback_that_declines_leaves_the_answer_as_it_was,
    a_hung_fallback_keeps_no_slot_and_is_given_up,
    a_hook_decides_what_fails,
    an_ignored_probe_makes_way_for_the_next,
);
cases!(both_stores: a_fallback_is_throttled_and_never_stands_in_for_a_429);

const ITEMS: &str = "GET /items/{id}";

/// Describes the request and the reason, unless the query is `decline`.
fn with_fallback(rig: &Rig, rules: &str) -> GateBuilder {
    let rules = format!("{rules}\nroutes.'{ITEMS}'.exempt = false");
    rig.builder(&rules).fallback_fn(ITEMS, |request, refusal| async move {
        tokio::task::yield_now().await;
        let user = request.identity().map(|identity| identity.user().to_owned());
        let (user, language) = (user.unwrap_or_default(), request.header("accept-language"));
        let (path, reason) = (request.path(), refusal.reason().as_str());
        let text = [path, &user, language.unwrap_or_default(), reason].join(",");
        (request.query() != Some("decline")).then(|| Reply::new(200).with_body("text/plain", text))
    })
}

async fn a_fallback_sees_the_request_and_each_reason(rig: &Rig) {
    let rules = one_backend("concurrency = 1, timeout = '2s', breaker.min_calls = 2");
    let server = rig.serve_built(with_fallback(rig, &rules));
    let request = server.get("/items/7").user("ann").header("accept-language", "sv");
    let slow = server.begin(request.clone().hold("for ever")).await;
    let shed = request.clone().await;
    rig.time.advance(2 * SECOND);
    for (response, reason) in [
        (shed, "overloaded"),
        (slow.response().await, "timeout"),
        (request.clone().answer(500).await, "handler_failed"),
        (request.await, "breaker_open"),
    ] {
        response.assert_degraded(reason, &format!("/items/7,ann,sv,{reason}"));
    }
    assert_eq!(in_turn([server.get("/other"), server.post("/items/7")]).await, [503, 503]);
}

async fn a_fallback_comes_after_the_copy_and_before_the_fixed_one(rig: &Rig) {
    let rules = "routes.'GET /items/{id}'.stale = { max_age = '1h', audience = 'public' }
                 routes.'GET /items/{id}'.fallback = { status = 200, body = 'fixed' }";
    let server = rig.serve_built(with_fallback(rig, rules));
    assert_eq!(server.get("/items/1").status().await, 200);
    for (target, body) in [
        ("/items/1", "run 1"),
        ("/items/2", "/items/2,,,handler_failed"),
        ("/items/2?decline", "fixed"),
    ] {
        server.get(target).answer(500).await.assert_degraded("handler_failed", body);
    }
}

async fn a_fallback_that_declines_leaves_the_answer_as_it_was(rig: &Rig) {
    let server = rig.serve_built(with_fallback(rig, &one_backend("breaker.min_calls = 1")));
    let failed = server.get("/items/1?decline").answer(502).await;
    assert_eq!((failed.status, &*failed.body, failed.header("x-degraded")), (502, "run 1", None));
    let refused = server.get("/items/1?decline").await;
    refused.assert_problem(503, "breaker_open");
    assert_eq!((refused.number("retry-after"), refused.header("x-degraded")), (5, None));
}

async fn a_hung_fallback_keeps_no_slot_and_is_given_up(rig: &Rig) {
    let (entered, mut waiting) = tokio::sync::mpsc::unbounded_channel();
    let builder = rig.builder(&one_backend("concurrency = 1")).fallback_fn("*", move |_, _| {
        entered.send(()).unwrap();
        std::future::pending()
    });
    let server = rig.serve_built(builder);
    let failed = server.begin(server.get("/a").answer(500)).await;
    waiting.recv().await;
    assert_eq!(server.get("/").status().await, 200);
    rig.time.advance(5 * SECOND);
    assert_eq!(failed.response().await.status, 500);
}

async fn a_fallback_is_throttled_and_never_stands_in_for_a_429(rig: &Rig) {
    let rules = one_backend("breaker.min_calls = 1") + &one_limit("rate = '2/day'");
    let server = rig.serve_built(with_fallback(rig, &rules));
    for left in [1, 0] {
        let response = server.get("/items/1").answer(500).await;
        assert_eq!((response.status, response.left_of()), (200, (left, 2)));
    }
    server.get("/items/1").await.assert_limited_by("only");
}

fn with_judge(rig: &Rig) -> GateBuilder {
    let breaker = "breaker = { min_calls = 1, failure_ratio = 0.01, probes = 1 }";
    let rules = one_backend(breaker)
        + &format!("backends.mail = {{ {breaker} }}\nroutes.'/mail'.backend = 'mail'");
    rig.builder(&rules).failure_fn(|answer| match answer.status() {
        _ if answer.backend() != "db" => None,
        _ if answer.header("x-error").is_some() => Some(Outcome::Failure),
        Some(501) => Some(Outcome::Success),
        Some(502) => Some(Outcome::Ignore),
        _ => None,
    })
}

async fn a_hook_decides_what_fails(rig: &Rig) {
    let server = rig.serve_built(with_judge(rig));
    assert_eq!(server.get("/mail").answer(501).times(2).await, [501, 503]);
    assert_eq!(server.get("/").answer(501).times(2).await, [501, 501]);
    assert_eq!(server.get("/").answer_with("x-error: yes").times(2).await, [200, 503]);
}

async fn an_ignored_probe_makes_way_for_the_next(rig: &Rig) {
    let server = rig.serve_built(with_judge(rig));
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    rig.time.advance(5 * SECOND);
    assert_eq!(server.get("/").answer(502).times(3).await, [502; 3]);
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
}
