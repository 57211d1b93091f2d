//! A backend with a fixed pool, under more load than it can take, in real time.
//!
//! The backend only sleeps, so all contenders run at once, each on a pool of its own. They are
//! judged on three figures and not on one time, so the group has its own table.

mod contenders;
mod drive;

use std::time::Duration;

use self::contenders::{AUTO, Contender};
use self::drive::{Baseline, Tally};
use crate::page::Sheet;
use crate::table::{percent, print_sheet, times};
use crate::timing;

pub(crate) const NAME: &str = "overload";

const POOL: usize = 10;
const QUERY: Duration = Duration::from_millis(20);
/// Arrivals, as multiples of the capacity. The targets are for the heavier one.
const LOADS: [u32; 2] = [2, HEAVY];
const HEAVY: u32 = 20;

const LEAST_ANSWERED: f64 = 0.9;
const MOST_SLOWDOWN: f64 = 3.0;
const LEAST_HIGH_ANSWERED: f64 = 0.99;

const COLUMNS: [(&str, usize); 6] = [
    ("Load", 4),
    ("Contender", 34),
    ("Capacity answered in time", 25),
    ("p99 over unloaded", 17),
    ("High priority answered", 22),
    ("Targets met", 13),
];

pub(crate) fn print() -> Sheet {
    timing::runtime().block_on(async {
        let baseline = drive::baseline().await;
        let Baseline { capacity, latency } = baseline;
        println!("\nOverload: {capacity:.0} a second at most, {latency:.1?} unloaded.");

        let start = |load, Contender { name, service }| {
            (load, name, tokio::spawn(drive::flood(service, baseline, load)))
        };
        let runs: Vec<_> = LOADS
            .into_iter()
            .flat_map(|load| contenders::all().map(|contender| start(load, contender)))
            .collect();
        let mut lines = Vec::new();
        for (load, name, run) in runs {
            lines.push(line(load, name, &run.await.expect("a run ends"), baseline));
        }
        let targets = [
            format!("{HEAVY}×"),
            "target".to_owned(),
            format!("≥ {}", percent(LEAST_ANSWERED)),
            format!("≤ {}", times(MOST_SLOWDOWN)),
            format!("≥ {}", percent(LEAST_HIGH_ANSWERED)),
            String::new(),
        ];
        lines.push(targets);
        print_sheet(COLUMNS, &lines)
    })
}

fn line(load: u32, name: &str, tally: &Tally, baseline: Baseline) -> [String; COLUMNS.len()] {
    let answered = tally.answered_per_second() / baseline.capacity;
    let p99 = tally.p99();
    let slowdown = p99.div_duration_f64(baseline.latency);
    let high = tally.high_answered();
    let met = [answered >= LEAST_ANSWERED, slowdown <= MOST_SLOWDOWN, high >= LEAST_HIGH_ANSWERED];
    let judged = (load, name) == (HEAVY, AUTO);
    [
        format!("{load}×"),
        name.to_owned(),
        percent(answered),
        if p99 < drive::PATIENCE { times(slowdown) } else { "timed out".to_owned() },
        percent(high),
        if judged {
            met.map(|met| if met { "yes" } else { "no" }).join(", ")
        } else {
            String::new()
        },
    ]
}
