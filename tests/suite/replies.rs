//! What the client is told, and what outer middleware can still do with it.

use limiter_tower::{QuotaHeaders, Reason, Reply};

use crate::harness::{Layer, Response, Rig, SECOND, Server, Site, build, one_limit};

cases!(both_stores:
    a_client_that_obeys_retry_after_passes,
    the_headers_describe_the_tightest_limit,
    cors_decorates_every_refusal,
    a_hook_replaces_the_reply,
    two_gates_send_the_headers_of_the_tightest_limit,
    an_outer_gate_counts_what_authentication_rejects,
);
cases!(memory:
    a_429_is_a_problem_that_says_when_to_come_back,
    a_wait_under_a_second_is_rounded_up,
    retry_after_is_that_of_the_slowest_limit,
    each_family_of_headers_is_sent_only_if_asked_for,
    the_handlers_own_errors_carry_the_quota_too,
    a_content_type_that_http_forbids_is_not_sent,
);

fn quota_headers(response: &Response) -> Vec<String> {
    let headers = response.headers.iter().filter(|(name, _)| name.as_str().contains("ratelimit"));
    let mut lines: Vec<_> = headers.map(|(k, v)| format!("{k}: {}", v.to_str().unwrap())).collect();
    lines.sort();
    lines
}

async fn a_429_is_a_problem_that_says_when_to_come_back(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '6/min', burst = 2"));
    assert_eq!(server.get("/").times(2).await, [200, 200]);
    rig.time.advance(SECOND / 2);
    let response = server.get("/").await;
    response.assert_limited_by("only");
    let problem = response.assert_problem(429, "rate_limited");
    assert!(["type", "title", "detail"].iter().all(|member| problem[member].is_string()));
    assert_eq!(response.left_of(), (0, 2));
    assert_eq!((response.number("retry-after"), response.number("x-ratelimit-reset")), (10, 20));
}

async fn a_wait_under_a_second_is_rounded_up(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '5/s', burst = 1"));
    assert_eq!(server.get("/").await.header("retry-after"), None);
    assert_eq!(server.get("/").await.number("retry-after"), 1);
}

async fn a_client_that_obeys_retry_after_passes(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/1.4s'"));
    let refused = server.get("/").until_refused().await;
    refused.assert_limited_by("only");
    rig.wait(refused.number("retry-after") as u32 * SECOND).await;
    assert_eq!(server.get("/").status().await, 200);
}

async fn retry_after_is_that_of_the_slowest_limit(rig: &Rig) {
    let server = rig.serve(
        "limits = { a.rate = '1/s', b.rate = '1/h', c.rate = '1/min' }
         routes.'*'.limits = ['a', 'b', 'c']",
    );
    assert_eq!(server.get("/").status().await, 200);
    let response = server.get("/").await;
    response.assert_limited_by("b");
    assert_eq!(response.number("retry-after"), 3_600);
}

async fn the_headers_describe_the_tightest_limit(rig: &Rig) {
    let server = rig.serve(
        "limits = { site.rate = '5/day', page.rate = '3/day' }
         routes.'*'.limits = ['site']
         routes.'/page'.limits = ['page']",
    );
    assert_eq!(server.get("/page").await.left_of(), (2, 3));
    assert_eq!(server.get("/").times(3).await, [200; 3]);
    assert_eq!(server.get("/page").await.left_of(), (0, 5));
}

