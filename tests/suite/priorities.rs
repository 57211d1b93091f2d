//! Who gets a slot when there are too few.

use limiter_tower::Priority;

use crate::harness::{Rig, SECOND, in_turn};

cases!(memory:
    every_class_may_use_every_slot,
    a_freed_slot_goes_to_high_then_to_normal,
    waits_are_brief,
    a_waiter_that_leaves_takes_no_slot,
    a_waiter_meets_the_breaker_as_it_is_after_the_wait,
    a_hook_overrides_the_route,
);

fn rules(slots: u32) -> String {
    format!(
        "backends.db.concurrency = {slots}
         [routes]
         '*'.backend = 'db'
         '/low' = {{ backend = 'db', priority = 'low' }}
         '/high' = {{ backend = 'db', priority = 'high' }}"
    )
}

async fn every_class_may_use_every_slot(rig: &Rig) {
    let server = rig.serve(&rules(10));
    for path in ["/high", "/normal", "/low"] {
        let mut requests = Vec::new();
        for _ in 0..10 {
            requests.push(server.begin(server.get(path).hold(path)).await);
        }
        server.handler.until("all run", |seen| seen.running == 10).await;
        server.handler.release(path);
        for request in requests {
            assert_eq!(request.response().await.status, 200);
        }
    }
}

async fn a_freed_slot_goes_to_high_then_to_normal(rig: &Rig) {
    let server = rig.serve(&rules(1));
    let _busy = server.begin(server.get("/low").hold("busy")).await;
    server.get("/low").await.assert_problem(503, "overloaded");
    let normal = server.begin(server.get("/normal")).await;
    let high = server.begin(server.get("/high")).await;
    server.handler.release("busy");
    assert_eq!((high.response().await.status, normal.response().await.status), (200, 200));
    assert_eq!(server.handler.paths(), ["/low", "/high", "/normal"]);
}

async fn waits_are_brief(rig: &Rig) {
    let (server, db) = rig.serve_db(&rules(1));
    let _busy = server.begin(server.get("/normal").hold("for ever")).await;
    assert_eq!(in_turn([server.get("/normal"), server.get("/low")]).await, [503, 503]);
    let normal = server.begin(server.get("/normal")).await;
    let high = server.begin(server.get("/high")).await;
    rig.time.advance(SECOND / 4);
    normal.response().await.assert_problem(503, "overloaded");
    rig.time.advance(SECOND * 3 / 4);
    high.response().await.assert_problem(503, "overloaded");
    assert_eq!((db.load().in_flight, server.handler.runs()), (1, 1));
}

async fn a_waiter_that_leaves_takes_no_slot(rig: &Rig) {
    let server = rig.serve(&rules(1));
    let busy = server.get("/normal").stream("body").open().await.unwrap();
    for _ in 0..10 {
        server.hang_up(server.begin(server.get("/high")).await).await;
    }
    server.handler.release("body");
    busy.finish().await.unwrap();
    assert_eq!(server.get("/low").await.body, "run 2");
}

async fn a_waiter_meets_the_breaker_as_it_is_after_the_wait(rig: &Rig) {
    let (server, db) = rig.serve_db(&rules(1));
    let _busy = server.begin(server.get("/normal").hold("busy")).await;
    let high = server.begin(server.get("/high")).await;
    db.force_open();
    server.handler.release("busy");
    high.response().await.assert_problem(503, "breaker_open");
    assert_eq!(db.load().in_flight, 0);
}

async fn a_hook_overrides_the_route(rig: &Rig) {
    let builder = rig.builder(&rules(1)).priority_fn(|request| {
        Some(if request.identity()?.user() == "paying" { Priority::High } else { Priority::Low })
    });
    let server = rig.serve_built(builder);
    for (name, request) in
        [("hook", server.get("/low").user("paying")), ("route", server.get("/high"))]
    {
        let _busy = server.begin(server.get("/normal").hold(name)).await;
        server.get("/high").user("trial").await.assert_problem(503, "overloaded");
        let waiter = server.begin(request).await;
        server.handler.release(name);
        assert_eq!(waiter.response().await.status, 200, "high by its {name}");
    }
}
