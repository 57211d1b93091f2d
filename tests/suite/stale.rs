//! Stale copies: what is kept, and who may have it.

use std::cell::Cell;

use axum::http::Method;
use limiter_testkit::proptest_config;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::harness::{Ending, Framework, Request, Rig, SECOND, Store, one_backend, one_limit};

cases!(memory:
    the_latest_copy_stands_in_for_every_failure_until_max_age,
    a_copy_keeps_its_headers_and_serves_head,
    public_neither_keeps_nor_replays_with_credentials,
    user_keeps_one_copy_per_identity_and_none_without,
    only_a_storable_200_to_a_get_is_kept,
    only_a_complete_body_is_kept,
    copies_are_per_host_path_query_and_vary,
    a_denial_or_a_gone_removes_the_copy,
    an_answer_from_before_a_denial_leaves_no_copy,
    it_is_never_inherited,
    copies_stay_under_the_byte_cap,
);
cases!(both_stores: a_copy_is_throttled_and_never_stands_in_for_a_429);

pub(super) const RULES: &str = "
    routes.'GET /public/{*rest}'.stale = { max_age = '5min', audience = 'public' }
    routes.'GET /user/{*rest}'.stale = { max_age = '5min', audience = 'user' }
";

/// Has the handler answer `request` itself, and gives the body.
pub(super) async fn fresh(request: Request) -> String {
    let response = request.await;
    assert_eq!((response.status, response.header("x-degraded")), (200, None));
    response.body
}

/// Has the handler fail, and gives the copy that stands in.
pub(super) async fn copy(request: Request) -> Option<String> {
    let response = request.answer(500).await;
    (response.status != 500).then(|| {
        response.assert_degraded("handler_failed", &response.body);
        response.body
    })
}

async fn the_latest_copy_stands_in_for_every_failure_until_max_age(rig: &Rig) {
    let (server, db) = rig.serve_db(&(one_backend("concurrency = 1, timeout = '2s'") + RULES));
    let page = server.get("/public/a");
    assert_eq!(page.clone().times(2).await, [200, 200]);
    assert_eq!(copy(page.clone()).await.unwrap(), "run 2");
    let slow = server.begin(page.clone().hold("for ever")).await;
    page.clone().await.assert_degraded("overloaded", "run 2");
    rig.time.advance(2 * SECOND);
    slow.response().await.assert_degraded("timeout", "run 2");
    db.force_open();
    rig.time.advance(297 * SECOND);
    page.clone().await.assert_degraded("breaker_open", "run 2");
    rig.time.advance(2 * SECOND);
    page.await.assert_problem(503, "breaker_open");
}

async fn a_copy_keeps_its_headers_and_serves_head(rig: &Rig) {
    let server = rig.serve(RULES);
    fresh(server.get("/public/a").answer_with("content-type: text/csv")).await;
    for (method, body) in [(Method::GET, "run 1"), (Method::HEAD, "")] {
        let response = server.request(method, "/public/a").answer(500).await;
        response.assert_degraded("handler_failed", body);
        assert_eq!(response.header("content-type"), Some("text/csv"));
        assert_eq!(response.number("content-length"), 5);
    }
    fresh(server.get("/public/a").answer_with("cache-control: max-age=60")).await;
    assert_eq!(copy(server.get("/public/a")).await.unwrap(), "run 4");
}

async fn public_neither_keeps_nor_replays_with_credentials(rig: &Rig) {
    let limit = one_limit("rate = '999/day', key = 'header:x-tenant'");
    let server = rig.serve(&format!("client.credential_headers = ['X-Token']\n{limit}{RULES}"));
    for name in ["authorization", "cookie", "x-api-key", "x-token", "x-tenant", "identity"] {
        let plain = server.get(&format!("/public/{name}"));
        let known = match name {
            "identity" => plain.clone().user("ann"),
            _ => plain.clone().header(name, b"s\xe9cret"),
        };
        fresh(known.clone()).await;
        assert_eq!((copy(plain.clone()).await, copy(known.clone()).await), (None, None), "{name}");
        let body = fresh(plain.clone()).await;
        assert_eq!((copy(plain).await, copy(known).await), (Some(body), None), "{name}");
    }
}

async fn user_keeps_one_copy_per_identity_and_none_without(rig: &Rig) {
    let server = rig.serve(RULES);
    let nobody = server.get("/user/a").header("cookie", "id=1");
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(|user| nobody.clone().user(user));
    for request in [&ann, &bob, &nobody] {
        fresh(request.clone()).await;
    }
    for (request, body) in [(ann, Some("run 1")), (bob, Some("run 2")), (eve, None), (nobody, None)]
    {
        assert_eq!(copy(request).await.as_deref(), body);
    }
}

