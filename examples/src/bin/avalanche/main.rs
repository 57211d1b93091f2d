//! Puts a service on SQLite through the cache disasters, unprotected and then protected.

mod database;
mod plain;
mod plot;
mod protected;
mod report;
mod scenario;
mod service;
mod traffic;

use std::error::Error;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use limiter_testkit::{RedisServer, allow_open_files};
use tokio::runtime::Runtime;

use crate::database::{Catalogue, Database};
use crate::plain::Plain;
use crate::protected::Protected;
use crate::report::Report;
use crate::scenario::{Plan, Scenario};
use crate::service::Defence;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Longer than any run, so that only what a scenario arranges expires.
const FRESH_FOR: Duration = Duration::from_secs(3600);
const REPLICAS_ON_REDIS: usize = 4;

/// Puts a service on SQLite through the cache disasters, unprotected and then protected.
///
/// A query counts from when it starts to wait for one of the pool's connections, and fails if it
/// gets none in time. A request is answered if it gets its product, or a 404 for an unknown id.
#[derive(Debug, Parser)]
#[command(name = "avalanche")]
struct Args {
    /// Start redis-server, run four replicas on it, and add a run in which it is killed
    #[arg(long)]
    redis: bool,

    /// Print one JSON object a line in place of the table
    #[arg(long)]
    json: bool,

    /// Where to write the plot of database load over time
    #[arg(long, value_name = "FILE", default_value = "avalanche.svg")]
    svg: PathBuf,

    /// Shrink the keys, requests, connections and budget to this share, from 0.01 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 1.0, value_parser = share)]
    scale: f64,
}

fn share(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.01..=1.0).contains(share)).ok_or("must be from 0.01 to 1")
}

fn main() -> ExitCode {
    match run_all(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run_all(args: &Args) -> Result<()> {
    let mut scenarios = vec![Scenario::Breakdown, Scenario::Penetration, Scenario::Avalanche];
    if args.redis {
        scenarios.push(Scenario::RedisDown);
    }
    // Both ends of every connection are in this process.
    allow_open_files(u64::from(2 * traffic::CONNECTIONS + 256));
    let products = (f64::from(Plan::FULL_SIZE) * args.scale).round() as u32;
    let catalogue = Catalogue::create(products)?;
    let plans: Vec<_> = scenarios.into_iter().map(|scenario| Plan { scenario, products }).collect();
    let progress = ProgressBar::new(plans.iter().map(|plan| 2 * u64::from(plan.requests())).sum())
        .with_style(ProgressStyle::with_template(
            "{msg:25} {wide_bar} {pos}/{len} requests, {elapsed}",
        )?);

    let mut reports = Vec::new();
    for plan in plans {
        for protected in [false, true] {
            progress.set_message(format!(
                "{}, {}protected",
                plan.scenario.name(),
                if protected { "" } else { "un" }
            ));
            // Each run has its own server and runtime, so that nothing of it lives on into the next.
            let redis = args.redis.then(|| Arc::new(RedisServer::start()));
            reports.push(Runtime::new()?.block_on(run(
                plan,
                protected,
                &catalogue,
                redis.as_ref(),
                &progress,
            ))?);
        }
    }
    progress.finish_and_clear();

    let out = &mut io::stdout().lock();
    if args.json {
        for report in &reports {
            writeln!(out, "{}", serde_json::to_string(report)?)?;
        }
    } else {
        report::write_table(out, &reports)?;
    }
    plot::draw(&args.svg, &reports)
        .map_err(|error| format!("cannot write {}: {error}", args.svg.display()))?;
    eprintln!("The plot is in {}", args.svg.display());
    Ok(())
}

async fn run(
    plan: Plan,
    protected: bool,
    catalogue: &Catalogue,
    redis: Option<&Arc<RedisServer>>,
    progress: &ProgressBar,
) -> Result<Report> {
    let (url, replicas) = (redis.map(|redis| redis.url()), redis.map_or(1, |_| REPLICAS_ON_REDIS));
    let database = Database::open(catalogue)?;
    let mut addresses = Vec::new();
    for replica in 0..replicas {
        let defence = match protected {
            true => Defence::On(Protected::new(plan, url.as_deref(), replicas).await?),
            false => Defence::Off(Plain::new(url.as_deref()).await?),
        };
        if replica == 0 {
            defence.prepare(plan, &catalogue.products).await?;
        }
        addresses.push(service::serve(defence, database.clone())?);
    }
    if plan.scenario != Scenario::RedisDown {
        // Twice, since Redis counts in whole milliseconds.
        tokio::time::sleep(2 * plan.time_left()).await;
    }
    let (start, replies) = traffic::send(plan, &addresses, redis, progress).await?;
    Ok(Report::new(plan, protected, start, &replies, &database.load.lock()))
}
