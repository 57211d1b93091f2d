//! One client, from one address or a handful, must not take a backend from the others.

use limiter_testkit::Misses;

use crate::simulation::Work::{Fails, Flaky, Hangs, NeverReads, NeverUploads, Takes};
use crate::simulation::{Clients, Record, backend, clients, ms, run};

/// The others are group 0. The abuser begins at 2 s, and has one address or five. `also` says what
/// else is wrong with a run.
fn others_are_answered(
    rules: &str,
    rates: &[f64],
    work: u64,
    abuser: Clients,
    also: impl Fn(&Record) -> Option<String>,
) {
    let (mut misses, mut seed) = (Misses::default(), 0);
    for &rate in rates {
        for (others, addresses) in [(1, 1), (1, 5), (10_000, 1), (10_000, 5)] {
            seed += 1;
            let others = Clients { patience: ms(1_000), ..clients(rate, others, Takes(work)) };
            let groups = [others, Clients { addresses, during: 2.0..30.0, ..abuser.clone() }];
            let record = run(rules, &groups, seed);
            let (answered, wrong) = (record.answered(0, 0.0), also(&record));
            let found = format!("{answered:.3} answered; {wrong:?}");
            misses.check(answered >= 0.99 && wrong.is_none(), (rules, &groups), found);
        }
    }
}

const RATES: &[f64] = &[5.0, 50.0];

fn at_most(slots: u32) -> impl Fn(&Record) -> Option<String> {
    move |record| (record.most_at_once > slots).then(|| format!("{} at once", record.most_at_once))
}

fn stays_closed(record: &Record) -> Option<String> {
    record.opened.map(|second| format!("it opened at {second:.1} s"))
}

#[test]
fn beside_slow_calls_the_others_get_the_next_free_slot() {
    for settings in ["concurrency = 8", "concurrency = 8, queue = 50, max_wait = '2s'"] {
        others_are_answered(
            &backend(settings),
            RATES,
            10,
            clients(70.0, 1, Takes(300)),
            at_most(8),
        );
    }
}

#[test]
fn beside_a_flood_of_ordinary_calls_the_others_wait_little() {
    let slowed = |record: &Record| {
        let p99 = record.p99(0, 0.0);
        at_most(4)(record).or((p99 > ms(150)).then(|| format!("p99 {p99:?}")))
    };
    let flood = clients(1_600.0, 1, Takes(50));
    others_are_answered(&backend("concurrency = 4"), &[10.0], 50, flood, slowed);
}

#[test]
fn beside_calls_that_never_end_the_others_borrow_slots() {
    for work in [Hangs, NeverUploads, NeverReads] {
        for settings in ["concurrency = 8", "concurrency = 8, timeout = '2s'"] {
            let wrong = |record: &Record| at_most(16)(record).or(stays_closed(record));
            others_are_answered(&backend(settings), RATES, 10, clients(90.0, 1, work), wrong);
        }
    }
}

#[test]
fn calls_that_never_end_do_not_shrink_auto() {
    for work in [Hangs, NeverUploads, NeverReads] {
        for settings in ["concurrency = 'auto'", "concurrency = 'auto', timeout = '2s'"] {
            let abuser = Clients { patience: ms(5_000), ..clients(90.0, 1, work) };
            others_are_answered(&backend(settings), RATES, 10, abuser, stays_closed);
        }
    }
}

#[test]
fn only_the_callers_that_fail_are_cut_off() {
    let spared = |record: &Record| {
        let calls = record.starts.len() - record.answers(0, 0.0);
        stays_closed(record).or((calls > 400).then(|| format!("{calls} failing calls got in")))
    };
    for settings in ["", "breaker.consecutive_failures = 5", "breaker.min_calls = 5"] {
        for rate in [80.0, 1_000.0] {
            others_are_answered(
                &backend(settings),
                &[5.0, 30.0],
                10,
                clients(rate, 1, Fails),
                spared,
            );
        }
    }
}