async fn each_family_of_headers_is_sent_only_if_asked_for(rig: &Rig) {
    let ietf = [r#"ratelimit-policy: "only";q=20;w=60"#, r#"ratelimit: "only";a=4;w=3"#];
    let x = ["x-ratelimit-limit: 5", "x-ratelimit-remaining: 4", "x-ratelimit-reset: 3"];
    for (setting, expected) in [
        ("", x.to_vec()),
        ("responses.headers = []", Vec::new()),
        ("responses.headers = ['ietf-draft-12']", ietf.to_vec()),
        ("responses.headers = ['x-ratelimit', 'ietf-draft-12']", [&ietf[..], &x].concat()),
    ] {
        let server = rig.serve(&(one_limit("rate = '20/min', burst = 5") + setting));
        assert_eq!(quota_headers(&server.get("/").await), expected);
        assert_eq!(server.get("/").times(4).await, [200; 4]);
        let refused = server.get("/").await;
        assert_eq!(quota_headers(&refused).len(), expected.len());
        assert_eq!(refused.number("retry-after"), 3);
    }
}

async fn the_handlers_own_errors_carry_the_quota_too(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '5/day'"));
    let response = server.get("/").answer(500).await;
    assert_eq!((response.status, &*response.body, response.left_of()), (500, "run 1", (4, 5)));
}

async fn cors_decorates_every_refusal(rig: &Rig) {
    let gate = rig.gate(
        "limits.once.rate = '1/day'
         backends.db = { timeout = '1s', breaker.min_calls = 1 }
         routes.'/limited'.limits = ['once']
         routes.'/db'.backend = 'db'",
    );
    let server = rig.serve_site(Site::default().layers([Layer::Cors, Layer::Gate(gate)]));
    let from_browser = |path| server.get(path).header("origin", "https://app.example");

    assert_eq!(from_browser("/limited").status().await, 200);
    let limited = from_browser("/limited").await;
    let held = server.begin(from_browser("/db").hold("for ever")).await;
    server.handler.until("the handler runs", |seen| seen.running == 1).await;
    rig.time.advance(SECOND);
    let (timed_out, broken) = (held.response().await, from_browser("/db").await);

    limited.assert_problem(429, "rate_limited");
    timed_out.assert_problem(504, "timeout");
    broken.assert_problem(503, "breaker_open");
    for response in [limited, timed_out, broken] {
        let allowed = response.header("access-control-allow-origin");
        assert!(matches!(allowed, Some("*" | "https://app.example")), "{response:?}");
    }
}

async fn a_hook_replaces_the_reply(rig: &Rig) {
    let rules = one_limit("rate = '1/day', key = 'query:k'");
    let builder = rig.builder(&rules).reply_fn(|refusal, usual| match refusal.reason() {
        Reason::RateLimited => Reply::new(200)
            .with_status(420)
            .with_body("text/plain", format!("calm down: {}", refusal.name().unwrap()))
            .with_header("x-split", "a\r\nx-injected: b"),
        _ => usual.with_header("x-help", "/docs"),
    });
    let server = rig.serve_built(builder);
    assert_eq!(server.get("/").await.body, "run 1");

    let replaced = server.get("/").await;
    assert_eq!((replaced.status, &*replaced.body), (420, "calm down: only"));
    assert_eq!(replaced.header("content-type"), Some("text/plain"));
    assert_eq!((replaced.header("x-split"), replaced.header("x-injected")), (None, None));
    assert!(replaced.number("retry-after") > 80_000);
    assert_eq!(replaced.left_of(), (0, 1));

    let amended = server.get("/?k=1&k=2").await;
    amended.assert_problem(400, "ambiguous_key");
    assert_eq!(amended.header("x-help"), Some("/docs"));
}

async fn a_content_type_that_http_forbids_is_not_sent(rig: &Rig) {
    let builder = rig.builder(&one_limit("rate = '1/day'"));
    let server = rig.serve_built(builder.reply_fn(|_, usual| usual.with_body("a\nb", "slow down")));
    assert_eq!(server.get("/").status().await, 200);
    let refused = server.get("/").await;
    assert_eq!((refused.status, refused.header("content-type")), (429, None));
    assert_eq!((refused.left_of(), refused.number("retry-after")), ((0, 1), 86_400));
}

/// Six by address, then authentication, then two by user.
fn two_gates(rig: &Rig) -> Server {
    let gate = |name, limit| {
        let rules = format!("limits.{name} = {{ {limit} }}\nroutes.'*'.limits = ['{name}']");
        let families = [QuotaHeaders::XRateLimit, QuotaHeaders::IetfDraft12];
        Layer::Gate(build(rig.builder(&rules).headers(families)))
    };
    let outer = gate("address", "rate = '6/day'");
    let inner = gate("user", "rate = '2/day', key = 'user'");
    rig.serve_site(Site::default().layers([outer, Layer::RequireUser, inner]))
}

async fn two_gates_send_the_headers_of_the_tightest_limit(rig: &Rig) {
    let server = two_gates(rig);
    for (user, status, tightest, left_of) in [
        ("ann", 200, "user", (1, 2)),
        ("ann", 200, "user", (0, 2)),
        ("ann", 429, "user", (0, 2)),
        ("bob", 200, "user", (1, 2)),
        ("bob", 200, "user", (0, 2)),
        ("eve", 200, "address", (0, 6)),
        ("eve", 429, "address", (0, 6)),
    ] {
        let response = server.get("/").user(user).await;
        assert_eq!((response.status, response.left_of()), (status, left_of), "{response:?}");
        for name in ["ratelimit", "ratelimit-policy"] {
            assert!(response.header(name).unwrap().contains(tightest), "{response:?}");
        }
        assert_eq!(quota_headers(&response).len(), 5);
    }
}

async fn an_outer_gate_counts_what_authentication_rejects(rig: &Rig) {
    let server = two_gates(rig);
    assert_eq!(server.get("/").times(7).await, [401, 401, 401, 401, 401, 401, 429]);
}
