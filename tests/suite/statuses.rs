//! A limit's own `status`, and classes of statuses in `charge_on`.

use crate::harness::{Rig, Site, one_limit, until_left};

cases!(both_stores:
    a_class_charges_all_of_its_statuses_and_no_others,
    a_limits_status_is_in_its_replies_and_gets_no_degraded_answer,
    a_grpc_refusal_follows_the_status,
);
cases!(memory: an_outer_breaker_ignores_a_limits_503);

async fn a_class_charges_all_of_its_statuses_and_no_others(rig: &Rig) {
    let limit = one_limit("rate = '20/day', key = 'user', charge_on = ['4XX', 503]");
    let (server, gate) = rig.serve_gate(&limit);
    for status in [200, 399, 400, 499, 500, 503] {
        assert_eq!(server.get("/").user("ann").answer(status).status().await, status);
    }
    until_left(&gate, "ann", 17).await;
}

async fn a_limits_status_is_in_its_replies_and_gets_no_degraded_answer(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '1/day', key = 'user', status = 503 }
         routes.'/short'.limits = ['only']
         routes.'/guarded' = { limits = ['only'], fallback.body = 'later' }",
    );
    server.handler.checks_with(&gate);
    assert_eq!(server.get("/short").user("ann").status().await, 200);
    let routed = ["/short", "/guarded"].map(|path| server.get(path).user("ann"));
    for request in routed.into_iter().chain([server.get("/").check("ann")]) {
        let response = request.await;
        assert_eq!(response.assert_problem(503, "rate_limited")["status"], 503);
        assert_eq!((response.left_of(), response.header("x-degraded")), ((0, 1), None));
        assert!(response.number("retry-after") > 0);
    }
    let too_costly = gate.limit("only").unwrap().check_cost("bob", 2).await.unwrap_err();
    assert_eq!(too_costly.status(), 503);
}

async fn a_grpc_refusal_follows_the_status(rig: &Rig) {
    for (status, code) in [(503, "14"), (403, "7"), (420, "8")] {
        let limit = format!("rate = '1/day', status = {status}, key = 'user'");
        let server = rig.serve(&one_limit(&limit));
        let call = server.post("/").user(code).header("content-type", "application/grpc-web");
        assert_eq!(call.clone().await.header("grpc-status"), None);
        assert_eq!(call.await.header("grpc-status"), Some(code));
    }
}

async fn an_outer_breaker_ignores_a_limits_503(rig: &Rig) {
    let outer = rig.gate("backends.db.breaker.min_calls = 2\nroutes.'*'.backend = 'db'");
    let inner = rig.gate(&one_limit("rate = '1/day', status = 503"));
    let server = rig.serve_site(Site::default().layers([(&outer).into(), (&inner).into()]));
    assert_eq!(server.get("/").status().await, 200);
    for _ in 0..6 {
        server.get("/").await.assert_problem(503, "rate_limited");
    }
}
