//! What a handler can do with a gate's limits, and read of their decisions.

use std::net::IpAddr;

use limiter_testkit::Logs;

use crate::harness::{Rig, one_limit};

cases!(both_stores:
    check_peek_and_reset_use_the_routes_buckets,
    every_kind_of_key_finds_the_routes_bucket,
    a_handlers_refusal_is_the_usual_reply,
    a_check_follows_the_plan,
text_finds_the_bucket_that_a_request_would,
an_unlimited_plan_says_so_and_an_unknown_one_is_logged_once,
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

async fn text_finds_the_bucket_that_a_request_would(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "client.trusted_proxies = '127.0.0.1'
         limits.ip = { rate = '5/day' }
         limits.all = { rate = '5/day', key = 'global' }
         limits.host = { rate = '5/day', key = 'header:host' }
         limits.pair = { rate = '5/day', key = ['param:id', 'global', 'ip'] }
         limits.route = { rate = '5/day', key = 'route' }
         limits.user = { rate = '5/day', key = 'user' }
         routes.'GET /{id}'.limits = ['ip', 'all', 'host', 'pair', 'route', 'user']",
    );
    assert_eq!(server.get("/7").host("a.test").client("2001:db8::1").status().await, 200);
    let limit = |name| gate.limit(name).unwrap();
    let found = [
        limit("ip").peek("2001:DB8::2").await,
        limit("ip").peek(" [2001:db8::1]:443").await,
        limit("ip").peek("2001:db8::/64").await,
        limit("all").peek("anything").await,
        limit("host").peek("A.test:443").await,
        limit("pair").peek(("007", "2001:db8::1")).await,
        limit("route").peek("get  /{id}").await,
    ];
    assert_eq!(found.map(|decision| decision.unwrap().remaining()), [4; 7]);

    for other in ["10.0.0.1:ann", "10.0.0.1:bob"] {
        assert_eq!(limit("ip").check(other).await.unwrap().remaining(), 4, "this is no address");
    }

    // Without an `Identity` it was counted by address, which no user of that name may spend from.
    let address: IpAddr = "2001:db8::1".parse().unwrap();
    assert_eq!(limit("user").check("2001:db8::1").await.unwrap().remaining(), 4);
    for name in ["ip", "user"] {
        assert_eq!(limit(name).peek(address).await.unwrap().remaining(), 4);
        limit(name).reset("2001:db8::1").await.unwrap();
        assert_eq!(limit(name).peek(address).await.unwrap().remaining(), 5);
    }
}

async fn an_unlimited_plan_says_so_and_an_unknown_one_is_logged_once(rig: &Rig) {
    let (logs, unknown) = (Logs::all_threads(), rig.unique("gold"));
    let (server, gate) =
        rig.serve_gate(&one_limit("rate = '9/day', key = 'user', plans.ent = 'unlimited'"));
    let on = |plan: &str| gate.limit("only").unwrap().plan(plan);
    for decision in [on("ent").peek("ann").await.unwrap(), on("ENT").check("ann").await.unwrap()] {
        assert!(decision.is_unlimited() && decision.is_allowed());
        assert_eq!((decision.limit(), decision.remaining()), (u64::MAX, u64::MAX));
    }
    assert_eq!(server.get("/").user("ann").plan(&unknown).times(3).await, [200; 3]);
    let decision = on(&unknown).peek("ann").await.unwrap();
    assert_eq!(
        (decision.is_unlimited(), decision.remaining(), logs.count(&unknown)),
        (false, 6, 1)
    );
}
