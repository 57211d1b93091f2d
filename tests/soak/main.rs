//! Runs a gated server on loopback under ever-new keys, disconnects, reloads and Redis outages, and
//! fails unless memory levels off, slots return and every limit keeps its bound. Linux only.

mod checks;
mod faults;
mod load;
mod service;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use clap::Parser;
use futures_util::future::try_join_all;
use limiter_testkit::RedisServer;
use limiter_tower::{Config, Gate, Load};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::checks::{Check, Sample};
use crate::load::{Client, Flow, Tally};
use crate::service::{SLOTS, Work};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Out of step with the outages, so that reloads meet each of their phases.
const RELOAD_EVERY: Duration = Duration::from_secs(7);

/// Soaks a gated server on loopback.
#[derive(Parser)]
struct Args {
    /// How long the load lasts. Memory needs some minutes to level off.
    #[arg(default_value_t = 600, value_parser = clap::value_parser!(u64).range(20..=86_400))]
    seconds: u64,
}

fn flows() -> [Flow; 10] {
    [
        Flow::new("/memory", Client::Greedy, 80),
        Flow::new("/crowded", Client::Greedy, 80),
        Flow::new("/redis/local", Client::Greedy, 80),
        Flow::new("/redis/refuse", Client::Greedy, 80),
        Flow::new("/leaky", Client::Greedy, 80),
        Flow::new("/crowded/dear", Client::Stranger, 600),
        Flow::new("/redis/local", Client::Stranger, 800),
        Flow::new("/work/brief", Client::Stranger, 160),
        Flow::new("/work/hang", Client::Leaver, 30),
        Flow::new("/work/stream", Client::Leaver, 30),
    ]
}

#[tokio::main]
async fn main() -> Result<ExitCode, Error> {
    let seconds = Args::parse().seconds;
    let redis = Arc::new(RedisServer::start());
    let url = redis.url();
    let gate = Gate::from_toml(&service::config(&url, 0))?;
    gate.ready().await?;
    let work = Arc::new(Work::default());
    let server = service::start(&gate, work.clone()).await?;
    let (flows, faults) = (flows(), Arc::new(Mutex::default()));
    let mut samples = vec![Sample::take(&gate, &flows, &faults)?];
    let end = Instant::now() + Duration::from_secs(seconds);
    println!("soaking {server} for {seconds} s");

    let outages = tokio::task::spawn_blocking({
        let (redis, faults) = (redis.clone(), faults.clone());
        move || faults::inflict(&redis, &faults, end.into_std())
    });
    let clients = flows
        .iter()
        .flat_map(|flow| (0..flow.connections).map(move |nth| flow.run(nth, server, end)));
    let reloads = async {
        while Instant::now() + RELOAD_EVERY < end {
            sleep(RELOAD_EVERY).await;
            gate.reload(Config::from_toml(&service::config(&url, gate.snapshot().reloads + 1))?)?;
        }
        Ok::<_, Error>(())
    };
    let sampling = async {
        while Instant::now() < end {
            // The samples live in the measured process, so a longer run takes no more of them.
            sleep(Duration::from_secs(seconds.div_ceil(600))).await;
            samples.push(Sample::take(&gate, &flows, &faults)?);
        }
        Ok::<_, Error>(())
    };
    tokio::try_join!(try_join_all(clients), reloads, sampling)?;
    outages.await?;

    print_traffic(&flows, seconds, gate.snapshot().reloads);
    let mut checks = vec![
        checks::memory(&samples),
        checks::keys(&samples, &gate),
        checks::outages(&samples),
        slots(&gate, &work).await?,
    ];
    checks.extend(checks::bounds(&samples, &flows));
    for Check { holds, figures } in &checks {
        println!("{} {figures}", if *holds { "ok    " } else { "FAILED" });
    }
    Ok(if checks.iter().all(|check| check.holds) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_traffic(flows: &[Flow], seconds: u64, reloads: u64) {
    for flow in flows {
        let Tally { sent, passed, refused, left } = *flow.tally.lock();
        let keys = if flow.client == Client::Greedy { "one key" } else { "new keys" };
        println!(
            "{:14} {keys:8} {sent:7} sent {passed:7} passed {refused:7} refused {left:6} left",
            flow.path
        );
    }
    let sent: u64 = flows.iter().map(|flow| flow.tally.lock().sent).sum();
    println!("{sent} requests, {} a second; {reloads} reloads", sent / seconds);
}

async fn slots(gate: &Gate, work: &Work) -> Result<Check, Error> {
    let backend = gate.backend("work").ok_or("the backend is missing")?;
    // Well short of `max_hold`, which would free a leaked slot.
    let deadline = Instant::now() + Duration::from_secs(5);
    while backend.load().in_flight > 0 && Instant::now() < deadline {
        sleep(Duration::from_millis(10)).await;
    }
    let Load { in_flight: held, expired, .. } = backend.load();
    let [running, peak, hangs, streams] =
        [&work.running, &work.peak, &work.hangs, &work.streams].map(|count| count.load(SeqCst));
    Ok(Check {
        holds: held == 0
            && expired == 0
            && running == 0
            && peak <= SLOTS
            && hangs > 0
            && streams > 0,
        figures: format!(
            "slots: {held} held and {running} handlers running at the end, {expired} expired, at most {peak} of {SLOTS}; \
             {hangs} clients left mid-handler, {streams} mid-stream"
        ),
    })
}
