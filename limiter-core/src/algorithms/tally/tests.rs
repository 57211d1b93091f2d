use std::time::Duration;

use super::*;
use crate::algorithms::demand::Ban;
use crate::values::calendar::CalendarUnit;

/// A window of 800 ns.
fn window(count: u64) -> Quota {
    Quota::sliding_window(count, Duration::from_nanos(800)).unwrap()
}

/// A tally from the expiry and the tokens of each entry.
fn tally(entries: &[(u64, u64)]) -> Tally {
    let used = entries.iter().map(|(_, tokens)| tokens).sum();
    Tally {
        entries: entries.iter().map(|&(expiry, tokens)| Entry { expiry, tokens }).collect(),
        used,
    }
}

fn three_entries() -> Tally {
    tally(&[(100, 2), (200, 3), (300, 4)])
}

fn corrected(mut tally: Tally, correction: Correction, now: u64) -> Tally {
    tally.correct(correction, &Schedule::at(&window(10), now));
    tally
}

#[test]
fn tokens_come_back_after_the_window_with_the_calendar_or_never() {
    let minute = Quota::calendar(1_000, CalendarUnit::Minute).unwrap();
    let quotas = [window(10), minute, Quota::concurrency(1_000).unwrap(), Quota::BAN];
    let expiries = quotas.map(|quota| Schedule::at(&quota, 50).expiry);
    assert_eq!(expiries, [850, 60_000_000_000, u64::MAX, u64::MAX]);
}

#[test]
fn a_token_is_back_at_its_expiry() {
    let mut own = three_entries();
    assert_eq!([99, 100, 199, 200, 300].map(|now| own.used_at(now)), [9, 7, 7, 4, 0]);
    assert_eq!((own.last_expiry(), Tally::default().last_expiry()), (300, 0));
    let used =
        [99, 100, 250, 300].map(|now| own.under(&Schedule::at(&window(10), now), |own| own.used()));
    assert_eq!((used, own), ([9, 7, 4, 0], Tally::default()));
}

#[test]
fn a_window_is_exact_up_to_128_and_beyond_that_charges_share_an_entry() {
    let charged = |count| {
        let mut own = Tally::default();
        for (now, tokens) in [(0, 1), (1, 1), (2, 3), (2, 2), (3, 0)] {
            own.take(tokens, &Schedule::at(&window(count), now));
        }
        own
    };
    assert_eq!(charged(128), tally(&[(800, 1), (801, 1), (802, 5)]));
    assert_eq!(charged(129), tally(&[(801, 2), (802, 5)]));
    assert_eq!(charged(257), tally(&[(802, 7)]));
}

#[test]
fn a_calendars_periods_share_no_entry() {
    let (quota, mut own) =
        (Quota::calendar(1_000, CalendarUnit::Minute).unwrap(), tally(&[(5, 1)]));
    own.take(2, &Schedule::at(&quota, 0));
    assert_eq!(own, tally(&[(5, 1), (60_000_000_000, 2)]));
}

#[test]
fn a_clock_that_is_set_back_returns_no_token_early() {
    assert_eq!(
        corrected(tally(&[(900, 2)]), Correction::Debit { amount: 3 }, 0),
        tally(&[(900, 5)])
    );
}

#[test]
fn what_was_spent_under_a_longer_period_is_kept_and_does_not_count() {
    let (quota, mut own) = (window(10), tally(&[(500, 2), (900, 3), (901, 4)]));
    let schedule = Schedule::at(&quota, 0);
    let seen = own.under(&schedule, |own| {
        own.take(1, &schedule);
        own.clone()
    });
    assert_eq!(seen, tally(&[(500, 2), (900, 4)]));
    assert_eq!(own, tally(&[(500, 2), (900, 4), (901, 4)]));
}

#[test]
fn debt_saturates_and_can_be_refunded() {
    let deep = corrected(tally(&[(100, 2)]), Correction::Debit { amount: Ticks::MAX }, 0);
    assert_eq!(deep, tally(&[(100, 2), (800, (1 << 50) - 2)]));
    assert_eq!(corrected(deep, Correction::Refund { amount: 1 << 64 }, 0), Tally::default());
}

#[test]
fn at_256_entries_small_neighbours_come_back_with_the_last_of_them() {
    let (quota, mut own) = (window(10), Tally::default());
    (0..255).for_each(|now| own.take(3, &Schedule::at(&quota, now)));
    assert_eq!(own.entries.len(), 255);
    own.take(3, &Schedule::at(&quota, 255));
    assert_eq!(own, tally(&Vec::from_iter((0..64).map(|entry| (803 + 4 * entry, 12)))));
}

#[test]
fn a_refund_is_of_the_oldest_tokens() {
    for (amount, left) in [
        (0, three_entries()),
        (1, tally(&[(100, 1), (200, 3), (300, 4)])),
        (2, tally(&[(200, 3), (300, 4)])),
        (8, tally(&[(300, 1)])),
        (10, Tally::default()),
    ] {
        assert_eq!(corrected(three_entries(), Correction::Refund { amount }, 0), left, "{amount}");
    }
}

