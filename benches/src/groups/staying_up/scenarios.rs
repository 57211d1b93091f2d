//! The rows of the group, and their targets.

use std::time::Duration;

use super::client::Connections;
use super::setup::Contender::{self, Tower, Unprotected};
use super::setup::{Framework, Work};

const FRAMEWORKS: [Framework; 2] = [Framework::Axum, Framework::Actix];
const SWEEP_LOADS: [f64; 5] = [0.5, 1.0, 2.0, 5.0, 10.0];
/// Each framework runs each load with and without the gate.
pub(super) const SWEEP_POINTS: usize = FRAMEWORKS.len() * SWEEP_LOADS.len() * 2;

pub(crate) struct Scenario {
    /// Starts with the group's name, so that one filter selects either.
    pub(crate) name: String,
    pub(super) trial: Trial,
    pub(super) peers: Vec<Contender>,
    pub(super) targets: &'static [Target],
    pub(super) in_sweep: bool,
}

/// The conditions of a run, which are the same for each contender.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Trial {
    pub(super) framework: Framework,
    pub(super) workers: usize,
    pub(super) work: Work,
    pub(super) connections: Connections,
    pub(super) traffic: Traffic,
    /// A multiple of the capacity: what the abuser sends, or else all arrivals.
    pub(super) load: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    /// Many callers send the load, some of it with high priority.
    Crowd,
    /// The same crowd arrives at a server that has been idle.
    Step,
    /// An abuser sends the load from this many addresses, beside a light crowd.
    Abuse { addresses: u32 },
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// At least this share of the capacity is answered in time.
    Goodput(f64),
    P99(Duration),
    /// At least this share of high priority is answered.
    HighPriority(f64),
    InControl(Duration),
    /// Less than this share is shed.
    Shed(f64),
    /// At least this share of the crowd is answered.
    Others(f64),
    OthersP99(Duration),
    /// The crowd's p99 is at most this many times its unloaded one.
    Slowdown(f64),
}

const GOODPUT: Target = Target::Goodput(0.9);
const HIGH_PRIORITY: Target = Target::HighPriority(0.99);
const OTHERS: Target = Target::Others(0.99);

const AT_5X: &[Target] = &[GOODPUT, Target::P99(ms(50)), HIGH_PRIORITY];
const AT_10X: &[Target] = &[GOODPUT, Target::P99(ms(100)), HIGH_PRIORITY];
const STEP: &[Target] = &[GOODPUT, Target::P99(ms(100)), HIGH_PRIORITY, Target::InControl(ms(500))];
const HEALTHY: &[Target] = &[Target::Shed(0.001)];
const CPU_ABUSE: &[Target] = &[OTHERS, Target::OthersP99(ms(50))];
const BACKEND_ABUSE: &[Target] = &[OTHERS, Target::Slowdown(3.0)];

pub(crate) fn scenarios() -> Vec<Scenario> {
    let [axum, actix] = FRAMEWORKS.map(on);
    axum.into_iter().zip(actix).flat_map(<[Scenario; 2]>::from).collect()
}

fn on(framework: Framework) -> Vec<Scenario> {
    let row = |name: &str, trial, peers: &[Contender], targets| Scenario {
        name: format!("staying up: {name}, {framework}"),
        trial,
        peers: (peers.iter().copied())
            .filter(|peer| *peer != Tower || framework == Framework::Axum)
            .collect(),
        targets,
        in_sweep: false,
    };
    let compute = |cpu| Work::Compute { wait: Duration::ZERO, cpu };
    let base = Trial {
        framework,
        workers: 1,
        work: compute(ms(2)),
        connections: Connections::KeepAlive,
        traffic: Traffic::Crowd,
        load: 5.0,
    };
    let doing = |work| Trial { work, ..base };
    let at = |load| Trial { load, ..base };
    let mixed = doing(Work::Compute { wait: ms(20), cpu: ms(2) });
    let short_lived = Trial { connections: Connections::OnePerRequest, ..base };
    let cpu_abuse = Trial { traffic: Traffic::Abuse { addresses: 1 }, ..base };
    let abuse = |addresses| Trial {
        work: Work::Query(ms(20)),
        traffic: Traffic::Abuse { addresses },
        ..at(20.0)
    };
    let both = &[Unprotected, Tower];
    let mut rows = vec![
        row("compute 0.5 ms at 5×", doing(compute(ms(1) / 2)), &[], AT_5X),
        row("compute 2 ms at 5×", base, both, AT_5X),
        row("compute 5 ms at 5×", doing(compute(ms(5))), &[], AT_5X),
        row("compute 2 ms at 10×", at(10.0), &[Unprotected], AT_10X),
        row("compute 2 ms at 0.7×", at(0.7), &[], HEALTHY),
        row("a step from idle to 5×", Trial { traffic: Traffic::Step, ..base }, &[], STEP),
        row("two workers at 5×", Trial { workers: 2, ..base }, &[], AT_5X),
        row("wait 20 ms, then compute at 5×", mixed, &[Tower], AT_5X),
        row("a connection per request at 5×", short_lived, &[], AT_5X),
        row("an abuser of the CPU at 5×", cpu_abuse, &[Unprotected], CPU_ABUSE),
        row("an abuser of a backend at 20×", abuse(1), &[Tower], BACKEND_ABUSE),
        row("an abuser with five addresses at 20×", abuse(5), &[], BACKEND_ABUSE),
    ];
    rows.extend(SWEEP_LOADS.map(|load| Scenario {
        in_sweep: true,
        ..row(&format!("sweep, {load}×"), at(load), &[Unprotected], &[])
    }));
    rows
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}
