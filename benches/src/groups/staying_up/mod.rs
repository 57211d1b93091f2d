//! Whole servers under more load than they can take, on real sockets.
//!
//! Each run has a new server process, and this process generates the load. The contenders are
//! judged on several figures and not on one time, so the group has its own table.

mod client;
mod figures;
mod load;
mod plot;
mod process;
mod report;
mod runner;
mod scenarios;
mod server;
mod setup;

use std::error::Error;
use std::iter;
use std::path::Path;

pub(crate) use self::scenarios::scenarios;
pub use self::server::serve;

use self::plot::Point;
use self::report::COLUMNS;
use self::runner::Runner;
use self::scenarios::{SWEEP_POINTS, Scenario};
use self::setup::Contender;
use crate::page::Sheet;
use crate::table::{print_headings, print_line};

/// The name of the sweep's picture, which lies beside the page.
pub(crate) const PICTURE: &str = "staying-up.svg";

pub(crate) struct Results {
    pub(crate) sheet: Sheet,
    /// The sweep in SVG, if all of it was measured.
    pub(crate) picture: Option<String>,
}

/// Measures `scenarios` with the `server` program, and prints each line as it comes.
pub(crate) fn print(
    scenarios: &[Scenario],
    server: &Path,
    only_ours: bool,
) -> Result<Results, Box<dyn Error>> {
    let mut runner = Runner::new(server);
    let (mut lines, mut points) = (Vec::new(), Vec::new());
    println!();
    print_headings(COLUMNS);
    for scenario in scenarios {
        let peers = scenario.peers.iter().copied().filter(|_| !only_ours);
        for contender in peers.chain(iter::once(Contender::Ours)) {
            let figures = runner.measure(scenario.trial, contender)?;
            let line = report::line(scenario, contender, &figures);
            print_line(COLUMNS, &line);
            lines.push(line);
            if scenario.in_sweep {
                let (framework, load) = (scenario.trial.framework, scenario.trial.load);
                points.push(Point { framework, contender, load, figures });
            }
        }
    }
    let picture = (points.len() == SWEEP_POINTS).then(|| plot::draw(&points)).transpose()?;
    Ok(Results { sheet: Sheet::new(COLUMNS, &lines), picture })
}
