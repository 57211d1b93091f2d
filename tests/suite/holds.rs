//! Requests that are kept out only by tokens which may yet come back.

use crate::harness::{Rig, at_once, one_limit};

cases!(both_stores:
    good_requests_beyond_the_burst_wait_for_the_holds,
    a_waiter_passes_when_a_hold_comes_back,
    a_waiter_hears_the_true_wait_when_the_holds_are_charged,
    holds_that_last_give_a_wait_of_one_second,
    holds_that_cannot_cover_the_cost_are_not_waited_for,
);

cases!(redis: a_waiter_follows_on_outage_if_redis_has_gone_meanwhile);

const RULES: &str = "rate = '5/10h', charge_on = [404]";

async fn good_requests_beyond_the_burst_wait_for_the_holds(rig: &Rig) {
    let server = rig.serve(&one_limit(RULES));
    for round in ["a", "b", "c"] {
        let before = server.handler.runs();
        let (statuses, ()) = tokio::join!(at_once(vec![server.get("/").hold(round); 12]), async {
            server.handler.until("all are in", |seen| seen.arrived == before + 12).await;
            server.handler.release(round);
        });
        assert_eq!(statuses, [200; 12]);
    }
}

async fn a_waiter_passes_when_a_hold_comes_back(rig: &Rig) {
    let server = rig.serve(
        "limits.only = { rate = '100/100day', metered = true }
         routes.'*'.limits = [{ name = 'only', cost = 60 }]",
    );
    let first = server.begin(server.get("/").used(10).hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    let second = server.begin(server.get("/")).await;
    server.handler.release("it");
    assert_eq!(
        (first.response().await.status, second.response().await.left_of()),
        (200, (30, 100))
    );
}

async fn a_waiter_hears_the_true_wait_when_the_holds_are_charged(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/2h', charge_on = [404]"));
    let _first = server.begin(server.get("/").answer(404).hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    let second = server.begin(server.get("/")).await;
    server.handler.release("it");
    assert_eq!(second.response().await.number("retry-after").div_ceil(60), 120);
}

async fn holds_that_last_give_a_wait_of_one_second(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/2h', charge_on = [404]"));
    let first = server.begin(server.get("/").hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    let refused = server.get("/").await;
    refused.assert_limited_by("only");
    assert_eq!(refused.number("retry-after"), 1);
    server.handler.release("it");
    assert_eq!((first.response().await.status, server.get("/").status().await), (200, 200));
}

async fn holds_that_cannot_cover_the_cost_are_not_waited_for(rig: &Rig) {
    let server =
        rig.serve(&(one_limit(RULES) + "routes.'/big'.limits = [{ name = 'only', cost = 4 }]"));
    assert_eq!(server.get("/").answer(404).times(3).await, [404; 3]);
    let _held = server.begin(server.get("/").hold("for ever")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    assert_eq!(server.get("/big").await.number("retry-after").div_ceil(3_600), 6);
}

async fn a_waiter_follows_on_outage_if_redis_has_gone_meanwhile(rig: &Rig) {
    let (server, gate) =
        rig.serve_gate(&one_limit("rate = '1/h', metered = true, on_outage = 'refuse'"));
    let _first = server.begin(server.get("/").hold("for ever")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    let second = server.begin(server.get("/")).await;
    // Redis has refused the second request by the time that it answers a later call.
    gate.limit("only").unwrap().peek("anyone").await.unwrap();
    rig.redis().kill();
    second.response().await.assert_problem(503, "store_unavailable");
}
