//! The script's tallies against the Rust ones.

use std::time::Duration;

use limiter_testkit::{RedisServer, proptest_config};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use redis::Commands;

use super::action::{Action, Detail, HolderId, Op, PLACE_LIFETIME, Step};
use super::batch::Batch;
use super::support_tests::{MICROS, START, Store, key};
use crate::algorithms::ban::{self, BanRule};
use crate::algorithms::counting;
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::algorithms::tally::{Schedule, Tally};
use crate::values::calendar::CalendarUnit::{Day, Hour, Minute, Month, Week, Year};
use crate::values::quota::{Algorithm, Quota};

const KEYS: usize = 2;

fn windows() -> impl Strategy<Value = Quota> {
    let count = prop_oneof![1..=6_u64, select(&[128, 129, 1_000, 999_999_999_999_999])];
    (count, select(&[1, 900, 86_400])).prop_map(|(count, seconds)| {
        Quota::sliding_window(count, Duration::from_secs(seconds)).unwrap()
    })
}

fn calendars() -> impl Strategy<Value = Quota> {
    let zones = select(&["UTC", "Europe/Berlin", "Australia/Lord_Howe", "America/Santiago"]);
    (1..=6_u64, select(&[Minute, Hour, Day, Week, Month, Year]), zones).prop_map(
        |(count, unit, zone)| Quota::calendar(count, unit).unwrap().in_time_zone(zone).unwrap(),
    )
}

/// Two quotas for each key, between which it moves.
fn plans() -> impl Strategy<Value = [Quota; 2]> {
    prop_oneof![[windows(), windows()], [calendars(), calendars()]]
}

/// `sender` is the time, in microseconds, that the sender takes Redis's to be.
fn action(quota: Quota, op: Op, sender: u64) -> Action {
    let period = || Detail::Period(quota.period_at(sender * 1_000).start);
    Action {
        quota,
        op,
        detail: if quota.algorithm == Algorithm::Calendar { period() } else { Detail::None },
    }
}

fn run_one(store: &mut Store, action: Action) -> Reading {
    let mut batch = Batch::default();
    batch.push(&[Step { key: key(0), action }]);
    store.run(&batch)[0][0]
}

#[derive(Debug, Clone)]
enum Request {
    Take { keys: Vec<usize>, cost: Option<Index>, times: usize },
    Settle { charges_ago: usize, cost: u64 },
    Plain { key: usize, op: Op },
}

fn requests() -> impl Strategy<Value = Request> {
    let keys = subsequence(Vec::from_iter(0..KEYS), 1..=KEYS);
    let refund = Op::Correct(Correction::Refund { amount: 3 });
    prop_oneof![
        6 => (keys, any::<Option<Index>>(), 1..5_usize).prop_map(|(keys, cost, times)| Request::Take { keys, cost, times }),
        3 => (0..6_usize, select(&[0, 0, 1, 9, 1 << 60])).prop_map(|(charges_ago, cost)| Request::Settle { charges_ago, cost }),
        2 => (0..KEYS, select(vec![Op::Peek(None), Op::Reset, Op::Raise(4), refund])).prop_map(|(key, op)| Request::Plain { key, op }),
    ]
}

/// Runs `job` on `tallies`, and returns its readings and whether it fitted.
fn run_in_rust(
    tallies: &mut [Tally],
    quotas: &[Quota],
    job: &[(usize, Op)],
    micros: u64,
) -> (Vec<Reading>, bool) {
    let schedule = |key: usize| Schedule::at(&quotas[key], micros * 1_000);
    let fits = job.iter().all(|(key, op)| {
        let used = tallies[*key].under(&schedule(*key), |tally| tally.used());
        !matches!(op, Op::Take(own) if !own.fits(used.into()))
    });
    let step = |&(key, op): &(usize, Op)| {
        let schedule = &schedule(key);
        let found = tallies[key].under(schedule, |tally| {
            let (used, mut tolerance) = (tally.used(), u128::MAX);
            match op {
                Op::Take(demand) => {
                    tolerance = demand.tolerance;
                    tally.take(if fits { demand.amount } else { 0 }, schedule);
                }
                Op::Peek(_) => tolerance = quotas[key].room,
                Op::Correct(correction) => tally.correct(correction, schedule),
                Op::Reset => tally.set_used(0, schedule),
                Op::Raise(to) => tally.set_used(to.max(used.into()), schedule),
                Op::Receipt(_) => unreachable!("it is no step on a tally"),
            }
            tally.reading(used, tolerance, schedule)
        });
        if op == Op::Reset {
            tallies[key] = Tally::default();
        }
        found
    };
    (job.iter().map(step).collect(), fits)
}

