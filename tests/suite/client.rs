//! Which address a request is counted under. The addresses are only header text.

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use limiter_tower::{ClientConfig, Gate, GateLayer};
use tokio::net::TcpListener;

use crate::harness::{Client, Rig, Server, Site, Socket, build, in_turn, one_limit};

cases!(both_stores:
    only_the_entry_that_the_proxy_wrote_counts,
    one_ipv6_subscriber_is_one_client,
    every_spelling_of_an_address_is_one_client,
    a_trusted_unix_peer_forwards_for_its_clients,
);
cases!(memory:
    the_header_of_an_untrusted_peer_is_ignored,
    all_lines_of_the_header_are_read_from_the_right,
    trusted_hops_are_skipped,
    junk_in_the_header_never_reaches_an_entry_further_left,
    only_the_configured_header_is_read,
    the_ipv6_prefix_can_be_set,
    a_unix_peer_that_names_no_client_gets_a_500_with_the_fix,
);

fn trusting(proxies: &[&str]) -> ClientConfig {
    ClientConfig::new().trusted_proxies(proxies.iter().copied())
}

/// Lets each client pass once.
fn gate(rig: &Rig, client: ClientConfig) -> Gate {
    build(rig.builder(&one_limit("rate = '1/day'")).client(client))
}

fn serve(rig: &Rig, client: ClientConfig) -> Server {
    rig.serve_site(Site::behind(&gate(rig, client)))
}

async fn forwarded_for(server: &Server, lines: &[&str]) -> Vec<u16> {
    in_turn(lines.iter().map(|line| server.get("/").client(line))).await
}

async fn only_the_entry_that_the_proxy_wrote_counts(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]));
    let lines = ["192.0.2.1, 203.0.113.7", "192.0.2.2, 203.0.113.7", "192.0.2.1, 203.0.113.8"];
    assert_eq!(forwarded_for(&server, &lines).await, [200, 429, 200]);
}

async fn the_header_of_an_untrusted_peer_is_ignored(rig: &Rig) {
    for proxies in [&[][..], &["198.51.100.0/24", "unix"]] {
        let server = serve(rig, trusting(proxies));
        assert_eq!(forwarded_for(&server, &["192.0.2.1", "192.0.2.2"]).await, [200, 429]);
    }
}

async fn all_lines_of_the_header_are_read_from_the_right(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]));
    assert_eq!(server.get("/").client("198.51.100.1").client("203.0.113.7").status().await, 200);
    assert_eq!(forwarded_for(&server, &["203.0.113.7", "198.51.100.1"]).await, [429, 200]);
}

async fn trusted_hops_are_skipped(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1", "198.51.100.0/24"]));
    let chain = server.get("/").client("192.0.2.1, 203.0.113.7, 198.51.100.1");
    assert_eq!(chain.client("198.51.100.2").status().await, 200);
    assert_eq!(forwarded_for(&server, &["203.0.113.7", "192.0.2.1"]).await, [429, 200]);
}

async fn one_ipv6_subscriber_is_one_client(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]));
    let lines = ["2001:db8:0:1::1", "2001:db8:0:1:ffff::2", "2001:db8:0:2::1"];
    assert_eq!(forwarded_for(&server, &lines).await, [200, 429, 200]);
}

async fn the_ipv6_prefix_can_be_set(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]).ipv6_prefix(48));
    let lines = ["2001:db8:0:1::1", "2001:db8:0:2::1", "2001:db8:1::1"];
    assert_eq!(forwarded_for(&server, &lines).await, [200, 429, 200]);
}

async fn every_spelling_of_an_address_is_one_client(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]));
    let v4 = ["192.0.2.1", "192.0.2.1:4711", "::ffff:192.0.2.1", "[::FFFF:c000:201]:80"];
    assert_eq!(forwarded_for(&server, &v4).await, [200, 429, 429, 429]);
    let v6 = ["2001:db8::1", "2001:0DB8:0:0:0:0:0:1", "[2001:db8::1]:443"];
    assert_eq!(forwarded_for(&server, &v6).await, [200, 429, 429]);
    assert_eq!(server.get("/").status().await, 200, "none was taken for the proxy itself");
}

async fn junk_in_the_header_never_reaches_an_entry_further_left(rig: &Rig) {
    let server = serve(rig, trusting(&["127.0.0.1"]));
    assert_eq!(server.get("/").status().await, 200, "the proxy's own bucket is now empty");
    let endless = ["127.0.0.1"; 1_000].join(",");
    for junk in [&b"unknown"[..], b"", b" , ", b"\xff\xfe", b"\"", endless.as_bytes()] {
        let line = [b"192.0.2.1,", junk].concat();
        assert_eq!(server.get("/").client(line).status().await, 429, "{}", junk.escape_ascii());
    }
    assert_eq!(server.get("/").client(b"\xff\",,192.0.2.1").times(2).await, [200, 429]);
}

async fn only_the_configured_header_is_read(rig: &Rig) {
    for (header, ann, ann_again, bob) in [
        ("cf-connecting-ip", "192.0.2.1", "::ffff:192.0.2.1", "192.0.2.2"),
        (
            "forwarded",
            r#"for="[2001:db8::1]:80";proto=https"#,
            r#"for=192.0.2.9, For="[2001:db8::1]";host="x,for=192.0.2.8""#,
            "for=192.0.2.9",
        ),
    ] {
        let server = serve(rig, trusting(&["127.0.0.1"]).header(header));
        let requests = [ann, ann_again, bob].map(|line| server.get("/").header(header, line));
        assert_eq!(in_turn(requests).await, [200, 429, 200], "{header}");
        assert_eq!(forwarded_for(&server, &["203.0.113.1", "203.0.113.2"]).await, [200, 429]);
    }
}

async fn a_trusted_unix_peer_forwards_for_its_clients(rig: &Rig) {
    let server = rig.serve_site(Site::behind(&gate(rig, trusting(&["unix"]))).on(Socket::Unix));
    let lines = ["192.0.2.1", "192.0.2.1", "192.0.2.2"];
    assert_eq!(forwarded_for(&server, &lines).await, [200, 429, 200]);
    server.get("/").await.assert_problem(500, "no_client_address");
}

async fn a_unix_peer_that_names_no_client_gets_a_500_with_the_fix(rig: &Rig) {
    let server = rig.serve_site(Site::behind(&gate(rig, trusting(&[]))).on(Socket::Unix));
    let response = server.get("/").client("192.0.2.1").await;
    response.assert_problem(500, "no_client_address");
    assert!(response.body.contains("trusted_proxies"), "{response:?}");
    assert_eq!(server.handler.runs(), 0);
}

#[tokio::test]
async fn axum_without_connect_info_gets_a_500_with_the_fix() {
    let gate = Gate::per_ip("1/day").unwrap();
    let app = Router::new().route("/", get(async || "hello")).layer(GateLayer::new(&gate));
    let listener = TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], 0))).await.unwrap();
    let client = Client::Tcp(listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());

    let response = client.get("/").await;
    response.assert_problem(500, "no_client_address");
    assert!(response.body.contains("into_make_service_with_connect_info"), "{response:?}");
}
