//! The inside of a server process.

use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;
use std::{io, process, thread};

use actix_web::{App, HttpServer, web};
use axum::Router;
use axum::error_handling::HandleErrorLayer;
use axum::http::StatusCode;
use axum::routing::get;
use futures_util::future::try_join_all;
use limiter_actix::GateMiddleware;
use limiter_tower::{Gate, GateLayer};
use rustix::time::{ClockId, clock_gettime};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Builder;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tower::limit::GlobalConcurrencyLimitLayer;
use tower::{BoxError, ServiceBuilder};

use super::setup::{BROWSE, Contender, FILE, Framework, PAY, POOL, QUERY, Setup, Work};

/// A client that leaves keeps its ephemeral port until the server closes too. One run can leave
/// 50,000 behind, and Linux has about 28,000 for each destination.
const PORTS: usize = 4;
const BACKLOG: u32 = 1024;
const PATHS: [&str; 3] = [BROWSE, PAY, QUERY];

static CONNECTIONS: Semaphore = Semaphore::const_new(POOL);

/// Serves as the JSON in `setup` says, after printing its addresses on one line.
///
/// The process exits when its standard input closes, so it never outlives the benchmark.
pub fn serve(setup: &str) -> io::Result<()> {
    let setup: Setup = serde_json::from_str(setup)?;
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0)
    });
    match setup.framework {
        Framework::Axum => Builder::new_multi_thread()
            .worker_threads(setup.workers)
            .enable_all()
            .build()?
            .block_on(on_axum(setup)),
        Framework::Actix => actix_web::rt::System::new().block_on(on_actix(setup)),
    }
}

async fn on_axum(setup: Setup) -> io::Result<()> {
    let route = |router: Router, path| router.route(path, get(move || handle(setup.work)));
    let router = PATHS.into_iter().fold(Router::new(), route);
    let router = match setup.contender {
        Contender::Unprotected => router,
        Contender::Tower => router.layer(
            ServiceBuilder::new()
                .layer(HandleErrorLayer::new(async |_: BoxError| StatusCode::SERVICE_UNAVAILABLE))
                .load_shed()
                .layer(GlobalConcurrencyLimitLayer::new(best_limit(setup))),
        ),
        Contender::Ours => router.layer(GateLayer::new(&gate()?)),
    };
    let app = router.into_make_service_with_connect_info::<SocketAddr>();
    let serve = |listener| axum::serve(listener, app.clone()).into_future();
    try_join_all(listen()?.into_iter().map(serve)).await.map(drop)
}

async fn on_actix(setup: Setup) -> io::Result<()> {
    // Each app has a type of its own, with bounds that actix-web does not export.
    macro_rules! serve {
        ($app:expr) => {{
            let app = move || $app.service(web::resource(PATHS).get(move || handle(setup.work)));
            let mut server = HttpServer::new(app).workers(setup.workers).disable_signals();
            for listener in listen()? {
                server = server.listen(listener.into_std()?)?;
            }
            server.run().await
        }};
    }
    match setup.contender {
        Contender::Unprotected => serve!(App::new()),
        Contender::Tower => Err(io::Error::other("actix cannot use tower's layers")),
        Contender::Ours => {
            let gate = gate()?;
            serve!(App::new().wrap(GateMiddleware::new(&gate)))
        }
    }
}

fn gate() -> io::Result<Gate> {
    Gate::from_toml(FILE).map_err(|error| io::Error::other(error.to_string()))
}

/// The number of calls in flight that just keeps the workers or the pool busy.
fn best_limit(setup: Setup) -> usize {
    match setup.work {
        Work::Compute { wait, cpu } => {
            setup.workers * (wait + cpu).as_micros().div_ceil(cpu.as_micros()) as usize
        }
        Work::Query(_) => POOL,
    }
}

/// Binds the ports and prints their addresses.
fn listen() -> io::Result<Vec<TcpListener>> {
    let bind = |_| {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        socket.listen(BACKLOG)
    };
    let listeners = (0..PORTS).map(bind).collect::<io::Result<Vec<_>>>()?;
    let addresses =
        listeners.iter().map(TcpListener::local_addr).collect::<io::Result<Vec<_>>>()?;
    println!("{}", serde_json::to_string(&addresses)?);
    Ok(listeners)
}

async fn handle(work: Work) -> &'static str {
    match work {
        Work::Compute { wait, cpu } => {
            if !wait.is_zero() {
                sleep(wait).await;
            }
            compute(cpu);
        }
        Work::Query(span) => {
            let _connection = CONNECTIONS.acquire().await.expect("the pool is never closed");
            sleep(span).await;
        }
    }
    "done"
}

/// Spins on the thread's CPU clock, so that time lost to another thread does not count as work.
fn compute(cpu: Duration) {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).expect("a valid time");
    let end = used() + cpu;
    while used() < end {
        black_box((0..1000_u64).fold(0, |sum, term| black_box(sum ^ term)));
    }
}
