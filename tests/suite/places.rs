//! Requests in flight per key.

use limiter_testkit::eventually_async;

use crate::harness::{Ending, PATIENCE, Rig, in_turn, one_limit, until_left};

cases!(both_stores:
    a_key_has_its_places_and_no_more,
    a_place_is_held_until_the_body_ends_however_it_ends,
    a_panic_a_timeout_and_another_limits_refusal_free_the_place,
    a_client_that_sends_one_request_at_a_time_is_never_refused,
    places_follow_costs_plans_and_reloads,
    a_shadow_counts_places_too,
    a_handler_holds_a_place_with_a_permit,
);

const TWO: &str = "algorithm = 'concurrency', in_flight = 2, key = 'user'";

async fn a_key_has_its_places_and_no_more(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(TWO));
    let ann = || server.get("/").user("ann");
    let held = [server.begin(ann().hold("it")).await, server.begin(ann().hold("it")).await];
    server.handler.until("both run", |seen| seen.running == 2).await;
    let refused = ann().await;
    refused.assert_limited_by("only");
    assert_eq!((refused.left_of(), refused.number("retry-after")), ((0, 2), 1));
    assert_eq!(server.get("/").user("bob").await.left_of(), (1, 2));
    server.handler.release("it");
    for request in held {
        assert_eq!(request.response().await.status, 200);
    }
    until_left(&gate, "ann", 2).await;
}

async fn a_place_is_held_until_the_body_ends_however_it_ends(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(TWO));
    for ending in [Ending::Clean, Ending::Error, Ending::Panic, Ending::Never] {
        let name = format!("{ending:?}");
        let mut stream =
            server.get("/").user("ann").stream(&name).ending(ending).open().await.unwrap();
        stream.chunk().await;
        assert_eq!(gate.limit("only").unwrap().peek("ann").await.unwrap().remaining(), 1);
        server.handler.release(&name);
        match ending {
            Ending::Never => drop(stream),
            _ => drop(stream.finish().await),
        }
        until_left(&gate, "ann", 2).await;
    }
}

async fn a_panic_a_timeout_and_another_limits_refusal_free_the_place(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&format!(
        "limits = {{ only = {{ {TWO} }}, other.rate = '2/day' }}
         backends.db.timeout = '5s'
         routes.'*' = {{ limits = ['only', 'other'], backend = 'db' }}"
    ));
    drop(server.get("/").user("ann").panic().try_send().await);
    let hung = server.begin(server.get("/").user("ann").hold("it")).await;
    server.handler.until("it runs", |seen| seen.runs.len() == 2).await;
    rig.time.advance(PATIENCE);
    assert_eq!(hung.response().await.status, 504);
    server.get("/").user("ann").await.assert_limited_by("other");
    until_left(&gate, "ann", 2).await;
}

async fn a_client_that_sends_one_request_at_a_time_is_never_refused(rig: &Rig) {
    let server = rig.serve(&one_limit("algorithm = 'concurrency', in_flight = 1"));
    assert_eq!(in_turn(vec![server.get("/"); 200]).await, [200; 200]);
}

async fn places_follow_costs_plans_and_reloads(rig: &Rig) {
    let rules = |places| {
        format!(
            "limits.only = {{ algorithm = 'concurrency', in_flight = {places}, key = 'user', plans.pro.in_flight = 9 }}
             routes.'*'.limits = [{{ name = 'only', cost = 2 }}]"
        )
    };
    let (server, gate) = rig.serve_gate(&rules(3));
    let ann = || server.get("/").user("ann");
    let held = server.begin(ann().hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    assert_eq!(ann().status().await, 429);
    assert_eq!(ann().plan("pro").await.left_of(), (5, 9));
    gate.reload(rig.config(&rules(5))).unwrap();
    until_left(&gate, "ann", 3).await;
    server.handler.release("it");
    held.response().await;
    until_left(&gate, "ann", 5).await;
}

async fn a_shadow_counts_places_too(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(
        "algorithm = 'concurrency', in_flight = 1, key = 'user', shadow = true",
    ));
    let held = server.begin(server.get("/").user("ann").hold("it")).await;
    until_left(&gate, "ann", 0).await;
    assert_eq!(server.get("/").user("ann").status().await, 200);
    eventually_async("it would be refused", PATIENCE, async || {
        gate.snapshot().limits[0].refused == 1
    })
    .await;
    server.handler.release("it");
    held.response().await;
    until_left(&gate, "ann", 1).await;
}

async fn a_handler_holds_a_place_with_a_permit(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(TWO));
    let limit = gate.limit("only").unwrap();
    for _ in 0..3 {
        assert!(limit.check("ann").await.is_ok());
    }
    let permits = [limit.acquire("ann").await.unwrap(), limit.acquire("ann").await.unwrap()];
    assert_eq!(limit.acquire("ann").await.unwrap_err().status(), 429);
    assert_eq!(server.get("/").user("ann").status().await, 429);
    drop(permits);
    assert_eq!(server.get("/").user("ann").status().await, 200);
}
