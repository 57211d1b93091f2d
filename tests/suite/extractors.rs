//! What handlers take as arguments and return with `?`, and the refusal that a response carries.

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::routing::get;
use limiter_tower::{BreakerState, ClientAddress, Gate, GateLayer, Problem};
use serde_json::json;
use tower::ServiceExt;

use crate::harness::{
    Layer, Rig, SECOND, Server, Site, Socket, at_once, one_backend, one_limit, until_left,
};

cases!(memory:
    usage_and_decisions_are_arguments,
    a_missing_argument_names_the_fix,
    the_client_address_is_found_on_every_route,
    requests_that_share_a_thread_keep_their_own_addresses,
    a_refusal_is_returned_with_a_question_mark,
    a_failed_call_is_a_500_that_counts_and_then_a_refusal,
    every_refused_response_carries_its_refusal,
    a_limit_with_a_status_of_its_own_is_still_a_limit_to_an_outer_gate,
);
cases!(redis: a_store_error_is_returned_with_a_question_mark);

/// A server whose handlers use the gate that is in front of them.
fn serve(rig: &Rig, rules: &str) -> (Server, Gate) {
    let (server, gate) = rig.serve_gate(&format!("{rules}\nroutes.'*'.exempt = true"));
    server.handler.checks_with(&gate);
    (server, gate)
}

async fn usage_and_decisions_are_arguments(rig: &Rig) {
    let rules =
        one_limit("rate = '20/day', key = 'user', metered = true") + "routes.'*'.expose = true";
    let (server, gate) = rig.serve_gate(&rules);
    let get = |path: &str| server.get(&format!("/extract/{path}")).user("ann");
    for (path, left) in [("usage", 17), ("extension", 14)] {
        assert_eq!(get(path).await.body, "reported");
        until_left(&gate, "ann", left).await;
    }
    assert_eq!(get("decisions").await.body, "13");
    assert_eq!(get("optional").await.body, "true true");
}

async fn a_missing_argument_names_the_fix(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '9/day'"));
    let ungated = rig.serve_site(Site::default());
    for (request, fix) in [
        (server.get("/extract/usage"), "metered = true"),
        (server.get("/extract/decisions"), "expose = true"),
        (ungated.get("/extract/address"), "Put the gate in front"),
    ] {
        let response = request.await;
        assert!(response.status == 500 && response.body.contains(fix), "{response:?}");
    }
    assert_eq!(server.get("/extract/optional").await.body, "false false");
}

async fn the_client_address_is_found_on_every_route(rig: &Rig) {
    let ask = async |server: &Server, hops| server.get("/extract/address").client(hops).await;
    let unlimited = "routes.'*'.exempt = true".to_owned();
    for rules in [one_limit("rate = '9/day'"), one_backend("concurrency = 9"), unlimited.clone()] {
        assert_eq!(ask(&rig.serve(&rules), "192.0.2.1").await.body, "127.0.0.1");
        let server = rig.serve_behind_proxy(&rules);
        assert_eq!(ask(&server, "192.0.2.9, 192.0.2.1").await.body, "192.0.2.1");
        assert_eq!(ask(&server, "2001:db8::7").await.body, "2001:db8::7");
        assert_eq!(ask(&server, "nonsense").await.body, "127.0.0.1");
    }
    let (plain, trusting) = (
        rig.gate(&unlimited),
        rig.gate(&format!("client.trusted_proxies = ['unix']\n{unlimited}")),
    );
    let on_unix = |layers: &[&Gate]| {
        let layers: Vec<_> = layers.iter().copied().map(Layer::from).collect();
        rig.serve_site(Site::default().layers(layers).on(Socket::Unix))
    };
    assert_eq!(ask(&on_unix(&[&trusting, &plain]), "192.0.2.1").await.body, "192.0.2.1");
    ask(&on_unix(&[&plain]), "192.0.2.1").await.assert_problem(500, "no_client_address");
}

async fn requests_that_share_a_thread_keep_their_own_addresses(rig: &Rig) {
    let rules = one_limit("algorithm = 'leaky_bucket', rate = '1/s', queue = 20, key = 'global'");
    let (server, mut waiting) = (rig.serve_behind_proxy(&rules), Vec::new());
    for last in 0..12 {
        let address = format!("192.0.2.{last}");
        waiting
            .push((server.begin(server.get("/extract/address").client(&address)).await, address));
    }
    rig.time.advance(20 * SECOND);
    for (request, address) in waiting {
        assert_eq!(request.response().await.body, address);
    }
}

#[tokio::test]
async fn on_another_task_the_address_is_missing_and_never_the_proxys() {
    let gate = Gate::from_toml("client.trusted_proxies = ['10.0.0.1']\nroutes.'*'.exempt = true");
    let app = axum::Router::new()
        .route("/", get(async |address: ClientAddress| address.to_string()))
        .layer(from_fn(async |request, next: Next| tokio::spawn(next.run(request)).await.unwrap()))
        .layer(GateLayer::new(&gate.unwrap()));
    let request = Request::get("/").header("x-forwarded-for", "192.0.2.1");
    let request = request.extension(std::net::SocketAddr::from(([10, 0, 0, 1], 1)));
    assert_eq!(app.oneshot(request.body(Body::empty()).unwrap()).await.unwrap().status(), 500);
}

