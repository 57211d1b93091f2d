//! Bodies in which a limit cannot find its key.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::harness::{Framework, PATIENCE, Request, Rig, SECOND, Server, one_limit, until_left};

cases!(both_stores: each_bad_body_is_refused_and_charged_to_the_other_limits);
cases!(memory:
    a_bad_form_is_refused,
    a_shadow_limit_lets_each_bad_body_through_whole,
    a_shadow_limit_counts_and_changes_nothing_beside_an_enforced_one,
    a_slow_body_is_refused_at_the_deadline_and_an_abandoned_one_is_charged,
    a_bad_body_counts_for_charge_on_by_its_status_and_uses_nothing_metered,
    a_refusal_leaves_the_connection_usable_and_does_not_ask_for_the_body,
);

const GOOD: &str = r#"{"user":{"email":"ann"}}"#;
const RULES: &str = "limits.only = { rate = '1000/day', key = 'user', lease = false }
                     limits.account = { rate = '1000/day', key = 'json:user.email', lease = false }
                     routes.'*'.limits = ['only', 'account']";

/// Each request, its body, and the status and the reason of its refusal.
fn bad_bodies(server: &Server) -> Vec<(Request, String, u16, &'static str)> {
    let post = || server.post("/extract/bytes").user("u");
    let typed = |content_type| post().header("content-type", content_type);
    let json = || typed("application/json");
    let huge = format!("{GOOD}{}", " ".repeat((64 << 10) + 1 - GOOD.len()));
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(30_000), "]".repeat(30_000));
    let long = GOOD.replace("ann", &"a".repeat(17 << 10));
    let (malformed, unsupported) = ("malformed_body", "unsupported_body");
    let all = [
        (json(), &*huge, 413, "body_too_large"),
        (json().header("content-encoding", "gzip"), GOOD, 415, "compressed_body"),
        (typed("multipart/form-data; boundary=a"), GOOD, 415, unsupported),
        (typed("application/json; charset=utf-16"), GOOD, 415, unsupported),
        (typed("application/x-www-form-urlencoded"), "user.email=ann", 415, unsupported),
        (json(), r#"{"user":{"email":"a","\u0065mail":"a"}}"#, 400, "ambiguous_key"),
        (json(), r#"{"user":{"email":"a"},"user":{}}"#, 400, "ambiguous_key"),
        (json(), &long, 400, "key_too_long"),
        (json(), &deep, 400, malformed),
        (json(), r#"{"user":{"email":"ann"}"#, 400, malformed),
        (json(), r#"{"user":{"email":"ann"}}{}"#, 400, malformed),
        (json(), "\u{feff}{}", 400, malformed),
        (json(), r#"[{"email":"ann"}]"#, 400, malformed),
        (json(), r#"{"user":["ann"]}"#, 400, malformed),
        (json(), r#"{"user":{"email":["ann"]}}"#, 400, malformed),
        (json(), r#"{"user":{"email":{"a":"ann"}}}"#, 400, malformed),
        (post(), "neither", 400, malformed),
    ];
    let ways = all.into_iter().flat_map(|(request, body, status, reason)| {
        let request = request.body(body);
        let chunked = request.clone().chunked(body.len() / 3);
        [request, chunked.clone(), chunked.http2()].map(|way| (way, body.into(), status, reason))
    });
    ways.collect()
}

async fn each_bad_body_is_refused_and_charged_to_the_other_limits(rig: &Rig) {
    let (server, gate) =
        rig.serve_gate(&RULES.replace("rate = '1000/day'", "rate = '1/day', burst = 1000"));
    let mut left = 1000;
    for (request, _, status, reason) in bad_bodies(&server) {
        request.await.assert_problem(status, reason);
        left -= 1;
    }
    until_left(&gate, "u", left).await;
    assert_eq!(gate.limit("account").unwrap().peek("ann").await.unwrap().remaining(), 1000);
}

async fn a_bad_form_is_refused(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '9/day', key = 'form:email'"));
    let typed = |content_type| server.post("/").header("content-type", content_type);
    let latin = "application/x-www-form-urlencoded;charset=iso-8859-1";
    for (request, status, reason) in [
        (server.post("/").form("email=a&em%61il=a"), 400, "ambiguous_key"),
        (server.get("/?email=a").form("email=b"), 400, "ambiguous_key"),
        (server.post("/").form("\u{feff}email=a"), 400, "malformed_body"),
        (server.post("/").form(r#"{"email":"a","b":"&email=c"}"#), 415, "unsupported_body"),
        (typed(latin).body("email=%e5"), 415, "unsupported_body"),
        (typed("application/xml").body("<email>a</email>"), 415, "unsupported_body"),
    ] {
        request.await.assert_problem(status, reason);
    }
    // Actix refuses a second `Content-Type` itself, with 400.
    let twice = typed("text/plain").form("email=a").status().await;
    assert_eq!(twice, if rig.framework == Framework::Axum { 415 } else { 400 });
    assert_eq!(server.handler.runs(), 0);
}

async fn a_shadow_limit_lets_each_bad_body_through_whole(rig: &Rig) {
    let server = rig.serve(&one_limit("rate = '1/day', key = 'json:user.email', shadow = true"));
    for (request, body, _, reason) in bad_bodies(&server) {
        let response = request.await;
        assert!(response.status == 200 && response.body == body, "{reason}: {}", response.status);
    }
    let (slow, stall) = server.post("/").json(GOOD).chunked(5).slow_upload();
    let (slow, runs) = (server.begin(slow).await, server.handler.runs());
    rig.time.advance(10 * SECOND);
    server.handler.until("the handler runs", |seen| seen.runs.len() > runs).await;
    drop(stall);
    assert_eq!(slow.response().await.status, 200);
}

async fn a_shadow_limit_counts_and_changes_nothing_beside_an_enforced_one(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.only = { rate = '9/day', key = ['json:name', 'form:name'], shadow = true }
         limits.account = { rate = '9/day', key = 'json:email' }
         routes.'*'.limits = ['only', 'account']",
    );
    assert_eq!(server.post("/").json(r#"{"name":"a","name":"a"}"#).status().await, 200);
    assert_eq!(server.post("/").form("name=a").status().await, 415);
    assert_eq!(server.post("/").json(r#"{"name":"a"}"#).status().await, 200);
    until_left(&gate, "a", 8).await;
}

async fn a_slow_body_is_refused_at_the_deadline_and_an_abandoned_one_is_charged(rig: &Rig) {
    let (server, gate) = rig.serve_gate(RULES);
    let request = server.post("/").user("u").json(GOOD).chunked(5);
    for request in [request.clone(), request.clone().http2()] {
        let (slow, _stall) = request.slow_upload();
        let slow = server.begin(slow).await;
        rig.time.advance(10 * SECOND);
        slow.response().await.assert_problem(408, "body_timeout");
    }
    let (slow, _stall) = request.slow_upload();
    server.hang_up(server.begin(slow).await).await;
    assert_eq!(gate.limit("only").unwrap().peek("u").await.unwrap().remaining(), 997);
    assert_eq!(server.handler.runs(), 0);
}

async fn a_bad_body_counts_for_charge_on_by_its_status_and_uses_nothing_metered(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits.listed = { rate = '9/day', charge_on = [400] }
         limits.unlisted = { rate = '9/day', charge_on = [401] }
         limits.metered = { rate = '9/day', metered = true }
         limits.account = { rate = '9/day', key = 'json:email' }
         routes.'*'.limits = ['listed', 'unlisted', 'metered', 'account']",
    );
    assert_eq!(server.post("/").json("{").status().await, 400);
    for (name, left) in [("listed", 8), ("unlisted", 9), ("metered", 9)] {
        assert_eq!(gate.limit(name).unwrap().peek("127.0.0.1").await.unwrap().remaining(), left);
    }
}

async fn a_refusal_leaves_the_connection_usable_and_does_not_ask_for_the_body(rig: &Rig) {
    let server = rig.serve(&RULES.replacen("1000/day", "3/day", 1));
    let mut socket = TcpStream::connect(server.addr()).await.unwrap();
    let mut exchange = async |headers: &str, body: &str, until: &str| {
        let request = format!("POST / HTTP/1.1\r\nhost: a\r\n{headers}\r\n\r\n{body}");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        while !answer.ends_with(until) {
            answer.push(timeout(PATIENCE, socket.read_u8()).await.unwrap().unwrap().into());
        }
        answer
    };
    exchange("content-length: 1", "{", "malformed_body\"}").await;
    exchange("content-length: 2", "{}", "run 1").await;
    // The answer comes before any of the body.
    exchange("content-length: 65537", "", "body_too_large\"}").await;

    let mut socket = TcpStream::connect(server.addr()).await.unwrap();
    let head = "POST / HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n";
    socket.write_all(head.as_bytes()).await.unwrap();
    // Actix asks for the body before any middleware runs.
    let expected = match rig.framework {
        Framework::Axum => "HTTP/1.1 429",
        Framework::Actix => "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 429",
    };
    let mut start = vec![0; expected.len()];
    timeout(PATIENCE, socket.read_exact(&mut start)).await.unwrap().unwrap();
    assert_eq!(str::from_utf8(&start).unwrap(), expected);
}
