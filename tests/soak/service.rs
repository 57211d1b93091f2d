//! The rules, and a fleet of both frameworks that serves them.

use std::convert::Infallible;
use std::future::pending;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use actix_web::dev::Service;
use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, web};
use axum::body::Body;
use axum::extract::Request;
use axum::{Router, middleware};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use limiter_actix::GateMiddleware;
use limiter_testkit::Occupancy;
use limiter_tower::{Config, Console, Gate, GateLayer, Identity};
use tokio::time::sleep;

use crate::Error;

pub(crate) const REPLICAS: usize = 4;
/// The rate of most limits, per second. Every other reload halves it, and the burst.
pub(crate) const RATE: u64 = 20;
pub(crate) const BURST: u64 = 40;
/// The rate, per second, of the bucket that is large enough to be leased.
pub(crate) const LEASED_RATE: u64 = 400;
pub(crate) const LEASED_BURST: u64 = 2_000;
pub(crate) const WINDOW_SECONDS: u64 = 2;
pub(crate) const MAX_KEYS: usize = 256;
pub(crate) const SLOTS: u32 = 4;
pub(crate) const PLACES: u32 = 8;
pub(crate) const USER_HEADER: &str = "x-user";
pub(crate) const TOKEN: &str = "a-token-of-enough-length";

