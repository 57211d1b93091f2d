//! `Concurrency::Auto` and priorities, in simulated time.

use std::f64::consts::TAU;
use std::fmt::Debug;

use limiter_core::Concurrency;
use limiter_core::Priority::{High, Low, Normal};
use limiter_testkit::Misses;

use crate::simulation::Spread::{Exponential, Fixed, LogNormal, TwoRoutes};
use crate::simulation::{
    Clients, Scenario, Server, Spread, check_nothing_shed, check_settled, steady, step,
};
use crate::support::SECOND;

fn servers() -> impl Iterator<Item = Server> {
    [(4, 0.01), (4, 0.05), (10, 0.02), (10, 0.1), (10, 0.2), (100, 0.2)]
        .into_iter()
        .flat_map(|(pool, work)| [Fixed, Exponential].map(|spread| Server { pool, work, spread }))
}

fn settles_under(clients: impl Fn(Server) -> Clients) {
    let mut misses = Misses::default();
    for server in servers() {
        check_settled(
            &mut misses,
            server,
            &server.under(clients(server), 25).run(),
            server.pool,
            10..25,
        );
    }
}

#[test]
fn a_cold_start_at_twice_the_capacity_settles_within_10_s() {
    settles_under(|server| server.flood(2.0));
}

#[test]
fn a_cold_start_at_20_times_the_capacity_settles_within_10_s() {
    settles_under(|server| server.flood(20.0));
}

#[test]
fn a_cold_start_with_200_waiting_clients_settles_within_10_s() {
    settles_under(|_| Clients::Closed(200));
}

#[test]
fn a_cold_start_with_clients_that_leave_after_2_s_settles_within_10_s() {
    let mut misses = Misses::default();
    for server in servers() {
        let scenario = Scenario { patience: 2 * SECOND, ..server.under(server.flood(5.0), 25) };
        check_settled(&mut misses, server, &scenario.run(), server.pool, 10..25);
    }
}

#[test]
fn an_overload_after_calm_settles_within_10_s() {
    let mut misses = Misses::default();
    for server in servers() {
        let capacity = server.pool as f64 / server.work;
        let clients = Clients::Open(step(0.5 * capacity, 10, 5.0 * capacity));
        check_settled(&mut misses, server, &server.under(clients, 35).run(), server.pool, 20..35);
    }
}

#[test]
fn the_limit_does_not_creep_up_in_five_minutes_of_overload() {
    let mut misses = Misses::default();
    for spread in [Fixed, Exponential] {
        let server = Server { pool: 10, work: 0.05, spread };
        let record = server.under(server.flood(4.0), 300).run();
        let (early, late) = (record.mean_limit(10..70), record.mean_limit(240..300));
        misses.check(late <= early * 1.2, server, format!("from {early:.1} to {late:.1}"));
        check_settled(&mut misses, server, &record, server.pool, 240..300);
    }
}

/// Overloads each server, before and after it changes at 15 s.
fn follows(change: impl Fn(Server) -> Server) {
    let mut misses = Misses::default();
    for server in servers() {
        let changed = change(server);
        let scenario = Scenario {
            pool: step(server.pool, 15, changed.pool),
            work: step(server.work, 15, changed.work),
            ..server.under(server.flood(5.0), 35)
        };
        check_settled(&mut misses, server, &scenario.run(), changed.pool, 25..35);
    }
}

#[test]
fn a_pool_that_halves_is_found_within_10_s() {
    follows(|server| Server { pool: server.pool / 2, ..server });
}

#[test]
fn a_pool_that_doubles_is_found_within_10_s() {
    follows(|server| Server { pool: server.pool * 2, ..server });
}

#[test]
fn a_server_that_slows_to_half_is_found_within_10_s() {
    follows(|server| Server { work: server.work * 2.0, ..server });
}

#[test]
fn a_server_that_becomes_twice_as_fast_is_found_within_10_s() {
    follows(|server| Server { work: server.work / 2.0, ..server });
}

#[test]
fn shedding_ends_with_the_overload() {
    let mut misses = Misses::default();
    for server in servers() {
        let capacity = server.pool as f64 / server.work;
        let record =
            server.under(Clients::Open(step(5.0 * capacity, 15, 0.4 * capacity)), 35).run();
        let answered = record.answered(Normal, 25..35);
        misses.check(answered == 1.0, server, format!("{answered:.3} answered"));
    }
}

/// A server that never queues, under light, moderate and heavy traffic.
fn healthy(spread: Spread) -> impl Iterator<Item = (impl Debug, Scenario)> {
    [(20.0, 0.05), (200.0, 0.02), (500.0, 0.1)].into_iter().map(move |(rate, work)| {
        let server = Server { pool: 100_000, work, spread };
        ((rate, server), server.under(Clients::Open(steady(rate)), 40))
    })
}

