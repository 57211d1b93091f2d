//! The server under test and its configuration.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{future, io};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::routing::get;
use axum::{Router, middleware};
use futures_util::stream;
use limiter_tower::{Gate, GateLayer, Identity};
use tokio::net::TcpListener;
use tokio::time::sleep;

/// Of every limit, per second, at its most generous.
pub(crate) const RATE: u64 = 20;
pub(crate) const BURST: u64 = 40;
pub(crate) const MAX_KEYS: usize = 256;
pub(crate) const SLOTS: usize = 4;
pub(crate) const USER_HEADER: &str = "x-user";

/// The configuration after `reloads` reloads. Every other one halves the quotas.
pub(crate) fn config(redis_url: &str, reloads: u64) -> String {
    let divisor = 1 + reloads % 2;
    let (rate, burst) = (RATE / divisor, BURST / divisor);
    let bucket = format!(r#"rate = "{rate}/s", burst = {burst}, key = "user""#);
    format!(
        r#"
        store = {{ url = "{redis_url}", prefix = "soak" }}

        [limits]
        memory = {{ {bucket}, store = "memory" }}
        crowded = {{ {bucket}, store = "memory", max_keys = {MAX_KEYS} }}
        redis_local = {{ {bucket}, max_keys = 10_000 }}
        redis_refuse = {{ {bucket}, on_outage = "refuse" }}
        leaky = {{ algorithm = "leaky_bucket", rate = "{rate}/s", queue = 4, key = "global", store = "memory" }}

        [backends]
        work = {{ concurrency = {SLOTS} }}

        [routes]
        "/memory" = {{ limits = ["memory"] }}
        "/crowded" = {{ limits = ["crowded"] }}
        "/crowded/dear" = {{ limits = [{{ name = "crowded", cost = 10 }}] }}
        "/redis/local" = {{ limits = ["redis_local"] }}
        "/redis/refuse" = {{ limits = ["redis_refuse"] }}
        "/leaky" = {{ limits = ["leaky"] }}
        "/work/{{kind}}" = {{ limits = ["memory", "redis_local"], backend = "work" }}
        "#
    )
}

/// The backend's work in progress, as the handlers count it themselves.
#[derive(Default)]
pub(crate) struct Work {
    pub(crate) running: AtomicUsize,
    pub(crate) peak: AtomicUsize,
    pub(crate) hangs: AtomicUsize,
    pub(crate) streams: AtomicUsize,
}

struct Running(Arc<Work>);

impl Running {
    fn start(work: Arc<Work>) -> Self {
        work.peak.fetch_max(work.running.fetch_add(1, SeqCst) + 1, SeqCst);
        Self(work)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

/// Serves on a free loopback port until the runtime ends.
pub(crate) async fn start(gate: &Gate, work: Arc<Work>) -> io::Result<SocketAddr> {
    let app = Router::new()
        .route("/work/brief", get(brief))
        .route("/work/hang", get(hang))
        .route("/work/stream", get(endless))
        .fallback(async || "ok")
        .with_state(work)
        .layer(GateLayer::new(gate))
        .layer(middleware::map_request(identify));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(address)
}

async fn identify(mut request: Request) -> Request {
    let user = request.headers().get(USER_HEADER).and_then(|user| user.to_str().ok());
    if let Some(identity) = user.map(|user| Identity::new(user.to_owned())) {
        request.extensions_mut().insert(identity);
    }
    request
}

async fn brief(State(work): State<Arc<Work>>) {
    let _running = Running::start(work);
    sleep(Duration::from_millis(10)).await;
}

/// Ends only when the client leaves.
async fn hang(State(work): State<Arc<Work>>) {
    work.hangs.fetch_add(1, SeqCst);
    let _running = Running::start(work);
    future::pending().await
}

/// A body that ends only when the client leaves.
async fn endless(State(work): State<Arc<Work>>) -> Body {
    work.streams.fetch_add(1, SeqCst);
    Body::from_stream(stream::unfold(Running::start(work), async |running| {
        sleep(Duration::from_millis(10)).await;
        Some((Ok::<_, Infallible>("more\n"), running))
    }))
}
