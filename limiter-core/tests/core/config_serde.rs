//! A `Config` inside an app's own settings.

use limiter_core::{BackendConfig, BreakerConfig, Condition, Config, Gate, Limit, Reply, Route};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
struct Nested {
    port: u16,
    gate: Config,
}

#[derive(Debug, Serialize, Deserialize)]
struct Flat {
    port: u16,
    #[serde(flatten)]
    gate: Config,
}

const TOML: &str = "
    limits.api = { rate = '5/s', burst = 9, key = 'user', plans.7 = '50/s', when.query.v = 2 }
    backends.db.breaker.failure_ratio = 0.25
    routes.'GET /a/{id}' = { limits = ['api'], backend = 'db', fallback.body = 'no' }";

const JSON: &str = r#"
    "store": null,
    "limits": { "old": null, "api": {
        "rate": "5/s", "Burst": 9.0, "queue": null, "key": "user", "plans": { "7": "50/s" },
        "when": { "query": { "v": 2 } } } },
    "backends": { "db": { "breaker": { "failure_ratio": 0.25 } } },
    "routes": { "GET /a/{id}": { "limits": "api", "backend": "db", "fallback": { "body": "no" } } }"#;

const YAML: &str = "
limits:
  api: { rate: 5/s, burst: 9, queue: ~, key: user, plans: { 7: 50/s }, when: { query: { v: 2 } } }
backends:
  db:
    breaker: { failure_ratio: 0.25 }
routes:
  GET /a/{id}: { limits: [api], backend: db, fallback: { body: 'no' } }";

/// Both forms, because `Debug` leaves out some values, and the writer might miss a setting.
fn settings(config: &Config) -> String {
    format!("{config:?} {:?}", serde_json::to_string(config).ok())
}

fn from_json(text: &str) -> Result<Config, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}

#[test]
fn every_format_gives_what_the_file_gives_nested_or_flattened() {
    let nested_yaml = format!("port: 1\ngate:{}", YAML.replace('\n', "\n  "));
    let read = [
        toml::from_str::<Nested>(&format!("port = 1\n[gate]{TOML}")).unwrap().gate,
        toml::from_str::<Flat>(&format!("port = 1{TOML}")).unwrap().gate,
        serde_json::from_str::<Nested>(&format!(r#"{{"port":1,"gate":{{{JSON}}}}}"#)).unwrap().gate,
        serde_json::from_str::<Flat>(&format!(r#"{{{JSON},"port":1}}"#)).unwrap().gate,
        serde_saphyr::from_str::<Nested>(&nested_yaml).unwrap().gate,
        serde_saphyr::from_str::<Flat>(&format!("port: 1{YAML}")).unwrap().gate,
    ];
    for config in read {
        assert_eq!(settings(&config), settings(&Config::from_toml(TOML).unwrap()));
        assert!(Gate::builder().config(config).check().unwrap().contains("5/s, burst 9"));
    }
    assert_eq!(settings(&from_json("null").unwrap()), settings(&Config::new()));
}

#[test]
fn what_the_file_and_code_have_set_comes_back_from_every_format() {
    let words =
        Condition::new().query("a.b", ["no", "true", "07", "null", "1e3"]).cookie("on", true);
    let gate = Config::from_toml(TOML).unwrap().shed(true).headers([]);
    let gate = gate.limit("on", Limit::token_bucket("1/s").when(words)).route("*", Route::new());
    let (expected, app) = (settings(&gate), Flat { port: 1, gate });
    let read = [
        Config::from_toml(&toml::to_string(&app.gate).unwrap()).unwrap(),
        toml::from_str::<Flat>(&toml::to_string(&app).unwrap()).unwrap().gate,
        serde_json::from_str::<Flat>(&serde_json::to_string(&app).unwrap()).unwrap().gate,
        serde_saphyr::from_str::<Flat>(&serde_saphyr::to_string(&app).unwrap()).unwrap().gate,
    ];
    read.iter().for_each(|config| assert_eq!(settings(config), expected));
}

#[test]
fn a_mistake_names_its_field_and_its_fix() {
    for (text, told) in [
        (
            r#"{"limits":{"a":{"rate":"1/s","brust":1}}}"#,
            "limits.a.brust: unknown key `brust`; did",
        ),
        (r#"{"limits":{"a":{"rate":"1/s","brust":null}}}"#, "limits.a.brust: unknown key"),
        (r#"{"limits":{"a":{"rate":null}}}"#, "limits.a.rate: is required; add it"),
        (r#"{"limits":{"a":{"rate":"1/s","burst":-1}}}"#, "limits.a.burst: expected a whole"),
        (r#"{"limits":{"a":{"rate":"1/s","rate":null}}}"#, "limits.a.rate: is given twice"),
        (r#"{"routes":{"/a":{},"/a":{}}}"#, r#"routes."/a": is given twice"#),
        (r#"{"client":{"deny":[null]}}"#, "client.deny: expected text in quotes, found null"),
        ("[]", "expected a table, found array"),
    ] {
        let error = from_json(text).unwrap_err();
        assert!(error.starts_with(told), "{error}");
    }
    let error = serde_saphyr::from_str::<Config>(&YAML.replace("burst", "brust")).unwrap_err();
    assert!(error.to_string().contains("limits.api.brust: unknown key"), "{error}");
    let config = serde_saphyr::from_str(&YAML.replace("burst: 9", "burst: 0")).unwrap();
    let error = Gate::builder().config(config).build().unwrap_err();
    assert_eq!((error.field(), error.line()), ("limits.api.burst", None));
}

#[test]
fn depth_and_size_are_bounded() {
    let deep = format!(r#"{{"client":{{"deny":{}"#, "[".repeat(100_000));
    assert!(from_json(&deep).unwrap_err().starts_with("client.deny: is nested more than 16"));
    let endless = serde::de::value::SeqDeserializer::<_, serde::de::value::Error>::new;
    let error = Config::deserialize(endless(std::iter::repeat("a"))).unwrap_err();
    assert!(error.to_string().contains("at most 16 MiB"), "{error}");

    let overrides = (0..100_000).map(|n| format!(r#""tenant-{n}":{{"rate":"2000000/month"}}"#));
    let overrides = Vec::from_iter(overrides).join(",");
    let text = format!(r#"{{"limits":{{"a":{{"rate":"1/s","overrides":{{{overrides}}}}}}}}}"#);
    assert!(serde_json::to_string(&from_json(&text).unwrap()).unwrap() == text);
}

#[test]
fn a_setting_that_a_file_cannot_hold_is_an_error_and_is_not_dropped() {
    let fallback = |reply| Config::new().route("*", Route::new().fallback(reply));
    let nan = BackendConfig::new().breaker(BreakerConfig::new().failure_ratio(f64::NAN));
    let twice = Limit::token_bucket("1/s").when(Condition::new().user(true).user("ann"));
    for (config, field) in [
        (fallback(Reply::new(200).with_header("a", "b")), r#"routes."*".fallback"#),
        (fallback(Reply::new(200).with_body("a/b", &[255][..])), r#"routes."*".fallback.body"#),
        (Config::from_toml(TOML).unwrap().limit("api", Limit::token_bucket("1/s")), "limits.api"),
        (Config::new().limit("a", twice), "limits.a.when.user"),
        (Config::new().backend("db", nan), "backends.db.breaker.failure_ratio"),
    ] {
        let error = serde_json::to_string(&config).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{field}: ")), "{error}");
    }
}
