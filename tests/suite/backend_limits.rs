//! Routes whose backend has limits of its own, or is paused.

use limiter_testkit::eventually_async;

use crate::harness::{PATIENCE, Rig, SECOND, one_backend};

cases!(both_stores: the_backends_quota_is_a_503_and_not_in_the_clients_headers);
cases!(memory: a_pause_refuses_uncharged_or_degrades);
cases!(redis: a_pause_on_another_replica_stops_the_route);

const RULES: &str = "
    limits = { vendor_rate.rate = '3/day', own.rate = '50/day' }
    backends.db.limits = ['vendor_rate']
    routes.'*' = { backend = 'db', limits = ['own'] }
    routes.'/soft'.fallback = { body = 'later' }";

async fn the_backends_quota_is_a_503_and_not_in_the_clients_headers(rig: &Rig) {
    let (server, db) = rig.serve_db(RULES);
    db.call(async { Ok::<_, ()>(()) }).await.unwrap();
    assert_eq!(server.get("/").await.left_of(), (49, 50));
    assert_eq!(server.get("/").status().await, 200);
    let refused = server.get("/").await;
    refused.assert_problem(503, "backend_limited");
    assert!(refused.number("retry-after") > 3_600);
    let preflight = server
        .request(axum::http::Method::OPTIONS, "/")
        .header("access-control-request-method", "GET");
    assert_eq!(preflight.status().await, 503);
    server.get("/soft").await.assert_degraded("backend_limited", "later");
    assert_eq!(server.handler.runs(), 2);
}

async fn a_pause_refuses_uncharged_or_degrades(rig: &Rig) {
    let (server, db) = rig.serve_db(RULES);
    db.pause(4 * SECOND);
    let refused = server.get("/").await;
    refused.assert_problem(503, "paused");
    server.get("/soft").await.assert_degraded("paused", "later");
    rig.time.advance(refused.number("retry-after") as u32 * SECOND);
    assert_eq!(server.get("/").await.left_of(), (48, 50));
}

async fn a_pause_on_another_replica_stops_the_route(rig: &Rig) {
    let ((server, _), (_, other)) =
        (rig.serve_db(&one_backend("")), rig.serve_db(&one_backend("")));
    assert_eq!(server.get("/").status().await, 200);
    other.pause(200 * SECOND);
    let is_refused = async || server.get("/").status().await == 503;
    eventually_async("the pause arrives", PATIENCE, is_refused).await;
}
