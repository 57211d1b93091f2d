//! The avalanche program, run small as a process.

use std::process::Command;
use std::time::Instant;

use serde::Deserialize;

const SCALE: &str = "0.02";
/// At that scale: the keys, and the budget's queries a second.
const KEYS: u64 = 2_000;
const BUDGET: f64 = 10.0;
/// The pool's size, which is also the budget's burst.
const POOL: u64 = 4;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    scenario: String,
    protected: bool,
    requests: u64,
    answered: u64,
    db_queries: u64,
    db_peak_in_flight: u64,
    p99_ms: f64,
}

fn meets_its_targets(flags: &[&str], scenarios: &[&str]) {
    let (directory, start) = (tempfile::tempdir().unwrap(), Instant::now());
    let mut command = Command::new(env!("CARGO_BIN_EXE_avalanche"));
    let output = command
        .current_dir(&directory)
        .args(["--json", "--scale", SCALE])
        .args(flags)
        .output()
        .unwrap();
    // An outage may cost a second burst.
    let allowed = 2 * POOL + (BUDGET * start.elapsed().as_secs_f64()) as u64;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let stdout = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Line> = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let plot = std::fs::read_to_string(directory.path().join("avalanche.svg")).unwrap();

    assert_eq!(lines.len(), 2 * scenarios.len(), "{stdout}");
    for (pair, &scenario) in lines.chunks(2).zip(scenarios) {
        for (line, protected) in pair.iter().zip([false, true]) {
            let requests = if scenario == "breakdown" { KEYS / 10 } else { KEYS };
            assert_eq!(
                (&*line.scenario, line.protected, line.requests),
                (scenario, protected, requests)
            );
            assert!(line.p99_ms > 0.0, "{line:?}");
        }
        assert!(plot.contains(scenario));
        let (plain, protected) = (&pair[0], &pair[1]);
        let in_budget = protected.db_queries <= allowed && protected.db_peak_in_flight <= POOL;
        let met = match scenario {
            "breakdown" => protected.db_queries == 1,
            "penetration" => plain.db_queries == KEYS && protected.db_queries <= KEYS * 15 / 1000,
            "avalanche" => plain.db_queries == KEYS && protected.db_queries > 0 && in_budget,
            _ => plain.db_queries >= KEYS / 2 && in_budget,
        };
        assert!(met, "{pair:#?}");
        // Without Redis a replica can serve only what it has seen, which depends on timing.
        assert!(
            scenario == "redis_down" || protected.answered * 100 >= protected.requests * 99,
            "{protected:?}"
        );
    }
}

#[test]
fn one_process_spares_the_database() {
    meets_its_targets(&[], &["breakdown", "penetration", "avalanche"]);
}

#[test]
fn a_fleet_spares_the_database_even_when_redis_dies() {
    meets_its_targets(&["--redis"], &["breakdown", "penetration", "avalanche", "redis_down"]);
}
