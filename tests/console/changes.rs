//! What each change does on one replica.

use std::time::Duration;

use limiter_testkit::{Logs, RedisServer};
use serde_json::{Value, json};

use crate::support::*;

const BY_USER: &str = "limits.api = { rate = '5/day', key = 'user' }\nroutes.'*'.limits = ['api']";
const AS_ANN: &[(&str, &str)] = &[("x-user", "ann")];
const AS_BOB: &[(&str, &str)] = &[("x-user", "bob")];

fn quota(rate: &str, key: impl Into<Value>) -> Value {
    json!({ "action": "quota", "limit": "API", "rate": rate, "key": key.into() })
}

/// Runs `test` on both frameworks, in memory and on Redis.
fn everywhere(rules: &str, test: impl Fn(&Replica)) {
    for framework in BOTH {
        test(&Replica::start(framework, rules));
        let redis = RedisServer::start();
        test(&Replica::start(framework, &(store(&redis.url()) + rules)));
    }
}

#[test]
fn a_block_refuses_an_address_a_network_or_a_user_until_it_is_undone() {
    everywhere(BY_USER, |replica| {
        let changes = [ANN, " 2001:DB8::7/32", "User:ann"].map(|who| replica.block(who));
        assert_eq!(
            [ANN, "2001:db8:1::1", "::ffff:192.0.2.1", BOB].map(|own| replica.status_of(own)),
            [403, 403, 403, 200]
        );
        assert_eq!([replica.status("/", AS_ANN), replica.status("/", AS_BOB)], [403, 200]);
        assert_eq!(changes[1]["text"], "block 2001:db8::/32");
        changes.iter().for_each(|change| drop(replica.undo(change)));
        assert_eq!([replica.status_of(ANN), replica.status("/", AS_ANN)], [200; 2]);
        assert_eq!(replica.try_call("undo", &json!({ "id": changes[0]["id"] })).0, 404);
    });
}

#[test]
fn an_allowed_client_is_not_limited_unless_it_is_blocked_too() {
    everywhere(BY_USER, |replica| {
        let allow = replica.change(json!({ "action": "allow", "who": "user:ann" }));
        assert_eq!([replica.passes(9, AS_ANN), replica.passes(9, AS_BOB)], [9, 5]);
        let block = replica.block("user:ann");
        assert_eq!(replica.passes(1, AS_ANN), 0);
        [allow, block].iter().for_each(|change| drop(replica.undo(change)));
        assert_eq!(replica.passes(9, AS_ANN), 5);
    });
}

#[test]
fn what_was_spent_under_a_raise_leaves_no_debt() {
    everywhere(BY_USER, |replica| {
        for (key, user) in [(json!("ann"), AS_ANN), (Value::Null, AS_BOB)] {
            assert_eq!(replica.passes(6, user), 5);
            let raise = replica.change(quota("40/day", key));
            assert_eq!(replica.passes(45, user), 40);
            replica.undo(&raise);
            let wait: u64 = replica.send("GET", "/", user, "").headers()["retry-after"]
                .to_str()
                .unwrap()
                .parse()
                .unwrap();
            assert!(wait <= 86_400 / 5, "{wait}");
        }
    });
}

#[test]
fn a_lower_quota_keeps_what_was_spent_and_the_latest_one_holds() {
    everywhere(BY_USER, |replica| {
        assert_eq!(replica.passes(1, AS_ANN), 1);
        replica.change(quota("blocked", "ann"));
        assert_eq!(replica.status("/", AS_ANN), 403);
        replica.change(quota("3/day", "ann"));
        assert_eq!([replica.passes(9, AS_ANN), replica.passes(9, AS_BOB)], [2, 5]);
        replica.change(quota("Unlimited", "ann"));
        assert_eq!(replica.passes(9, AS_ANN), 9);
    });
}

#[test]
fn a_raise_of_a_calendar_quota_goes_on_from_its_count() {
    let rules = "limits.api = { algorithm = 'calendar', rate = '5/month', key = 'user' }\nroutes.'*'.limits = ['api']";
    let (replica, _time) = Replica::on_clock(Framework::Axum, rules);
    assert_eq!(replica.passes(9, AS_ANN), 5);
    replica.change(quota("8/month", "ann"));
    assert_eq!(replica.passes(9, AS_ANN), 3);
}

