//! Runs a fleet of both frameworks on loopback under every algorithm, ever-new keys, a flood, abusers,
//! reloads, console changes and Redis outages. It fails unless memory levels off and comes back, slots and
//! places return, and every limit keeps its bound, on passes or on requests in flight.

mod checks;
mod faults;
mod flows;
mod load;
mod operator;
mod service;

use std::alloc::System;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use futures_util::future::try_join_all;
use limiter_testkit::{RedisServer, allow_open_files};
use parking_lot::Mutex;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::time::{Instant, sleep};

use crate::checks::{Check, Sample};
use crate::load::{CONNECTIONS, Client, Flow, Tally};
use crate::service::{Places, REPLICAS, Replica};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// The heap is measured, and not resident memory, which the system's allocator seldom gives back.
#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Soaks a fleet of gated servers on loopback.
#[derive(Parser)]
struct Args {
    /// How long the load lasts. Memory needs some minutes to level off.
    #[arg(default_value_t = 600, value_parser = clap::value_parser!(u64).range(20..=86_400))]
    seconds: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Error> {
    let seconds = Args::parse().seconds;
    // Both ends of every connection are in this process.
    allow_open_files(4_096);
    let redis = Arc::new(RedisServer::start());
    let (url, places) = (redis.url(), Places::default());
    let fleet = &(0..REPLICAS)
        .map(|nth| Replica::start(&url, nth, &places))
        .collect::<Result<Vec<_>, _>>()?;
    // Each replica has counted all others only by the second round.
    for replica in fleet.iter().chain(fleet) {
        replica.gate.ready().await?;
    }
    let (flows, faults) = (flows::all(), Arc::new(Mutex::default()));
    let mut samples = Vec::with_capacity(602);
    samples.push(Sample::take(fleet, &flows, &faults, heap_kib()));
    let (start, end) = (Instant::now(), Instant::now() + Duration::from_secs(seconds));
    println!("soaking {REPLICAS} replicas for {seconds} s");

    let outages = tokio::task::spawn_blocking({
        let (redis, faults) = (redis.clone(), faults.clone());
        move || faults::inflict(&redis, &faults, end.into_std())
    });
    let clients = flows.iter().flat_map(|flow| {
        (0..CONNECTIONS).map(move |nth| flow.run(nth, fleet[nth % REPLICAS].address, start..end))
    });
    let sampling = async {
        while Instant::now() < end {
            // The samples live in the measured process, so a longer run takes no more of them.
            sleep(Duration::from_secs(seconds.div_ceil(600))).await;
            samples.push(Sample::take(fleet, &flows, &faults, heap_kib()));
        }
        Ok(())
    };
    let (_, reloads, changes, ()) = tokio::try_join!(
        try_join_all(clients),
        operator::reload(fleet, &url, end),
        operator::steer(fleet, end),
        sampling
    )?;
    outages.await?;

    let sent = print_traffic(&flows);
    println!("{sent} requests, {} a second; {reloads} reloads; {changes} changes", sent / seconds);
    let mut checks =
        vec![checks::memory(&samples), checks::keys(&samples), checks::outages(&samples)];
    for replica in fleet {
        checks.push(checks::released(replica).await?);
    }
    checks.extend(checks::places(&places));
    checks.extend(checks::bounds(&samples, &flows));
    for Check { holds, figures } in &checks {
        println!("{} {figures}", if *holds { "ok    " } else { "FAILED" });
    }
    Ok(if checks.iter().all(|check| check.holds) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn heap_kib() -> u64 {
    let stats = HEAP.stats();
    (stats.bytes_allocated.saturating_sub(stats.bytes_deallocated) >> 10) as u64
}

/// Returns the number of requests.
fn print_traffic(flows: &[Flow]) -> u64 {
    let print = |flow: &Flow| {
        let Tally { sent, passed, refused, left } = *flow.tally.lock();
        let has_one_key = matches!(flow.client, Client::Greedy(_) | Client::Abuser);
        let (path, keys) = (flow.path, if has_one_key { "one key" } else { "new keys" });
        println!(
            "{path:14} {keys:8} {sent:7} sent {passed:7} passed {refused:7} refused {left:6} left"
        );
        sent
    };
    flows.iter().map(print).sum()
}
