//! What the gate says is true, and is valid in the protocol that it was asked in.

use axum::http::Method;
use limiter_tower::{BreakerState, Reply, Route};

use crate::harness::{Layer, Rig, Site, build, in_turn, one_backend, one_limit};

cases!(both_stores:
    only_a_real_grpc_call_gets_grpcs_form,
    a_refusal_of_head_has_no_body,
    a_changed_status_shows_in_the_body,

);
cases!(memory:
    a_success_stands_in_for_a_write_only_if_its_rule_names_the_method,
    a_grpc_fallback_that_succeeds_needs_its_method_too,
    only_a_reply_made_from_a_refusal_is_ignored_by_the_breaker,
);
cases!(tower_on_both_stores: a_websocket_over_http2_is_limited_as_a_get);

async fn only_a_real_grpc_call_gets_grpcs_form(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/day'"));
    assert_eq!(server.get("/").status().await, 200);
    let call = |content_type| server.post("/").header("content-type", content_type);
    for request in [
        call("application/grpc"),
        call("application/grpc+proto").header("te", "trailers"),
        call("application/grpcx").http2(),
        server.get("/").header("content-type", "application/grpc").http2(),
    ] {
        request.await.assert_limited_by("only");
    }
    for (request, content_type) in [
        (call("application/grpc").http2(), "application/grpc"),
        (call("Application/GRPC+json").http2(), "application/grpc"),
        (call("application/grpc-web+proto"), "application/grpc-web"),
        (call("application/grpc-web").http2(), "application/grpc-web"),
        (call("application/grpc-web-text; charset=utf-8"), "application/grpc-web-text"),
    ] {
        let response = request.await;
        assert_eq!((response.status, response.header("content-type")), (200, Some(content_type)));
        assert_eq!((response.header("grpc-status"), &*response.body), (Some("8"), ""));
    }
}

async fn a_refusal_of_head_has_no_body(rig: &Rig) {
    let gate = rig.gate(&(one_limit("rate = '2/day'") + "routes.'*'.fallback.body = 'later'"));
    let server = rig.serve_site(Site::default().around([Layer::Gate(gate)]));
    let head = server.request(Method::HEAD, "/");
    for request in [head.clone(), head.clone().http2()] {
        let response = request.answer(500).await;
        response.assert_degraded("handler_failed", "");
        assert_eq!(response.number("content-length"), 5);
    }
    let length = server.get("/").await.body.len() as u64;
    for request in [head.clone(), head.http2()] {
        let response = request.await;
        assert_eq!(
            (response.status, &*response.body, response.number("content-length")),
            (429, "", length)
        );
    }
}

/// Actix has no WebSockets over HTTP/2.
async fn a_websocket_over_http2_is_limited_as_a_get(rig: &Rig) {
    let server = rig.serve("limits.only.rate = '1/day'\nroutes.'GET /ws'.limits = ['only']");
    assert_eq!(server.get("/ws").status().await, 200);
    let refused = server.request(Method::CONNECT, "/ws").http2().open().await.unwrap();
    assert_eq!(refused.status(), 429);
}

async fn a_changed_status_shows_in_the_body(rig: &Rig) {
    let builder = rig.builder(&one_limit("rate = '1/day'"));
    let server =
        rig.serve_built(builder.reply_fn(|_, reply| reply.with_status(418).with_status(503)));
    assert_eq!(server.get("/").status().await, 200);
    let response = server.get("/").await;
    response.assert_problem(503, "rate_limited");
    assert!(!response.body.contains("429") && !response.body.contains("Too Many"), "{response:?}");
}

async fn a_success_stands_in_for_a_write_only_if_its_rule_names_the_method(rig: &Rig) {
    let rules = "routes.'/any' = { fallback.body = 'any' }
                 routes.'/code'.exempt = false
                 routes.'/honest' = { fallback = { status = 503, body = 'honest' } }
                 routes.'PUT *' = { fallback = { status = 202, body = 'queued' } }";
    let code = async |_, _| Some(Reply::new(200).with_body("text/plain", "code"));
    let gate =
        build(rig.builder(&(one_backend("breaker = false") + rules)).fallback_fn("/code", code));
    let server = rig.serve_site(Site::behind(&gate));
    for failure in [500, 503] {
        let ask = |method, path| server.request(method, path).answer(500);
        for path in ["/any", "/code"] {
            assert_eq!(ask(Method::GET, path).await.body, path[1..]);
            let writes =
                [Method::POST, Method::PATCH, Method::DELETE].map(|method| ask(method, path));
            assert_eq!(in_turn(writes).await, [failure; 3], "{path}");
        }
        assert_eq!(ask(Method::POST, "/honest").await.body, "honest");
        assert_eq!(ask(Method::PUT, "/any").await.body, "queued");
        gate.backend("db").unwrap().force_open();
    }
}

async fn a_grpc_fallback_that_succeeds_needs_its_method_too(rig: &Rig) {
    let reply =
        |code| Reply::new(200).with_body("application/grpc", "").with_header("grpc-status", code);
    let route = |code| Route::new().degraded(true).fallback(reply(code));
    let builder = rig
        .builder("")
        .route("/ok", route("0"))
        .route("/error", route("9"))
        .route("POST /named", route("0"));
    let server = rig.serve_built(builder);
    for (path, code) in [("/ok", "14"), ("/error", "9"), ("/named", "0")] {
        let response = server.post(path).header("content-type", "application/grpc").http2().await;
        assert_eq!(response.header("grpc-status"), Some(code), "{path}");
    }
}

async fn only_a_reply_made_from_a_refusal_is_ignored_by_the_breaker(rig: &Rig) {
    let rules = one_backend("breaker.min_calls = 2, breaker.failure_ratio = 0.1")
        + "limits.only.rate = '1/day'";
    let gate = build(rig.builder(&rules).reply_fn(|_, _| Reply::new(503)));
    let (server, db) = (rig.serve_site(Site::behind(&gate)), gate.backend("db").unwrap());
    server.handler.checks_with(&gate);
    assert_eq!(server.get("/").check("ann").times(4).await, [200, 503, 503, 503]);
    assert_eq!(db.breaker_state(), BreakerState::Closed);
    assert_eq!(server.get("/").reply(502).status().await, 502);
    assert_eq!(db.breaker_state(), BreakerState::Open);
}