#[test]
fn a_key_can_be_shown_and_reset_also_when_it_is_an_address_in_place_of_a_user() {
    everywhere(BY_USER, |replica| {
        for (key, headers) in
            [("ann", AS_ANN), ("user:bob", AS_BOB), (ANN, &[("x-forwarded-for", ANN)][..])]
        {
            let key = json!({ "limit": "api", "key": key });
            assert_eq!(replica.passes(3, headers), 3);
            assert_eq!(replica.call("show", key.clone())["remaining"], 2);
            replica.call("reset", key.clone());
            assert_eq!(replica.call("show", key)["remaining"], 5);
        }
        assert!(replica.changes().is_empty());
    });
}

#[test]
fn shadow_degrade_and_breaker_last_until_they_are_undone() {
    let rules = "limits.api.rate = '1/day'
                 backends.db = {}
                 routes.'/'.limits = ['api']
                 routes.'GET /feed'.fallback = { status = 203, body = 'old' }
                 routes.'/orders'.backend = 'db'";
    everywhere(rules, |replica| {
        let statuses = || ["/", "/feed", "/orders"].map(|path| replica.status(path, &[]));
        assert_eq!(statuses(), [200; 3]);
        let changes = [
            json!({ "action": "shadow", "limit": "api" }),
            json!({ "action": "degrade", "route": "get /feed" }),
            json!({ "action": "breaker", "backend": "DB", "state": "open" }),
        ];
        let changes = changes.map(|order| replica.change(order));
        assert_eq!(statuses(), [200, 203, 503]);
        changes.iter().for_each(|change| drop(replica.undo(change)));
        assert_eq!(statuses(), [429, 200, 200]);
    });
}

#[test]
fn a_change_is_logged_and_ends_after_an_hour_unless_said() {
    let logs = Logs::all_threads();
    let (replica, time) = Replica::on_clock(Framework::Axum, BY_USER);
    let brief = replica
        .change(json!({ "action": "block", "who": BOB, "for": "10min", "reason": "two\nlines" }));
    replica.block(ANN);
    time.advance(Duration::from_secs(600));
    replica.until_status(BOB, 200);
    assert_eq!(
        (replica.status_of(ANN), &replica.changes()[0]["seconds_left"]),
        (403, &json!(3_000))
    );
    time.advance(Duration::from_secs(3_000));
    replica.until_status(ANN, 200);
    let text = logs.text();
    let lines =
        Vec::from_iter(text.lines().filter(|line| line.contains(brief["id"].as_str().unwrap())));
    assert!(
        matches!(lines[..], [made, ended] if made.contains(r"two\nlines") && made.contains(BOB) && ended.contains("expired")),
        "{lines:?}"
    );
}

#[test]
fn changes_lie_over_a_reload_and_never_fail_one() {
    let replica = Replica::start(Framework::Actix, BY_USER);
    replica.block(ANN);
    replica.change(quota("1/day", "ann"));
    replica
        .gate
        .reload(config("limits.other.rate = '9/day'\nroutes.'*'.limits = ['other']"))
        .unwrap();
    assert_eq!((replica.status_of(ANN), replica.gate.snapshot().reloads), (403, 1));
    assert!(replica.changes()[1]["problem"].as_str().unwrap().contains("api"));
    replica.gate.reload(config(BY_USER)).unwrap();
    assert_eq!(replica.passes(3, AS_ANN), 1);
}

#[test]
fn a_change_that_hits_everyone_needs_a_confirmation() {
    let replica = Replica::start(Framework::Axum, BY_USER);
    let block = |who| json!({ "action": "block", "who": who });
    let sweeping = [
        block("0.0.0.0/0"),
        block("::/0"),
        block("::ffff:0:0/96"),
        block("128.0.0.0/1"),
        quota("1/day", ()),
        quota("blocked", ()),
        quota("unlimited", ()),
    ];
    for mut order in sweeping {
        assert_eq!(replica.try_call("changes", &order).1["code"], "needs_confirmation", "{order}");
        assert!(replica.changes().is_empty());
        order["yes"] = true.into();
        replica.undo(&replica.change(order));
    }
    replica.change(quota("900/day", ()));
    assert_eq!(replica.try_call("changes", &quota("50/day", ())).0, 409);

    let by_host = Replica::start(Framework::Axum, &BY_USER.replace("'user'", "'host'"));
    assert_eq!(by_host.try_call("changes", &quota("blocked", "shop.example")).0, 409);
}

