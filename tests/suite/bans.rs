//! Bans that grow.

use std::time::Duration;

use limiter_testkit::{eventually_async, proptest_config};
use limiter_tower::{Gate, Limit, ManualClock, Route};
use proptest::prelude::*;

use crate::harness::{PATIENCE, Request, Rig, SECOND, Server, at_once, one_limit};

cases!(both_stores:
    a_ban_outlasts_its_limit_and_doubles_the_next_time,
    every_algorithm_can_ban_and_a_reset_lifts_it,
    a_banned_request_is_charged_to_nothing,
    only_a_limits_own_refusal_of_what_was_really_spent_bans,
        the_wait_covers_the_limit_too,
    a_cost_above_the_burst_is_refused,
    a_hold_is_no_reason_for_a_ban_when_another_limit_refuses_too,
);

cases!(redis:
    a_ban_holds_on_every_replica_and_through_an_outage,
    a_ban_moves_from_memory_to_redis,
    a_hold_on_another_replica_is_no_reason_for_a_ban,
);

/// Sends `request` until it is refused, and returns the seconds that it is banned for.
async fn provoke(request: Request) -> u64 {
    let response = request.until_refused().await;
    response.assert_problem(429, "banned");
    response.number("retry-after")
}

async fn a_ban_outlasts_its_limit_and_doubles_the_next_time(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/s', ban = { for = '2s', max = '1h' }"));
    assert_eq!(provoke(server.get("/")).await, 2);
    rig.wait(2 * SECOND).await;
    assert_eq!(server.get("/").status().await, 200);
    assert_eq!(provoke(server.get("/")).await, 4);
    rig.wait(SECOND).await;
    assert!((1..=3).contains(&provoke(server.get("/")).await));
}

async fn every_algorithm_can_ban_and_a_reset_lifts_it(rig: &Rig) {
    for settings in [
        "rate = '1/min'",
        "algorithm = 'sliding_window', rate = '1/min'",
        "algorithm = 'calendar', rate = '1/h'",
    ] {
        let (server, gate) =
            rig.serve_gate(&one_limit(&format!("{settings}, key = 'user', ban.for = '1day'")));
        let limit = gate.limit("only").unwrap();
        limit.check("ann").await.unwrap();
        assert_eq!(provoke(server.get("/").user("ann")).await, 86_400, "{settings}");

        let is_banned =
            async || limit.peek("ann").await.unwrap().retry_after() > Some(3_600 * SECOND);
        eventually_async("the ban is stored", PATIENCE, is_banned).await;
        assert_eq!(limit.check("ann").await.unwrap_err().status(), 429);
        assert_eq!(server.get("/").user("bob").status().await, 200);
        limit.reset("ann").await.unwrap();
        assert_eq!(server.get("/").user("ann").status().await, 200, "{settings}");
    }
}

async fn a_banned_request_is_charged_to_nothing(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '2/day', key = 'user', ban.for = '1year' }
         limits.other = { rate = '9/day', key = 'user' }
         routes.'/dear'.limits = [{ name = 'only', cost = 2 }]
         routes.'/cheap'.limits = ['only', 'other']",
    );
    assert_eq!(server.get("/cheap").user("ann").status().await, 200);
    provoke(server.get("/dear").user("ann")).await;
    let is_banned = async || !gate.limit("only").unwrap().peek("ann").await.unwrap().is_allowed();
    eventually_async("the ban is stored", PATIENCE, is_banned).await;
    assert_eq!(server.get("/cheap").user("ann").times(5).await, [429; 5]);
    assert_eq!(gate.limit("other").unwrap().peek("ann").await.unwrap().remaining(), 8);
}