fn sheds_nothing(cases: impl IntoIterator<Item = (impl Debug, Scenario)>) {
    let mut misses = Misses::default();
    cases.into_iter().for_each(|(case, scenario)| check_nothing_shed(&mut misses, case, scenario));
}

/// Healthy servers whose mean latency is multiplied by `factor` of the time.
fn drifting(factor: fn(f64) -> f64) -> impl Iterator<Item = (impl Debug, Scenario)> {
    [Fixed, LogNormal(0.5)].into_iter().flat_map(healthy).map(move |(case, scenario)| {
        let work = scenario.work;
        (case, Scenario { work: Box::new(move |now| work(now) * factor(now)), ..scenario })
    })
}

#[test]
fn nothing_is_shed_when_latency_scatters() {
    sheds_nothing([Exponential, LogNormal(0.5), LogNormal(1.5)].into_iter().flat_map(healthy));
}

#[test]
fn nothing_is_shed_when_latency_moves_in_steps() {
    sheds_nothing(drifting(|now| [1.0, 3.0, 1.0, 5.0, 2.0][now as usize / 8]));
}

#[test]
fn nothing_is_shed_when_latency_moves_in_slow_waves() {
    sheds_nothing(drifting(|now| 2.0 - (TAU * now / 15.0).cos()));
}

#[test]
fn nothing_is_shed_when_routes_differ_in_speed() {
    let mixes = [(0.5, 20.0), (0.1, 100.0), (0.02, 200.0)];
    sheds_nothing(mixes.into_iter().flat_map(|(slow, times)| healthy(TwoRoutes { slow, times })));
}

#[test]
fn nothing_is_shed_when_a_healthy_server_gets_bursts() {
    let cases = [Fixed, Exponential].into_iter().flat_map(healthy);
    sheds_nothing(cases.map(|(case, mut scenario)| {
        scenario.clients.push((Normal, Clients::Bursts { size: 200, every: 3 }));
        (case, scenario)
    }));
}

#[test]
fn nothing_is_shed_when_200_clients_start_at_once_on_a_healthy_server() {
    sheds_nothing([Fixed, Exponential, LogNormal(1.0)].map(|spread| {
        let server = Server { pool: 100_000, work: 0.1, spread };
        (server, server.under(Clients::Closed(200), 10))
    }));
}

#[test]
fn nothing_is_shed_when_a_healthy_servers_traffic_grows_tenfold() {
    sheds_nothing([Fixed, Exponential, LogNormal(1.0)].map(|spread| {
        let server = Server { pool: 100_000, work: 0.1, spread };
        (server, server.under(Clients::Open(step(100.0, 10, 1000.0)), 20))
    }));
}

#[test]
fn nothing_is_shed_from_a_pool_with_room_to_spare() {
    sheds_nothing(servers().map(|server| (server, server.under(server.flood(0.6), 30))));
}

fn high_priority_gets_through(concurrency: impl Fn(Server) -> Concurrency) {
    let mut misses = Misses::default();
    for server in servers() {
        let scenario = Scenario {
            concurrency: concurrency(server),
            clients: vec![
                (Low, server.flood(10.0)),
                (Normal, server.flood(10.0)),
                (High, server.flood(0.45)),
            ],
            ..server.under(server.flood(0.0), 25)
        };
        let record = scenario.run();
        let [low, normal, high] = [Low, Normal, High].map(|rank| record.answered(rank, 10..25));
        let found = format!("answered {low:.3} of low, {normal:.3} of normal, {high:.3} of high");
        misses.check(high >= 0.99 && low < normal, server, found);
        check_settled(&mut misses, server, &record, server.pool, 10..25);
    }
}

#[test]
fn high_priority_that_needs_under_half_the_capacity_is_answered() {
    high_priority_gets_through(|_| Concurrency::Auto);
}

#[test]
fn high_priority_that_needs_under_half_of_a_fixed_limit_is_answered() {
    high_priority_gets_through(|server| Concurrency::Fixed(server.pool as u32));
}

#[test]
fn low_priority_alone_uses_every_slot() {
    let mut misses = Misses::default();
    for server in servers() {
        for concurrency in [Concurrency::Auto, Concurrency::Fixed(server.pool as u32)] {
            let clients = vec![(Low, server.flood(20.0))];
            let record =
                Scenario { concurrency, clients, ..server.under(server.flood(0.0), 20) }.run();
            check_settled(&mut misses, (server, concurrency), &record, server.pool, 10..20);
        }
    }
}
