//! The reader, the writer and the schema agree on every key, word and default.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::model::Config;
use super::store::OUTAGE_POLICIES;
use super::words::{self, Choices};

/// The keys of each table, by its name in the schema.
fn tables() -> BTreeMap<String, BTreeSet<String>> {
    use words::*;
    #[rustfmt::skip]
    let tables = [
        ("", ROOT), ("store", STORE), ("sentinel", SENTINEL), ("tls", TLS), ("client", CLIENT),
        ("responses", RESPONSES), ("overload", OVERLOAD), ("limit", LIMIT), ("plan", PLAN),
        ("ban", BAN), ("condition", CONDITION), ("backend", BACKEND), ("breaker", BREAKER),
        ("retry", RETRY),
        ("route", ROUTE), ("charge", CHARGE), ("fallback", FALLBACK), ("stale", STALE),
    ];
    let owned = |keys: &[&str]| keys.iter().map(|key| key.to_string()).collect();
    tables.into_iter().map(|(name, keys)| (name.to_owned(), owned(keys))).collect()
}

/// Between them these give every key a value that is not its default, as the writer spells it.
fn samples() -> Vec<Value> {
    let size = json!({ "rate": "5/s", "in_flight": 2, "burst": 3, "queue": 4, "max_wait": "5s" });
    let condition = json!({
        "user": true, "plan": ["a"], "method": ["GET"], "host": ["a.test"], "ip": ["::1"],
        "header": { "a": false }, "query": { "a.b": ["1", "2"] }, "cookie": { "c": true },
        "param": { "d": ["x"] },
    });
    let limit = json!({
        "algorithm": "calendar", "time_zone": "Europe/Berlin", "key": ["user", "header:a"],
        "max_keys": 6, "store": "memory", "on_outage": "allow", "except": ["::2"],
        "when": [condition], "unless": [{ "user": false }, { "plan": true }], "status": 503,
        "ban": { "for": "1min", "max": "1day" }, "shadow": true, "metered": true, "lease": false,
        "charge_on": [401, "5xx"], "rate": "7/month", "plans": { "a": size, "b": "unlimited" },
        "overrides": { "c": "blocked" },
    });
    let breaker = json!({
        "failure_ratio": 0.25, "min_calls": 2, "window": "3s", "open_for": "4s", "probes": 5,
        "slow_call": "6s", "consecutive_failures": 7,
    });
    let backend = json!({
        "timeout": "1s", "concurrency": 2, "max_hold": "3s", "share_by": ["ip"], "queue": 4,
        "max_wait": "5s", "warm_up": "6s", "breaker": breaker, "limits": ["b"], "max_pause": "7s",
        "retry": { "attempts": 2, "budget": 0.5, "backoff": "8s" },
    });
    let route = json!({
        "limits": ["a", { "name": "b", "cost": 2 }], "backend": "a", "priority": "high",
        "stale": { "max_age": "1h", "audience": "user" }, "degraded": false, "expose": true,
        "fallback": { "status": 203, "content_type": "a/b", "body": " c " }, "exempt": true,
    });
    let store = json!({
        "url": "redis://:hunter2@a", "prefix": "a", "username": "b", "password_env": "C",
        "tls": { "ca_file": "d", "cert_file": "e", "key_file": "f", "server_name": "g" },
        "password_file": "h", "replicas": 2,
        "timeout": "3s", "on_outage": "refuse",
    });
    let client = json!({
        "trusted_proxies": ["unix"], "header": "forwarded", "ipv6_prefix": 56,
        "credential_headers": ["a"], "deny": ["::3"], "except": ["::4"],
    });
    vec![
        json!({
            "store": store, "client": client, "overload": { "shed": false },
            "responses": { "headers": [], "stale_max_bytes": 2048 },
            "limits": { "a": limit, "b": size }, "routes": { "*": route, "/a": {} },
            "backends": { "a": backend, "b": { "concurrency": "auto", "breaker": false } },
        }),
        json!({ "store": { "url_env": "A", "prefix": "a" } }),
        json!({ "store": { "cluster": ["redis://a"], "prefix": "a" } }),
        json!({ "store": { "sentinel": { "master": "a", "nodes": ["redis://b"] }, "prefix": "a" } }),
    ]
}

