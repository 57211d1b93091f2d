//! `Concurrency::Auto` at the onset of a burst, a slowdown or an overload, in simulated time.

use std::time::Duration;

use limiter_core::Priority::{High, Normal};
use limiter_testkit::Misses;

use crate::simulation::Spread::{Exponential, Fixed, LogNormal};
use crate::simulation::{Clients, Record, Scenario, Server, check_nothing_shed, steady, step};
use crate::support::{HOUR, SECOND};

/// Servers that never queue.
fn healthy() -> impl Iterator<Item = Server> {
    [0.005, 0.2, 3.0].into_iter().flat_map(|work| {
        [Fixed, LogNormal(1.0)].map(|spread| Server { pool: 100_000, work, spread })
    })
}

/// Nothing is shed, and nothing waits for longer than this many calls and `seconds` more.
fn is_absorbed(record: &Record, server: Server, calls: f64, seconds: f64) -> (bool, String) {
    let (shed, delay) = (record.shed(), record.longest_delay(0..u32::MAX));
    (shed == 0 && delay <= calls * server.work + seconds, format!("{shed} shed, {delay} s delay"))
}

#[test]
fn bursts_of_up_to_1_000_at_a_healthy_server_do_not_wait() {
    let mut misses = Misses::default();
    for server in healthy() {
        for (size, every, callers) in [(300, 4, 1), (1_000, 4, 1), (1_000, 25, u64::MAX)] {
            let bursts = server.under(Clients::Bursts { size, every }, every + 2);
            let (met, found) = is_absorbed(&Scenario { callers, ..bursts }.run(), server, 0.0, 0.0);
            misses.check(met, (server, size, callers), found);
        }
    }
}

#[test]
fn larger_and_less_sudden_bursts_at_a_healthy_server_wait_briefly() {
    let mut misses = Misses::default();
    for server in healthy() {
        for (size, over, callers) in [(1_000, 300, u64::MAX), (3_000, 1, 1), (10_000, 1, u64::MAX)]
        {
            let crowd = Scenario { callers, ..server.under(Clients::Crowd { size, over }, 2) };
            let (met, found) = is_absorbed(&crowd.run(), server, 1.0, 0.6);
            misses.check(met, (server, size, over), found);
        }
    }
}

#[test]
fn a_burst_that_a_pool_drains_within_a_second_is_not_shed() {
    let mut misses = Misses::default();
    for spread in [Fixed, Exponential] {
        for over in [1, 300] {
            let server = Server { pool: 30, work: 0.02, spread };
            let record = server.under(Clients::Crowd { size: 1_000, over }, 3).run();
            let (met, found) = is_absorbed(&record, server, 0.0, 1.2);
            misses.check(met, (server, over), found);
        }
    }
}

#[test]
fn steady_traffic_at_a_cold_healthy_server_waits_for_a_few_calls_at_most() {
    let mut misses = Misses::default();
    let streams = Server { pool: 100_000, work: 40.0, spread: Fixed };
    for (server, rate) in healthy().map(|server| (server, 100.0)).chain([(streams, 10.0)]) {
        let record = server.under(Clients::Open(steady(rate)), 20).run();
        let (met, found) =
            is_absorbed(&record, Server { work: server.work.min(3.0), ..server }, 4.0, 0.1);
        misses.check(met, server, found);
    }
}

#[test]
fn nothing_is_shed_when_a_healthy_server_slows_tenfold() {
    let mut misses = Misses::default();
    for spread in [Fixed, LogNormal(0.5), Exponential] {
        let server = Server { pool: 100_000, work: 0.02, spread };
        let ramp = Box::new(|now: f64| 0.02 * (now - 2.0).clamp(1.0, 10.0));
        for (shape, work) in [("at once", step(0.02, 3, 0.2)), ("gradually", ramp)] {
            let scenario = Scenario { work, ..server.under(Clients::Open(steady(300.0)), 15) };
            check_nothing_shed(&mut misses, (spread, shape), scenario);
        }
    }
}