async fn only_a_limits_own_refusal_of_what_was_really_spent_bans(rig: &Rig) {
    let server = rig.serve(
        "limits.only = { algorithm = 'sliding_window', rate = '1/day', charge_on = [401], ban.for = '1year' }
         limits.other.rate = '1/day'
         routes.'*'.limits = ['only']
         routes.'/other'.limits = ['other']",
    );
    assert_eq!(server.get("/other").status().await, 200);
    server.get("/other").await.assert_limited_by("other");
    let held = server.begin(server.get("/").hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    server.get("/").await.assert_limited_by("only");
    server.handler.release("it");
    held.response().await;
    assert_eq!(server.get("/").answer(401).status().await, 401);
    server.get("/").await.assert_problem(429, "banned");
}

async fn a_cost_above_the_burst_is_refused(rig: &Rig) {
    let gate = rig.gate(&one_limit("rate = '5/day', key = 'user', ban.for = '1h'"));
    assert!(gate.limit("only").unwrap().check_cost("ann", 1_000).await.is_err());
}

const ONE_FAILURE: &str =
    "algorithm = 'sliding_window', rate = '1/day', charge_on = [401], ban.for = '1year'";

/// Checks that `path` on `other` is refused while `server` holds the only token, and that no ban follows.
async fn refuse_during_a_hold(rig: &Rig, server: &Server, other: &Server, path: &str) {
    let held = server.begin(server.get(path).hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    other.get(path).await.assert_problem(429, "rate_limited");
    server.handler.release("it");
    held.response().await;
    // This outlasts the refusals that each replica remembers.
    rig.wait(2 * SECOND).await;
    assert_eq!(server.get("/").status().await, 200);
}

async fn a_hold_is_no_reason_for_a_ban_when_another_limit_refuses_too(rig: &Rig) {
    let server = rig.serve(&format!(
        "limits.only = {{ {ONE_FAILURE} }}
         limits.other.rate = '1/day'
         routes.'*'.limits = ['only']
         routes.'/other'.limits = ['other']",
    ));
    refuse_during_a_hold(rig, &server, &server, "/other").await;
}

async fn a_hold_on_another_replica_is_no_reason_for_a_ban(rig: &Rig) {
    let [server, other] = [(); 2].map(|()| rig.serve(&one_limit(ONE_FAILURE)));
    refuse_during_a_hold(rig, &server, &other, "/").await;
}

async fn the_wait_covers_the_limit_too(rig: &Rig) {
    let server = rig.serve(&one_limit(
        "algorithm = 'sliding_window', rate = '1/day', status = 403, ban.for = '1h'",
    ));
    assert_eq!(server.get("/").status().await, 200);
    for _ in 0..4 {
        let refused = server.get("/").await;
        refused.assert_problem(403, "banned");
        assert_eq!(refused.number("retry-after").div_ceil(3_600), 24);
    }
}

const DAILY: &str = "rate = '1/min', key = 'user', ban = { for = '1day', max = '1year' }";

async fn a_ban_holds_on_every_replica_and_through_an_outage(rig: &Rig) {
    let (servers, gate) =
        ([(); 2].map(|()| rig.serve(&one_limit(DAILY))), rig.gate(&one_limit(DAILY)));
    let crowd = servers.iter().cycle().take(20).map(|server| server.get("/").user("ann"));
    assert_eq!(at_once(crowd).await.iter().filter(|status| **status == 200).count(), 1);
    let hours = async || {
        gate.limit("only")
            .unwrap()
            .peek("ann")
            .await
            .unwrap()
            .retry_after()
            .unwrap()
            .as_secs()
            .div_ceil(3_600)
    };
    eventually_async("many refusals at once make one ban", PATIENCE, async || hours().await == 24)
        .await;
    let late = rig.serve(&one_limit(DAILY));
    assert_eq!(provoke(late.get("/").user("ann")).await.div_ceil(3_600), 24);

    rig.redis().kill();
    // This outlasts the refusals that each replica remembers.
    rig.wait(2 * SECOND).await;
    for server in servers.iter().chain([&late]) {
        assert_eq!(provoke(server.get("/").user("ann")).await.div_ceil(3_600), 24);
    }
    assert_eq!(provoke(late.get("/").user("bob")).await, 86_400);
    rig.redis().restart();
    let limit = gate.limit("only").unwrap();
    let is_told = async || {
        limit.peek("bob").await.is_ok_and(|found| found.retry_after() > Some(3_600 * SECOND))
    };
    eventually_async("Redis hears of the new ban", PATIENCE, is_told).await;
}

async fn a_ban_moves_from_memory_to_redis(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(&format!("{DAILY}, store = 'memory'")));
    provoke(server.get("/").user("ann")).await;
    rig.time.advance(3_600 * SECOND);
    gate.reload(rig.config(&one_limit(DAILY))).unwrap();
    assert!(provoke(server.get("/").user("ann")).await.abs_diff(23 * 3_600) <= PATIENCE.as_secs());
}

#[test]
fn bans_agree_with_a_count_of_strikes() {
    use futures_util::FutureExt;
    const MAX: u64 = 40;
    let pauses =
        prop::collection::vec(prop_oneof![4 => Just(0), 3 => 0..12_u64, 1 => 30..90_u64], 1..80);
    proptest!(proptest_config(200), |(pauses in pauses)| {
        let time = ManualClock::new();
        let limit = Limit::sliding_window("1/s").ban(3 * SECOND, Duration::from_secs(MAX));
        let gate = Gate::builder().limit("only", limit).route("*", Route::new()).clock(time.clock());
        let limit = gate.build().unwrap().limit("only").unwrap();
        let (mut now, mut passed, mut ends, mut length) = (1_000, 0, 0, 0);
        for pause in pauses {
            time.advance(Duration::from_secs(pause));
            now += pause;
            if now >= ends && now == passed {
                length = if now < ends + MAX { MAX.min(2 * length) } else { 3 };
                ends = now + length;
            }
            let allowed = limit.check("ann").now_or_never().unwrap().is_ok();
            prop_assert_eq!(allowed, now >= ends);
            if allowed {
                passed = now;
            } else {
                let wait = limit.peek("ann").now_or_never().unwrap().unwrap().retry_after();
                prop_assert_eq!(wait, Some(Duration::from_secs(ends - now)));
            }
        }
    });
}
