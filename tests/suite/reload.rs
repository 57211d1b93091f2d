//! New rules for a running gate.

use limiter_testkit::eventually_async;
use limiter_tower::{BreakerState, ClientConfig, Config, Gate, Limit, Route};

use crate::harness::{
    PATIENCE, Rig, SECOND, Site, build, in_turn, one_backend, one_limit, until_left,
};

cases!(both_stores:
    a_changed_quota_applies_at_once_and_keeps_what_was_spent,
    buckets_follow_their_limits_name,
    a_bad_configuration_changes_nothing,
    an_open_breaker_stays_open,
    taken_slots_stay_taken,
    stale_copies_are_kept,
    a_request_from_before_is_settled,
    a_breaker_that_has_passed_enough_probes_closes,
    kept_handles_follow_the_settings_in_force,
    a_new_credential_hides_only_the_copies_made_with_it,
    what_code_has_set_outlasts_the_file,
);
cases!(memory: a_route_in_code_yields_to_its_twin_in_a_watched_file, a_late_settlement_leaves_the_bucket_under_the_new_quota, rules_in_code_are_replaced_by_a_reload);
cases!(redis: a_store_set_in_code_outlasts_the_file, another_store_timeout_keeps_the_shares_of_an_outage);

async fn a_changed_quota_applies_at_once_and_keeps_what_was_spent(rig: &Rig) {
    let rules = |count| one_limit(&format!("rate = '{count}/day'"));
    let (server, gate) = rig.serve_gate(&rules(3));
    assert_eq!(server.get("/").times(4).await, [200, 200, 200, 429]);
    for left in [6, 5, 4] {
        gate.reload(rig.config(&rules(10))).unwrap();
        assert_eq!(server.get("/").await.left_of(), (left, 10));
        gate.reload(rig.config(&rules(3))).unwrap();
        server.get("/").await.assert_limited_by("only");
    }
    assert_eq!(gate.snapshot().reloads, 6);
}

async fn buckets_follow_their_limits_name(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit("rate = '5/day'"));
    assert_eq!(server.get("/").times(2).await, [200, 200]);
    let rules = "limits = { added.rate = '5/day', only.rate = '5/day' }
                 routes = { '/new'.limits = ['added'], '/old'.limits = ['only'] }";
    gate.reload(rig.config(rules)).unwrap();
    assert_eq!(server.get("/new").await.left_of(), (4, 5));
    assert_eq!(server.get("/old").await.left_of(), (2, 5));
    assert_eq!(server.get("/").await.header("x-ratelimit-limit"), None);
}

async fn a_bad_configuration_changes_nothing(rig: &Rig) {
    let rules =
        |n| one_limit(&format!("rate = '{n}/day'")) + &one_backend(&format!("concurrency = {n}"));
    let (server, gate) = rig.serve_gate(&rules(5));
    assert_eq!(server.get("/").await.left_of(), (4, 5));
    let bad = rig.config(&rules(50)).route("/a", Route::new().limit("unknown"));
    let error = gate.reload(bad).unwrap_err();
    assert_eq!(server.get("/").await.left_of(), (3, 5));
    assert_eq!(gate.backend("db").unwrap().load().limit, Some(5));
    let snapshot = gate.snapshot();
    assert_eq!((snapshot.reloads, snapshot.reload_error), (0, Some(error.to_string())));
    gate.reload(rig.config(&rules(5))).unwrap();
    assert_eq!(gate.snapshot().reload_error, None);
}

async fn an_open_breaker_stays_open(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_backend("breaker.min_calls = 1"));
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    gate.reload(rig.config(&one_backend("breaker.min_calls = 9, timeout = '1s'"))).unwrap();
    server.get("/").await.assert_problem(503, "breaker_open");
}

async fn taken_slots_stay_taken(rig: &Rig) {
    let rules = |slots| one_backend(&format!("concurrency = {slots}"));
    let (server, gate) = rig.serve_gate(&rules(1));
    let first = server.begin(server.get("/").hold("first")).await;
    gate.reload(rig.config(&rules(2))).unwrap();
    let _second = server.begin(server.get("/").hold("for ever")).await;
    server.get("/").await.assert_problem(503, "overloaded");
    server.handler.release("first");
    assert_eq!(first.response().await.status, 200);
    assert_eq!(server.get("/").status().await, 200);
}

async fn stale_copies_are_kept(rig: &Rig) {
    let rules = "routes.'GET /a'.stale = { max_age = '1h', audience = 'public' }";
    let (server, gate) = rig.serve_gate(rules);
    assert_eq!(server.get("/a").await.body, "run 1");
    gate.reload(rig.config(&format!("{}{rules}", one_limit("rate = '9/day'")))).unwrap();
    server.get("/a").answer(500).await.assert_degraded("handler_failed", "run 1");
}