fn schema() -> Value {
    serde_json::from_str(Config::json_schema()).unwrap()
}

fn rewritten(value: &Value) -> Value {
    serde_json::to_value(serde_json::from_value::<Config>(value.clone()).unwrap()).unwrap()
}

/// A key of a sample: the name of its table in the schema, its JSON pointer, and its own schema.
struct Setting<'a> {
    table: &'a str,
    key: &'a str,
    pointer: String,
    schema: &'a Value,
}

/// The keys of `sample` that the schema `root` describes.
fn settings<'a>(root: &'a Value, sample: &'a Value) -> Vec<Setting<'a>> {
    let (mut found, mut open) = (Vec::new(), vec![("", root, sample, String::new())]);
    while let Some((table, schema, value, pointer)) = open.pop() {
        if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
            open.push((name, &root["definitions"][name], value, pointer.clone()));
        }
        let branches = ["anyOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array());
        open.extend(branches.flatten().map(|branch| (table, branch, value, pointer.clone())));
        for (at, item) in value.as_array().into_iter().flatten().enumerate() {
            open.extend(
                schema.get("items").map(|own| (table, own, item, format!("{pointer}/{at}"))),
            );
        }
        for (key, item) in value.as_object().into_iter().flatten() {
            let pointer = format!("{pointer}/{}", key.replace('/', "~1"));
            let own = schema["properties"].get(key);
            found.extend(own.map(|schema| Setting {
                table,
                key,
                pointer: pointer.clone(),
                schema,
            }));
            let own = own.or(schema.get("additionalProperties"));
            open.extend(own.map(|own| (table, own, item, pointer)));
        }
    }
    found
}

#[test]
fn the_schema_has_the_keys_and_words_of_the_reader() {
    fn listed<T>(choices: Choices<T>) -> Value {
        choices.iter().map(|(word, _)| *word).collect()
    }
    let root = schema();
    let definitions = root["definitions"].as_object().unwrap();
    let all = definitions.iter().map(|(name, own)| (&**name, own)).chain([("", &root)]);
    let described = all.filter_map(|(name, table)| {
        let properties = table["properties"].as_object()?;
        assert_eq!(table["additionalProperties"], false, "{name}");
        for (key, own) in properties {
            assert!(own.get("description").or(own.get("$ref")).is_some(), "{name}.{key}");
        }
        Some((name.to_owned(), properties.keys().cloned().collect()))
    });
    assert_eq!(BTreeMap::from_iter(described), tables());
    for (name, choices) in [
        ("algorithm", listed(words::ALGORITHMS)),
        ("header_family", listed(words::HEADER_FAMILIES)),
        ("priority", listed(words::PRIORITIES)),
        ("audience", listed(words::AUDIENCES)),
        ("on_outage", listed(OUTAGE_POLICIES)),
    ] {
        assert_eq!(definitions[name]["enum"], choices);
    }
}

#[test]
fn every_key_is_written_as_it_was_read() {
    let (root, mut used) = (schema(), BTreeMap::<_, BTreeSet<_>>::new());
    for sample in samples() {
        assert_eq!(rewritten(&sample), sample);
        for Setting { table, key, .. } in settings(&root, &sample) {
            used.entry(table.to_owned()).or_default().insert(key.to_owned());
        }
    }
    assert_eq!(used, tables(), "a key is missing from the samples");
}

#[test]
fn a_default_in_the_schema_is_what_a_missing_key_means() {
    // The model keeps these as not given, and their defaults are applied later.
    let unresolved = ["/client/header", "/limits/a/key", "/limits/a/status", "/limits/a/time_zone"];
    let (root, sample) = (schema(), samples().remove(0));
    let mut checked = 0;
    for Setting { pointer, schema, .. } in settings(&root, &sample) {
        let Some(default) = schema.get("default").filter(|_| !unresolved.contains(&&*pointer))
        else {
            continue;
        };
        let [with_default, without] = [default.clone(), Value::Null].map(|value| {
            let mut sample = sample.clone();
            *sample.pointer_mut(&pointer).unwrap() = value;
            format!("{:?}", serde_json::from_value::<Config>(sample).unwrap())
        });
        assert_eq!(with_default, without, "{pointer}");
        checked += 1;
    }
    assert!(checked > 25, "{checked}");
}