#[test]
fn lua_and_rust_agree_on_windows_and_calendars_and_keys_expire_once_unused() {
    let server = RedisServer::start();
    // Eighths of a period, and microseconds. One pause in ten sets the clock back.
    let pause = (prop_oneof![Just(0), 0..=9_u64], 0..3_u64, prop::bool::weighted(0.1));
    let calls = vec((pause, 0..KEYS, prop::bool::weighted(0.1), vec(requests(), 0..4)), 1..24);
    proptest!(proptest_config(300), |(plans in [plans(), plans()], calls in calls)| {
        let (mut store, mut tallies) = (Store::emptied(&server), <[Tally; KEYS]>::default());
        let mut charges = Vec::<(usize, Demand, Reading)>::new();
        for ((eighths, micros, is_back), scale, on_other_plan, requests) in calls {
            let quotas = plans.map(|plans| plans[usize::from(on_other_plan)]);
            let pause = quotas[scale].period / 8_000 * eighths + micros;
            store.now = if is_back { store.now - pause } else { store.now + pause };
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            // The script keeps what has expired until it next writes, and a clock that is then set back
            // finds it again. So each call ends with a charge to every key.
            let debit = Op::Correct(Correction::Debit { amount: 1 });
            let ends = (0..KEYS).flat_map(|key| [Op::Peek(None), debit].map(|op| Request::Plain { key, op }));
            for request in requests.into_iter().chain(ends) {
                let jobs = match request {
                    Request::Take { keys, cost, times } => {
                        let step = |key: usize| {
                            let cost = cost.map_or(1, |cost| cost.index(quotas[key].burst().min(1 << 40) as usize + 1) as u64);
                            (key, Op::Take(Demand::new(&quotas[key], cost).unwrap()))
                        };
                        vec![keys.into_iter().map(step).collect(); times]
                    }
                    Request::Settle { charges_ago, cost } => {
                        let Some(&(key, demand, found)) = charges.iter().rev().nth(charges_ago) else { continue };
                        let correction = counting::settle(&quotas[key], &demand, &found, cost.into());
                        Vec::from_iter(correction.map(|own| vec![(key, Op::Correct(own))]))
                    }
                    Request::Plain { key, op } => vec![vec![(key, op)]],
                };
                for job in jobs {
                    let step = |&(k, op): &(usize, Op)| Step { key: key(k), action: action(quotas[k], op, store.now) };
                    batch.push(&Vec::from_iter(job.iter().map(step)));
                    let (readings, fits) = run_in_rust(&mut tallies, &quotas, &job, store.now);
                    for (&(key, op), found) in job.iter().zip(&readings).filter(|_| fits) {
                        if let Op::Take(demand) = op {
                            charges.push((key, demand, *found));
                        }
                    }
                    expected.push((readings, fits && matches!(job[0].1, Op::Take(_))));
                }
            }
            for (found, (expected, was_taken)) in store.run(&batch).into_iter().zip(expected) {
                for (mut found, expected) in found.into_iter().zip(expected) {
                    // Equal requests in a row are all told the times as of the last of them.
                    if was_taken {
                        prop_assert!(found.timing.next >= expected.timing.next);
                        found.timing.next = expected.timing.next;
                    }
                    prop_assert_eq!(found, expected);
                }
            }
            for (key, tally) in tallies.iter().enumerate() {
                let (last, expiry) = (tally.last_expiry() / 1_000, store.expiry(key).unwrap());
                let grace = plans[key][0].period.max(plans[key][1].period) / 8_000;
                prop_assert!((last..=last + grace + MICROS + 2_000).contains(&expiry));
            }
        }
    });
}

#[test]
fn lua_and_rust_merge_small_entries_alike_and_the_value_stays_small() {
    let (server, quota) =
        (RedisServer::start(), Quota::sliding_window(100_000, Duration::from_secs(1)).unwrap());
    let (mut store, mut tallies) = (Store::emptied(&server), [Tally::default()]);
    let (demand, mut open) = (Demand::new(&quota, 800).unwrap(), None);
    for round in 0..900 {
        store.now += 1_500;
        let mut run = |op| {
            let expected = run_in_rust(&mut tallies, &[quota], &[(0, op)], store.now).0[0];
            assert_eq!(run_one(&mut store, action(quota, op, 0)), expected);
            expected
        };
        let before = open.replace(run(Op::Take(demand)));
        let settled =
            before.and_then(|found| counting::settle(&quota, &demand, &found, 1 + round % 7));
        settled.into_iter().for_each(|correction| _ = run(Op::Correct(correction)));
        assert!(store.connection.strlen::<_, usize>(key(0).as_bytes()).unwrap() <= 5 << 10);
    }
}

