//! An HTTP client that sends paths and header lines exactly as given, each request on a new
//! connection.

use std::net::SocketAddr;
use std::path::PathBuf;

use axum::body::Body;
use axum::http::{self, HeaderMap, HeaderName, HeaderValue, Method};
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::PATIENCE;
use super::handler::{Ending, WEBSOCKET_ACCEPT, steer};

#[derive(Debug, Clone)]
pub(crate) enum Client {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Client {
    pub(crate) fn addr(&self) -> SocketAddr {
        let Self::Tcp(addr) = self else { panic!("a Unix socket has no address") };
        *addr
    }

    pub(crate) fn get(&self, target: &str) -> Request {
        self.request(Method::GET, target)
    }

    pub(crate) fn post(&self, target: &str) -> Request {
        self.request(Method::POST, target)
    }

    pub(crate) fn request(&self, method: Method, target: &str) -> Request {
        let (to, target, headers) = (self.clone(), target.to_owned(), HeaderMap::new());
        Request { to, method, target, headers, body: Vec::new(), upload: None, http2: false }
            .header("host", "localhost")
    }
}

/// Await it for the whole [`Response`].
#[derive(Debug, Clone)]
#[must_use]
pub(crate) struct Request {
    to: Client,
    method: Method,
    target: String,
    headers: HeaderMap,
    /// In chunks. A single one is sent with its length.
    body: Vec<Bytes>,
    upload: Option<watch::Receiver<()>>,
    http2: bool,
}

/// The body of a request stalls for as long as this lives.
pub(crate) type Stall = watch::Sender<()>;

impl Request {
    /// Adds a line, also if there is one of this name.
    pub(crate) fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.headers.append(HeaderName::try_from(name).unwrap(), value);
        self
    }

    /// Adds a line of `X-Forwarded-For`.
    pub(crate) fn client(self, hops: impl AsRef<[u8]>) -> Self {
        self.header("x-forwarded-for", hops)
    }

    /// Has the app attach an `Identity`, outside all other middleware.
    pub(crate) fn user(self, user: &str) -> Self {
        self.header(steer::USER, user)
    }

    /// Gives the [`user`](Self::user) a plan.
    pub(crate) fn plan(self, plan: &str) -> Self {
        self.header(steer::PLAN, plan)
    }

    /// Gives the user's identity a quota for the limit `only`.
    pub(crate) fn quota(self, quota: &str) -> Self {
        self.header(steer::QUOTA, quota)
    }

    /// Has the handler report `cost` before anything else.
    pub(crate) fn used(self, cost: u64) -> Self {
        self.header(steer::USED, cost.to_string())
    }

    /// Has a [`stream`](Self::stream) add `cost` once it is released.
    pub(crate) fn used_later(self, cost: u64) -> Self {
        self.header(steer::USED_LATER, cost.to_string())
    }

    /// Has the handler check a named limit for `key`, and pass on a refusal.
    pub(crate) fn check(self, key: &str) -> Self {
        self.header(steer::CHECK, key)
    }

    /// Has the handler answer with `status`.
    pub(crate) fn answer(self, status: u16) -> Self {
        self.header(steer::STATUS, status.to_string())
    }

    /// Has the handler panic.
    pub(crate) fn panic(self) -> Self {
        self.header(steer::PANIC, "yes")
    }

    /// Has the handler wait until the test releases `name`.
    pub(crate) fn hold(self, name: &str) -> Self {
        self.header(steer::HOLD, name)
    }

    /// Has the response's body stay open until the test releases `name`.
    pub(crate) fn stream(self, name: &str) -> Self {
        self.header(steer::STREAM, name)
    }

    /// Chooses how a [`stream`](Self::stream) goes on.
    pub(crate) fn ending(self, ending: Ending) -> Self {
        self.header(steer::ENDING, (ending as usize).to_string())
    }

    /// Has the handler add a header, given as `name: value`.
    pub(crate) fn answer_with(self, line: &str) -> Self {
        self.header(steer::HEADER, line)
    }

    /// Has the handler pad its body with spaces to `bytes`.
    pub(crate) fn size(self, bytes: usize) -> Self {
        self.header(steer::SIZE, bytes.to_string())
    }

    /// The handler keeps its thread for this many milliseconds, as if it computed.
    pub(crate) fn blocks(self, millis: u64) -> Self {
        self.header(steer::BLOCKS, millis.to_string())
    }