#[test]
fn a_lower_base_quota_refills_nobody_whatever_the_plans_are() {
    let rules = BY_USER.replace("key =", "plans.free.rate = '2/day', key =");
    everywhere(&rules, |replica| {
        assert_eq!(replica.passes(6, AS_ANN), 5);
        let mut lower = quota("4/day", ());
        lower["yes"] = true.into();
        replica.change(lower);
        assert_eq!(replica.passes(6, AS_ANN), 0);
    });
}

#[test]
fn what_is_shown_of_a_key_says_when_its_plan_is_assumed() {
    let rules = BY_USER.replace("key =", "plans.pro.rate = '20/day', key =");
    let replica = Replica::start(Framework::Axum, &rules);
    let has_caveat = |plan: Option<&str>| {
        replica.call("show", json!({ "limit": "api", "key": "ann", "plan": plan }))["caveat"]
            .is_string()
    };
    assert_eq!([None, Some("prro"), Some("Pro")].map(has_caveat), [true, true, false]);
    assert!(replica.call("preview", quota("9/day", ()))["caveat"].is_string());
}

#[test]
fn a_quota_for_an_address_cannot_be_claimed_by_sending_it_as_a_value() {
    let replica = Replica::start(Framework::Axum, BY_USER);
    replica.change(quota("9/day", ANN));
    assert_eq!(
        [("x-user", ANN), ("x-forwarded-for", ANN)].map(|own| replica.passes(12, &[own])),
        [5, 9]
    );
}

#[test]
fn a_bad_change_is_refused_whole_with_its_cause() {
    let rules = "limits.api = { rate = '50/day', key = 'user' }
                 limits.site.rate = '5/s'
                 limits.all = { rate = '5/s', key = 'global' }
                 limits.pair = { rate = '5/s', key = ['user', 'route'] }
                 routes.'/big'.limits = [{ name = 'api', cost = 20 }]";
    let replica = Replica::start(Framework::Axum, rules);
    let block = |field: &str, value: Value| json!({ "action": "block", "who": ANN, field: value });
    for (order, cause) in [
        (block("who", "192.0.2.300".into()), "such as 192.0.2.7"),
        (block("who", "user:".into()), "id"),
        (block("for", "soon".into()), "for"),
        (block("for", "31day".into()), "30 days"),
        (block("reason", "a".repeat(201).into()), "200"),
        (block("fro", "1min".into()), "fro"),
        (json!({ "action": "nuke" }), "nuke"),
        (quota("fast", "ann"), "rate"),
        (quota("10/day", "ann"), "cost of 20"),
        (quota("90/day", ""), "empty"),
        (quota("90/day", "@3fa97c0e51b2d84"), "16 hex digits"),
        (
            json!({ "action": "quota", "limit": "all", "rate": "9/s", "key": "ann" }),
            "leave the key out",
        ),
        (json!({ "action": "quota", "limit": "site", "rate": "1/s", "key": "ann" }), "address"),
        (json!({ "action": "quota", "limit": "pair", "rate": "1/s", "key": "ann" }), "handle"),
        (json!({ "action": "shadow", "limit": "apo" }), "did you mean `api`"),
        (json!({ "action": "degrade", "route": "/bog" }), "/big"),
        (json!({ "action": "breaker", "backend": "db", "state": "open" }), "db"),
    ] {
        let (status, answer) = replica.try_call("changes", &order);
        assert!(
            status == 400 && answer["detail"].as_str().unwrap().contains(cause),
            "{order}: {answer}"
        );
    }
    assert!(replica.changes().is_empty());
}

#[test]
fn the_number_of_changes_is_bounded() {
    let replica = Replica::start(Framework::Axum, BY_USER);
    let blocks = Vec::from_iter((0..256).map(|user| replica.block(&format!("user:{user}"))));
    assert_eq!(replica.try_call("changes", &quota("9/day", "ann")).1["code"], "too_many_changes");
    replica.undo(&blocks[0]);
    replica.change(quota("9/day", "ann"));
}
