//! The `api` example: on two replicas that share a Redis, and without sockets on a clock of the test's.

#[allow(dead_code, reason = "the tests take the place of its `main`")]
#[path = "../examples/api.rs"]
mod api;

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use limiter_testkit::{RedisServer, avoid_period_end, eventually_async};
use limiter_tower::{Config, Gate, GateBuilder, ManualClock, StoreConfig};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tower::ServiceExt;

const PATIENCE: Duration = Duration::from_secs(30);
const MINUTE: Duration = Duration::from_secs(60);

/// The example's own file, but for the limit by address: all of a test's requests come from one.
fn gate() -> GateBuilder {
    let file = std::fs::read_to_string(api::LIMITS).unwrap().replace("100/s", "1000000/s");
    Gate::builder().config(Config::from_toml(&file).unwrap())
}

fn call(method: &str, path: &str, key: &str) -> Request<Body> {
    let request = Request::builder().method(method).uri(path).header("host", "api.test");
    request.header("x-api-key", key).body(Body::empty()).unwrap()
}

fn login(email: &str, password: &str) -> Request<Body> {
    let request = Request::post("/login")
        .header("host", "api.test")
        .header("content-type", "application/json");
    request.body(json!({ "email": email, "password": password }).to_string().into()).unwrap()
}

fn retry_after<B>(response: &Response<B>) -> Duration {
    Duration::from_secs(response.headers()["retry-after"].to_str().unwrap().parse().unwrap())
}

/// Two servers, each with a gate of its own.
struct Fleet {
    replicas: [SocketAddr; 2],
    _redis: RedisServer,
}

impl Fleet {
    async fn start() -> Self {
        let monthly = gate().build().unwrap().limit("monthly").unwrap();
        avoid_period_end(monthly.check("anyone").await.unwrap().reset_after()).await;
        let redis = RedisServer::start();
        let replica = async || {
            let gate = gate().store(StoreConfig::url(redis.url(), "api").timeout(PATIENCE));
            let app = api::app(gate.build().unwrap()).unwrap();
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            let server =
                axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>());
            tokio::spawn(server.into_future());
            address
        };
        Self { replicas: [replica().await, replica().await], _redis: redis }
    }

    /// The replicas take turns by the request's `number`.
    async fn send(&self, number: usize, request: Request<Body>) -> Response<Incoming> {
        let stream = TcpStream::connect(self.replicas[number % 2]).await.unwrap();
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        sender.send_request(request).await.unwrap()
    }

    async fn usage(&self, key: &str) -> Value {
        let body = self.send(0, call("GET", "/usage", key)).await.collect().await.unwrap();
        serde_json::from_slice(&body.to_bytes()).unwrap()
    }

    async fn until_left(&self, key: &str, limit: &str, left: u64) {
        let is_left = async || self.usage(key).await[limit]["remaining"] == left;
        eventually_async(&format!("{left} are left of {limit}"), PATIENCE, is_left).await;
    }
}

#[tokio::test]
async fn two_replicas_pass_ten_thousand_a_month_and_know_each_plan() {
    let fleet = Fleet::start().await;
    let status =
        async |number| fleet.send(number, call("GET", "/v1/missing", "free-key")).await.status();
    let statuses: Vec<_> = stream::iter(0..10_200).map(status).buffer_unordered(32).collect().await;
    assert_eq!(statuses.iter().filter(|status| **status == 429).count(), 200);

    for (key, limit, left) in [
        ("free-key", 10_000, 0),
        ("pro-key", 1_000_000, 1_000_000),
        ("acme-key", 25_000_000, 25_000_000),
    ] {
        let monthly = &fleet.usage(key).await["monthly"];
        assert_eq!((&monthly["limit"], &monthly["remaining"]), (&json!(limit), &json!(left)));
    }
    for (key, status) in [("acme-key", 200), ("late-key", 403), ("no-key", 401)] {
        assert_eq!(fleet.send(1, call("POST", "/v1/chat", key)).await.status(), status);
    }
    fleet.until_left("acme-key", "monthly", 24_999_999).await;
    fleet.until_left("acme-key", "tokens", 1_000_000).await;
}

#[tokio::test]
async fn two_replicas_run_five_exports_at_once_for_a_tenant() {
    let fleet = Fleet::start().await;
    let exports =
        join_all((0..12).map(|number| fleet.send(number, call("POST", "/v1/exports", "pro-key"))))
            .await;
    assert_eq!(exports.iter().filter(|response| response.status() == 200).count(), 5);
    assert_eq!(fleet.send(0, call("POST", "/v1/exports", "free-key")).await.status(), 200);
    drop(exports);
    fleet.until_left("pro-key", "exports", 5).await;
    fleet.until_left("pro-key", "monthly", 999_995).await;
}

#[tokio::test]
async fn two_replicas_let_five_logins_fail_for_an_account() {
    let fleet = Fleet::start().await;
    assert_eq!(fleet.send(0, login("ann@example.com", "demo-password")).await.status(), 200);
    let spellings = ["bob@example.com", " BOB@example.com", "Bob@Example.com "].into_iter().cycle();
    let guesses = spellings
        .take(9)
        .enumerate()
        .map(|(number, email)| fleet.send(number, login(email, "guess")));
    let mut statuses: Vec<_> =
        join_all(guesses).await.iter().map(|response| response.status().as_u16()).collect();
    statuses.sort_unstable();
    assert_eq!(statuses, [401, 401, 401, 401, 401, 429, 429, 429, 429]);
}

/// Sends `request` without a socket, from the address that ends in `host`.
async fn oneshot(app: &Router, host: u8, mut request: Request<Body>) -> Response<Body> {
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([192, 0, 2, host], 443))));
    app.clone().oneshot(request).await.unwrap()
}

#[tokio::test]
async fn without_sockets_or_sleep_a_window_slides_bans_grow_and_a_month_ends() {
    // 2027-01-31, 22:00 in Berlin.
    let time = ManualClock::starting_at(UNIX_EPOCH + Duration::from_secs(1_801_429_200));
    let app = api::app(gate().clock(time.clock()).build().unwrap()).unwrap();
    let monthly = async || oneshot(&app, 1, call("GET", "/v1/missing", "free-key")).await;
    for _ in 0..10_000 {
        assert_eq!(monthly().await.status(), 404);
    }
    assert_eq!(retry_after(&monthly().await), 120 * MINUTE);

    // A guess a minute at one account, each from another address.
    for minute in 0..20 {
        let status = oneshot(&app, minute, login("ann@example.com", "guess")).await.status();
        assert_eq!(status, if minute % 15 < 5 { 401 } else { 429 }, "minute {minute}");
        time.advance(MINUTE);
    }

    // One address that tries many accounts.
    for minutes in [5, 10, 20, 40] {
        let guess = async |account| {
            oneshot(&app, 99, login(&format!("{account}@example.com"), "guess")).await
        };
        for account in 0..10 {
            assert_eq!(guess(account).await.status(), 401);
        }
        assert_eq!(retry_after(&guess(10).await), minutes * MINUTE);
        time.advance(minutes * MINUTE);
    }

    time.advance(25 * MINUTE);
    assert_eq!(monthly().await.headers()["x-ratelimit-remaining"], "9999");
}