    /// Has the handler return a `Reply` of its own making with `status`.
    pub(crate) fn reply(self, status: u16) -> Self {
        self.header(steer::REPLY, status.to_string())
    }

    /// Sends it over HTTP/2, where the host is in the URI and not in a header.
    pub(crate) fn http2(self) -> Self {
        Self { http2: true, ..self }
    }

    /// Replaces the `Host` header.
    pub(crate) fn host(mut self, host: &str) -> Self {
        self.headers.remove("host");
        self.header("host", host)
    }

    /// Makes the WebSocket handshake. The server then echoes every byte.
    pub(crate) async fn websocket(self) -> TokioIo<Upgraded> {
        let request = self.header("connection", "upgrade").header("upgrade", "websocket");
        let request = request.header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
        let mut opened = request.header("sec-websocket-version", "13").open().await.unwrap();
        assert_eq!(opened.response.status(), 101);
        assert_eq!(opened.response.headers()[WEBSOCKET_ACCEPT.0], WEBSOCKET_ACCEPT.1);
        TokioIo::new(hyper::upgrade::on(&mut opened.response).await.unwrap())
    }

    pub(crate) fn body(self, body: impl AsRef<[u8]>) -> Self {
        Self { body: vec![Bytes::copy_from_slice(body.as_ref())], ..self }
    }

    pub(crate) fn json(self, body: impl AsRef<[u8]>) -> Self {
        self.header("content-type", "application/json").body(body)
    }

    pub(crate) fn form(self, body: impl AsRef<[u8]>) -> Self {
        self.header("content-type", "application/x-www-form-urlencoded").body(body)
    }

    /// Sends the body without a length, in chunks of `size` bytes.
    pub(crate) fn chunked(self, size: usize) -> Self {
        let body = self.body.concat().chunks(size).map(Bytes::copy_from_slice).collect();
        Self { body, ..self }
    }

    /// Announces a body, and sends its last chunk when the [`Stall`] is dropped.
    pub(crate) fn slow_upload(self) -> (Self, Stall) {
        let (stall, upload) = watch::channel(());
        (Self { upload: Some(upload), ..self }, stall)
    }

    pub(crate) async fn status(self) -> u16 {
        self.await.status
    }

    /// The statuses of `count` copies, sent one after another.
    pub(crate) async fn times(self, count: usize) -> Vec<u16> {
        in_turn(vec![self; count]).await
    }

    /// Sends it until the answer is not a 200. On a loaded machine, Redis may refill between two requests.
    pub(crate) async fn until_refused(self) -> Response {
        for _ in 0..100 {
            let response = self.clone().await;
            if response.status != 200 {
                return response;
            }
        }
        panic!("nothing was refused");
    }

    /// `Err` if the server closes the connection without a complete answer.
    pub(crate) async fn try_send(self) -> hyper::Result<Response> {
        self.open().await?.finish().await
    }

    /// Returns at the response's head.
    pub(crate) async fn open(self) -> hyper::Result<Streaming> {
        let mut chunks = self.body;
        let body = if chunks.len() <= 1 && self.upload.is_none() {
            chunks.pop().map_or_else(Body::empty, Body::from)
        } else {
            let last = chunks.pop().unwrap_or("upload".into());
            let last = stream::once(async move {
                if let Some(mut stall) = self.upload {
                    stall.changed().await.ok();
                }
                last
            });
            Body::from_stream(stream::iter(chunks).chain(last).map(Ok::<_, http::Error>))
        };
        let mut request =
            http::Request::builder().method(self.method).uri(self.target).body(body).unwrap();
        *request.headers_mut() = self.headers;
        if self.http2 {
            let host = request.headers_mut().remove("host").unwrap();
            *request.uri_mut() =
                format!("http://{}{}", host.to_str().unwrap(), request.uri()).parse().unwrap();
            *request.version_mut() = http::Version::HTTP_2;
            if request.method() == Method::CONNECT {
                request.extensions_mut().insert(hyper::ext::Protocol::from_static("websocket"));
            }
        }
        let head = async {
            match self.to {
                Client::Tcp(to) => exchange(TcpStream::connect(to).await.unwrap(), request).await,
                Client::Unix(to) => exchange(UnixStream::connect(to).await.unwrap(), request).await,
            }
        };
        timeout(PATIENCE, head).await.expect("the server answers")
    }

