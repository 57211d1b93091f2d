//! Runs a playground of the last release beside one of this version, on one Redis, and fails if they pass more
//! than a quota together. `scripts/check-upgrade` builds both.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::thread;
use std::time::Instant;

use clap::Parser;
use limiter_testkit::{PlaygroundProcess, RedisServer};
use tempfile::NamedTempFile;

const CLIENTS_EACH: usize = 4;

/// Checks that two versions of the playground share their limits.
#[derive(Parser)]
struct Args {
    released: PathBuf,
    current: PathBuf,
}

fn start(program: &Path, framework: &str, config: &Path) -> PlaygroundProcess {
    PlaygroundProcess::start(Command::new(program).arg("--config").arg(config), framework)
}

/// How many of `tries` requests pass.
fn passes(playground: &PlaygroundProcess, tries: usize) -> usize {
    let url = format!("http://{}", playground.addr());
    let client = || {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = ureq::Agent::from(config.build());
        let passes = |_: &usize| {
            let mut response = agent.get(&url).call().expect("an answer");
            response.body_mut().read_to_vec().expect("a body");
            response.status() == 200
        };
        (0..tries / CLIENTS_EACH).filter(passes).count()
    };
    thread::scope(|scope| {
        let clients = [(); CLIENTS_EACH].map(|()| scope.spawn(client));
        clients.into_iter().map(|own| own.join().expect("no client fails")).sum()
    })
}

fn main() -> ExitCode {
    let (args, mut holds) = (Args::parse(), true);
    // The second quota is large enough for the current version to lease it.
    for (per_day, tries) in [(100, 2_000), (10_000, 10_000)] {
        for frameworks in [["axum", "actix"], ["actix", "axum"]] {
            let (redis, config) = (RedisServer::start(), NamedTempFile::new().expect("a file"));
            let rules = format!(
                "store = {{ url = '{}', prefix = 'shop', timeout = '10s' }}
                 limits.a.rate = '{per_day}/day'\nroutes.'*'.limits = ['a']",
                redis.url()
            );
            std::fs::write(&config, rules).expect("a writable file");
            let released = start(&args.released, frameworks[0], config.path());
            let current = start(&args.current, frameworks[1], config.path());
            let began = Instant::now();
            let [old, new] = thread::scope(|scope| {
                let both = [&released, &current].map(|own| scope.spawn(move || passes(own, tries)));
                both.map(|own| own.join().expect("no client fails"))
            });
            let bound = per_day + per_day * (began.elapsed().as_secs() as usize + 1) / 86_400;
            let is_kept = (per_day * 99 / 100..=bound).contains(&(old + new)) && old.min(new) > 0;
            let verdict = if is_kept { "ok    " } else { "FAILED" };
            println!("{verdict} {frameworks:?}: {old} + {new} passed, of at most {bound}");
            holds &= is_kept;
        }
    }
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
