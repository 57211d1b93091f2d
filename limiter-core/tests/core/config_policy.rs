//! Conditions, client lists and statuses in the file and the builder.

use limiter_core::{ClientConfig, Condition, Config, Gate, Limit, Route};

fn file(line: &str) -> String {
    format!("routes.'/{{id}}'.limits = 'a'\n[limits.a]\nrate = '1/s'\n{line}")
}

#[test]
fn the_file_and_the_builder_give_the_same_summary() {
    let text = file(
        "when = [{ method = 'GET', query.max_id = true }, { param.id = [1, 2] }]
         unless = { user = false, header.x-pass = 'hunter2' }
         charge_on = [503, '4xx']
         status = 503
         [client]
         deny = ['203.0.113.0/24']
         except = '127.0.0.1'",
    );
    let limit = Limit::token_bucket("1/s")
        .when(Condition::new().method("GET").query("max_id", true))
        .when(Condition::new().param("id", ["1", "2"]))
        .unless(Condition::new().user(false).header("x-pass", "hunter2"));
    let config = Config::new()
        .client(ClientConfig::new().deny(["203.0.113.0/24"]).except(["127.0.0.1"]))
        .limit("a", limit.charge_on([503]).charge_on_classes([4]).status(503))
        .route("/{id}", Route::new().limit("a"));
    let summary = Gate::from_toml(&text).unwrap().to_string();
    assert_eq!(Gate::builder().config(config).build().unwrap().to_string(), summary);
    for fact in [
        "denied: 203.0.113.0/24\nno limits for: 127.0.0.1\n",
        "; when method is GET and query.max_id is present, or param.id is 1 | 2",
        "; unless user is absent and header.x-pass has a listed value",
        "; charged on [503, 4xx]",
        "; status 503",
    ] {
        assert!(summary.contains(fact), "{summary}");
    }
}

#[test]
fn a_mistake_is_told_with_its_place_and_fix() {
    for (line, field, hint) in [
        ("when = {}", "when", "such as { method"),
        ("when = []", "when", "remove it"),
        ("unless = [{ user = true }, {}]", "unless", "1 to 32 tests"),
        ("when = 'GET'", "when", "a table"),
        ("when.methd = 'GET'", "when.methd", "did you mean `method`"),
        ("when.method = 'GTE'", "when.method", "did you mean `GET`"),
        ("when.method = true", "when.method", "name some"),
        ("when.plan = []", "when.plan", "add a value"),
        ("when.plan = [true]", "when.plan", "text"),
        ("when = { user = true, query = {} }", "when.query", "query.NAME"),
        ("when.query = 'page'", "when.query", "query.NAME"),
        ("when.query.'' = 1", r#"when.query."""#, "needs a name"),
        ("when.header.'x y' = true", r#"when.header."x y""#, "name of a header"),
        ("when.header = { a = true, A = false }", "when.header.A", "twice"),
        ("when.host = 'a.test:8080'", "when.host", "no scheme, port or wildcard"),
        ("when.host = '*.a.test'", "when.host", "no scheme, port or wildcard"),
        ("unless.ip = '10.0.0.0/33'", "unless.ip", "10.0.0.0/8"),
        ("unless.param.name = true", "unless.param.name", "`{name}`"),
        ("charge_on = ['6xx']", "charge_on", "4xx"),
        ("charge_on = ['40x']", "charge_on", "4xx"),
        ("status = 200", "status", "400 to 599"),
        ("status = 65965", "status", "400 to 599"),
        ("ban = { max = '1h' }", "ban.for", "required"),
        ("overrides.acme = 'blokced'", "overrides.acme", "did you mean `blocked`"),
    ] {
        let error = Gate::from_toml(&file(line)).expect_err(line);
        assert_eq!((error.line(), error.field()), (Some(4), &*format!("limits.a.{field}")));
        assert!(error.to_string().contains(hint), "{error}");
    }
    for list in ["deny", "except"] {
        let error = Gate::from_toml(&file(&format!("[client]\n{list} = ['a']"))).unwrap_err();
        assert_eq!((error.line(), error.field()), (Some(5), &*format!("client.{list}")));
    }
}

#[test]
fn a_hundred_thousand_networks_or_overrides_are_read() {
    let networks = (0..100_000u32).map(|n| format!("'{}/31',", std::net::Ipv4Addr::from(n * 4)));
    let gate = Gate::from_toml(&format!("client.deny = [{}]", String::from_iter(networks)));
    assert!(gate.unwrap().to_string().ends_with("0.0.0.28/31 and 99992 more\n"));
    let overrides = String::from_iter((0..100_000).map(|n| format!("k{n} = '5/s'\n")));
    let text = file(&format!("[limits.a.overrides]\n{overrides}last = 'nope'"));
    assert_eq!(Config::from_toml(&text).unwrap_err().line(), Some(100_005));
}

#[test]
fn debug_output_has_no_key_of_an_override_and_no_value_of_a_condition() {
    let text = file("overrides.hunter2 = 'blocked'\nunless.header.x-token = 'hunter2'");
    let shown = format!("{:?}", Config::from_toml(&text).unwrap());
    assert!(!shown.contains("hunter2"), "{shown}");
    assert!(shown.contains("Blocked") && shown.contains("x-token"), "{shown}");
}

#[test]
fn an_error_shows_only_the_start_of_the_key_of_an_override() {
    for (line, shown) in [
        ("key = 'user'\noverrides.sk_hunter2 = '5/mnth'", r#"overrides."sk_h...".rate: unknown"#),
        ("overrides.'sk.hunter2' = 'blokced'", r#"overrides."sk.h...": unknown"#),
        ("overrides.sk_hunter2 = '5/s'", r#"overrides."sk_h...": must be one address"#),
        ("overrides = { sk_hunter2 = '5/s', sk_hunter2 = '6/s' }", "line 4"),
        ("overrides.acme = 'blokced'", "overrides.acme: unknown"),
    ] {
        let error = Gate::from_toml(&file(line)).unwrap_err().to_string();
        assert!(error.contains(shown) && !error.contains("hunter2"), "{error}");
    }
}
