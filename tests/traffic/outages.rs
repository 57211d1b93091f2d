//! The outages that a breaker must see, and the healthy backends that it must leave alone.

use limiter_testkit::Misses;

use crate::simulation::Work::{Fails, Flaky, Hangs, Takes};
use crate::simulation::{Clients, backend, clients, ms, run};

/// The `outage` begins at 10 s, with or without healthy traffic before it.
fn opens_within(seconds: f64, settings: &str, outage: Clients) {
    let mut misses = Misses::default();
    for addresses in [1, 4, 12, 100_000] {
        for start in [0.0, 10.0] {
            let outage =
                Clients { addresses, during: start..45.0, work_from: 10.0, ..outage.clone() };
            let opened = run(&backend(settings), &[outage], 1).opened.map(|second| second - 10.0);
            let (case, found) =
                (format!("{addresses} addresses from {start} s"), format!("opened at {opened:?}"));
            misses.check(opened.is_some_and(|opened| opened <= seconds), case, found);
        }
    }
}

#[test]
fn it_opens_when_everyone_fails() {
    opens_within(7.0, "", clients(50.0, 1, Fails));
    opens_within(8.0, "", clients(50.0, 1, Flaky(0.9)));
}

#[test]
fn it_opens_when_few_slots_hang_until_the_timeout() {
    for slots in [1, 4] {
        opens_within(
            20.0,
            &format!("concurrency = {slots}, timeout = '3s'"),
            clients(20.0, 1, Hangs),
        );
    }
}

#[test]
fn it_opens_in_a_quiet_outage() {
    opens_within(20.0, "", clients(0.8, 1, Fails));
}

#[test]
fn it_opens_when_clients_give_up_on_a_backend_that_hangs() {
    for patience in [1_000, 3_000] {
        opens_within(20.0, "", Clients { patience: ms(patience), ..clients(10.0, 1, Hangs) });
    }
}

#[test]
fn clients_that_leave_a_healthy_backend_count_for_nothing() {
    for (work, patience, patient_rate) in [(400, 100, 0.0), (3_000, 1_000, 0.5), (20, 10, 5.0)] {
        for addresses in [1, 1_000] {
            let hasty = Clients { patience: ms(patience), ..clients(50.0, addresses, Takes(work)) };
            let until = if patient_rate > 0.0 { 30.0 } else { 0.0 };
            let patient = Clients { during: 0.0..until, ..clients(patient_rate, 1, Takes(work)) };
            let record = run(&backend(""), &[hasty, patient], 1);
            assert_eq!(
                (record.opened, record.snapshot.overload.over_share),
                (None, 0),
                "{work} ms"
            );
        }
    }
}

#[test]
fn scattered_failures_open_nothing_and_cut_off_nobody() {
    for addresses in [1, 5, 1_000] {
        let record = run(&backend(""), &[clients(200.0, addresses, Flaky(0.2))], 1);
        assert_eq!((record.opened, record.snapshot.overload.over_share), (None, 0));
    }
}

#[test]
fn it_opens_for_one_busy_caller_after_a_visitor_that_never_returns() {
    let visitor = Clients { during: 4.0..4.001, ..clients(1.0, 1, Takes(20)) };
    let record =
        run(&backend(""), &[visitor, Clients { work_from: 5.0, ..clients(50.0, 1, Fails) }], 1);
    assert!(record.opened.is_some_and(|second| second < 21.0), "{:?}", record.opened);
}
