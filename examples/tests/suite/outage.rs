//! What requests get while Redis is away.

use limiter_testkit::eventually_async;
use limiter_tower::{OnOutage, StoreConfig};

use crate::harness::{Layer, PATIENCE, Rig, SECOND, Server, Site, at_once, build, one_limit};

cases!(redis:
    local_enforces_this_replicas_share,
    allow_lets_everything_pass,
    refuse_is_a_503_that_cors_decorates,
    a_limit_may_choose_for_itself,
    a_refusal_for_the_outage_charges_no_limit_in_memory,
    a_fallback_stands_in_for_the_refusal,
    a_frozen_server_holds_no_request_beyond_the_timeout,
    a_gate_built_during_an_outage_uses_redis_once_it_is_back,
);

/// A server whose Redis worked, and then died.
async fn bereft(rig: &Rig, rules: &str, store: StoreConfig) -> Server {
    let gate = build(rig.builder(rules).store(store));
    gate.ready().await.unwrap();
    rig.redis().kill();
    rig.serve_site(Site::default().layers([Layer::Cors, Layer::Gate(gate)]))
}

async fn local_enforces_this_replicas_share(rig: &Rig) {
    let server = bereft(rig, &one_limit("rate = '8/day'"), rig.store().replicas(4)).await;
    assert_eq!(server.get("/").times(3).await, [200, 200, 429]);
    rig.time.advance(12 * 3_600 * SECOND);
    assert_eq!(server.get("/").times(2).await, [200, 429]);
}

async fn allow_lets_everything_pass(rig: &Rig) {
    let store = rig.store().on_outage(OnOutage::Allow);
    let server = bereft(rig, &one_limit("rate = '1/day'"), store).await;
    assert_eq!(server.get("/").times(5).await, [200; 5]);
}

async fn refuse_is_a_503_that_cors_decorates(rig: &Rig) {
    let store = rig.store().on_outage(OnOutage::Refuse);
    let server = bereft(rig, &one_limit("rate = '9/day'"), store).await;
    let response = server.get("/").header("origin", "https://app.example").await;
    response.assert_problem(503, "store_unavailable");
    assert!(response.number("retry-after") >= 1);
    assert!(response.header("access-control-allow-origin").is_some());
    assert_eq!(server.handler.runs(), 0);
}

async fn a_limit_may_choose_for_itself(rig: &Rig) {
    let rules = "limits.open = { rate = '1/day', on_outage = 'allow' }
                 limits.local = { rate = '2/day', on_outage = 'local' }
                 limits.closed.rate = '1/day'
                 routes.'*'.limits = ['open']
                 routes.'/local'.limits = ['local']
                 routes.'/closed'.limits = ['closed']";
    let server = bereft(rig, rules, rig.store().on_outage(OnOutage::Refuse)).await;
    assert_eq!(server.get("/").times(3).await, [200; 3]);
    assert_eq!(server.get("/local").times(3).await, [200, 200, 429]);
    assert_eq!(server.get("/closed").status().await, 503);
}

async fn a_refusal_for_the_outage_charges_no_limit_in_memory(rig: &Rig) {
    let rules = "limits.own = { rate = '5/day', store = 'memory' }
                 limits.fleet = { rate = '5/day', on_outage = 'refuse' }
                 routes.'*'.limits = ['own']
                 routes.'/fleet'.limits = ['fleet']";
    let server = bereft(rig, rules, rig.store()).await;
    assert_eq!(server.get("/fleet").times(3).await, [503; 3]);
    assert_eq!(server.get("/").await.left_of(), (4, 5));
}

async fn a_fallback_stands_in_for_the_refusal(rig: &Rig) {
    let rules = one_limit("rate = '9/day', on_outage = 'refuse'")
        + "routes.'*'.fallback = { status = 200, body = 'later' }";
    let server = bereft(rig, &rules, rig.store()).await;
    server.get("/").await.assert_degraded("store_unavailable", "later");
}

async fn a_frozen_server_holds_no_request_beyond_the_timeout(rig: &Rig) {
    let store = rig.store().timeout(SECOND / 10);
    let server = rig.serve_built(rig.builder(&one_limit("rate = '5/day'")).store(store));
    rig.redis().freeze();
    assert_eq!(at_once(vec![server.get("/"); 10]).await, [[200; 5], [429; 5]].concat());
}

async fn a_gate_built_during_an_outage_uses_redis_once_it_is_back(rig: &Rig) {
    rig.redis().kill();
    let rules = one_limit("rate = '3/day', on_outage = 'refuse'");
    let gate = rig.gate(&rules);
    let server = rig.serve_site(Site::behind(&gate));
    assert!(gate.ready().await.is_err());
    assert_eq!(server.get("/").status().await, 503);

    rig.redis().restart();
    eventually_async("it passes", PATIENCE, async || server.get("/").status().await == 200).await;
    assert_eq!(rig.serve(&rules).get("/").await.left_of(), (1, 3));
}