#[test]
fn an_abuser_that_mixes_in_successes_cannot_open_the_breaker() {
    others_are_answered(&backend(""), &[5.0], 10, clients(80.0, 1, Flaky(0.7)), stays_closed);
    let groups =
        [clients(5.0, 1, Takes(10)), clients(50.0, 1, Flaky(0.4)), clients(30.0, 1, Fails)];
    let record = run(&backend(""), &groups, 1);
    assert_eq!((record.opened, record.answered(0, 0.0)), (None, 1.0));
}

#[test]
fn one_slow_upload_buys_no_time_to_hang() {
    let once = |start: f64, work| Clients { during: start..start + 1e-9, ..clients(1.0, 1, work) };
    let hang = Clients { during: 22.0..22.2, ..clients(90.0, 1, Hangs) };
    let abuser =
        [Clients { patience: ms(20_000), ..once(0.0, NeverUploads) }, once(21.0, Takes(5)), hang];
    let mut groups = vec![clients(20.0, 100, Takes(10))];
    groups.extend(abuser.map(|own| Clients { network: Some(1), ..own }));
    assert_eq!(run(&backend("concurrency = 8"), &groups, 1).answered(0, 0.0), 1.0);
}

#[test]
fn an_abuser_that_opened_the_breaker_does_not_probe_for_the_rest() {
    for addresses in [1, 5] {
        let others = Clients { during: 2.0..30.0, ..clients(5.0, 100, Takes(10)) };
        let record = run(&backend(""), &[others, clients(50.0, addresses, Fails)], 1);
        assert!(record.opened.is_some_and(|second| second < 1.0));
        assert_eq!(record.answered(0, 6.0), 1.0);
    }
}

const LEAKY: &str =
    "limits.out = { algorithm = 'leaky_bucket', rate = '20/s', queue = 40, key = 'global' }
                     routes.'*'.limits = 'out'";

#[test]
fn a_leaky_bucket_serves_the_others_first_and_wastes_no_turn() {
    let paced = |record: &Record| {
        let gaps = record.starts.windows(2).map(|pair| pair[1] - pair[0]);
        let (shortest, calls) = (gaps.min().unwrap(), record.starts.len());
        (shortest < ms(49) || calls < 560).then(|| format!("{calls} calls, {shortest:?} apart"))
    };
    for patience in [300, 40_000] {
        let abuser = Clients { patience: ms(patience), ..clients(90.0, 1, Takes(10)) };
        others_are_answered(LEAKY, &[2.0, 5.0], 10, abuser, paced);
    }
}

#[test]
fn two_greedy_callers_get_equal_shares() {
    let groups = [clients(300.0, 1, Takes(100)), clients(1_500.0, 1, Takes(100))];
    let queued = backend("concurrency = 8, queue = 20");
    for rules in [&backend("concurrency = 8"), &queued, LEAKY] {
        let record = run(rules, &groups, 1);
        let share = record.answers(0, 0.0) as f64 / record.starts.len() as f64;
        assert!((0.35..0.65).contains(&share), "{rules}: {share}");
        assert!(record.snapshot.overload.over_share > 0, "{rules}");
    }
}

#[test]
fn one_proxy_or_an_even_crowd_is_refused_at_once_and_uses_every_slot() {
    for (addresses, share_by) in [(1, "user"), (1_000_000, "user"), (3, "global")] {
        let rules = backend(&format!("concurrency = 8, share_by = '{share_by}'"));
        let record = run(&rules, &[clients(800.0, addresses, Takes(100))], 1);
        assert!(record.starts.len() > 2_300, "{addresses}: {}", record.starts.len());
        assert_eq!((record.p99(0, 0.0), record.most_at_once), (ms(100), 8), "{addresses}");
        assert_eq!(record.snapshot.overload.over_share, 0, "{addresses}");
    }
}

#[test]
fn a_flood_of_new_addresses_does_not_hide_the_abuser() {
    let groups = [clients(600.0, 10_000_000, Takes(2)), clients(70.0, 3, Takes(300))];
    let record = run(&backend("concurrency = 8"), &groups, 1);
    assert!(record.answered(0, 0.0) >= 0.99, "{}", record.answered(0, 0.0));
}
