//! Whole servers with one worker each, under `wrk` on loopback.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;
use std::thread::{self, JoinHandle};

use actix_governor::Governor;
use actix_web::{App, HttpServer, web};
use axum::Router;
use axum::routing::get;
use limiter_actix::GateMiddleware;
use tokio::runtime::Builder;
use tokio::sync::oneshot;

use super::http::{self, Headers};
use super::{Load, actix, tower};
use crate::row::{BARE, OURS, Row, Score, Target, Unit};
use crate::timing;

pub(crate) const GROUP: &str = "wrk:";
/// Every request comes from one address.
const LOAD: Load = Load::ADMIT_ONE_KEY;
/// A turn is one second, the shortest that wrk takes.
const ROUNDS: usize = 3;

pub(super) fn rows() -> Vec<Row> {
    let row = |name, servers: fn() -> [Server; 3]| {
        let name = format!("{GROUP} {name}, time per request");
        Row::new(name, Unit::Nanoseconds, Target::None, move || measure(servers()))
    };
    vec![row("axum", axum_servers), row("actix", actix_servers)]
}

pub(crate) fn is_installed() -> bool {
    Command::new("wrk").arg("--version").output().is_ok()
}

async fn hello() -> &'static str {
    "Hello"
}

fn axum_servers() -> [Server; 3] {
    let serve = |name, router: Router| {
        Server::start(name, async |listener| {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).await
        })
    };
    let router = || Router::new().route("/products", get(hello));
    [
        serve(OURS, router().layer(tower::ours(LOAD, Headers::Quota))),
        serve("tower_governor", router().layer(tower::tower_governor_with_headers(LOAD))),
        serve(BARE, router()),
    ]
}

fn actix_servers() -> [Server; 3] {
    // Each app has a type of its own, with bounds that actix-web does not export.
    macro_rules! serve {
        ($name:expr, $app:expr) => {
            Server::start($name, async move |listener| {
                let app = move || $app.route("/products", web::get().to(hello));
                HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run().await
            })
        };
    }
    let (gate, config) = (http::gate(LOAD, Headers::Quota), actix::governor_config(LOAD));
    [
        serve!(OURS, App::new().wrap(GateMiddleware::new(&gate))),
        serve!("actix-governor", App::new().wrap(Governor::new(&config))),
        serve!(BARE, App::new()),
    ]
}

fn measure(mut servers: [Server; 3]) -> Vec<Score> {
    let turns = timing::alternate_for(ROUNDS, &mut servers, |server| server.turn());
    servers.into_iter().zip(turns).map(|(server, turns)| server.finish(turns)).collect()
}

struct Server {
    name: &'static str,
    address: SocketAddr,
    /// Dropping it stops the server.
    running: oneshot::Sender<()>,
    thread: JoinHandle<()>,
}

impl Server {
    fn start(
        name: &'static str,
        serve: impl AsyncFnOnce(TcpListener) -> std::io::Result<()> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
        listener.set_nonblocking(true).expect("an open socket");
        let address = listener.local_addr().expect("a bound socket");
        let (running, stop) = oneshot::channel();
        let thread = thread::spawn(move || {
            let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.block_on(async {
                tokio::select! {
                    ended = serve(listener) => panic!("{name} stopped serving: {ended:?}"),
                    _ = stop => {}
                }
            });
        });
        Self { name, address, running, thread }
    }

    /// Nanoseconds per request.
    fn turn(&self) -> f64 {
        let url = format!("http://{}/products", self.address);
        let output =
            Command::new("wrk").args(["-t1", "-c32", "-d1s", &url]).output().expect("wrk runs");
        let report = String::from_utf8_lossy(&output.stdout);
        let failed = report.contains("Non-2xx") || report.contains("Socket errors");
        assert!(output.status.success() && !failed, "{} failed under wrk: {output:?}", self.name);
        let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
        let rate = rate.and_then(|rate| rate.trim().parse::<f64>().ok());
        1e9 / rate.filter(|rate| *rate > 0.0).expect("wrk reports answered requests")
    }

    fn finish(self, turns: Vec<f64>) -> Score {
        drop(self.running);
        self.thread.join().expect("the server ran to the end");
        Score::new(self.name, timing::median(turns))
    }
}