async fn only_a_storable_200_to_a_get_is_kept(rig: &Rig) {
    let server = rig.serve(RULES);
    for (number, (line, public, user)) in (0..).zip([
        ("cache-control: public, max-age=5", true, true),
        ("set-cookie: id=1", false, false),
        ("cache-control: no-store", false, false),
        ("cache-control: max-age=5,No-Store", false, false),
        ("cache-control: private", false, true),
        ("cache-control: max-age=5, PRIVATE=\"x-endpoint\"", false, true),
        ("vary: accept, *", false, false),
    ]) {
        let own = server.get(&format!("/user/{number}")).user("ann");
        for (request, kept) in [(server.get(&format!("/public/{number}")), public), (own, user)] {
            fresh(request.clone().answer_with(line)).await;
            assert_eq!(copy(request).await.is_some(), kept, "{line}");
        }
    }
    let page = server.get("/public/a");
    for status in [201, 203, 206, 302, 400] {
        assert_eq!(page.clone().answer(status).status().await, status);
    }
    fresh(server.request(Method::HEAD, "/public/a")).await;
    fresh(server.post("/public/a")).await;
    assert_eq!(copy(page.clone()).await, None);
    fresh(page).await;
    assert_eq!(copy(server.post("/public/a")).await, None);
}

async fn only_a_complete_body_is_kept(rig: &Rig) {
    let server = rig.serve(RULES);
    let page = server.get("/public/a");
    let whole = page.clone().stream("whole").open().await.unwrap();
    let broken = page.clone().stream("broken").ending(Ending::Error).open().await.unwrap();
    drop(page.clone().stream("for ever").open().await.unwrap());
    server.handler.release("broken");
    assert!(broken.finish().await.is_err());
    assert_eq!(copy(page.clone()).await, None);
    server.handler.release("whole");
    whole.finish().await.unwrap();
    assert_eq!(copy(page).await.unwrap(), "run 1, end");
}

async fn copies_are_per_host_path_query_and_vary(rig: &Rig) {
    let server = rig.serve(RULES);
    let page = server.get("/public/a");
    let requests = [
        page.clone(),
        page.clone().host("other.example"),
        page.clone().header("accept-language", "sv"),
        page.clone().header("accept-language", "sv").header("accept-language", "en"),
        page.clone().header("accept", "sv"),
        server.get("/public/a?page=2"),
        server.get("/public/a%3Fpage=2"),
        server.get("/public/a/"),
        server.get("/public/A"),
    ];
    for request in requests.clone() {
        assert_eq!(copy(request.clone()).await, None, "{request:?}");
        fresh(request.answer_with("vary: Accept, accept-language")).await;
    }
    for (request, number) in requests.into_iter().zip(1..) {
        assert_eq!(copy(request.header("x-other", "1")).await, Some(format!("run {}", 2 * number)));
    }
}

async fn a_denial_or_a_gone_removes_the_copy(rig: &Rig) {
    let server = rig.serve(RULES);
    let bobs = server.get("/user/a").user("bob");
    fresh(bobs.clone()).await;
    assert_eq!(server.get("/user/a").user("ann").answer(403).status().await, 403);
    assert_eq!(copy(bobs).await.as_deref(), Some("run 1"), "a denial is its asker's own");
    for page in [server.get("/public/a"), server.get("/user/a").user("ann")] {
        for status in [400, 429, 401, 403, 404, 410] {
            fresh(page.clone().answer_with("vary: accept")).await;
            assert_eq!(page.clone().answer(status).status().await, status);
            assert_eq!(copy(page.clone()).await.is_some(), matches!(status, 400 | 429), "{status}");
        }
    }
}

async fn an_answer_from_before_a_denial_leaves_no_copy(rig: &Rig) {
    let server = rig.serve(RULES);
    for (user, had_a_copy) in [("ann", true), ("bob", false)] {
        let page = server.get("/user/a").user(user);
        if had_a_copy {
            fresh(page.clone()).await;
        }
        let early = server.begin(page.clone().hold(user)).await;
        rig.time.advance(SECOND);
        assert_eq!(page.clone().answer(403).status().await, 403);
        server.handler.release(user);
        assert_eq!(early.response().await.status, 200);
        assert_eq!(copy(page).await, None, "{user}");
    }
}