async fn a_request_from_before_is_settled(rig: &Rig) {
    let rules = |n| one_limit(&format!("rate = '{n}/100day', key = 'user', metered = true"));
    let (server, gate) = rig.serve_gate(&rules(10));
    let held = server.begin(server.get("/").user("ann").used(7).hold("it")).await;
    server.handler.until("it runs", |seen| seen.running == 1).await;
    gate.reload(rig.config(&rules(100))).unwrap();
    until_left(&gate, "ann", 99).await;
    server.handler.release("it");
    assert_eq!(held.response().await.status, 200);
    until_left(&gate, "ann", 93).await;
}

async fn a_late_settlement_leaves_the_bucket_under_the_new_quota(rig: &Rig) {
    let rules =
        |rate| one_limit(&format!("rate = '{rate}', burst = 100, key = 'user', metered = true"));
    let (server, gate) = rig.serve_gate(&rules("10/s"));
    let held = server.begin(server.get("/").user("ann").used(50).hold("it")).await;
    gate.reload(rig.config(&rules("1/h"))).unwrap();
    server.handler.release("it");
    assert_eq!(held.response().await.status, 200);

    // A look at the bucket would convert it, so none is taken before the time has passed.

    rig.time.advance(60 * SECOND);
    until_left(&gate, "ann", 50).await;
}

async fn a_breaker_that_has_passed_enough_probes_closes(rig: &Rig) {
    let rules = |probes| one_backend(&format!("breaker = {{ min_calls = 1, probes = {probes} }}"));
    let (server, gate) = rig.serve_gate(&rules(3));
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    rig.time.advance(5 * SECOND);
    assert_eq!(server.get("/").times(2).await, [200, 200]);
    gate.reload(rig.config(&rules(2))).unwrap();
    assert_eq!(gate.backend("db").unwrap().breaker_state(), BreakerState::Closed);
    assert_eq!(server.get("/").times(5).await, [200; 5]);
}

async fn kept_handles_follow_the_settings_in_force(rig: &Rig) {
    let rules =
        |rate: &str, backend: &str| one_limit(&format!("rate = '{rate}'")) + &one_backend(backend);
    let (server, gate) = rig.serve_gate(&rules("5/day", ""));
    let (db, limit) = (gate.backend("db").unwrap(), gate.limit("only").unwrap());
    gate.reload(rig.config(&rules("50/day", "breaker = false, concurrency = 7"))).unwrap();
    for _ in 0..30 {
        assert!(db.call(async { Err::<(), _>("down") }).await.is_err());
    }
    assert_eq!((db.breaker_state(), db.load().limit), (BreakerState::Closed, Some(7)));
    assert_eq!(server.get("/").times(5).await, [200; 5]);
    assert_eq!(limit.peek("127.0.0.1").await.unwrap().remaining(), 45);

    // Also across a time in which no rule names them.
    gate.reload(rig.config("routes.'*'.exempt = true")).unwrap();
    assert_eq!(limit.check_cost("192.0.2.9", 5).await.unwrap().remaining(), 0);
    assert_eq!(limit.check("192.0.2.9").await.unwrap_err().status(), 429);
    gate.reload(rig.config(&rules("9/day", "breaker.min_calls = 1"))).unwrap();
    assert!(db.call(async { Err::<(), _>("down") }).await.is_err());
    server.get("/").await.assert_problem(503, "breaker_open");
    assert_eq!((limit.peek("192.0.2.1").await.unwrap().limit(), db.load().limit), (9, None));
}

async fn a_new_credential_hides_only_the_copies_made_with_it(rig: &Rig) {
    let rules = "routes.'GET /{page}'.stale = { max_age = '1h', audience = 'public' }";
    let (server, gate) = rig.serve_gate(rules);
    assert_eq!(
        in_turn([server.get("/a"), server.get("/b").header("x-tenant", "acme")]).await,
        [200; 2]
    );
    let limit = one_limit("rate = '99/day', key = 'header:x-tenant'");
    gate.reload(rig.config(&format!("responses.stale_max_bytes = 1_000_000\n{limit}{rules}")))
        .unwrap();
    server.get("/a").answer(500).await.assert_degraded("handler_failed", "run 1");
    assert_eq!(server.get("/b").answer(500).status().await, 500);
}

/// Writes `text` over the watched file, and waits for the gate to take it.
async fn edit(gate: &Gate, file: &tempfile::NamedTempFile, text: String) {
    let before = gate.snapshot().reloads;
    std::fs::write(file, text).unwrap();
    eventually_async("it reloads", PATIENCE, async || gate.snapshot().reloads > before).await;
}