    pub(super) fn spawn(self) -> InFlight {
        InFlight(JoinSet::from_iter([self.into_future()]))
    }
}

impl IntoFuture for Request {
    type Output = Response;
    type IntoFuture = BoxFuture<'static, Response>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.try_send().await.expect("a complete response") })
    }
}

async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: http::Request<Body>,
) -> hyper::Result<Streaming> {
    if request.version() == http::Version::HTTP_2 {
        let (mut sender, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(socket))
                .await?;
        let connection = JoinSet::from_iter([connection]);
        return Ok(Streaming {
            response: sender.send_request(request).await?,
            _connection: connection,
        });
    }
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let connection = JoinSet::from_iter([connection.with_upgrades()]);
    Ok(Streaming { response: sender.send_request(request).await?, _connection: connection })
}

/// The statuses of `requests`, sent one after another.
pub(crate) async fn in_turn(requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    let mut statuses = Vec::new();
    for request in requests {
        statuses.push(request.status().await);
    }
    statuses
}

/// The statuses of `requests`, sent together, in ascending order.
pub(crate) async fn at_once(requests: impl IntoIterator<Item = Request>) -> Vec<u16> {
    let mut statuses = join_all(requests.into_iter().map(Request::status)).await;
    statuses.sort_unstable();
    statuses
}

/// A request under way. Dropping it closes its connection.
#[must_use]
pub(crate) struct InFlight(JoinSet<Response>);

impl InFlight {
    pub(crate) async fn response(self) -> Response {
        self.0.join_all().await.remove(0)
    }
}

/// A response whose body is still unread. Dropping it closes its connection.
pub(crate) struct Streaming {
    response: http::Response<Incoming>,
    _connection: JoinSet<hyper::Result<()>>,
}

impl Streaming {
    pub(crate) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(crate) async fn chunk(&mut self) -> Bytes {
        let frame = timeout(PATIENCE, self.response.frame()).await.expect("a chunk comes");
        frame.unwrap().unwrap().into_data().unwrap()
    }

    pub(crate) async fn finish(self) -> hyper::Result<Response> {
        let (head, body) = self.response.into_parts();
        let body = timeout(PATIENCE, body.collect()).await.expect("the body ends")?.to_bytes();
        let body = String::from_utf8(body.into()).unwrap();
        Ok(Response { status: head.status.as_u16(), headers: head.headers, body })
    }
}

#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Response {
    /// Panics if there is more than one line of it.
    #[track_caller]
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        assert!(self.headers.get_all(name).iter().count() <= 1, "{name} came twice: {self:?}");
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub(crate) fn number(&self, name: &str) -> u64 {
        let Some(text) = self.header(name) else { panic!("no {name}: {self:?}") };
        text.parse().unwrap()
    }

    /// `X-RateLimit-Remaining` and `-Limit`.
    #[track_caller]
    pub(crate) fn left_of(&self) -> (u64, u64) {
        (self.number("x-ratelimit-remaining"), self.number("x-ratelimit-limit"))
    }

    /// The `Refusal` that was in its extensions, serialized; `null` if none was.
    pub(crate) fn refusal(&self) -> serde_json::Value {
        serde_json::from_str(self.header(super::typed::REFUSAL).unwrap_or("null")).unwrap()
    }

    /// Checks that this is one of the gate's own refusals, and returns its body.
    #[track_caller]
    pub(crate) fn assert_problem(&self, status: u16, reason: &str) -> serde_json::Value {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"), "{self:?}");
        let problem: serde_json::Value = serde_json::from_str(&self.body).unwrap();
        assert_eq!(problem["status"], status);
        assert_eq!(problem["reason"], reason);
        problem
    }

    /// Checks that this is a 429 from the limit `name`.
    #[track_caller]
    pub(crate) fn assert_limited_by(&self, name: &str) {
        let problem = self.assert_problem(429, "rate_limited");
        assert_eq!(problem["violated-policies"], serde_json::json!([name]));
    }

    /// Checks that this is a degraded answer with `body`.
    #[track_caller]
    pub(crate) fn assert_degraded(&self, reason: &str, body: &str) {
        assert_eq!(self.header("x-degraded"), Some(reason), "{self:?}");
        assert_eq!(self.header("cache-control"), Some("no-store"));
        assert_eq!((self.status, &*self.body), (200, body));
    }
}
