//! Sliding windows and calendar quotas, with everything that a bucket works with.

use std::time::Duration;

use limiter_testkit::eventually_async;

use crate::harness::{PATIENCE, Rig, SECOND, at_once, one_limit, until_left};

cases!(both_stores:
    each_passes_exactly_its_count_and_tells_what_is_left,
    each_is_charged_with_the_other_limits_or_not_at_all,
    each_settles_what_is_metered_and_spares_other_statuses,
    each_keeps_what_was_spent_through_plans_and_reloads,
    each_can_be_a_shadow,
    a_window_lets_a_client_in_again_when_it_said_it_would,
    a_fraction_has_a_burst_of_one,
);

cases!(memory: a_month_ends_at_midnight_in_its_zone, a_shorter_period_has_a_count_of_its_own);

cases!(tower_on_both_stores: a_long_count_outlives_a_look_under_a_shorter_period);

cases!(redis: all_algorithms_share_one_round_trip, each_brings_what_it_spent_in_memory_to_redis);

/// Runs `case` with the settings of a window and then of a calendar. It must add a rate by the year.
async fn for_each(rig: &Rig, case: impl AsyncFn(&str)) {
    case("algorithm = 'sliding_window', key = 'user'").await;
    rig.avoid_new_year("Asia/Tokyo").await;
    case("algorithm = 'calendar', key = 'user', time_zone = 'Asia/Tokyo'").await;
}

