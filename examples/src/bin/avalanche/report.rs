//! What a run measured, as a row of the table or a line of JSON.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use limiter_testkit::p99;
use serde::Serialize;

use crate::database::Load;
use crate::scenario::{Plan, Scenario};
use crate::traffic::Reply;

#[derive(Serialize)]
pub(crate) struct Report {
    pub(crate) scenario: Scenario,
    pub(crate) protected: bool,
    requests: usize,
    answered: usize,
    pub(crate) db_queries: usize,
    db_peak_in_flight: usize,
    p99_ms: f64,
    /// When each query came, from the start of the traffic.
    #[serde(skip)]
    pub(crate) arrivals: Vec<Duration>,
    #[serde(skip)]
    pub(crate) took: Duration,
    #[serde(skip)]
    budget: Option<u32>,
}

impl Report {
    pub(crate) fn new(
        plan: Plan,
        protected: bool,
        start: Instant,
        replies: &[Reply],
        load: &Load,
    ) -> Self {
        let took = start.elapsed();
        Self {
            scenario: plan.scenario,
            protected,
            requests: replies.len(),
            answered: replies.iter().filter(|reply| reply.answered).count(),
            db_queries: load.arrivals.len(),
            db_peak_in_flight: load.peak_in_flight,
            p99_ms: p99(replies.iter().map(|reply| reply.latency)).as_micros() as f64 / 1000.0,
            arrivals: load.arrivals.iter().map(|arrival| *arrival - start).collect(),
            took,
            budget: plan.budget().filter(|_| protected),
        }
    }

    pub(crate) fn cache(&self) -> &'static str {
        if self.protected { "protected" } else { "unprotected" }
    }
}

pub(crate) fn write_table(out: &mut impl Write, reports: &[Report]) -> io::Result<()> {
    writeln!(
        out,
        "scenario     cache        requests  answered  queries  per second  budget  peak in flight  p99 ms"
    )?;
    for report in reports {
        let Report { requests, answered, db_queries, db_peak_in_flight, p99_ms, .. } = report;
        let (scenario, cache) = (report.scenario.name(), report.cache());
        let rate = *db_queries as f64 / report.took.as_secs_f64();
        let budget = report.budget.map_or_else(|| "-".to_owned(), |budget| budget.to_string());
        writeln!(
            out,
            "{scenario:<13}{cache:<13}{requests:>8}{answered:>10}{db_queries:>9}{rate:>12.0}{budget:>8}\
             {db_peak_in_flight:>16}{p99_ms:>8.1}"
        )?;
    }
    Ok(())
}
