//! One client has one key, however it is spelled and on every protocol, and two clients have two.

use limiter_testkit::Logs;
use limiter_tower::ClientConfig;

use crate::harness::{Rig, in_turn, one_limit};

cases!(both_stores:
    the_host_is_a_key_on_every_protocol,
    spellings_that_http_calls_equal_are_one_key,
    each_value_of_a_repeated_cookie_is_charged,
    cloudfronts_viewer_address_is_read,
);
cases!(memory: a_key_fn_sees_the_host_over_http2, a_host_that_contradicts_the_target_is_a_400, an_unreadable_entry_is_logged_once);

fn once_per(key: &str) -> String {
    one_limit(&format!("rate = '1/day', key = '{key}'"))
}

async fn the_host_is_a_key_on_every_protocol(rig: &Rig) {
    let server = rig.serve(&once_per("header:host"));
    let [old, new] = [server.get("/"), server.get("/").http2()];
    assert_eq!(in_turn([new.clone().host("a.test"), new.clone().host("b.test")]).await, [200, 200]);
    for host in ["a.test", "A.test", "a.test.", "a.test:80", "b.TEST:443"] {
        assert_eq!(
            in_turn([old.clone().host(host), new.clone().host(host)]).await,
            [429; 2],
            "{host}"
        );
    }
}

async fn a_key_fn_sees_the_host_over_http2(rig: &Rig) {
    let builder = rig.builder(&once_per("custom:tenant"));
    let server = rig.serve_built(builder.key_fn("tenant", |request| {
        Some(request.header("host")?.split('.').next()?.to_lowercase())
    }));
    let from = |host| server.get("/").host(host).http2();
    assert_eq!(in_turn(["a.test", "b.test", "a.example"].map(from)).await, [200, 200, 429]);
}

async fn a_host_that_contradicts_the_target_is_a_400(rig: &Rig) {
    let server = rig.serve(&once_per("header:host"));
    server.get("http://b.test/").host("a.test").await.assert_problem(400, "ambiguous_key");
    assert_eq!(server.get("http://A.test:80/").host("a.test").status().await, 200);
}

async fn spellings_that_http_calls_equal_are_one_key(rig: &Rig) {
    for (name, first, same, other) in [
        ("authorization", "Bearer aB3", "bEARER   aB3", "Bearer ab3"),
        ("origin", "https://a.test", "HTTPS://A.test:443", "http://a.test"),
        ("x-forwarded-host", "a.test", "A.TEST.", "a.test:8080"),
        ("x-real-ip", "2001:db8::1", "2001:DB8:0::1", "2001:db8::2"),
        ("accept-language", "sv,en", "SV, en", "en,sv"),
    ] {
        let server = rig.serve(&once_per(&format!("header:{name}")));
        let with = |value| server.get("/").header(name, value);
        assert_eq!(in_turn([first, same, other].map(with)).await, [200, 429, 200], "{name}");
    }
    let (server, id) = (rig.serve(&once_per("query:id")), "067e5502-10b1-426f-9247-bb680e5fe0c8");
    let with = |id: String| server.get(&format!("/?id={id}"));
    assert_eq!(in_turn([id.to_owned(), id.to_uppercase()].map(with)).await, [200, 429]);
}

async fn each_value_of_a_repeated_cookie_is_charged(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '2/day', key = 'cookie:sid'"));
    let with = |cookies: &str| server.get("/").header("cookie", cookies);
    assert_eq!(with("sid=parent; other=1; sid=child; sid=parent").await.left_of(), (1, 2));
    assert_eq!(with("sid=parent").await.left_of(), (0, 2));
    // An invented value beside a spent one gains nothing, and a refusal charges neither.
    with("sid=fresh").header("cookie", "sid=parent").await.assert_limited_by("only");
    assert_eq!(
        [with("sid=child").await.left_of(), with("sid=fresh").await.left_of()],
        [(0, 2), (1, 2)]
    );

    let many = |count| Vec::from_iter((0..count).map(|n| format!("sid={n}"))).join("; ");
    with(&many(9)).await.assert_problem(400, "ambiguous_key");
    assert_eq!(with(&many(8)).times(3).await, [200, 200, 429]);
}

async fn cloudfronts_viewer_address_is_read(rig: &Rig) {
    let client = ClientConfig::new()
        .trusted_proxies(["127.0.0.1"])
        .header("CloudFront-Viewer-Address")
        .ipv6_prefix(128);
    let server = rig.serve_built(rig.builder(&once_per("ip")).client(client));
    let from = |viewer| server.get("/").header("cloudfront-viewer-address", viewer);
    let viewers = ["2001:db8:1:1:a:b:c:d:40001", "2001:db8::1:443", "192.0.2.1:1"];
    assert_eq!(in_turn(viewers.map(from)).await, [200; 3]);
    let again = ["2001:db8:1:1:a:b:c:d:2", "2001:db8::1:444", "192.0.2.1:2"];
    assert_eq!(in_turn(again.map(from)).await, [429; 3]);
    assert_eq!(server.get("/").status().await, 200, "none was counted as the proxy");
}

async fn an_unreadable_entry_is_logged_once(rig: &Rig) {
    let (logs, header) = (Logs::all_threads(), rig.unique("x-client"));
    let client = ClientConfig::new().trusted_proxies(["127.0.0.1"]).header(&header);
    let server = rig.serve_built(rig.builder(&one_limit("rate = '9/day'")).client(client));
    assert_eq!((server.get("/").status().await, logs.count(&header)), (200, 0));
    assert_eq!(server.get("/").header(&header, "opensesame").times(3).await, [200; 3]);
    assert_eq!((logs.count(&header), logs.count("opensesame")), (1, 0));
}
