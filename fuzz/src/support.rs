//! A target, and requests through a real layer.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::request::Builder;
use axum::http::{Request, Response};
use http_body_util::BodyExt;
use limiter_testkit::RedisServer;
use limiter_tower::{Config, ConfigError, Gate, GateLayer, ManualClock, OnOutage, StoreConfig};
use tokio::runtime::{self, Runtime};
use tower::ServiceExt;

/// Under the 30 s after which the fuzzer calls an input a hang, so that a panic can say what is awaited.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Target {
    /// The name of its file, by which `scripts/fuzz` asks for it.
    pub(crate) name: &'static str,
    /// Good input, from which the search starts.
    pub(crate) seeds: &'static [&'static str],
    /// Panics if the input shows a fault.
    pub(crate) check: fn(&[u8]),
}

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| runtime::Builder::new_current_thread().enable_all().build().unwrap());
    RUNTIME.block_on(future)
}

/// The first `N` lines of an input, of which the last takes the rest. Those that it lacks are empty.
pub(crate) fn lines<const N: usize>(input: &[u8]) -> [&[u8]; N] {
    let mut lines = input.splitn(N, |byte| *byte == b'\n');
    [(); N].map(|()| lines.next().unwrap_or_default())
}

/// A gate on a clock that stands still.
pub(crate) fn gate(config: Config) -> Result<Gate, ConfigError> {
    Gate::builder().config(config).clock(ManualClock::new().clock()).build()
}

pub(crate) fn gate_of(rules: &str) -> Gate {
    gate(Config::from_toml(rules).unwrap()).unwrap()
}

/// A store on `server` that hides no outage, and that a loaded machine does not time out.
pub(crate) fn store(server: &RedisServer) -> StoreConfig {
    StoreConfig::url(server.url(), "shop").timeout(PATIENCE).on_outage(OnOutage::Refuse)
}

/// A handler that answers 200, behind `gate`.
pub(crate) fn app(gate: &Gate) -> Router {
    Router::new().fallback(async || ()).layer(GateLayer::new(gate))
}

/// Sends a request from 10.0.0.1. `None` if no server would let its head through.
pub(crate) fn send(app: &Router, head: Builder, body: &[u8]) -> Option<Response<Bytes>> {
    let head = head.extension(SocketAddr::from(([10, 0, 0, 1], 1)));
    let request = head.body(Body::from(body.to_vec())).ok()?;
    block_on(async {
        let Ok(response) = app.clone().oneshot(request).await;
        let (head, body) = response.into_parts();
        Some(Response::from_parts(head, body.collect().await.unwrap().to_bytes()))
    })
}

pub(crate) fn status(app: &Router, head: Builder) -> Option<u16> {
    Some(send(app, head, b"")?.status().as_u16())
}

pub(crate) fn get(target: &[u8]) -> Builder {
    Request::get(target)
}