/// Slows each server at 5 s. From a second later, 80% of its pool does work that is answered, in
/// any two seconds, and the limit is never below half of the pool. Exponential work scatters
/// too much for so short a span, and is held to 75%.
fn keeps_serving(patience: Duration, timeout: Option<Duration>, cases: &[Slowdown]) {
    let mut misses = Misses::default();
    for case @ &Slowdown { pool, work, rate, times } in cases {
        for spread in [Fixed, LogNormal(0.5), Exponential] {
            // Uneven calls that outlast a short patience waste the pool whatever the limit is.
            let tail = match spread {
                Fixed => 1.0,
                Exponential => 10.0,
                _ => 5.0,
            };
            if tail * work * times > timeout.unwrap_or(patience).as_secs_f64() {
                continue;
            }
            let calm = Server { pool, work, spread }.under(Clients::Open(steady(rate)), 18);
            let record =
                Scenario { patience, timeout, work: step(work, 5, work * times), ..calm }.run();
            let (used, limit) = (record.least_busy(6..17) / pool as f64, record.least_limit(5..18));
            let found = format!("{used:.2} of the pool used, a limit of {limit}");
            let least = if matches!(spread, Exponential) { 0.75 } else { 0.8 };
            misses.check(used >= least && limit as usize >= pool / 2, (case, spread), found);
        }
    }
}

#[derive(Debug)]
struct Slowdown {
    pool: usize,
    work: f64,
    /// Arrivals a second.
    rate: f64,
    times: f64,
}

const SLOWDOWNS: [Slowdown; 5] = [
    Slowdown { pool: 20, work: 0.02, rate: 200.0, times: 10.0 },
    Slowdown { pool: 20, work: 0.01, rate: 200.0, times: 20.0 },
    Slowdown { pool: 20, work: 0.02, rate: 600.0, times: 3.0 },
    Slowdown { pool: 8, work: 0.02, rate: 100.0, times: 10.0 },
    Slowdown { pool: 50, work: 0.05, rate: 400.0, times: 5.0 },
];

#[test]
fn a_pool_that_slows_stays_busy() {
    keeps_serving(HOUR, None, &SLOWDOWNS);
}

#[test]
fn a_pool_that_slows_stays_busy_under_a_timeout() {
    keeps_serving(HOUR, Some(2 * SECOND), &SLOWDOWNS);
}

#[test]
fn a_pool_that_slows_stays_busy_when_clients_leave_after_a_second() {
    keeps_serving(SECOND, None, &SLOWDOWNS);
}

/// Overloads servers that answer 2 to 25 calls a second, after `calm` calls' length at half their capacity.
fn slow_servers_are_controlled(calm: f64) {
    let mut misses = Misses::default();
    for (pool, work) in [(5, 0.2), (4, 0.5), (2, 1.0), (10, 1.0), (50, 2.0), (10, 5.0)] {
        // The most calls' length that any call queues for, at first and in the end, and the least
        // share of the pool that is used.
        for (spread, at_first, in_the_end, least_used) in
            [(Fixed, 9.0, 3.0, 0.8), (Exponential, 15.0, 10.0, 0.7)]
        {
            for load in [2.0, 20.0] {
                let (server, capacity) = (Server { pool, work, spread }, pool as f64 / work);
                let [start, settled, end] =
                    [0.0, 30.0, 45.0].map(|calls| ((calm + calls) * f64::max(work, 0.4)) as u32);
                let clients = Clients::Open(step(0.5 * capacity, start, load * capacity));
                let record = server.under(clients, end).run();
                let [first, last] =
                    [start, settled].map(|from| record.longest_delay(from..end) / work);
                let refusal = record.slowest_refusal(settled..end);
                let used = record.mean_busy(start..end) / pool as f64;
                let met = first <= at_first
                    && last <= in_the_end
                    && used >= least_used
                    && refusal.is_zero();
                let found = format!(
                    "queued for {first:.1} then {last:.1} calls, {used:.2} used, refused after {refusal:?}"
                );
                misses.check(met, (server, load), found);
            }
        }
    }
}

#[test]
fn a_slow_server_that_is_overloaded_from_cold_keeps_a_short_queue() {
    slow_servers_are_controlled(0.0);
}

#[test]
fn a_slow_server_that_is_overloaded_after_calm_keeps_a_short_queue() {
    slow_servers_are_controlled(10.0);
}

/// This is the shape of the `overload` benchmark.
#[test]
fn a_pool_of_10_under_20_times_its_capacity_answers_nearly_all_that_it_can() {
    let server = Server { pool: 10, work: 0.02, spread: Fixed };
    let clients = vec![(Normal, server.flood(19.55)), (High, server.flood(0.45))];
    let record =
        Scenario { clients, patience: SECOND, ..server.under(server.flood(0.0), 20) }.run();
    let (used, slowdown) = (record.busy(10..20) / 10.0, record.slowdown(10..20));
    let high = record.answered(High, 10..20);
    assert!(used >= 0.985 && slowdown <= 2.5 && high == 1.0, "{used}, {slowdown}, {high}");
}