#[test]
fn setting_what_is_spent_adds_new_tokens_or_removes_old_ones() {
    for (used, expected) in
        [(7, tally(&[(100, 5), (800, 2)])), (5, tally(&[(100, 5)])), (2, tally(&[(100, 2)]))]
    {
        let mut own = tally(&[(100, 5)]);
        own.set_used(used, &Schedule::at(&window(10), 0));
        assert_eq!(own, expected);
    }
}

#[test]
fn a_charge_is_withdrawn_from_its_own_entry_until_it_expires() {
    for (amount, end, now, left) in [
        (1, 200, 0, tally(&[(100, 2), (200, 2), (300, 4)])),
        (2, 101, 100, tally(&[(100, 2), (200, 1), (300, 4)])),
        (9, 200, 0, tally(&[(100, 2), (300, 4)])),
        (1, 150, 150, three_entries()),
        (1, 150, 151, three_entries()),
        (1, 301, 0, three_entries()),
    ] {
        for correction in [Correction::Undo { amount, end }, Correction::Leave { amount, end }] {
            assert_eq!(
                corrected(three_entries(), correction, now),
                left,
                "{correction:?} at {now}"
            );
        }
    }
}

#[test]
fn a_ban_replaces_the_strikes_unless_one_is_in_force() {
    let ban = |end| Correction::Ban(Ban { strikes: 3, length: 50, end, memory: 500 });
    let struck = || tally(&[(400, 2)]);
    assert_eq!(corrected(struck(), ban(None), 10), tally(&[(60, ban::WEIGHT), (560, 3)]));
    assert_eq!(corrected(struck(), ban(Some(40)), 10), tally(&[(40, ban::WEIGHT), (540, 3)]));
    assert_eq!(corrected(struck(), ban(Some(10)), 10), tally(&[(510, 3)]));
    for banned in [tally(&[(20, ban::WEIGHT)]), tally(&[(20, ban::WEIGHT), (400, 2)])] {
        assert_eq!(corrected(banned.clone(), ban(None), 10), banned);
    }
}

#[test]
fn a_reading_tells_when_enough_tokens_are_back() {
    let quota = window(10);
    let schedule = Schedule::at(&quota, 30);
    for (tolerance, next) in [(9, 70), (7, 70), (6, 170), (4, 170), (3, 270), (0, 270)] {
        let timing = Timing { next, reset: 270, lifetime: 800 };
        assert_eq!(
            three_entries().reading(8, tolerance, &schedule),
            Reading { backlog: 8, now: 30, timing }
        );
    }
    let empty = Tally::default().reading(0, 0, &schedule);
    assert_eq!(empty.timing, Timing { next: 0, reset: 0, lifetime: 800 });
}

#[test]
fn a_decision_has_the_readings_times_except_for_places() {
    use Verdict::{Allowed, Later, Never};
    let (window, places, soon) =
        (window(10), Quota::concurrency(10).unwrap(), nanos(Refusal::SOON));
    for (quota, backlog, cost, taken, verdict, [remaining, wait, next_token, reset]) in [
        (window, 7, 3, true, Allowed, [0, 0, 70, 270]),
        (window, 7, 3, false, Allowed, [3, 0, 70, 270]),
        (window, 0, 3, false, Allowed, [10, 0, 0, 0]),
        (window, 8, 3, true, Later, [2, 70, 70, 270]),
        (window, 15, 0, false, Later, [0, 70, 70, 270]),
        (window, 8, 11, true, Never, [2, 0, 70, 270]),
        (places, 4, 1, true, Allowed, [5, 0, 0, 0]),
        (places, 10, 1, false, Later, [0, soon, soon, soon]),
    ] {
        let found =
            Reading { backlog, now: 30, timing: Timing { next: 70, reset: 270, lifetime: 800 } };
        let decision = decide(&quota, Demand::new(&quota, cost).as_ref(), &found, taken);
        assert_eq!(
            decision,
            Decision { verdict, limit: 10, remaining, wait, next_token, reset },
            "{cost} on {backlog}"
        );
    }
}

#[test]
fn entries_stay_few_however_charges_are_settled() {
    let quota = Quota::sliding_window(1_000_000, Duration::from_secs(60)).unwrap();
    for (estimate, real) in [(1, 1), (8_000, 1), (8_000, 8_000), (1, 1 << 40)] {
        let (mut tally, demand) = (Tally::default(), Demand::new(&quota, estimate).unwrap());
        // Each is settled after the next has begun, when its entry is closed.
        let mut open = None;
        for now in 0..20_000 {
            let schedule = Schedule::at(&quota, now);
            tally.take(demand.amount, &schedule);
            let found = open.replace(tally.reading(0, 0, &schedule));
            let correction = found.and_then(|found| settle(&demand, &found, real));
            correction.into_iter().for_each(|own| tally.correct(own, &schedule));
            assert!(tally.entries.len() < MAX_ENTRIES);
        }
        assert_eq!(tally.used, (19_999 * real as u64 + estimate).min(MAX_USED));
    }
}