async fn it_is_never_inherited(rig: &Rig) {
    let server = rig.serve(&format!(
        "{RULES}limits.any.rate = '99/day'\nroutes.'/public/admin'.limits = ['any']"
    ));
    for (path, kept) in [("/public/a", true), ("/public/admin", false), ("/public/%61dmin", false)]
    {
        fresh(server.get(path)).await;
        assert_eq!(copy(server.get(path)).await.is_some(), kept, "{path}");
    }
}

async fn copies_stay_under_the_byte_cap(rig: &Rig) {
    let server = rig.serve(&format!("responses.stale_max_bytes = 100_000{RULES}"));
    let pages = Vec::from_iter((0..40).map(|number| server.get(&format!("/public/{number}"))));
    for page in &pages {
        fresh(page.clone().size(10_000)).await;
    }
    let mut kept = 0;
    for page in pages {
        kept += copy(page).await.map_or(0, |body| body.len());
    }
    assert!((30_000..=100_000).contains(&kept), "{kept} bytes");

    let server = rig.serve(RULES);
    for (size, kept) in [((1 << 20) + 1, false), (1_000_000, true)] {
        assert_eq!(fresh(server.get("/public/big").size(size)).await.len(), size);
        assert_eq!(copy(server.get("/public/big")).await.is_some(), kept, "{size} bytes");
    }
}

async fn a_copy_is_throttled_and_never_stands_in_for_a_429(rig: &Rig) {
    let (server, db) = rig.serve_db(&(one_backend("") + &one_limit("rate = '2/day'") + RULES));
    fresh(server.get("/public/a")).await;
    db.force_open();
    let response = server.get("/public/a").await;
    assert_eq!((&*response.body, response.left_of()), ("run 1", (0, 2)));
    server.get("/public/a").await.assert_limited_by("only");
}

/// Everything about a request that may make its response differ from another's.
#[derive(Debug, Clone, PartialEq)]
struct Asker {
    target: &'static str,
    host: &'static str,
    user: Option<&'static str>,
    credential: Option<&'static str>,
    language: Option<&'static str>,
}

/// Few values, so that requests meet, and ones that run together if a key merely joins its parts.
fn asker() -> impl Strategy<Value = Asker> {
    (
        select(&["/public/a", "/user/a", "/user/a?a"]),
        select(&["a", "aa"]),
        select(&[None, None, Some(""), Some("a"), Some("aa"), Some("A")]),
        select(&[None, None, None, Some("cookie"), Some("authorization")]),
        select(&[None, Some("a")]),
    )
        .prop_map(|(target, host, user, credential, language)| Asker {
            target,
            host,
            user,
            credential,
            language,
        })
}

impl Asker {
    fn may_have_the_response_to(&self, owner: &Self) -> bool {
        if self.target.starts_with("/public") {
            self == owner && self.user.is_none() && self.credential.is_none()
        } else {
            self.user.is_some() && *self == Self { credential: self.credential, ..*owner }
        }
    }
}

fn no_user_receives_the_response_of_another(framework: Framework) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (rig, replayed) = (Rig::new(framework, Store::Memory), Cell::new(0));
    let steps = vec((asker(), select(&[200, 200, 200, 500, 500, 500, 404])), 1..200);
    let outcome = TestRunner::new(proptest_config(32)).run(&steps, |steps| {
        let server = rig.serve(RULES);
        runtime.block_on(async {
            for (asker, status) in &steps {
                let mut request = server.get(asker.target).host(asker.host).answer(*status);
                request = asker.user.into_iter().fold(request, Request::user);
                let credential = asker.credential.map(|name| (name, "secret"));
                let language = asker.language.map(|value| ("accept-language", value));
                for (name, value) in credential.into_iter().chain(language) {
                    request = request.header(name, value);
                }
                let response = request.answer_with("vary: accept-language").await;
                // Every step runs the handler, so a body names the step that it was made for.
                let run: usize = response.body["run ".len()..].parse().unwrap();
                if run != server.handler.runs() {
                    replayed.set(replayed.get() + 1);
                    let (owner, status) = &steps[run - 1];
                    prop_assert!(asker.may_have_the_response_to(owner), "{asker:?} got {owner:?}");
                    prop_assert_eq!(*status, 200);
                }
            }
            Ok(())
        })
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(replayed.get() > 50, "only {replayed:?} copies were replayed");
}

#[test]
fn no_user_receives_the_response_of_another_on_axum() {
    no_user_receives_the_response_of_another(Framework::Axum);
}

#[test]
fn no_user_receives_the_response_of_another_on_actix() {
    no_user_receives_the_response_of_another(Framework::Actix);
}