async fn a_store_set_in_code_outlasts_the_file(rig: &Rig) {
    let rules = |count| one_limit(&format!("rate = '{count}/day'"));
    let ways: [&dyn Fn(Config) -> _; 3] = [
        &|config| Gate::builder().config(config).store(rig.store()),
        &|config| Gate::builder().store(rig.store()).config(config),
        &|config| Gate::builder().config(config.store(rig.store())),
    ];
    for (way, left) in ways.into_iter().zip([9, 7, 5]) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, rules(5)).unwrap();
        let gate = build(way(Config::from_file(&file).unwrap()));
        gate.watch(file.path()).unwrap();
        let server = rig.serve_site(Site::behind(&gate));
        edit(&gate, &file, rules(10)).await;
        assert_eq!(server.get("/").await.left_of(), (left, 10), "all three gates count together");
        gate.reload(Config::from_toml(&rules(20)).unwrap()).unwrap();
        assert_eq!(server.get("/").await.left_of(), (left + 9, 20));
        assert!(gate.snapshot().store.is_some());
    }
}

async fn what_code_has_set_outlasts_the_file(rig: &Rig) {
    let rules = |count| one_limit(&format!("rate = '{count}/day'"));
    let file = tempfile::NamedTempFile::new().unwrap();
    let builder = Gate::builder().client(ClientConfig::new().trusted_proxies(["127.0.0.1"]));
    let builder = builder.limit("login", Limit::token_bucket("1/day")).headers([]);
    let gate =
        build(builder.config(rig.config(&rules(50)).route("/login", Route::new().limit("login"))));
    std::fs::write(&file, rules(50)).unwrap();
    gate.watch(file.path()).unwrap();
    let server = rig.serve_site(Site::behind(&gate));
    edit(&gate, &file, rules(60)).await;
    let login = |client| server.get("/login").client(client);
    assert_eq!(in_turn(["192.0.2.1", "192.0.2.1", "192.0.2.2"].map(login)).await, [200, 429, 200]);
    assert_eq!(server.get("/").await.header("x-ratelimit-limit"), None);

    // What a restart would reject, a reload does.
    let twice = rig.config(&(rules(60) + "limits.login.rate = '9/s'"));
    assert!(gate.reload(twice).unwrap_err().to_string().contains("twice"));
    edit(&gate, &file, rules(70)).await;

    // The routes from code do not make an emptied file acceptable.
    std::fs::write(&file, "").unwrap();
    eventually_async("it is reported", PATIENCE, async || gate.snapshot().reload_error.is_some())
        .await;
    assert!(gate.limit("only").is_some());
}

async fn a_route_in_code_yields_to_its_twin_in_a_watched_file(rig: &Rig) {
    let gate = build(Gate::builder().config(Config::new().route("get /a/{id}", Route::new())));
    let file = tempfile::NamedTempFile::new().unwrap();
    let rules =
        |count| format!("limits.a.rate = '{count}/day'\nroutes.'GET /a/{{name}}'.limits = 'a'");
    std::fs::write(&file, rules(5)).unwrap();
    gate.watch(file.path()).unwrap();
    edit(&gate, &file, rules(10)).await;
    assert_eq!(rig.serve_site(Site::behind(&gate)).get("/a/7").await.left_of(), (9, 10));
}

async fn rules_in_code_are_replaced_by_a_reload(rig: &Rig) {
    let gate = Gate::per_ip("1/day").unwrap();
    let server = rig.serve_site(Site::behind(&gate));
    assert_eq!(server.get("/").times(2).await, [200, 429]);
    gate.reload(Config::new().route("/other", Route::new())).unwrap();
    assert_eq!((server.get("/").status().await, gate.snapshot().limits.len()), (200, 0));
}

async fn another_store_timeout_keeps_the_shares_of_an_outage(rig: &Rig) {
    let rules = one_limit("rate = '40/day'");
    let gates = [(); 4].map(|()| rig.gate(&rules));
    for gate in gates.iter().chain(&gates) {
        gate.ready().await.unwrap();
    }
    rig.redis().kill();
    let server = rig.serve_site(Site::behind(&gates[0]));
    assert_eq!(server.get("/").times(4).await, [200; 4]);
    gates[0].reload(rig.config(&rules).store(rig.store().timeout(SECOND))).unwrap();
    assert_eq!(gates[0].snapshot().limits[0].replicas, Some(4));
    assert_eq!(server.get("/").times(8).await, [&[200; 6][..], &[429; 2]].concat());
}