async fn each_passes_exactly_its_count_and_tells_what_is_left(rig: &Rig) {
    for_each(rig, async |own| {
        let headers = "responses.headers = ['x-ratelimit', 'ietf-draft-12']\n";
        let server =
            rig.serve(&(headers.to_owned() + &one_limit(&format!("{own}, rate = '20/year'"))));
        let first = server.get("/").user("ann").await;
        assert_eq!(
            (first.left_of(), first.header("ratelimit-policy")),
            ((19, 20), Some(r#""only";q=20;w=31536000"#))
        );
        let statuses = at_once(vec![server.get("/").user("ann"); 50]).await;
        assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 19);
        let refused = server.get("/").user("ann").await;
        refused.assert_limited_by("only");
        assert!(
            refused.number("retry-after").abs_diff(first.number("x-ratelimit-reset"))
                <= PATIENCE.as_secs()
        );
        assert_eq!(server.get("/").user("bob").status().await, 200);
    })
    .await;
}

async fn each_is_charged_with_the_other_limits_or_not_at_all(rig: &Rig) {
    for_each(rig, async |own| {
        let (server, gate) = rig.serve_gate(&format!(
            "limits = {{ only = {{ {own}, rate = '10/year' }}, bucket = {{ rate = '4/year', key = 'user' }} }}
             routes.'/cheap'.limits = ['only', {{ name = 'bucket', cost = 3 }}]
             routes.'/dear'.limits = [{{ name = 'only', cost = 8 }}, 'bucket']"
        ));
        let bucket = gate.limit("bucket").unwrap();
        assert_eq!(server.get("/cheap").user("ann").times(3).await, [200, 429, 429]);
        until_left(&gate, "ann", 9).await;
        assert_eq!(server.get("/dear").user("bob").times(3).await, [200, 429, 429]);
        assert_eq!(bucket.peek("bob").await.unwrap().remaining(), 3);
        for user in ["ann", "bob"] {
            bucket.reset(user).await.unwrap();
        }
    })
    .await;
}

async fn each_settles_what_is_metered_and_spares_other_statuses(rig: &Rig) {
    for_each(rig, async |own| {
        let (server, gate) = rig.serve_gate(&format!(
            "limits.only = {{ {own}, rate = '1000/year', metered = true, charge_on = ['2xx'] }}
             routes.'*'.limits = [{{ name = 'only', cost = 100 }}]"
        ));
        for (used, status, left) in
            [(30, 200, 970), (500, 502, 970), (0, 200, 970), (250, 200, 720), (900, 200, 0)]
        {
            assert_eq!(
                server.get("/").user("ann").used(used).answer(status).status().await,
                status
            );
            until_left(&gate, "ann", left).await;
        }
        server.get("/").user("ann").await.assert_limited_by("only");
    })
    .await;
}

async fn each_keeps_what_was_spent_through_plans_and_reloads(rig: &Rig) {
    for_each(rig, async |own| {
        let rules =
            |count| one_limit(&format!("{own}, rate = '{count}/year', plans.pro = '10/year'"));
        let (server, gate) = rig.serve_gate(&rules(3));
        let ann = || server.get("/").user("ann");
        assert_eq!(ann().times(4).await, [200, 200, 200, 429]);
        assert_eq!(ann().plan("pro").await.left_of(), (6, 10));
        assert_eq!(ann().status().await, 429);
        gate.reload(rig.config(&rules(6))).unwrap();
        assert_eq!(ann().times(3).await, [200, 200, 429]);
    })
    .await;
}

async fn each_can_be_a_shadow(rig: &Rig) {
    for_each(rig, async |own| {
        let (server, gate) =
            rig.serve_gate(&one_limit(&format!("{own}, rate = '2/year', shadow = true")));
        assert_eq!(server.get("/").user("ann").times(5).await, [200; 5]);
        eventually_async("three would be refused", PATIENCE, async || {
            gate.snapshot().limits[0].refused == 3
        })
        .await;
    })
    .await;
}

async fn a_window_lets_a_client_in_again_when_it_said_it_would(rig: &Rig) {
    let server = rig.serve(&one_limit("algorithm = 'sliding_window', rate = '1/2s'"));
    let refused = server.get("/").until_refused().await;
    refused.assert_limited_by("only");
    rig.wait(Duration::from_secs(refused.number("retry-after"))).await;
    assert_eq!(server.get("/").status().await, 200);
}

async fn a_fraction_has_a_burst_of_one(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '0.25/day'"));
    assert_eq!(server.get("/").await.left_of(), (0, 1));
    assert_eq!(server.get("/").await.number("retry-after").div_ceil(3_600), 4 * 24);
}

async fn a_month_ends_at_midnight_in_its_zone(rig: &Rig) {
    // The clock starts at 01:00 on the first of January in Berlin.
    let server = rig
        .serve(&one_limit("algorithm = 'calendar', rate = '2/month', time_zone = 'europe/berlin'"));
    assert_eq!(server.get("/").times(2).await, [200; 2]);
    let wait = server.get("/").await.number("retry-after");
    assert_eq!(wait, (31 * 24 - 1) * 3_600);
    rig.wait(Duration::from_secs(wait - 1)).await;
    assert_eq!(server.get("/").status().await, 429);
    rig.wait(SECOND).await;
    assert_eq!(server.get("/").await.number("x-ratelimit-reset"), 29 * 86_400);
}

async fn a_shorter_period_has_a_count_of_its_own(rig: &Rig) {
    for algorithm in ["sliding_window", "calendar"] {
        let rules = |rate| one_limit(&format!("algorithm = '{algorithm}', rate = '{rate}'"));
        let (server, gate) = rig.serve_gate(&rules("5/month"));
        assert_eq!(server.get("/").times(5).await, [200; 5]);
        gate.reload(rig.config(&rules("2/h"))).unwrap();
        assert_eq!(server.get("/").times(2).await, [200; 2]);
        assert_eq!(server.get("/").await.number("retry-after"), 3_600);
        gate.reload(rig.config(&rules("5/month"))).unwrap();
        assert!(server.get("/").await.number("retry-after") > 86_400);
    }
}

async fn a_long_count_outlives_a_look_under_a_shorter_period(rig: &Rig) {
    let settings = "algorithm = 'sliding_window', rate = '1/s', key = 'user', plans.pro = '2/day'";
    let (server, gate) = rig.serve_gate(&one_limit(settings));
    let ann = || server.get("/").user("ann").plan("pro");
    assert_eq!(ann().times(3).await, [200, 200, 429]);
    gate.limit("only").unwrap().peek("ann").await.unwrap();
    rig.wait(2 * SECOND).await;
    assert_eq!(ann().times(3).await, [429; 3]);
}

async fn all_algorithms_share_one_round_trip(rig: &Rig) {
    rig.avoid_new_year("UTC").await;
    let server = rig.serve(
        "limits.bucket.rate = '9/day'
         limits.window = { algorithm = 'sliding_window', rate = '9/day', ban.for = '1h' }
         limits.year = { algorithm = 'calendar', rate = '9/year' }
         limits.places = { algorithm = 'concurrency', in_flight = 9 }
         routes.'*'.limits = ['bucket', 'window', 'year', 'places']",
    );
    // A server that does not know the script yet is sent the first call twice.
    assert_eq!(server.get("/").status().await, 200);
    rig.redis().record_commands();
    assert_eq!(server.get("/").status().await, 200);
    let kinds = [
        ":bucket:bucket:",
        ":window:window:",
        ":ban:window:",
        ":calendar:year:",
        ":places:places:",
    ];
    // A call that frees or renews a place may come at any time, and is not counted.
    let mut calls = rig.redis().recorded_scripts(":v1:");
    calls.retain(|call| kinds[..4].iter().any(|kind| call.mentions(kind)));
    assert!(
        matches!(&calls[..], [only] if kinds.iter().all(|kind| only.mentions(kind))),
        "{calls:?}"
    );
}

async fn each_brings_what_it_spent_in_memory_to_redis(rig: &Rig) {
    for_each(rig, async |own| {
        let rules = |store| one_limit(&format!("{own}, rate = '3/year'{store}"));
        let (server, gate) = rig.serve_gate(&rules(", store = 'memory'"));
        assert_eq!(server.get("/").user("ann").times(2).await, [200; 2]);
        gate.reload(rig.config(&rules(""))).unwrap();
        assert_eq!(server.get("/").user("ann").times(2).await, [200, 429]);
    })
    .await;
}