/// The configuration of the `nth` replica after `reloads` reloads. Every other one halves the quotas.
fn config(redis_url: &str, nth: usize, reloads: u64) -> Result<Config, Error> {
    let divisor = 1 + reloads % 2;
    let (rate, burst) = (RATE / divisor, BURST / divisor);
    let (per_window, per_minute) = (rate * WINDOW_SECONDS, rate * 60);
    let bucket = format!(r#"rate = "{rate}/s", burst = {burst}, key = "user""#);
    let strict = r#"key = "user", on_outage = "refuse""#;
    // Gates with equal store settings would share their connections.
    let timeout = 100 + nth;
    Ok(Config::from_toml(&format!(
        r#"
        store = {{ url = "{redis_url}", prefix = "soak", timeout = "{timeout}ms" }}
        overload.shed = true

        [limits]
        memory = {{ {bucket}, store = "memory" }}
        crowded = {{ {bucket}, store = "memory", max_keys = {MAX_KEYS} }}
        flooded = {{ rate = "1/20s", key = "user", store = "memory" }}
        leaky = {{ algorithm = "leaky_bucket", rate = "{rate}/s", queue = 4, key = "global", store = "memory" }}
        redis_local = {{ {bucket}, max_keys = 10_000 }}
        redis_refuse = {{ {bucket}, on_outage = "refuse" }}
        banning = {{ {bucket}, on_outage = "refuse", ban = {{ for = "1s", max = "2s" }} }}
        metered = {{ {bucket}, charge_on = ["2xx"] }}
        leased = {{ rate = "{LEASED_RATE}/s", burst = {LEASED_BURST}, {strict} }}
        window = {{ algorithm = "sliding_window", rate = "{per_window}/{WINDOW_SECONDS}s", {strict} }}
        calendar = {{ algorithm = "calendar", rate = "{per_minute}/min", {strict} }}
        places = {{ algorithm = "concurrency", in_flight = {PLACES}, key = "user" }}
        strict_places = {{ algorithm = "concurrency", in_flight = {PLACES}, {strict} }}
        vendor = {{ rate = "{rate}/s", burst = {burst}, on_outage = "refuse" }}

        [backends]
        work = {{ concurrency = {SLOTS} }}
        vendor = {{ limits = ["vendor"] }}

        [routes]
        "/memory".limits = ["memory"]
        "/crowded".limits = ["crowded"]
        "/crowded/dear".limits = [{{ name = "crowded", cost = 10 }}]
        "/flooded".limits = ["flooded"]
        "/leaky".limits = ["leaky"]
        "/local".limits = ["redis_local"]
        "/refuse".limits = ["redis_refuse"]
        "/banning".limits = ["banning"]
        "/metered".limits = ["metered"]
        "/leased".limits = ["leased"]
        "/window".limits = ["window"]
        "/calendar".limits = ["calendar"]
        "/vendor".backend = "vendor"
        "/export/stream".limits = ["places"]
        "/strict/stream".limits = ["strict_places"]
        "/work/{{kind}}" = {{ limits = ["memory", "redis_local"], backend = "work" }}
        "#
    ))?)
}

pub(crate) struct Replica {
    nth: usize,
    pub(crate) gate: Gate,
    pub(crate) address: SocketAddr,
    pub(crate) work: Arc<Work>,
}

impl Replica {
    /// Serves on a free loopback port, on a thread that ends with the process. Odd replicas run actix.
    pub(crate) fn start(redis_url: &str, nth: usize, places: &Places) -> Result<Self, Error> {
        let gate = Gate::builder().config(config(redis_url, nth, 0)?).build()?;
        let (listener, console) = (TcpListener::bind("127.0.0.1:0")?, Console::new(&gate, TOKEN)?);
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let work = Arc::new(Work { places: places.clone(), ..Work::default() });
        let site = Site { gate: gate.clone(), console, work: work.clone() };
        thread::spawn(move || {
            let system = actix_web::rt::System::new();
            let served = match nth % 2 {
                0 => system.block_on(site.on_axum(listener)),
                _ => system.block_on(site.on_actix(listener)),
            };
            served.expect("the server runs");
        });
        Ok(Self { nth, gate, address, work })
    }

    pub(crate) fn reload(&self, redis_url: &str) -> Result<(), Error> {
        Ok(self.gate.reload(config(redis_url, self.nth, self.gate.snapshot().reloads + 1)?)?)
    }
}

#[derive(Clone)]
struct Site {
    gate: Gate,
    console: Console,
    work: Arc<Work>,
}

impl Site {
    async fn on_axum(self, listener: TcpListener) -> std::io::Result<()> {
        let Self { gate, console, work } = self;
        let identify = async |mut request: Request| {
            let user = identity(request.headers().get(USER_HEADER).map(|own| own.as_bytes()));
            request.extensions_mut().insert(user);
            request
        };
        let handle = async move |request: Request| {
            let path = request.uri().path().to_owned();
            work.handle(&path).await.map_or(Body::from("ok"), Body::from_stream)
        };
        let app = Router::new().fallback(handle).merge(limiter_tower::console("/ops", &console));
        let app = app.layer(GateLayer::new(&gate)).layer(middleware::map_request(identify));
        let listener = tokio::net::TcpListener::from_std(listener)?;
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    }

    async fn on_actix(self, listener: TcpListener) -> std::io::Result<()> {
        let app = move || {
            let Self { gate, console, work } = self.clone();
            let handle = move |request: HttpRequest| {
                let work = work.clone();
                async move {
                    match work.handle(request.path()).await {
                        Some(stream) => HttpResponse::Ok().streaming(stream),
                        None => HttpResponse::Ok().body("ok"),
                    }
                }
            };
            App::new()
                .service(limiter_actix::console("/ops", &console))
                .default_service(web::to(handle))
                .wrap(GateMiddleware::new(&gate))
                .wrap_fn(|request, inner| {
                    let user =
                        identity(request.headers().get(USER_HEADER).map(|own| own.as_bytes()));
                    request.extensions_mut().insert(user);
                    inner.call(request)
                })
        };
        // Otherwise a handler that hangs would outlive its client.
        let server = HttpServer::new(app).h1_allow_half_closed(false);
        server.workers(1).disable_signals().listen(listener)?.run().await
    }
}

fn identity(header: Option<&[u8]>) -> Identity {
    Identity::new(String::from_utf8_lossy(header.unwrap_or(b"nobody")).into_owned())
}

/// The abuser's requests in flight on the whole fleet, as the handlers count them.
#[derive(Default, Clone)]
pub(crate) struct Places {
    /// Under the limit `places`, of which each replica enforces its share in an outage.
    pub(crate) with_shares: Occupancy,
    /// Under the limit `strict_places`, which refuses in an outage.
    pub(crate) strict: Occupancy,
}

/// The work in progress on one replica, as its handlers count it themselves.
#[derive(Default)]
pub(crate) struct Work {
    /// Behind the backend `work`.
    pub(crate) running: Occupancy,
    places: Places,
    pub(crate) hangs: AtomicUsize,
    pub(crate) streams: AtomicUsize,
}

impl Work {
    /// The answer's body, if it is a stream. That, and a hang, end only when the client leaves.
    async fn handle(&self, path: &str) -> Option<BoxStream<'static, Result<Bytes, Infallible>>> {
        let running = match path.split('/').nth(1) {
            Some("work") => Some(self.running.enter()),
            Some("export") => Some(self.places.with_shares.enter()),
            Some("strict") => Some(self.places.strict.enter()),
            _ => None,
        };
        match path.rsplit('/').next() {
            Some("brief") => sleep(Duration::from_millis(10)).await,
            Some("hang") => {
                self.hangs.fetch_add(1, SeqCst);
                pending::<()>().await;
            }
            Some("stream") => {
                self.streams.fetch_add(1, SeqCst);
                let chunks = stream::unfold(running, async |running| {
                    sleep(Duration::from_millis(10)).await;
                    Some((Ok("more\n".into()), running))
                });
                return Some(chunks.boxed());
            }
            _ => {}
        }
        None
    }
}
