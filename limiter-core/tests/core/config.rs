//! The file and the builder: what they accept, and how they tell a mistake.

use std::fs;

use limiter_core::{
    Audience, BackendConfig, BreakerConfig, ClientConfig, Concurrency, Config, ConfigError, Gate,
    KeyPart, Limit, Plan, Priority, Reply, Route,
};

use crate::support::*;

const FILE: &str = r#"[client]
trusted_proxies = ["10.0.0.0/8", "unix"]
ipv6_prefix = 56

[responses]
headers = ["x-ratelimit"]

[limits.per_ip]
rate = "100/s"
burst = 200
key = ["ip", "header:x-tenant"]
max_keys = 1_000
except = ["192.0.2.0/24"]

[limits.exports]
algorithm = "leaky_bucket"
rate = "5/min"
queue = 20
max_wait = "2min"
key = "global"

[limits.tokens]
rate = "60/h"
plans.internal = "unlimited"
plans.pro = { rate = "900/h", burst = 300 }
shadow = true
metered = true
charge_on = [200, 206]

[backends.db]
timeout = "2s"
breaker = { failure_ratio = 0.25, min_calls = 10, window = "9s", probes = 2 }
concurrency = 64
max_hold = "45s"

[routes."*"]
limits = ["per_ip"]

[routes."GET /products/{id}"]
limits = [{ name = "exports", cost = 3 }]
backend = "db"
fallback = { status = 200, content_type = "application/json", body = '[]' }
stale = { max_age = "7min", audience = "public" }
priority = "low"
degraded = true
expose = true

[routes."/healthz"]
exempt = true
"#;

fn summary(text: &str) -> String {
    Gate::from_toml(text).unwrap().to_string()
}

/// Replaces `right` in `file` by `wrong`, and expects an error on the last line of that.
#[track_caller]
fn assert_rejected(file: &str, right: &str, wrong: &str, field: &str, hint: &str) -> ConfigError {
    let (before, after) = file.split_once(right).unwrap();
    let line = format!("{before}{wrong}").lines().count();
    let error = Gate::from_toml(&format!("{before}{wrong}{after}")).expect_err(wrong);
    assert_eq!((error.line(), error.field()), (Some(line), field), "{error}");
    let text = error.to_string();
    assert!(text.starts_with(&format!("line {line}: {field}")) && text.contains(hint), "{text}");
    error
}

#[test]
fn the_file_and_the_builder_give_the_same_gate() {
    let key = [KeyPart::Ip, KeyPart::Header("x-tenant".into())];
    let exports = Limit::leaky_bucket("5/min").queue(20).max_wait(2 * MINUTE);
    let fallback = Reply::new(200).with_body("application/json", "[]");
    let products = Route::new().limit_at_cost("exports", 3).backend("db").fallback(fallback);
    let products = products.stale(7 * MINUTE, Audience::Public).priority(Priority::Low);
    let db = BackendConfig::new().concurrency(Concurrency::Fixed(64)).max_hold(45 * SECOND);
    let per_ip = Limit::token_bucket("100/s").burst(200).key(key).max_keys(1_000);
    let breaker = BreakerConfig::new().failure_ratio(0.25).min_calls(10).window(9 * SECOND);
    let tokens = Limit::token_bucket("60/h").plan("internal", Plan::unlimited());
    let tokens = tokens.plan("pro", Plan::rate("900/h").burst(300)).shadow().metered();
    let config = Config::new()
        .client(ClientConfig::new().trusted_proxies(["10.0.0.0/8", "unix"]).ipv6_prefix(56))
        .limit("per_ip", per_ip.except(["192.0.2.0/24"]))
        .limit("exports", exports.key([KeyPart::Global]))
        .limit("tokens", tokens.charge_on([200, 206]))
        .backend("db", db.timeout(2 * SECOND).breaker(breaker.probes(2)))
        .route("*", Route::new().limit("per_ip"))
        .route("GET /products/{id}", products.degraded(true).expose())
        .route("/healthz", Route::new().exempt());
    // The summary leaves some settings out, and only a file has an origin.
    let settings = |c: &Config| format!("{c:?}").split_once("origin").unwrap().0.to_owned();
    assert_eq!(settings(&config), settings(&Config::from_toml(FILE).unwrap()));
    let summary = summary(FILE);
    assert_eq!(Gate::builder().config(config).build().unwrap().to_string(), summary);
    for fact in ["100/s, burst 200, by ip + header:x-tenant", "queue 10", "cost 3", "timeout 2s"] {
        assert!(summary.contains(fact), "{summary}");
    }
}

