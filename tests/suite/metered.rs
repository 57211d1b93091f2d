//! Costs that are not one per request: reported by the handler, set by its status, or computed.

use limiter_tower::Gate;

use crate::harness::{Ending, Layer, Rig, Server, Site, at_once, one_limit, until_left};

cases!(both_stores:
    the_estimate_is_held_and_the_rest_refunded,
    later_requests_wait_out_a_debt,
    a_stream_reports_at_its_end,
    with_no_report_the_estimate_stays,
    after_a_panic_the_larger_cost_stays,
    after_a_disconnect_the_larger_cost_stays,
    after_a_broken_stream_the_larger_cost_stays,
    the_estimate_is_returned_if_the_handler_never_ran,
    a_report_reaches_both_of_two_gates,
    parallel_guesses_get_only_the_burst,
    only_the_listed_statuses_are_charged,
    a_closure_sets_the_cost,
);

const METERED: &str = "limits.only = { rate = '100/100day', key = 'user', metered = true }
                       routes.'*'.limits = [{ name = 'only', cost = 20 }]";
const LOGIN: &str = "rate = '5/day', key = 'user', charge_on = [401, 403]";

/// A user, a report below or above the estimate, and what is left if the larger stays.
const CUT_SHORT: [(&str, u64, u64); 2] = [("ann", 5, 80), ("bob", 50, 50)];

/// A refund that is wrongly under way has arrived once a later one has.
async fn assert_settled_at(server: &Server, gate: &Gate, user: &str, left: u64) {
    let later = format!("after-{user}");
    assert_eq!(server.get("/").user(&later).used(1).status().await, 200);
    until_left(gate, &later, 99).await;
    until_left(gate, user, left).await;
}

async fn the_estimate_is_held_and_the_rest_refunded(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    let held = server.begin(server.get("/").user("ann").used(5).hold("it")).await;
    until_left(&gate, "ann", 80).await;
    server.handler.release("it");
    assert_eq!(held.response().await.status, 200);
    until_left(&gate, "ann", 95).await;
}

async fn later_requests_wait_out_a_debt(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    assert_eq!(server.get("/").user("ann").used(130).status().await, 200);
    until_left(&gate, "ann", 0).await;
    let refused = server.get("/").user("ann").await;
    refused.assert_limited_by("only");
    // The debt of 30 and the next estimate, at one a day.
    assert_eq!(refused.number("retry-after").div_ceil(3_600), 50 * 24);
}

async fn a_stream_reports_at_its_end(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    let request = server.get("/").user("ann").used(3).stream("it").used_later(4);
    let mut stream = request.open().await.unwrap();
    stream.chunk().await;
    assert_settled_at(&server, &gate, "ann", 80).await;
    server.handler.release("it");
    assert_eq!(stream.finish().await.unwrap().body, ", end");
    until_left(&gate, "ann", 93).await;
}

async fn with_no_report_the_estimate_stays(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    assert_eq!(server.get("/").user("ann").await.left_of(), (80, 100));
    assert_settled_at(&server, &gate, "ann", 80).await;
}

async fn after_a_panic_the_larger_cost_stays(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    for (user, used, left) in CUT_SHORT {
        assert!(server.get("/").user(user).used(used).panic().try_send().await.is_err());
        assert_settled_at(&server, &gate, user, left).await;
    }
}

async fn after_a_disconnect_the_larger_cost_stays(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    for (user, used, left) in CUT_SHORT {
        let held = server.begin(server.get("/").user(user).used(used).hold("for ever")).await;
        server.handler.until("it runs", |seen| seen.running == 1).await;
        server.hang_up(held).await;
        assert_settled_at(&server, &gate, user, left).await;
    }
}

async fn after_a_broken_stream_the_larger_cost_stays(rig: &Rig) {
    let (server, gate) = rig.serve_gate(METERED);
    for ending in [Ending::Error, Ending::Panic, Ending::Never] {
        for (user, used, left) in CUT_SHORT {
            let user = format!("{user}-{ending:?}");
            let request = server.get("/").user(&user).used(used).stream(&user).ending(ending);
            let stream = request.open().await.unwrap();
            server.handler.release(&user);
            match ending {
                Ending::Never => drop(stream),
                _ => assert!(stream.finish().await.is_err()),
            }
            assert_settled_at(&server, &gate, &user, left).await;
        }
    }
}

async fn the_estimate_is_returned_if_the_handler_never_ran(rig: &Rig) {
    let rules = format!("{METERED}\nroutes.'/off' = {{ degraded = true, fallback.status = 200 }}");
    let (server, gate) = rig.serve_gate(&rules);
    assert_eq!(server.get("/").user("ann").status().await, 200);
    assert!(server.get("/off").user("ann").await.header("x-degraded").is_some());
    until_left(&gate, "ann", 80).await;
    assert_eq!(server.handler.runs(), 1);
}

async fn a_report_reaches_both_of_two_gates(rig: &Rig) {
    let in_memory = METERED.replace("metered", "store = 'memory', metered");
    let gates = [rig.gate(METERED), rig.gate(&in_memory)];
    let server = rig.serve_site(Site::default().layers(gates.each_ref().map(Layer::from)));
    assert_eq!(server.get("/").user("ann").used(7).status().await, 200);
    for gate in &gates {
        until_left(gate, "ann", 93).await;
    }
}

async fn parallel_guesses_get_only_the_burst(rig: &Rig) {
    let server = rig.serve(&one_limit(LOGIN));
    let guess = server.post("/").user("ann").answer(401).hold("all");
    let (statuses, ()) = tokio::join!(at_once(vec![guess.clone(); 100]), async {
        server.handler.until("all are decided", |seen| seen.departed + seen.running == 100).await;
        server.handler.release("all");
    });
    assert_eq!(statuses, [&[401; 5][..], &[429; 95]].concat());
    guess.await.assert_limited_by("only");
}

async fn only_the_listed_statuses_are_charged(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(LOGIN));
    for (status, left) in [(200, 5), (401, 4), (200, 4), (500, 4), (403, 3), (302, 3), (200, 3)] {
        assert_eq!(server.post("/").user("ann").answer(status).status().await, status);
        until_left(&gate, "ann", left).await;
    }
}

async fn a_closure_sets_the_cost(rig: &Rig) {
    let builder = rig.builder(&one_limit("rate = '10/day'"));
    let server = rig.serve_built(builder.cost_fn("only", |request| request.query()?.parse().ok()));
    for (target, left) in [("/?4", 6), ("/", 5), ("/?0", 5)] {
        assert_eq!(server.get(target).await.left_of(), (left, 10));
    }
    for (target, may_fit) in [("/?6", true), ("/?11", false), ("/?18446744073709551615", false)] {
        let refused = server.get(target).await;
        assert_eq!((refused.status, refused.header("retry-after").is_some()), (429, may_fit));
    }
    assert_eq!(server.get("/?5").await.left_of(), (0, 10));
}
