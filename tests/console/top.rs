//! The heaviest keys, and what is shown of them.

use std::time::Duration;

use limiter_testkit::{Logs, RedisServer};
use serde_json::{Value, json};

use crate::support::*;

fn rows(top: &[Value]) -> Value {
    top.iter()
        .map(|key| json!([key["label"], key["who"], key["admitted"], key["refused"]]))
        .collect()
}

#[test]
fn addresses_and_users_are_shown_with_their_counts_for_a_minute() {
    for framework in BOTH {
        let (replica, time) = Replica::on_clock(
            framework,
            "limits.api = { rate = '3/day', key = 'user' }\nroutes.'*'.limits = ['api']",
        );
        replica.passes(5, &[("x-user", "ann")]);
        replica.passes(2, &[("x-forwarded-for", "2001:db8::7")]);
        replica.passes(1, &[("x-forwarded-for", BOB)]);
        let expected = json!([
            ["ann", "user:ann", 3, 2],
            ["2001:db8::/64", "2001:db8::/64", 2, 0],
            [BOB, BOB, 1, 0]
        ]);
        time.advance(Duration::from_secs(55));
        assert_eq!(rows(&replica.top()), expected);
        time.advance(Duration::from_secs(5));
        assert!(replica.top().is_empty());
    }
}

#[test]
fn a_secret_key_is_masked_everywhere_and_can_be_acted_on() {
    const SECRET: &str = "sk-very-secret";
    let (redis, logs) = (RedisServer::start(), Logs::all_threads());
    let rules = store(&redis.url())
        + "limits.api = { rate = '3/day', key = 'header:x-api-key' }\nroutes.'*'.limits = ['api']";
    let ([seen, other], headers) =
        (BOTH.map(|framework| Replica::start(framework, &rules)), &[("x-api-key", SECRET)]);
    assert_eq!(seen.passes(4, headers), 3);
    limiter_testkit::eventually("the other replica hears of it", PATIENCE, || {
        !other.top().is_empty()
    });
    let top = other.top();
    assert_eq!(rows(&top), json!([["header:x-api-key •••", null, 3, 1]]));

    let key = json!({ "limit": "api", "key": top[0]["handle"] });
    assert_eq!(seen.call("show", key.clone())["remaining"], 0);
    other.call("reset", key.clone());
    limiter_testkit::eventually("it is forgiven", PATIENCE, || {
        seen.call("show", key.clone())["remaining"] == 3
    });
    for key in [&top[0]["handle"], &json!(SECRET)] {
        let block = other
            .change(json!({ "action": "quota", "limit": "api", "rate": "blocked", "key": key }));
        assert_eq!(
            [other.status("/", headers), other.status("/", &[("x-api-key", "sk-other")])],
            [403, 200]
        );
        let everything = format!(
            "{block} {} {} {}",
            other.call("status", Value::Null),
            stored(&redis),
            logs.text()
        );
        assert!(!everything.contains(SECRET), "{everything}");
        other.undo(&block);
    }
}

#[test]
fn a_very_long_key_is_cut_and_can_still_be_blocked() {
    let replica = Replica::start(
        Framework::Axum,
        "limits.api = { rate = '3/day', key = 'user' }\nroutes.'*'.limits = ['api']",
    );
    let user = "a".repeat(5_000);
    assert_eq!(replica.passes(1, &[("x-user", &user)]), 1);
    let key = &replica.top()[0];
    assert!(key["label"].as_str().unwrap().len() < 100 && key["who"].is_null(), "{key}");
    replica.change(
        json!({ "action": "quota", "limit": "api", "rate": "blocked", "key": key["handle"] }),
    );
    assert_eq!(replica.status("/", &[("x-user", &user)]), 403);
}

#[test]
fn a_preview_names_the_keys_that_a_quota_would_refuse_and_changes_nothing() {
    let (replica, time) = Replica::on_clock(
        Framework::Axum,
        "limits.site.rate = '1000/min'\nroutes.'*'.limits = ['site']",
    );
    time.advance(Duration::from_secs(59));
    assert!(replica.top().is_empty());
    replica.passes(60, &[("x-forwarded-for", ANN)]);
    replica.passes(10, &[("x-forwarded-for", BOB)]);
    let preview =
        replica.call("preview", json!({ "action": "quota", "limit": "site", "rate": "30/min" }));
    let refused = preview["would_refuse"].as_array().unwrap();
    assert_eq!(
        (refused.len(), &refused[0]["label"], &refused[0]["after_seconds"]),
        (1, &json!(ANN), &json!(60))
    );
    assert!(preview["hits_everyone"].is_string() && replica.changes().is_empty());
}
