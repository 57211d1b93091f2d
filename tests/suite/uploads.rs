//! The gate's answer reaches a client that is still sending its body.

use std::io;
use std::net::SocketAddr;

use limiter_testkit::Nginx;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::harness::{Framework, PATIENCE, Rig, SECOND, Server, one_backend, one_limit};

cases!(both_stores: a_refusal_arrives_whatever_the_size, a_refusal_arrives_through_nginx);
cases!(memory:
    a_503_and_a_fallback_arrive_whatever_the_size,
    a_body_that_never_comes_delays_no_refusal_and_is_given_up,
    an_endless_body_is_cut_off,
    a_client_that_waits_for_100_continue_is_refused_without_it,
    a_slow_client_gets_its_refusal_or_timeout,
    a_client_that_does_not_wait_to_be_asked_gets_its_refusal,
);

const SIZES: [usize; 3] = [64 << 10, 1 << 20, 8 << 20];

async fn begin(to: SocketAddr, headers: &str) -> TcpStream {
    let mut socket = TcpStream::connect(to).await.unwrap();
    let head = format!("POST / HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();
    socket
}

async fn status(socket: &mut TcpStream) -> io::Result<u16> {
    let mut line = [0; "HTTP/1.1 200".len()];
    timeout(PATIENCE, socket.read_exact(&mut line)).await??;
    Ok(str::from_utf8(&line[9..]).unwrap().parse().unwrap())
}

/// Like most clients, it reads nothing until it has sent everything.
async fn upload(to: SocketAddr, size: usize, chunked: bool) -> io::Result<u16> {
    let length = format!("content-length: {size}");
    let mut socket = begin(to, if chunked { "transfer-encoding: chunked" } else { &length }).await;
    let chunk =
        if chunked { format!("4000\r\n{}\r\n", "x".repeat(0x4000)) } else { "x".repeat(0x4000) };
    for _ in 0..size / 0x4000 {
        timeout(PATIENCE, socket.write_all(chunk.as_bytes())).await??;
    }
    socket.write_all(if chunked { b"0\r\n\r\n" } else { b"" }).await?;
    status(&mut socket).await
}

async fn assert_every_upload_gets(to: SocketAddr, expected: u16) {
    for (size, chunked) in SIZES.into_iter().flat_map(|size| [(size, false), (size, true)]) {
        let answer = upload(to, size, chunked).await.map_err(|error| error.kind());
        assert_eq!(answer, Ok(expected), "{size} bytes, chunked: {chunked}");
    }
}

async fn spent(rig: &Rig) -> Server {
    let server = rig.serve(&one_limit("rate = '1/day'"));
    assert_eq!(server.get("/").status().await, 200);
    server
}

async fn a_refusal_arrives_whatever_the_size(rig: &Rig) {
    assert_every_upload_gets(spent(rig).await.addr(), 429).await;
}

async fn a_refusal_arrives_through_nginx(rig: &Rig) {
    let server = spent(rig).await;
    for directives in ["", "proxy_http_version 1.1; proxy_request_buffering off;"] {
        assert_every_upload_gets(Nginx::in_front_of(server.addr(), directives).addr(), 429).await;
    }
}

async fn a_503_and_a_fallback_arrive_whatever_the_size(rig: &Rig) {
    for (fallback, expected) in [("", 503), ("routes.'POST *'.fallback.status = 202", 202)] {
        let (server, db) = rig.serve_db(&(one_backend("") + fallback));
        db.force_open();
        assert_every_upload_gets(server.addr(), expected).await;
    }
}

async fn a_body_that_never_comes_delays_no_refusal_and_is_given_up(rig: &Rig) {
    let server = spent(rig).await;
    let mut socket = begin(server.addr(), "content-length: 1000000").await;
    assert_eq!(status(&mut socket).await.unwrap(), 429);
    // A reset is as good as an orderly close.
    drop(timeout(PATIENCE, socket.read_to_end(&mut Vec::new())).await.expect("it is closed"));
}

async fn an_endless_body_is_cut_off(rig: &Rig) {
    let server = spent(rig).await;
    let mut socket = begin(server.addr(), "transfer-encoding: chunked").await;
    let chunk = format!("100000\r\n{}\r\n", "x".repeat(0x10_0000));
    let flood = async { while socket.write_all(chunk.as_bytes()).await.is_ok() {} };
    timeout(20 * SECOND, flood).await.expect("the server hangs up");
}

async fn a_client_that_waits_for_100_continue_is_refused_without_it(rig: &Rig) {
    let server = spent(rig).await;
    let mut socket = begin(server.addr(), "content-length: 1000000\r\nexpect: 100-continue").await;
    let mut first = status(&mut socket).await.unwrap();
    // Actix asks by itself, before any middleware runs.
    if rig.framework == Framework::Actix {
        socket.read_exact(&mut [0; " Continue\r\n\r\n".len()]).await.unwrap();
        first = status(&mut socket).await.unwrap();
    }
    assert_eq!(first, 429);
}

/// Sends 8 MiB over two seconds, which is longer than actix waits by itself.
async fn send_slowly(mut socket: TcpStream) -> io::Result<u16> {
    for _ in 0..8 {
        socket.write_all(&vec![0; 1 << 20]).await?;
        tokio::time::sleep(SECOND / 4).await;
    }
    status(&mut socket).await
}

async fn a_slow_client_gets_its_refusal_or_timeout(rig: &Rig) {
    let (refusing, timing_out) = (spent(rig).await, rig.serve(&one_backend("timeout = '1s'")));
    let length = format!("content-length: {}", 8 << 20);
    let (refused, late) =
        (begin(refusing.addr(), &length).await, begin(timing_out.addr(), &length).await);
    timing_out.handler.until("it runs", |seen| seen.running == 1).await;
    rig.time.advance(SECOND);
    let (refused, late) = tokio::join!(send_slowly(refused), send_slowly(late));
    assert_eq!((refused.unwrap(), late.unwrap()), (429, 504));
}

async fn a_client_that_does_not_wait_to_be_asked_gets_its_refusal(rig: &Rig) {
    let server = spent(rig).await;
    let mut socket =
        begin(server.addr(), &format!("content-length: {}\r\nexpect: 100-continue", 8 << 20)).await;
    socket.write_all(&vec![0; 8 << 20]).await.unwrap();
    let mut answer = String::new();
    timeout(PATIENCE, socket.read_to_string(&mut answer)).await.unwrap().unwrap();
    assert!(answer.contains("HTTP/1.1 429"), "{answer}");
}
