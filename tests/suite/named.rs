//! What a handler can do with a gate's limits, and read of their decisions.

use std::net::IpAddr;

use crate::harness::{Rig, one_limit};

cases!(both_stores:
    check_peek_and_reset_use_the_routes_buckets,
    every_kind_of_key_finds_the_routes_bucket,
    a_handlers_refusal_is_the_usual_reply,
    a_check_follows_the_plan,
    only_routes_that_ask_see_their_decisions,
);

async fn check_peek_and_reset_use_the_routes_buckets(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '5/day', key = 'user'"));
    let (limit, ann) = (gate.limit("only").unwrap(), server.get("/").user("ann"));
    assert!(gate.limit("other").is_none());
    assert_eq!(ann.clone().await.left_of(), (4, 5));
    assert_eq!(limit.peek("ann").await.unwrap().remaining(), 4);
    assert_eq!(limit.check_cost("ann", 3).await.unwrap().remaining(), 1);
    assert_eq!(ann.clone().times(2).await, [200, 429]);
    assert!(!limit.peek("ann").await.unwrap().is_allowed());
    assert!(limit.check("bob").await.unwrap().is_allowed());
    limit.reset("ann").await.unwrap();
    assert_eq!(ann.await.left_of(), (4, 5));
    assert_eq!(limit.peek("bob").await.unwrap().remaining(), 4);
}

async fn every_kind_of_key_finds_the_routes_bucket(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.ip = { rate = '5/day' }
         limits.all = { rate = '5/day', key = 'global' }
         limits.id = { rate = '5/day', key = 'param:id' }
         limits.pair = { rate = '5/day', key = ['user', 'ip'] }
         routes.'/{id}'.limits = ['ip', 'all', 'id', 'pair']",
    );
    assert_eq!(server.get("/42").user("ann").status().await, 200);
    let (limit, ip) = (|name| gate.limit(name).unwrap(), IpAddr::from([127, 0, 0, 1]));
    let found = [
        limit("ip").peek(ip).await,
        limit("all").peek(()).await,
        limit("id").peek(42).await,
        limit("pair").peek(("ann", ip)).await,
    ];
    assert_eq!(found.map(|decision| decision.unwrap().remaining()), [4; 4]);
}

async fn a_handlers_refusal_is_the_usual_reply(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '2/day', key = 'user' }
         limits.wide = { rate = '100/day' }
         routes = { '*'.limits = ['wide'], '/routed'.limits = ['only'] }",
    );
    server.handler.checks_with(&gate);
    assert_eq!(server.get("/").check("ann").times(2).await, [200, 200]);
    for refused in [server.get("/routed").user("ann").await, server.get("/").check("ann").await] {
        refused.assert_limited_by("only");
        assert_eq!(
            (refused.left_of(), refused.number("retry-after").div_ceil(3_600)),
            ((0, 2), 12)
        );
    }
}

async fn a_check_follows_the_plan(rig: &Rig) {
    let gate = rig.gate(&one_limit(
        "rate = '1/day', key = 'user', plans.pro.rate = '5/day', plans.internal = 'unlimited'",
    ));
    let on = |plan| gate.limit("only").unwrap().plan(plan);
    assert_eq!(on("gold").check("ann").await.unwrap().remaining(), 0);
    assert_eq!(on("gold").check("ann").await.unwrap_err().status(), 429);
    assert!(on("internal").check("ann").await.unwrap().is_allowed());
    assert_eq!(on("pro").check("ann").await.unwrap().remaining(), 3);
}

async fn only_routes_that_ask_see_their_decisions(rig: &Rig) {
    let server = rig.serve(
        "limits = { a.rate = '5/day', b.rate = '9/day' }
         routes = { '*'.limits = ['a', 'b'], '/told'.expose = true }",
    );
    assert_eq!(server.get("/").await.header("x-left-a"), None);
    let told = server.get("/told").await;
    assert_eq!((told.number("x-left-a"), told.number("x-left-b")), (3, 7));
}
