//! Serves a configuration file in front of a demo handler, to try with curl before deploying it.

mod demo;
mod monitor;
mod on_actix;
mod on_axum;
mod tour;
mod traffic;

use std::error::Error;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::thread;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use limiter_tower::{Console, Gate};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime;
use tracing::Level;

use crate::demo::Pool;

/// The most that actix-web accepts.
const MOST_WORKERS: u64 = 512;
/// Far above any database's, and below what a semaphore holds on every platform.
const LARGEST_POOL: u64 = 1_000_000;
/// Room for a load test's connections to arrive all at once.
const BACKLOG: u32 = 4096;

/// Serves a configuration file in front of a demo handler, to try with curl.
#[derive(Debug, Parser)]
#[command(name = "playground", after_help = demo::HELP)]
struct Args {
    /// The web framework to serve on
    #[arg(long, value_enum, default_value_t = Framework::Axum)]
    framework: Framework,

    /// The file to serve, reloaded when it changes [default: examples/limits.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The address to listen on; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,

    /// Worker threads [default: one per core]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_WORKERS))]
    workers: Option<usize>,

    /// Handlers queue for one of N connections while they sleep, like a database pool
    #[arg(long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=LARGEST_POOL))]
    pool: Option<usize>,

    /// Send the gate a made-up crowd with a few abusers, so that the console has something to show
    #[arg(long)]
    traffic: bool,

    /// Validate the file, print what applies to each route, and exit
    #[arg(long)]
    check: bool,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Framework {
    Axum,
    Actix,
}

fn main() -> ExitCode {
    let args = Args::parse();
    tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(Level::INFO).init();
    match run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<(), Box<dyn Error>> {
    let file = args.config.as_deref().unwrap_or(tour::FILE.as_ref());
    let metrics = monitor::install_recorder()?;
    let builder = Gate::builder().config(limiter_tower::Config::from_file(file)?);
    if args.check {
        say(builder.check()?.trim_end());
        return Ok(());
    }
    let gate = builder.build()?;
    gate.watch(file)?;
    let cores = || thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let workers = args.workers.unwrap_or_else(cores);
    let pool = Pool::new(args.pool);
    let given = std::env::var("LIMITER_TOKEN").ok().filter(|token| !token.trim().is_empty());
    let token = given.clone().map_or_else(monitor::new_token, Ok)?;
    let console = Console::new(&gate, &token).map_err(|error| format!("LIMITER_TOKEN: {error}"))?;
    let token = if given.is_some() { "in LIMITER_TOKEN" } else { &token };
    if args.traffic {
        traffic::start(on_axum::gated(&gate, pool.clone()))?;
    }
    match args.framework {
        Framework::Axum => {
            let runtime = runtime::Builder::new_multi_thread()
                .worker_threads(workers)
                .enable_all()
                .build()?;
            runtime.block_on(async {
                on_axum::serve(&gate, &console, metrics, pool, open(args, &gate, token).await?)
                    .await
            })?;
        }
        Framework::Actix => actix_web::rt::System::new().block_on(async {
            on_actix::serve(
                &gate,
                &console,
                metrics,
                pool,
                open(args, &gate, token).await?,
                workers,
            )
            .await
        })?,
    }
    Ok(())
}

/// Listens, tries the store, and then prints the address, so that a script can wait for that line.
async fn open(args: &Args, gate: &Gate, token: &str) -> io::Result<TcpListener> {
    let listener = bind(args.listen).map_err(|error| {
        let address = args.listen;
        io::Error::other(format!("cannot listen on {address}: {error}; pick another with --listen"))
    })?;
    if let Err(error) = gate.ready().await {
        tracing::warn!("the store is not ready, so on_outage applies: {error}");
    }
    let url = format!("http://{}", listener.local_addr()?);
    say(&format!("listening on {url}"));
    if args.config.is_none() && !args.traffic {
        say(&tour::curl_lines(&url));
    }
    say(&format!("The console is at {url}{}/ and its token is {token}", monitor::CONSOLE_PATH));
    Ok(listener)
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows this option would allow taking a port that is in use.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Unlike `println!`, survives a reader that has left, such as `head -1`.
fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}
