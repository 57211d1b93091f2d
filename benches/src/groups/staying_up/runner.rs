//! Runs a trial: the capacity first, and then the load against a new server.

use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::task::LocalSet;
use tokio::time::{sleep, timeout};

use super::client::{Client, Outcome};
use super::figures::{Figures, Tally};
use super::load::{self, Class, Source};
use super::process::{self, Server};
use super::scenarios::{Traffic, Trial};
use super::setup::{Contender, PAY, Setup, Work};

const SETTLE: Duration = Duration::from_secs(1);
/// A step's figures count from the time by which the server should be in control.
const STEP_SETTLE: Duration = Duration::from_millis(500);
/// Handlers that wait are admitted faster than they compute, and that backlog has to be worked off first.
const WAITING_SETTLE: Duration = Duration::from_secs(3);
const MEASURE: Duration = Duration::from_secs(3);
const IDLE: Duration = Duration::from_secs(1);
const START_UP: Duration = Duration::from_secs(10);

/// The share of the capacity that high priority needs, or the crowd beside an abuser.
const LIGHT: f64 = 0.2;
/// Callers are numbered, and the abuser's addresses follow the crowd's.
const CROWD: Range<u32> = 0..1000;

/// Remembers its measurements, since scenarios share capacities and the sweep repeats some rows.
pub(super) struct Runner<'a> {
    program: &'a Path,
    baselines: Vec<(Trial, Baseline)>,
    runs: Vec<((Trial, Contender), Figures)>,
}

/// What a server does without protection.
#[derive(Clone, Copy)]
struct Baseline {
    /// The answers a second at saturation.
    capacity: f64,
    /// The p99 of the light crowd alone. It is measured when a trial first needs it.
    unloaded: Option<Duration>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(program: &'a Path) -> Self {
        process::raise_file_limit();
        Self { program, baselines: Vec::new(), runs: Vec::new() }
    }

    pub(super) fn measure(&mut self, trial: Trial, contender: Contender) -> io::Result<Figures> {
        if let Some((_, figures)) = self.runs.iter().find(|(key, _)| *key == (trial, contender)) {
            return Ok(*figures);
        }
        let Baseline { capacity, unloaded } = self.baseline(trial)?;
        let is_step = trial.traffic == Traffic::Step;
        let settle = match trial.work {
            _ if is_step => STEP_SETTLE,
            Work::Compute { wait, .. } if !wait.is_zero() => WAITING_SETTLE,
            _ => SETTLE,
        };
        let measured = settle..settle + MEASURE;
        let samples = self.against(trial, contender, async |client| {
            if is_step {
                sleep(IDLE).await;
            }
            let sources = sources(&client, trial, capacity);
            load::open_loop(client, &sources, measured.end).await
        })?;
        let figures = Figures { unloaded, ..Figures::new(&samples, &measured, capacity) };
        self.runs.push(((trial, contender), figures));
        Ok(figures)
    }

    fn baseline(&mut self, trial: Trial) -> io::Result<Baseline> {
        let key = Trial { traffic: Traffic::Crowd, load: 0.0, ..trial };
        let mut baseline = match self.baselines.iter().position(|(known, _)| *known == key) {
            Some(index) => self.baselines.swap_remove(index).1,
            None => Baseline { capacity: self.capacity(trial)?, unloaded: None },
        };
        if matches!(trial.traffic, Traffic::Abuse { .. }) && baseline.unloaded.is_none() {
            let samples = self.against(trial, Contender::Unprotected, async |client| {
                let sources = sources(&client, Trial { load: 0.0, ..trial }, baseline.capacity);
                load::open_loop(client, &sources, MEASURE).await
            })?;
            baseline.unloaded = Tally::new(samples.iter()).p99;
        }
        self.baselines.push((key, baseline));
        Ok(baseline)
    }

    fn capacity(&self, trial: Trial) -> io::Result<f64> {
        let capacity = self.against(trial, Contender::Unprotected, async |client| {
            let request = client.request(trial.work.path(), address(CROWD.start));
            load::closed_loop(client, request).await
        })?;
        assert!(capacity > 0.0, "an unprotected server answered nothing");
        Ok(capacity)
    }

    /// Runs `drive` once a new server has answered, and then drops its tasks and connections.
    fn against<T>(
        &self,
        trial: Trial,
        contender: Contender,
        drive: impl AsyncFnOnce(Rc<Client>) -> T,
    ) -> io::Result<T> {
        let Trial { framework, workers, work, connections, .. } = trial;
        let server = Server::start(self.program, Setup { framework, workers, work, contender })?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let result = LocalSet::new().block_on(&runtime, async {
            let client = Rc::new(Client::new(&server.addresses, connections));
            let request = client.request(work.path(), address(CROWD.start));
            if timeout(START_UP, client.send(&request)).await != Ok(Outcome::Answered) {
                return Err(io::Error::other("The server did not answer its first request."));
            }
            Ok(drive(client).await)
        });
        server.stop()?;
        result
    }
}

fn sources(client: &Client, trial: Trial, capacity: f64) -> [Source; 2] {
    let source = |class, path, callers: Range<u32>, load: f64| Source {
        class,
        per_second: load * capacity,
        requests: callers.map(|caller| client.request(path, address(caller))).collect(),
    };
    let path = trial.work.path();
    match trial.traffic {
        Traffic::Crowd | Traffic::Step => [
            source(Class::HighPriority, PAY, CROWD, LIGHT),
            source(Class::Crowd, path, CROWD, trial.load - LIGHT),
        ],
        Traffic::Abuse { addresses } => [
            source(Class::Crowd, path, CROWD, LIGHT),
            source(Class::Abuser, path, CROWD.end..CROWD.end + addresses, trial.load),
        ],
    }
}

/// Each caller has a /24 of its own. The address only ever appears in a header.
fn address(caller: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + (caller << 8))
}
