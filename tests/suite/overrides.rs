//! Blocked plans, overrides by key, and quotas that come with an identity.

use limiter_tower::{Gate, Identity, KeyPart, Limit, Plan, Quota, Reason, Route};

use crate::harness::{Rig, SECOND, one_limit};

cases!(both_stores:
    a_block_wins_then_an_override_then_the_identity_then_the_plan,
    an_override_knows_its_key_in_any_spelling,
    an_identitys_quota_takes_on_the_limits_algorithm,
    what_was_spent_follows_a_user_from_quota_to_quota,
    a_shadow_blocks_nobody,
);

const RULES: &str = "rate = '2/day', key = 'user', plans = { pro = '5/day', suspended = 'blocked', staff = 'unlimited' }, \
                     overrides = { acme.rate = '7/day', free = 'unlimited', spam = 'blocked' }";

async fn a_block_wins_then_an_override_then_the_identity_then_the_plan(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(RULES));
    for (user, plan, quota, expected) in [
        ("ann", "pro", None, Ok(Some(5))),
        ("bob", "pro", Some("9/day"), Ok(Some(9))),
        ("cat", "staff", Some("9/day"), Ok(Some(9))),
        ("acme", "pro", Some("9/day"), Ok(Some(7))),
        ("acme", "staff", None, Ok(Some(7))),
        ("Acme", "pro", None, Ok(Some(5))),
        ("free", "pro", None, Ok(None)),
        ("spam", "staff", Some("9/day"), Err(())),
        ("acme", "Suspended", Some("9/day"), Err(())),
    ] {
        let response = quota
            .into_iter()
            .fold(server.get("/").user(user).plan(plan), |own, quota| own.quota(quota))
            .await;
        let identity = Identity::new(user).with_plan(plan);
        let identity = quota
            .into_iter()
            .fold(identity, |own, quota| own.with_quota("Only", quota.parse().unwrap()));
        let limit = gate.limit("only").unwrap().for_identity(&identity);
        let peeked = limit.peek(user).await.unwrap();
        if let Ok(size) = expected {
            assert_eq!(
                response.header("x-ratelimit-limit").map(|own| own.parse().unwrap()),
                size,
                "{user}"
            );
            assert_eq!(peeked.limit(), size.unwrap_or(u64::MAX));
        } else {
            response.assert_problem(403, "blocked");
            assert_eq!(
                (response.header("retry-after"), peeked.refusal().unwrap().reason()),
                (None, Reason::Blocked)
            );
            assert_eq!(limit.check(user).await.unwrap_err().status(), 403);
        }
    }
}

async fn an_override_knows_its_key_in_any_spelling(rig: &Rig) {
    let server = rig.serve_behind_proxy(
        "limits.ip = { rate = '2/day', overrides = { '2001:DB8::1' = 'blocked', '192.0.2.1' = '9/day' } }
         limits.shop = { rate = '2/day', key = 'param:id', overrides.7 = 'blocked' }
         routes = { '/'.limits = ['ip'], '/shop/{id}'.limits = ['shop'] }",
    );
    assert_eq!(server.get("/").client("2001:db8::ffff").status().await, 403);
    assert_eq!(server.get("/").client("::ffff:192.0.2.1").await.left_of(), (8, 9));
    assert_eq!(
        [server.get("/shop/0%37").status().await, server.get("/shop/8").status().await],
        [403, 200]
    );
}

async fn an_identitys_quota_takes_on_the_limits_algorithm(rig: &Rig) {
    rig.avoid_new_year("Asia/Tokyo").await;
    let rules = one_limit(
        "algorithm = 'calendar', rate = '1/year', time_zone = 'Asia/Tokyo', key = 'user'",
    );
    let server = rig.serve(&rules);
    let (usual, own) =
        (server.get("/").user("ann").await, server.get("/").user("bob").quota("3/year").await);
    assert_eq!(own.left_of(), (2, 3));
    assert!(own.number("x-ratelimit-reset").abs_diff(usual.number("x-ratelimit-reset")) < 60);
    // Neither can be a calendar's, so the limit's own applies.
    for (user, quota) in [("cat", "3/10min"), ("dan", "3 in flight")] {
        assert_eq!(server.get("/").user(user).quota(quota).await.left_of(), (0, 1));
    }
}

async fn what_was_spent_follows_a_user_from_quota_to_quota(rig: &Rig) {
    let server = rig.serve(&one_limit(RULES));
    let ann = || server.get("/").user("ann");
    assert_eq!(ann().times(3).await, [200, 200, 429]);
    assert_eq!(ann().quota("4/day").times(3).await, [200, 200, 429]);
    assert_eq!(ann().plan("pro").times(2).await, [200, 429]);
    assert_eq!(ann().quota("7/day").times(3).await, [200, 200, 429]);
}

async fn a_shadow_blocks_nobody(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(&format!("{RULES}, shadow = true")));
    assert_eq!(server.get("/").user("spam").status().await, 200);
    assert!(gate.limit("only").unwrap().check("spam").await.is_ok());
    assert_eq!(gate.snapshot().limits[0].refused, 2);
}

#[tokio::test]
async fn any_number_of_quotas_can_differ() {
    const USERS: u64 = 70_000;
    let overridden = |limit: Limit, user| {
        limit.override_for(format!("o{user}"), Plan::rate(format!("{user}/year")))
    };
    let limit = (1..=USERS).fold(Limit::token_bucket("1/day").key([KeyPart::User]), overridden);
    let gate = Gate::builder()
        .limit("only", limit)
        .route("*", Route::new().limit("only"))
        .build()
        .unwrap();
    let limit = gate.limit("only").unwrap();
    for user in 1..=USERS {
        let identity = Identity::new("")
            .with_quota("only", Quota::token_bucket(user, 999_999_999 * SECOND).unwrap());
        assert_eq!(
            limit.clone().for_identity(&identity).check(user).await.unwrap().remaining(),
            user - 1
        );
        assert_eq!(limit.check(format!("o{user}")).await.unwrap().remaining(), user - 1);
    }
}
