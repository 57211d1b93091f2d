//! A tonic client and a gated tonic server, on loopback.

use std::convert::Infallible;
use std::future;
use std::time::Duration;

use axum::http::{self, uri::PathAndQuery};
use bytes::{Buf, BufMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use limiter_tower::{Gate, GateLayer};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status};
use tower::service_fn;

/// Answers with the code that it is sent, in the headers unless that is OK.
const UNARY: &str = "/demo.Demo/Unary";
/// Sends a message, and then the code that it is sent, in the trailers.
const STREAM: &str = "/demo.Demo/Stream";
/// Never answers.
const HANG: &str = "/demo.Demo/Hang";

const BREAKER: &str = "
    backends.db.breaker = { min_calls = 4, window = '10min', open_for = '10min' }
    routes.'*'.backend = 'db'";

/// Every message is a status code.
struct Codes;

impl Codec for Codes {
    type Encode = Code;
    type Decode = Code;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Codes {
    type Item = Code;
    type Error = Status;

    fn encode(&mut self, code: Code, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_i32(code.into());
        Ok(())
    }
}

impl Decoder for Codes {
    type Item = Code;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Code>, Status> {
        Ok(Some(message.get_i32().into()))
    }
}

fn outcome(code: Code) -> Result<Code, Status> {
    if code == Code::Ok { Ok(code) } else { Err(Status::new(code, "as asked")) }
}

async fn handle(
    request: http::Request<tonic::body::Body>,
) -> Result<http::Response<tonic::body::Body>, Infallible> {
    let mut grpc = tonic::server::Grpc::new(Codes);
    let unary = |call: Request<Code>| future::ready(outcome(call.into_inner()).map(Response::new));
    let streaming = |call: Request<Code>| {
        let messages = stream::iter([Code::Ok, call.into_inner()]).map(outcome);
        future::ready(Ok::<_, Status>(Response::new(messages)))
    };
    Ok(match request.uri().path() {
        UNARY => grpc.unary(service_fn(unary), request).await,
        STREAM => grpc.server_streaming(service_fn(streaming), request).await,
        _ => future::pending().await,
    })
}

struct Client(tonic::client::Grpc<Channel>);

impl Client {
    /// Starts a server, which ends with the test's runtime.
    async fn of(rules: &str) -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, rules).unwrap();
        let gate = Gate::from_file(file.path()).unwrap();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let server = Server::builder().layer(GateLayer::new(&gate));
        tokio::spawn(server.serve_with_incoming(service_fn(handle), incoming));
        let endpoint = Channel::from_shared(url).unwrap().timeout(Duration::from_secs(60));
        Self(tonic::client::Grpc::new(endpoint.connect().await.unwrap()))
    }

    /// The status that ends the call.
    async fn call(&mut self, method: &'static str, code: Code) -> Status {
        self.0.ready().await.unwrap();
        let (request, path) = (Request::new(code), PathAndQuery::from_static(method));
        let result = match method {
            STREAM => match self.0.server_streaming(request, path, Codes).await {
                Ok(head) => head.into_inner().try_collect::<Vec<_>>().await.map(drop),
                Err(status) => Err(status),
            },
            _ => self.0.unary(request, path, Codes).await.map(drop),
        };
        result.err().unwrap_or_else(|| Status::ok(""))
    }

    /// Makes calls that must reach the handler.
    async fn pass(&mut self, times: usize, method: &'static str, code: Code) {
        for _ in 0..times {
            let status = self.call(method, code).await;
            assert_eq!(status.code(), code, "{method}: {status:?}");
        }
    }

    /// Makes a call that the gate must refuse with `code`, and returns the pushback in milliseconds.
    async fn refused(&mut self, code: Code) -> i32 {
        let status = self.call(UNARY, Code::Ok).await;
        assert_eq!(status.code(), code, "{status:?}");
        let pushback = status.metadata().get("grpc-retry-pushback-ms").expect("a pushback");
        pushback.to_str().unwrap().parse().unwrap()
    }
}

