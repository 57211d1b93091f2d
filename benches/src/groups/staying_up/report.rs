//! A run's line in the table.

use std::time::Duration;

use super::figures::Figures;
use super::scenarios::{Scenario, Target, Traffic};
use super::setup::Contender;
use crate::table::{percent, times};

pub(super) const COLUMNS: [(&str, usize); 8] = [
    ("Work", 55),
    ("Contender", 13),
    ("Capacity answered in time", 25),
    ("p99 of the answered", 19),
    ("High priority answered", 22),
    ("Shed", 6),
    ("Also", 52),
    ("Targets met", 18),
];

pub(super) fn line(
    scenario: &Scenario,
    contender: Contender,
    figures: &Figures,
) -> [String; COLUMNS.len()] {
    let targets = if contender == Contender::Ours { scenario.targets } else { &[] };
    let met: Vec<_> =
        targets.iter().map(|target| if is_met(*target, figures) { "yes" } else { "no" }).collect();
    [
        scenario.name.clone(),
        contender.to_string(),
        percent(figures.goodput),
        figures.all.p99.map_or_else(|| "none answered".to_owned(), millis),
        figures.high_priority.answered_share().map(percent).unwrap_or_default(),
        // The second decimal tells whether less than 0.1% was shed.
        figures.all.shed_share().map(|shed| format!("{:.2}%", shed * 100.0)).unwrap_or_default(),
        remarks(scenario.trial.traffic, figures).join("; "),
        met.join(", "),
    ]
}

fn is_met(target: Target, figures: &Figures) -> bool {
    let Figures { goodput, all, crowd, high_priority, in_control, .. } = *figures;
    match target {
        Target::Goodput(share) => goodput >= share,
        Target::P99(limit) => all.p99_within(limit),
        Target::HighPriority(share) => high_priority.answered_share() >= Some(share),
        Target::InControl(limit) => in_control.is_some_and(|time| time <= limit),
        Target::Shed(limit) => all.shed_share().is_some_and(|shed| shed < limit),
        Target::Others(share) => crowd.answered_share() >= Some(share),
        Target::OthersP99(limit) => crowd.p99_within(limit),
        Target::Slowdown(limit) => figures.slowdown().is_some_and(|slowdown| slowdown <= limit),
    }
}

/// The figures that only this kind of traffic has, and any doubt about the generator.
fn remarks(traffic: Traffic, figures: &Figures) -> Vec<String> {
    let mut remarks = Vec::new();
    match traffic {
        Traffic::Crowd => {}
        Traffic::Step => remarks.push(match figures.in_control {
            Some(time) => format!("in control after {} ms", time.as_millis()),
            None => "never in control".to_owned(),
        }),
        Traffic::Abuse { .. } => {
            let answered = figures.crowd.answered_share().unwrap_or_default();
            remarks.push(format!("others: {} answered", percent(answered)));
            if let (Some(p99), Some(slowdown)) = (figures.crowd.p99, figures.slowdown()) {
                remarks.push(format!("p99 {}, {} unloaded", millis(p99), times(slowdown)));
            }
        }
    }
    remarks.extend(figures.behind.map(|delay| format!("generator behind by {}", millis(delay))));
    if figures.unsent > 0 {
        remarks.push(format!("generator behind, with {} not sent", figures.unsent));
    }
    remarks
}

fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1000.0)
}
