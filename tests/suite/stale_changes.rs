//! A stale copy never outlives word that its resource has changed, nor what its headers allow.

use axum::http::Method;
use limiter_testkit::Logs;
use limiter_tower::{Reply, Route};

use crate::harness::{Rig, SECOND, Server, one_backend};
use crate::stale::{RULES, copy, fresh};

cases!(both_stores: a_write_drops_every_copy_of_its_resource);
cases!(memory:
    a_write_that_failed_or_is_for_another_resource_drops_none,
    a_write_drops_the_copies_that_its_answer_names,
    a_write_that_may_have_happened_drops_them_too,
    a_resource_that_is_gone_for_anyone_is_gone_for_all,
    an_answer_from_before_a_write_leaves_no_copy,
    headers_that_forbid_a_stale_answer_are_obeyed_and_logged_once,
    no_caching_header_outlives_no_store,
);

/// Leaves copies of `/AUDIENCE/1` under several queries, spellings and users, and returns a check of
/// how many are left.
async fn copies_of_one_resource(server: &Server, audience: &str) -> impl AsyncFn() -> usize {
    let pages =
        ["1", "1?lang=sv", "%31/", "01"].map(|rest| server.get(&format!("/{audience}/{rest}")));
    let pages = match audience {
        "user" => pages
            .into_iter()
            .zip(["ann", "bob"].into_iter().cycle())
            .map(|(page, user)| page.user(user))
            .collect(),
        _ => Vec::from(pages),
    };
    for page in &pages {
        fresh(page.clone()).await;
    }
    async move || {
        let mut left = 0;
        for page in &pages {
            left += usize::from(copy(page.clone()).await.is_some());
        }
        left
    }
}

async fn a_write_drops_every_copy_of_its_resource(rig: &Rig) {
    let server = rig.serve(RULES);
    for audience in ["public", "user"] {
        for (method, status) in
            [(Method::DELETE, 204), (Method::PUT, 200), (Method::POST, 303), (Method::PATCH, 200)]
        {
            let left = copies_of_one_resource(&server, audience).await;
            assert_eq!(left().await, 4);
            let write = server
                .request(method.clone(), &format!("/{audience}/1"))
                .user("admin")
                .host("LOCALHOST:80");
            assert_eq!(
                write.header("authorization", "secret").answer(status).status().await,
                status
            );
            assert_eq!(left().await, 0, "{audience}: {method} {status}");
        }
    }
}

async fn a_write_that_failed_or_is_for_another_resource_drops_none(rig: &Rig) {
    let server = rig.serve(RULES);
    let left = copies_of_one_resource(&server, "public").await;
    for request in [
        server.post("/public/1").answer(403),
        server.post("/public/1").answer(500),
        server.post("/public/2"),
        server.post("//public/1/").answer(404),
        server.get("/public/1/").answer(404),
        server.post("/public/1").host("other.test"),
        server.request(Method::OPTIONS, "/public/1"),
        server.post("/elsewhere").answer_with("location: http://other.test/public/1"),
        server.get("/public/1?no=such").answer(404),
    ] {
        request.clone().await;
        assert_eq!(left().await, 4, "{request:?}");
    }
}

async fn a_write_drops_the_copies_that_its_answer_names(rig: &Rig) {
    let server = rig.serve(RULES);
    for line in [
        "location: /public/1#top",
        "content-location: ../public/1",
        "location: http://localhost/public/1",
    ] {
        let left = copies_of_one_resource(&server, "public").await;
        assert_eq!(server.post("/admin/edit").answer(303).answer_with(line).status().await, 303);
        assert_eq!(left().await, 0, "{line}");
    }
}

async fn a_write_that_may_have_happened_drops_them_too(rig: &Rig) {
    let server = rig.serve(&(one_backend("timeout = '1s', breaker = false") + RULES));
    let left = copies_of_one_resource(&server, "public").await;
    let write = server.begin(server.post("/public/1").hold("for ever")).await;
    rig.time.advance(SECOND);
    assert_eq!((write.response().await.status, left().await), (504, 0));

    let left = copies_of_one_resource(&server, "public").await;
    server.hang_up(server.begin(server.post("/public/1").hold("for ever")).await).await;
    assert_eq!(left().await, 0);
}

async fn a_resource_that_is_gone_for_anyone_is_gone_for_all(rig: &Rig) {
    let server = rig.serve(RULES);
    for (audience, method, status) in [
        ("public", Method::GET, 404),
        ("public", Method::HEAD, 301),
        ("user", Method::GET, 410),
        ("user", Method::DELETE, 404),
    ] {
        let left = copies_of_one_resource(&server, audience).await;
        let asker =
            server.request(method, &format!("/{audience}/1")).user("eve").header("cookie", "a=b");
        assert_eq!(
            (asker.answer(status).status().await, left().await),
            (status, 2),
            "other spellings stay"
        );
    }
}

async fn an_answer_from_before_a_write_leaves_no_copy(rig: &Rig) {
    let server = rig.serve(RULES);
    let early = server.begin(server.get("/public/1?a").hold("it")).await;
    assert_eq!(server.request(Method::DELETE, "/public/1").answer(204).status().await, 204);
    server.handler.release("it");
    assert_eq!((early.response().await.status, copy(server.get("/public/1?a")).await), (200, None));
}

async fn headers_that_forbid_a_stale_answer_are_obeyed_and_logged_once(rig: &Rig) {
    let (logs, path) = (Logs::all_threads(), format!("/{}", rig.unique("page")));
    let server = rig
        .serve(&format!("routes.'GET {path}'.stale = {{ max_age = '1h', audience = 'public' }}"));
    for line in [
        "cache-control: no-cache",
        "cache-control: max-age=60, Must-Revalidate",
        "cache-control: proxy-revalidate",
        "cache-control: s-maxage=0",
        "cdn-cache-control: no-store",
        "pragma: no-cache",
    ] {
        fresh(server.get(&path)).await;
        fresh(server.get(&path).answer_with(line)).await;
        assert_eq!(copy(server.get(&path)).await, None, "{line}");
    }
    assert_eq!(logs.count(&path), 1);
    fresh(server.get(&path).answer_with("cache-control: s-maxage=10")).await;
    for is_kept in [true, false] {
        rig.time.advance(9 * SECOND);
        assert_eq!(copy(server.get(&path)).await.is_some(), is_kept);
    }
}

async fn no_caching_header_outlives_no_store(rig: &Rig) {
    for name in [
        "CDN-Cache-Control",
        "Cloudflare-CDN-Cache-Control",
        "Surrogate-Control",
        "X-Accel-Expires",
        "Expires",
    ] {
        let fallback = Route::new().fallback(Reply::new(200).with_header(name, "max-age=600"));
        let server = rig.serve_built(rig.builder(RULES).route("/fixed", fallback));
        fresh(server.get("/public/1").answer_with(&format!("{name}: max-age=600"))).await;
        for (path, body) in [("/public/1", "run 1"), ("/fixed", "")] {
            let response = server.get(path).answer(500).await;
            response.assert_degraded("handler_failed", body);
            assert_eq!(response.header(name), None);
        }
    }
}