#[tokio::test]
async fn a_call_over_the_limit_is_resource_exhausted_with_the_wait_as_pushback() {
    let mut client = Client::of("limits.a.rate = '2/h'\nroutes.'*'.limits = ['a']").await;
    client.pass(1, UNARY, Code::Ok).await;
    client.pass(1, STREAM, Code::Ok).await;
    let pushback = client.refused(Code::ResourceExhausted).await;
    assert!((1_500_000..=1_800_000).contains(&pushback), "{pushback}");
    assert_eq!(client.call(STREAM, Code::Ok).await.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn the_client_is_the_sockets_peer() {
    let rules = |except| {
        format!("limits.a = {{ rate = '1/h', except = ['{except}'] }}\nroutes.'*'.limits = ['a']")
    };
    Client::of(&rules("127.0.0.1/32")).await.pass(3, UNARY, Code::Ok).await;

    let mut limited = Client::of(&rules("127.0.0.2/32")).await;
    limited.pass(1, UNARY, Code::Ok).await;
    limited.refused(Code::ResourceExhausted).await;
}

#[tokio::test]
async fn a_backend_timeout_is_deadline_exceeded() {
    let mut client = Client::of("backends.db.timeout = '50ms'\nroutes.'*'.backend = 'db'").await;
    assert_eq!(client.call(HANG, Code::Ok).await.code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn failures_in_the_headers_open_the_breaker() {
    let mut client = Client::of(BREAKER).await;
    client.pass(4, UNARY, Code::Internal).await;
    let pushback = client.refused(Code::Unavailable).await;
    assert!((300_000..=600_000).contains(&pushback), "{pushback}");
}

#[tokio::test]
async fn failures_in_a_streams_trailers_open_the_breaker() {
    let mut client = Client::of(BREAKER).await;
    client.pass(4, STREAM, Code::Internal).await;
    assert!(client.refused(Code::Unavailable).await > 0);
}

#[tokio::test]
async fn successes_and_not_found_leave_the_breaker_closed() {
    for method in [UNARY, STREAM] {
        for code in [Code::Ok, Code::NotFound] {
            Client::of(BREAKER).await.pass(8, method, code).await;
        }
    }
}

#[tokio::test]
async fn charge_on_reads_the_grpc_status() {
    for method in [UNARY, STREAM] {
        let rules = "limits.a = { rate = '2/h', charge_on = [401] }\nroutes.'*'.limits = ['a']";
        let mut client = Client::of(rules).await;
        client.pass(4, method, Code::Ok).await;
        client.pass(2, method, Code::Unauthenticated).await;
        client.refused(Code::ResourceExhausted).await;
    }
}

/// The translated call keeps HTTP/1.1 as its version.
#[tokio::test]
async fn a_call_that_tonic_web_has_translated_is_refused_as_grpc_web() {
    use tower::{ServiceBuilder, ServiceExt};
    let gate =
        Gate::from_toml("limits.a = { rate = '1/day', key = 'global' }\nroutes.'*'.limits = 'a'")
            .unwrap();
    gate.limit("a").unwrap().check(()).await.unwrap();
    let service =
        ServiceBuilder::new().layer(tonic_web::GrpcWebLayer::new()).layer(GateLayer::new(&gate));
    let request = http::Request::post(UNARY).header("content-type", "application/grpc-web+proto");
    let response =
        service.service_fn(handle).oneshot(request.body(String::new()).unwrap()).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), response.headers()["grpc-status"].as_bytes()),
        (200, &b"8"[..])
    );
}

#[tokio::test]
async fn charge_on_reads_the_status_in_the_body_of_grpc_web() {
    use http_body_util::{BodyExt, Full};
    use tower::{ServiceBuilder, ServiceExt};
    let gate = Gate::from_toml(
        "limits.a = { rate = '9/day', key = 'global', charge_on = 401 }\nroutes.'*'.limits = 'a'",
    )
    .unwrap();
    let service = ServiceBuilder::new()
        .layer(GateLayer::new(&gate))
        .layer(tonic_web::GrpcWebLayer::new())
        .service_fn(handle);
    let calls = [
        (Code::Ok, "", 9),
        (Code::Unauthenticated, "", 8),
        (Code::Ok, "-text", 8),
        (Code::Unauthenticated, "-text", 7),
    ];
    for (code, flavor, left) in calls {
        let request = http::Request::post(STREAM).header("content-type", "application/grpc-web");
        let request = request.header("accept", format!("application/grpc-web{flavor}"));
        let message = Full::<bytes::Bytes>::from(vec![0, 0, 0, 0, 4, 0, 0, 0, code as u8]);
        let response = service.clone().oneshot(request.body(message).unwrap()).await.unwrap();
        response.into_body().collect().await.unwrap();
        assert_eq!(
            gate.limit("a").unwrap().peek(()).await.unwrap().remaining(),
            left,
            "{code:?}{flavor}"
        );
    }
}
