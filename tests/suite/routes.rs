//! Which rules apply, wherever the gate sits and whatever the router does.

use axum::http::Method;

use crate::harness::{Endpoint, Layer, Rig, Site, in_turn};

cases!(memory:
    extra_slashes_do_not_get_around_a_limit,
    a_nested_gate_sees_the_full_path,
    all_values_of_a_parameter_share_the_routes_bucket,
    a_get_rule_covers_head_and_charges_it_once,
    a_rule_with_a_method_leaves_other_methods_alone,
    a_wildcard_covers_its_own_root,
    a_narrow_rule_never_loosens_a_broad_one,
    an_exemption_holds_for_its_exact_spelling_only,
    an_exempt_route_keeps_limits_of_its_own,
    an_unrouted_request_is_charged_too,
);
cases!(redis: an_exempt_route_needs_neither_redis_nor_the_backend);

fn once_on(pattern: &str) -> String {
    format!("limits.once.rate = '1/day'\nroutes.'{pattern}'.limits = ['once']\n")
}

async fn extra_slashes_do_not_get_around_a_limit(rig: &Rig) {
    let arrangements: [fn(Layer) -> Site; 4] = [
        |gate| Site::default().around([gate, Layer::Normalize]),
        |gate| Site::default().around([Layer::Normalize, gate]),
        |gate| Site::default().around([Layer::Normalize]).layers([gate]),
        |gate| Site::default().layers([gate]),
    ];
    for (number, arrange) in arrangements.into_iter().enumerate() {
        let site = arrange(Layer::Gate(rig.gate(&once_on("/login"))));
        let server = rig.serve_site(site.routes(["/login"]));
        let paths = ["/login", "//login", "/login/", "/login//", "/%6Cogin", "/login?next=/"];
        let statuses = in_turn(paths.map(|path| server.get(path))).await;
        assert_eq!(statuses, [200, 429, 429, 429, 429, 429], "arrangement {number}");
        assert_eq!(server.handler.runs(), 1);
    }
}

async fn a_nested_gate_sees_the_full_path(rig: &Rig) {
    let arrangements: [fn(Layer) -> Site; 2] = [
        |gate| Site::default().layers([gate]).routes(["/login"]),
        |gate| Site::default().endpoint(Endpoint::new("/login").layers([gate])),
    ];
    for arrange in arrangements {
        let inner = arrange(Layer::Gate(rig.gate(&once_on("/api/v1/login"))));
        let api = Site::default().nest("/v1", inner.clone()).nest("/v2", inner);
        let server = rig.serve_site(Site::default().nest("/api", api));
        assert_eq!(server.get("/api/v1/login").times(2).await, [200, 429]);
        assert_eq!(server.get("/api/v2/login").times(2).await, [200, 200]);
    }
}

async fn all_values_of_a_parameter_share_the_routes_bucket(rig: &Rig) {
    let server = rig.serve(&once_on("/users/{id}"));
    let paths = ["/users/1", "/users/2", "/users", "/users/1/posts"];
    assert_eq!(in_turn(paths.map(|path| server.get(path))).await, [200, 429, 200, 200]);
}

async fn a_get_rule_covers_head_and_charges_it_once(rig: &Rig) {
    let gate = rig.gate("limits.few.rate = '3/day'\nroutes.'GET /'.limits = ['few']");
    let server = rig.serve_site(Site::behind(&gate).routes(["GET /"]));
    let head = server.request(Method::HEAD, "/");
    assert_eq!(server.get("/").await.left_of(), (2, 3));
    assert_eq!(head.clone().await.left_of(), (1, 3));
    assert_eq!(head.times(3).await, [200, 429, 429]);
    assert_eq!(server.handler.runs(), 3);
}

async fn a_rule_with_a_method_leaves_other_methods_alone(rig: &Rig) {
    let server = rig.serve(&once_on("POST /login"));
    assert_eq!(server.post("/login").times(2).await, [200, 429]);
    assert_eq!(server.get("/login").times(2).await, [200, 200]);
}

async fn a_wildcard_covers_its_own_root(rig: &Rig) {
    let server = rig.serve(&once_on("/a/{*rest}"));
    let paths = ["/a/b/c", "/a", "/a/", "/ab"];
    assert_eq!(in_turn(paths.map(|path| server.get(path))).await, [200, 429, 429, 200]);
}

async fn a_narrow_rule_never_loosens_a_broad_one(rig: &Rig) {
    let rules = once_on("*") + "limits.many.rate = '99/day'\nroutes.'GET /a'.limits = ['many']";
    let server = rig.serve(&rules);
    assert_eq!(server.get("/a").status().await, 200);
    server.get("/a").await.assert_limited_by("once");
}

async fn an_exemption_holds_for_its_exact_spelling_only(rig: &Rig) {
    let exemptions = "routes.'GET /healthz'.exempt = true\nroutes.'/assets/{*file}'.exempt = true";
    let server = rig.serve(&(once_on("*") + exemptions));
    assert_eq!(server.get("/").status().await, 200);
    for path in ["/healthz", "/healthz?full", "/assets/css/a.css"] {
        let response = server.get(path).await;
        assert_eq!((response.status, response.header("x-ratelimit-limit")), (200, None), "{path}");
    }
    for path in ["//healthz", "/healthz/", "/%68ealthz", "/HEALTHZ", "/assets/%2E%2E/login"] {
        assert_eq!(server.get(path).status().await, 429, "{path}");
    }
    assert_eq!(server.post("/healthz").status().await, 429);
}

async fn an_exempt_route_keeps_limits_of_its_own(rig: &Rig) {
    let own = "limits.own.rate = '2/day'\nroutes.'/hook' = { exempt = true, limits = ['own'] }";
    let server = rig.serve(&(once_on("*") + own));
    assert_eq!(server.get("/hook").times(3).await, [200, 200, 429]);
    assert_eq!(server.get("/").status().await, 200);
}

async fn an_unrouted_request_is_charged_too(rig: &Rig) {
    let server = rig.serve_site(Site::behind(&rig.gate(&once_on("*"))).routes(["/"]));
    assert_eq!(server.get("/missing").times(2).await, [404, 429]);
}

async fn an_exempt_route_needs_neither_redis_nor_the_backend(rig: &Rig) {
    let server = rig.serve(
        "limits.all = { rate = '9/day', on_outage = 'refuse' }
         backends.db.breaker.min_calls = 1
         routes.'*' = { limits = ['all'], backend = 'db' }
         routes.'/healthz'.exempt = true",
    );
    assert_eq!(server.get("/").answer(500).times(2).await, [500, 503]);
    rig.redis().kill();
    assert_eq!(server.get("/healthz").status().await, 200);
}