#[test]
fn the_file_and_the_builder_tell_a_mistake_alike() {
    let limit = |limit| Gate::builder().limit("per_ip", limit);
    let probes = BackendConfig::new().breaker(BreakerConfig::new().probes(0));
    let route = limit(Limit::token_bucket("1/s")).route("*", Route::new().limit("per_pi"));
    for (right, wrong, builder) in [
        ("100/s", "100", limit(Limit::token_bucket("100"))),
        ("burst = 200", "burst = 0", limit(Limit::token_bucket("1/s").burst(0))),
        ("probes = 2", "probes = 0", Gate::builder().backend("db", probes)),
        ("= 56", "= 129", Gate::builder().client(ClientConfig::new().ipv6_prefix(129))),
        (r#"["per_ip"]"#, r#"["per_pi"]"#, route),
    ] {
        let from_file = Gate::from_toml(&FILE.replace(right, wrong)).unwrap_err();
        let (line, built) = (from_file.line().unwrap(), builder.build().unwrap_err());
        assert_eq!(from_file.to_string(), format!("line {line}: {built}"));
    }
}

#[test]
fn case_spaces_line_ends_and_a_byte_order_mark_change_nothing() {
    for (plain, typed) in [
        ("\n", "\r\n"),
        ("[client]", "\u{feff}[client]"),
        ("100/s", " 100 Per Second "),
        ("100/s", "100r/s"),
        ("5/min", "5 / M"),
        ("2min", "2m"),
        ("2s", " 2000 MS"),
        ("leaky_bucket", "Leaky Bucket"),
        ("header:x-tenant", " Header: X-Tenant "),
        ("global", "GLOBAL"),
        ("unix", " Unix"),
        ("burst", "Burst"),
        ("GET /", " get  /"),
        (r#"["per_ip"]"#, r#"" Per_IP ""#),
    ] {
        assert!(FILE.contains(plain));
        assert_eq!(summary(&FILE.replace(plain, typed)), summary(FILE), "{typed:?}");
    }
}

#[test]
fn an_unknown_key_or_name_is_told_with_the_nearest_one() {
    for (right, wrong, field, nearest) in [
        ("[responses]", "[response]", "response", "responses"),
        ("trusted_proxies", "trusted_proxy", "client.trusted_proxy", "trusted_proxies"),
        ("x-ratelimit", "x-rate-limit", "responses.headers", "x-ratelimit"),
        ("burst", "brust", "limits.per_ip.brust", "burst"),
        ("100/s", "100/secnod", "limits.per_ip.rate", "second"),
        ("header:", "haeder:", "limits.per_ip.key", "header"),
        ("leaky_bucket", "leaky_buckt", "limits.exports.algorithm", "leaky_bucket"),
        ("min_calls", "min_call", "backends.db.breaker.min_call", "min_calls"),
        (r#"["per_ip"]"#, r#"["per_pi"]"#, r#"routes."*".limits"#, "per_ip"),
        (r#""db""#, r#""bd""#, r#"routes."GET /products/{id}".backend"#, "db"),
        ("GET /", "GTE /", r#"routes."GTE /products/{id}""#, "GET"),
        ("exempt", "exemt", r#"routes."/healthz".exemt"#, "exempt"),
    ] {
        assert_rejected(FILE, right, wrong, field, &format!("did you mean `{nearest}`"));
    }
}

#[test]
fn a_zero_a_bare_number_or_a_value_out_of_range_is_told_with_its_fix() {
    let products = |key| format!(r#"routes."GET /products/{{id}}".{key}"#);
    for (right, wrong, field, hint) in [
        ("100/s", "0/s", "limits.per_ip.rate", "at least 1"),
        ("100/s", "100/0s", "limits.per_ip.rate", "longer than zero"),
        ("100/s", "100", "limits.per_ip.rate", "a count and a period"),
        (r#""100/s""#, "100", "limits.per_ip.rate", "a count and a period"),
        ("100/s", "18446744073709551615/s", "limits.per_ip.rate", "at most"),
        ("burst = 200", "burst = 0", "limits.per_ip.burst", "at least 1"),
        ("burst = 200", "burst = -1", "limits.per_ip.burst", "whole number"),
        ("burst = 200", "burst = 1.5", "limits.per_ip.burst", "whole number"),
        ("burst = 200", "burst = 9223372036854775807", "limits.per_ip.burst", "too large"),
        ("burst = 200", "queue = 5", "limits.per_ip.queue", "leaky_bucket"),
        ("1_000", "0", "limits.per_ip.max_keys", "from 1"),
        (r#"["ip", "header:x-tenant"]"#, "[]", "limits.per_ip.key", "global"),
        ("header:x-tenant", "header:", "limits.per_ip.key", "header:NAME"),
        ("header:x-tenant", "param:nope", "limits.per_ip.key", "{nope}"),
        ("/24", "/33", "limits.per_ip.except", "10.0.0.0/8"),
        ("queue = 20", "queue = 0", "limits.exports.queue", "above zero"),
        ("queue = 20", "burst = 20", "limits.exports.burst", "queue"),
        ("2min", "0s", "limits.exports.max_wait", "above zero"),
        ("10.0.0.0/8", "proxy", "client.trusted_proxies", "10.0.0.0/8"),
        ("= 56", "= 0", "client.ipv6_prefix", "1 to 128"),
        (r#""2s""#, "2", "backends.db.timeout", "a number and a unit"),
        ("2s", "0s", "backends.db.timeout", "1ms"),
        ("0.25", "0", "backends.db.breaker.failure_ratio", "above 0"),
        ("0.25", "50", "backends.db.breaker.failure_ratio", "at most 1"),
        ("0.25", "nan", "backends.db.breaker.failure_ratio", "0.5"),
        ("min_calls = 10", "min_calls = 0", "backends.db.breaker.min_calls", "at least 1"),
        ("9s", "0s", "backends.db.breaker.window", "1ms"),
        ("cost = 3", "cost = 0", &products("limits"), "at least 1"),
        ("cost = 3", "cost = 12", &products("limits"), "never fits"),
        ("status = 200", "status = 65736", &products("fallback.status"), "200 to 599"),
        ("/healthz", "healthz", "routes.healthz", "starts with `/`"),
        ("exempt = true", "exempt = 1", r#"routes."/healthz".exempt"#, "true or false"),
        ("burst = 200", "burst = = 200", "", "not valid TOML"),
    ] {
        assert_rejected(FILE, right, wrong, field, hint);
    }
}

#[test]
fn an_overload_setting_that_cannot_work_is_told_with_its_fix() {
    let products = |key| format!(r#"routes."GET /products/{{id}}".{key}"#);
    let post = "[routes.'POST /a']\nstale = { max_age = '1s', audience = 'user' }";
    let after = |line| format!("exempt = true\n{line}");
    for (right, wrong, field, hint) in [
        ("= 64", "= 0", "backends.db.concurrency", "1"),
        ("= 64", "= -1", "backends.db.concurrency", "number"),
        ("= 64", "= 'atuo'", "backends.db.concurrency", "auto"),
        ("45s", "0s", "backends.db.max_hold", "1ms"),
        ("7min", "0s", &products("stale.max_age"), "1ms"),
        (r#", audience = "public""#, " ", &products("stale.audience"), "public"),
        ("public", "pubic", &products("stale.audience"), "did you mean `public`"),
        (r#""low""#, "'hihg'", &products("priority"), "did you mean `high`"),
        ("degraded = true", "degraded = 1", &products("degraded"), "true or false"),
        ("exempt = true", &after(post), r#"routes."POST /a".stale"#, "GET"),
        ("= 64", "= 64\nqueue = 0", "backends.db.queue", "from 1"),
        ("= 64", "= 64\nmax_wait = '0s'", "backends.db.max_wait", "1ms"),
        ("concurrency = 64", "queue = 9", "backends.db.queue", "`concurrency`"),
        ("concurrency = 64", "warm_up = '9s'", "backends.db.warm_up", "`concurrency`"),
        ("= 64", "= 64\nshare_by = 'usr'", "backends.db.share_by", "did you mean `user`"),
        ("= 64", "= 64\nshare_by = 'custom:org'", "backends.db.share_by", "key_fn"),
        ("= 64", "= 64\nshare_by = 'param:org'", "backends.db.share_by", "{org}"),
        ("[responses]", "[responses]\nstale_max_bytes = 0", "responses.stale_max_bytes", "1"),
        ("= 56", "= 56\ncredential_headers = ['x token']", "client.credential_headers", "header"),
    ] {
        assert_rejected(FILE, right, wrong, field, hint);
    }
}

#[test]
fn a_missing_setting_is_told_where_it_belongs() {
    let rateless = Gate::from_toml(&FILE.replace(r#"rate = "100/s""#, "")).unwrap_err();
    assert_eq!((rateless.line(), rateless.field()), (Some(8), "limits.per_ip.rate"));
    let unbounded = FILE.replace("queue = 20\nmax_wait = \"2min\"", "");
    let error = Gate::from_toml(&unbounded).unwrap_err().to_string();
    assert!(error.starts_with("line 16: limits.exports") && error.contains("max_wait"), "{error}");
    assert_eq!(Gate::from_toml("").unwrap_err().field(), "routes");
    assert_eq!(Gate::from_toml("overload.shed = 1").unwrap_err().field(), "overload.shed");
}

#[test]
fn a_wrong_plan_or_way_of_charging_is_told_with_its_fix() {
    for (line, field, hint) in [
        ("plans.pro = 'unlimted'", "plans.pro", "unlimited"),
        ("plans.pro = { rate = '0/s' }", "plans.pro.rate", "at least 1"),
        ("plans.pro = { rate = '9/s', brust = 1 }", "plans.pro.brust", "did you mean `burst`"),
        ("plans.pro = { rate = '9/s', queue = 1 }", "plans.pro.queue", "leaky_bucket"),
        ("shadow = 1", "shadow", "true or false"),
        ("metered = 'yes'", "metered", "true or false"),
        ("charge_on = []", "charge_on", "status"),
        ("charge_on = [65937]", "charge_on", "599"),
    ] {
        let (wrong, field) = (format!("burst = 200\n{line}"), format!("limits.per_ip.{field}"));
        assert_rejected(FILE, "burst = 200", &wrong, &field, hint);
    }
}

#[test]
fn an_error_from_a_file_names_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("limits.toml");
    let error = || Gate::from_file(&path).unwrap_err().to_string();
    assert!(error().starts_with(&format!("{}: cannot read", path.display())));
    for wrong in ["burst = 0", "brust = 200"] {
        let text = FILE.replace("burst = 200", wrong).replace('\n', "\r\n");
        fs::write(&path, format!("\u{feff}{text}")).unwrap();
        assert!(error().starts_with(&format!("{}: line 10: ", path.display())), "{}", error());
    }
    fs::write(&path, FILE).unwrap();
    assert_eq!(Gate::from_file(&path).unwrap().to_string(), summary(FILE));
}

#[cfg(not(feature = "redis"))]
#[test]
fn a_store_asks_for_the_cargo_feature() {
    assert_rejected(FILE, "[responses]", "[store]", "store", r#"feature "redis""#);
}

#[cfg(feature = "redis")]
mod store {
    use limiter_core::{Redis, StoreConfig, TlsConfig};
    use limiter_testkit::{Logs, RedisServer};

    use super::*;

    fn url(server: &RedisServer) -> String {
        format!("redis://:hunter2@{}", server.addr())
    }

    fn file(server: &RedisServer) -> String {
        format!("[store]\nurl = \"{}\"\nprefix = \"shop\"\ntimeout = \"30s\"\n{FILE}", url(server))
    }

    #[test]
    fn mistakes_are_told_without_the_password() {
        let server = RedisServer::start();
        let timeout = r#"timeout = "30s""#;
        let misplaced_url = format!("store = {:?}", url(&server));
        for (right, wrong, field, hint) in [
            ("redis://", "http://", "store.url", "redis://"),
            ("url =", "uri =", "store.uri", "did you mean `url`"),
            ("\"redis://", "redis://", "", "not valid TOML"),
            ("shop", "", "store.prefix", "1 to 64"),
            ("shop", "{shop}", "store.prefix", "letters"),
            ("30s", "0s", "store.timeout", "1ms"),
            (timeout, "replicas = 0", "store.replicas", "from 1"),
            (timeout, r#"on_outage = "alow""#, "store.on_outage", "did you mean `allow`"),
            ("burst = 200", &misplaced_url, "limits.per_ip.store", "memory"),
            ("burst = 200", r#"store = "memroy""#, "limits.per_ip.store", "did you mean `memory`"),
        ] {
            let error = assert_rejected(&file(&server), right, wrong, field, hint);
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        }
        let error = Gate::from_toml(&file(&server).replace("prefix = \"shop\"", "")).unwrap_err();
        assert_eq!((error.line(), error.field()), (Some(1), "store.prefix"));
    }

    #[test]
    fn a_wrong_location_or_login_is_told_without_the_password() {
        let server = RedisServer::start();
        let (url, open) = (url(&server), server.url());
        for (wrong, field, hint) in [
            ("url_env = 'LIMITER_UNSET'".into(), "url_env", "LIMITER_UNSET is not set"),
            (format!("url_env = '{url}'"), "url_env", "is not set"),
            ("url_env = 'PATH'".into(), "url_env", "not a Redis URL"),
            ("cluster = []".into(), "cluster", "1 to 100"),
            (format!("cluster = ['{url}', 'hunter2']"), "cluster", "not a Redis URL"),
            (format!("cluster = ['{url}/1']"), "cluster", "database 0"),
            (format!("sentinel = {{ nodes = ['{url}'] }}"), "sentinel.master", ""),
            (format!("sentinel = {{ master = '', nodes = ['{url}'] }}"), "sentinel.master", "name"),
            ("sentinel = { master = 'main', nodes = [] }".into(), "sentinel.nodes", "1 to 100"),
            (format!("sentinel.node = ['{url}']"), "sentinel.node", "did you mean `nodes`"),
            (format!("url = '{open}'\npassword_env = 'hunter2'"), "password_env", "is not set"),
            (format!("url = '{open}'\npassword = 'hunter2'"), "password", "password_env"),
            (format!("url = '{open}'\nusername = 'ann'"), "username", "needs a password"),
            (format!("url = '{url}'\ntls = {{ ca_file = 'ca.pem' }}"), "tls", "rediss://"),
            (format!("url = '{url}'\ntls.cafile = 'a'"), "tls.cafile", "did you mean `ca_file`"),
        ] {
            let (right, field) = (format!("url = {url:?}"), format!("store.{field}"));
            let error = assert_rejected(&file(&server), &right, &wrong, &field, hint);
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_store_has_exactly_one_location() {
        for locations in ["", "url_env = 'URL'\ncluster = []"] {
            let text = format!("[store]\nprefix = 'shop'\n{locations}\n{FILE}");
            let error = Config::from_toml(&text).unwrap_err();
            assert_eq!((error.line(), error.field()), (Some(1), "store"));
            assert!(error.to_string().contains("exactly one of"), "{error}");
        }
    }

    #[test]
    fn the_file_and_the_builder_give_the_same_store() {
        let login = "username = 'ann'\npassword_env = 'PASSWORD'
                     tls = { ca_file = 'ca.pem', cert_file = 'own.pem', key_file = 'own.key' }";
        for (location, store) in [
            ("url_env = 'URL'", StoreConfig::url_env("URL", "shop")),
            ("cluster = ['a', 'b']", StoreConfig::cluster(["a", "b"], "shop")),
            (
                "sentinel = { master = 'm', nodes = ['a'] }",
                StoreConfig::sentinel("m", ["a"], "shop"),
            ),
        ] {
            let tls = TlsConfig::new().ca_file("ca.pem").client_cert("own.pem", "own.key");
            let store = store.username("ann").password_env("PASSWORD").tls(tls);
            let text = format!("[store]\nprefix = 'shop'\n{location}\n{login}\n{FILE}");
            let read = format!("{:?}", Config::from_toml(&text).unwrap());
            assert!(read.contains(&format!("{store:?}")), "{read}");
        }
    }

    #[tokio::test]
    async fn the_password_is_in_no_debug_output_and_no_log() {
        let (logs, server) =
            (Logs::all_threads(), RedisServer::start_with(&["--requirepass", "x"]));
        let (config, store) =
            (Config::from_toml(&file(&server)), StoreConfig::url(url(&server), "a"));
        let builder = Gate::builder().config(config.unwrap());
        let settings = format!("{builder:?} {store:?} {:?}", Redis::new(store.clone()).unwrap());
        let gate = builder.build().unwrap();
        let error = gate.ready().await.unwrap_err();
        let shown = format!("{settings} {gate} {gate:?} {error} {error:?} {}", logs.text());
        assert!(shown.contains("in Redis") && !shown.contains("hunter2"), "{shown}");
    }
}

#[test]
fn a_character_pasted_from_a_web_page_is_named() {
    for line in ["rate =\u{a0}'1/s'", "rate = “1/s”"] {
        let error = limiter_core::Gate::from_toml(&format!("[limits.a]\n{line}")).unwrap_err();
        assert_eq!(error.line(), Some(2));
        assert!(error.to_string().contains("no-break space or a curly quote"), "{error}");
    }
}