#[test]
fn a_calendar_follows_the_clock_of_redis_when_the_sender_is_wrong() {
    let server = RedisServer::start();
    let day = 86_400 * MICROS;
    for (unit, zone, off_by) in
        [(Day, "Europe/Berlin", day), (Month, "UTC", 20 * day), (Hour, "Asia/Kathmandu", 900 * day)]
    {
        let quota = Quota::calendar(1, unit).unwrap().in_time_zone(zone).unwrap();
        for sender in [START - off_by, START + off_by] {
            let found =
                run_one(&mut Store::emptied(&server), action(quota, Op::Peek(None), sender));
            assert_eq!(START * 1_000 + found.timing.lifetime, quota.period_at(START * 1_000).end);
        }
    }
}

#[test]
fn lua_and_rust_agree_on_bans() {
    let (server, quota) = (RedisServer::start(), Quota::BAN);
    let rule = BanRule { first: Duration::from_secs(2), max: Duration::from_secs(9) };
    let knocks = vec((0..14_u64, 0..3_u64, any::<bool>()), 1..24);
    proptest!(proptest_config(200), |(knocks in knocks)| {
        let (mut store, mut tallies) = (Store::emptied(&server), [Tally::default()]);
        let mut run = |op, pause: u64| {
            store.now += pause * MICROS;
            let mut expected = run_in_rust(&mut tallies, &[quota], &[(0, op)], store.now).0[0];
            expected.timing.lifetime = 0;
            assert_eq!(run_one(&mut store, action(quota, op, 0)), expected);
            expected
        };
        for (pause, delay, is_restated) in knocks {
            let found = run(Op::Take(Demand::new(&quota, 0).unwrap()), pause);
            let ban = ban::restated(&found).filter(|_| is_restated).unwrap_or(rule.next(&found));
            run(Op::Correct(Correction::Ban(ban)), delay);
        }
    });
}

#[test]
fn places_agree_with_a_list_of_their_holders() {
    let (server, quota) = (RedisServer::start(), Quota::concurrency(5).unwrap());
    let calls = vec((0..5_u64, vec((0..3_u8, 0..8_u64, 1..=3_u64), 1..5)), 1..24);
    proptest!(proptest_config(300), |(calls in calls)| {
        let (mut store, mut places) = (Store::emptied(&server), Vec::<(u64, u64, u64)>::new());
        let mut next_id = 0_u64;
        for (seconds, requests) in calls {
            store.now += seconds * MICROS;
            places.retain(|(.., expiry)| *expiry > store.now);
            let (mut batch, mut expected) = (Batch::default(), Vec::new());
            for (kind, ago, cost) in requests {
                let used: u64 = places.iter().map(|(_, cost, _)| cost).sum();
                next_id += u64::from(kind == 0);
                // Ids that equal a cost must not be taken for one.
                let id = if kind == 0 { next_id } else { next_id.saturating_sub(ago) };
                places.retain(|(own, ..)| *own != id);
                let (op, holds) = match kind {
                    0 => (Op::Take(Demand::new(&quota, cost).unwrap()), used + cost <= 5),
                    1 => (Op::Correct(Correction::Debit { amount: cost.into() }), true),
                    _ => (Op::Correct(Correction::Undo { amount: cost.into(), end: 0 }), false),
                };
                places.extend(holds.then_some((id, cost, store.now + PLACE_LIFETIME.as_micros() as u64)));
                batch.push(&[Step { key: key(0), action: Action { quota, op, detail: Detail::Place(HolderId(id)) } }]);
                expected.push(u128::from(used));
            }
            prop_assert_eq!(Vec::from_iter(store.run(&batch).iter().map(|own| own[0].backlog)), expected);
            prop_assert!(store.expiry(0) >= places.last().map(|(.., expiry)| *expiry));
        }
    });
}

#[test]
fn junk_counts_as_nothing_spent() {
    let (server, quota) =
        (RedisServer::start(), Quota::sliding_window(5, Duration::from_secs(1)).unwrap());
    for junk in [&b""[..], b"7", &[0; 40], &[0xff; 40], &[b'x'; 56], &[1; 4_104]] {
        let mut store = Store::emptied(&server);
        let () = store.connection.set(key(0).as_bytes(), junk).unwrap();
        assert_eq!(store.apply(action(quota, Op::Take(Demand::new(&quota, 3).unwrap()), 0)), 0);
        assert_eq!(store.apply(action(quota, Op::Peek(None), 0)), 3);
    }
}