async fn a_refusal_is_returned_with_a_question_mark(rig: &Rig) {
    let (server, _) = serve(rig, "limits.only = { rate = '1/day', key = 'user' }");
    let step = |name| server.post("/extract/question-mark").body(name);
    assert_eq!([step("peek").await.body, step("check").await.body], ["passed"; 2]);
    let (mut returned, mut usual) = (step("check").await, server.get("/").check("ann").await);
    returned.assert_limited_by("only");
    assert_eq!(returned.refusal()["name"], "only");
    [&mut returned, &mut usual].into_iter().for_each(|own| drop(own.headers.remove("date")));
    assert_eq!((returned.headers, returned.body), (usual.headers, usual.body));
    let peeked = step("peek").await;
    peeked.assert_problem(429, "rate_limited");
    assert_eq!(peeked.number("retry-after"), 86_400);
}

async fn a_failed_call_is_a_500_that_counts_and_then_a_refusal(rig: &Rig) {
    let (server, _) = serve(rig, "backends.db.breaker = { min_calls = 1, open_for = '1h' }");
    let call = server.post("/extract/question-mark").body("call");
    let failed = call.clone().await;
    failed.assert_problem(500, "handler_failed");
    assert!(failed.refusal().is_null() && !failed.body.contains("secret"), "{failed:?}");
    let refused = call.await;
    refused.assert_problem(503, "breaker_open");
    assert_eq!(refused.refusal()["name"], "db");
}

async fn a_store_error_is_returned_with_a_question_mark(rig: &Rig) {
    let wrong_password = rig.redis().url().replace("://", "://nobody:wrong@");
    let config = limiter_tower::Config::from_toml(&one_limit("rate = '1/day'")).unwrap();
    let store = limiter_tower::StoreConfig::url(wrong_password, "shop");
    let gate = Gate::builder().config(config.store(store)).build().unwrap();
    let server = rig.serve_site(Site::default());
    server.handler.checks_with(&gate);
    let response = server.post("/extract/question-mark").body("peek").await;
    response.assert_problem(503, "store_unavailable");
}

async fn every_refused_response_carries_its_refusal(rig: &Rig) {
    let rules = one_limit("rate = '2/min'")
        + "routes.'/off' = { degraded = true, fallback.body = 'later' }";
    let server = rig.serve(&rules);
    assert!(server.get("/").answer(429).await.refusal().is_null());
    let degraded = server.get("/off").await;
    assert_eq!((degraded.status, &degraded.refusal()["reason"]), (200, &json!("switched_off")));
    let expected = json!({
        "reason": "rate_limited", "status": 429, "name": "only", "retry_after": 30, "is_over_share": false
    });
    assert_eq!(server.get("/").await.refusal(), expected);
    let call = server.post("/").header("content-type", "application/grpc").http2().await;
    assert_eq!((call.header("grpc-status"), call.refusal()), (Some("8"), expected));
}

async fn a_limit_with_a_status_of_its_own_is_still_a_limit_to_an_outer_gate(rig: &Rig) {
    let outer =
        rig.gate(&(one_backend("breaker.min_calls = 1") + "routes.'*'.fallback.body = 'later'"));
    let inner = rig.gate(&one_limit("rate = '1/day', status = 503"));
    let server = rig.serve_site(Site::default().layers([Layer::from(&outer), Layer::Gate(inner)]));
    assert_eq!(at_once(vec![server.get("/"); 4]).await, [200, 503, 503, 503]);
    assert_eq!(outer.backend("db").unwrap().breaker_state(), BreakerState::Closed);
}

#[tokio::test]
async fn the_problem_is_the_body_and_suits_every_status() {
    for status in 400..600 {
        let gate =
            Gate::from_toml(&one_limit(&format!("rate = '1/day', status = {status}"))).unwrap();
        let limit = gate.limit("only").unwrap();
        assert!(limit.check("ann").await.is_ok());
        let reply = limit.check("ann").await.unwrap_err();
        let problem = Problem::from(reply.refusal().unwrap());
        assert_eq!(serde_json::to_vec(&problem).unwrap(), reply.body());
        if status == 429 {
            let released = r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","title":"Too Many Requests","status":429,"detail":"Too many requests. Try again after the time in Retry-After.","reason":"rate_limited","violated-policies":["only"]}"#;
            assert_eq!(reply.body(), released.as_bytes());
        }
        let problem = serde_json::to_value(problem).unwrap();
        assert_eq!(
            (&problem["status"], &problem["violated-policies"]),
            (&json!(status), &json!(["only"]))
        );
        if let Some(title) = problem["title"].as_str().filter(|_| ![413, 422].contains(&status)) {
            // The `http` crate has the older names of the two that are left out.
            let name = axum::http::StatusCode::from_u16(status).unwrap().canonical_reason();
            assert_eq!(Some(title), name);
        }
    }
}
