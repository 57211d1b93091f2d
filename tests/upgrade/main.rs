//! Runs a playground of the last release beside one of this version, on one Redis, and fails if they pass more
//! than a quota together. `scripts/check-upgrade` builds both.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::thread;
use std::time::Instant;

use clap::Parser;
use limiter_testkit::RedisServer;
use tempfile::NamedTempFile;

const CLIENTS_EACH: usize = 4;

/// Checks that two versions of the playground share their limits.
#[derive(Parser)]
struct Args {
    released: PathBuf,
    current: PathBuf,
}

/// Dropping it kills the process.
struct Playground {
    process: Child,
    url: String,
}

impl Playground {
    fn start(program: &Path, framework: &str, config: &Path) -> Self {
        let mut command = Command::new(program);
        command.args(["--framework", framework, "--listen", "127.0.0.1:0", "--config"]).arg(config);
        let process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut own = Self { process: process.expect("the playground runs"), url: String::new() };
        let mut line = String::new();
        BufReader::new(own.process.stdout.take().expect("piped"))
            .read_line(&mut line)
            .expect("text");
        own.url = line.trim().strip_prefix("listening on ").expect("it has started").to_owned();
        own
    }

    /// How many of `tries` requests pass.
    fn passes(&self, tries: usize) -> usize {
        let client = || {
            let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
            let agent = ureq::Agent::from(config.build());
            let passes = |_: &usize| {
                let mut response = agent.get(&self.url).call().expect("an answer");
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
}

impl Drop for Playground {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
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
            let released = Playground::start(&args.released, frameworks[0], config.path());
            let current = Playground::start(&args.current, frameworks[1], config.path());
            let began = Instant::now();
            let [old, new] = thread::scope(|scope| {
                let both = [&released, &current].map(|own| scope.spawn(move || own.passes(tries)));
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
