//! Each of the shedder's rules by itself, at its boundary.

use super::*;
use crate::algorithms::slots::Priority::{High, Low, Normal};

/// A priority, and whether the caller is heavy.
type Rank = (Priority, bool);

const RANKS: [Rank; 6] =
    [(Low, true), (Low, false), (Normal, true), (Normal, false), (High, true), (High, false)];
const LOW: Rank = (Low, false);
const NORMAL: Rank = (Normal, false);
const HIGH: Rank = (High, false);
/// A lag that no rank is allowed.
const TOO_LATE: u64 = 5_000;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Moment {
    Moment::default() + ms(5_000 + millis)
}

/// Rounds away the error of `f32`.
fn micros(span: Duration) -> u128 {
    (span.as_nanos() + 500) / 1_000
}

/// A shedder since time 0, for requests of `cost` milliseconds.
fn shedder(cost: u64) -> Shedder {
    Shedder::new(ms(cost), at(0))
}

fn passes(shedder: &mut Shedder, (priority, is_heavy): Rank, lag: u64, now: u64) -> bool {
    shedder.admit(priority, is_heavy, ms(lag), at(now)).is_ok()
}

/// A shedder that has seen one request of `rank`, which found this `lag`.
fn after(rank: Rank, lag: u64, now: u64) -> Shedder {
    let mut shedder = shedder(10);
    assert_eq!(passes(&mut shedder, rank, lag, now), lag != TOO_LATE);
    shedder
}

#[track_caller]
fn assert_allowance(shedder: impl Fn() -> Shedder, rank: Rank, now: u64, allowance: u64) {
    let found = [allowance, allowance + 1].map(|lag| passes(&mut shedder(), rank, lag, now));
    assert_eq!(found, [true, false], "{allowance} ms for {rank:?} at {now}");
}

#[test]
fn the_cost_starts_at_the_estimate_and_is_bounded() {
    let costs = [0, 10, 250, 900].map(|cost| micros(shedder(cost).cost()));
    assert_eq!(costs, [1, 10_000, 250_000, 250_000]);
}

#[test]
fn the_allowance_is_longer_with_slack_and_for_high_priority_most_of_all_at_first() {
    for (rank, slack, now, allowance) in [
        (LOW, 0, 0, 6),
        (NORMAL, 0, 0, 6),
        (NORMAL, 20, 0, 26),
        (HIGH, 0, 999, 1_006),
        (HIGH, 0, 1_000, 106),
    ] {
        assert_allowance(|| Shedder { slack: ms(slack), ..shedder(10) }, rank, now, allowance);
    }
}

#[test]
fn a_rank_above_one_that_is_being_served_is_allowed_40_ms_and_four_long_requests_more() {
    for (served, other) in RANKS.into_iter().enumerate() {
        for (own, rank) in RANKS.into_iter().enumerate() {
            let (shedder, alone) = (|| after(other, 0, 1_000), [6, 6, 106][own / 2]);
            assert_allowance(shedder, rank, 1_299, if own > served { alone + 80 } else { alone });
            assert_allowance(shedder, rank, 1_300, alone);
        }
    }
}

#[test]
fn lower_ranks_yield_for_100_ms_to_one_that_was_shed() {
    for (shed, other) in RANKS.into_iter().enumerate() {
        for (own, rank) in RANKS.into_iter().enumerate() {
            let found = [99, 100].map(|now| passes(&mut after(other, TOO_LATE, 0), rank, 0, now));
            assert_eq!(found, [own >= shed, true], "{rank:?} after {other:?}");
        }
    }
}

#[test]
fn a_rank_that_only_yields_makes_no_other_yield() {
    let mut shedder = after(HIGH, TOO_LATE, 0);
    assert!(!passes(&mut shedder, NORMAL, 0, 99));
    assert!(passes(&mut shedder, LOW, 0, 100));
}

#[test]
fn yielding_is_noted_in_the_first_second_and_then_for_a_rank_that_was_being_served() {
    for (served, now, is_noted) in
        [(0, 999, true), (0, 1_000, false), (1_000, 1_299, true), (1_000, 1_300, false)]
    {
        let mut shedder = after(LOW, 0, served);
        assert!(!passes(&mut shedder, NORMAL, TOO_LATE, now));
        assert_eq!(shedder.last_yielded, None);
        assert!(!passes(&mut shedder, LOW, 0, now));
        assert_eq!(shedder.last_yielded, is_noted.then_some(at(now)), "at {now}");
    }
}

#[test]
fn a_heavy_caller_is_over_its_share_if_a_light_one_of_its_priority_came_within_a_second() {
    for (other, lag, is_heavy, now, is_over_share) in [
        (NORMAL, 0, true, 999, true),
        (NORMAL, TOO_LATE, true, 999, true),
        (NORMAL, 0, true, 1_000, false),
        (NORMAL, 0, false, 0, false),
        ((Normal, true), 0, true, 0, false),
        (LOW, 0, true, 0, false),
    ] {
        let found = after(other, lag, 0).admit(Normal, is_heavy, ms(TOO_LATE), at(now));
        assert_eq!(found, Err(Shed { is_over_share }), "after {other:?}, at {now}");
    }
}

#[test]
fn work_is_paced_if_over_a_quarter_of_it_waits_and_over_130_percent_is_offered() {
    // One request has been admitted, and two fill the time over which offers are counted.
    for (waited, offered_now, expected) in
        [(0.26, 0.7, true), (0.25, 0.7, false), (0.26, 0.6, false)]
    {
        let shedder = Shedder { waited, offered: 2.0, offered_now, ..shedder(125) };
        assert_eq!(shedder.is_paced(), expected, "{shedder:?}");
    }
}

fn paced(ahead: u64, slack: u64) -> Shedder {
    Shedder { waited: 1e3, offered: 1e3, busy_until: at(ahead), slack: ms(slack), ..shedder(125) }
}

#[test]
fn paced_work_may_be_ahead_by_the_allowance_and_by_slack_of_up_to_one_request() {
    for (slack, ahead) in [(0, 6), (20, 26), (500, 131)] {
        let found = [ahead, ahead + 1].map(|ahead| passes(&mut paced(ahead, slack), NORMAL, 0, 0));
        assert_eq!(found, [true, false], "with {slack} ms of slack");
    }
    assert!(passes(&mut Shedder { waited: 0.0, ..paced(900, 0) }, NORMAL, 0, 0));
}

#[test]
fn work_is_admitted_a_tenth_faster_than_it_was_done_and_idle_time_is_not_saved_up() {
    for (ahead, now, until) in [(5, 0, 118_636), (5, 100, 213_636)] {
        let mut shedder = paced(ahead, 0);
        assert!(passes(&mut shedder, NORMAL, 0, now));
        assert_eq!(micros(shedder.busy_until.since(at(0))), until);
    }
}

#[test]
fn every_request_counts_as_offered_and_only_lag_counts_against_the_slack() {
    let mut shedder = paced(10, 0);
    let found = [(0, 1), (7, 2), (0, 4)].map(|(lag, now)| {
        passes(&mut shedder, NORMAL, lag, now);
        (shedder.offered_now, shedder.admitted, shedder.last_shed, shedder.last_shed_for_lag)
    });
    assert_eq!(
        found,
        [(1.0, 1.0, at(1), at(0)), (2.0, 1.0, at(2), at(2)), (3.0, 2.0, at(2), at(2))]
    );
}

#[test]
fn for_two_seconds_answers_count_as_admitted_work() {
    for (now, admitted) in [(1_999, 3.0), (2_000, 1.0)] {
        let mut shedder = shedder(125);
        (0..3).for_each(|_| shedder.count_waited(at(now)));
        assert_eq!((shedder.waited, shedder.admitted), (3.0, admitted));
    }
}

#[test]
fn a_late_round_is_work_apart_from_a_pause_and_all_counts_fade_over_a_second_of_it() {
    // A round of 100 ms is deep.
    for (round, silence, work, spent) in
        [(3, 0, 0, 3), (4, 0, 4, 4), (300, 100, 300, 300), (300, 101, 199, 199)]
    {
        let mut shedder = Shedder { waited: 50.0, ..shedder(1) };
        shedder.end_round(ms(round), ms(silence), at(1_000));
        let left = (-spent as f32 / 1_000.0).exp();
        let found = [shedder.work.div_duration_f32(ms(1)), shedder.admitted, shedder.waited];
        let expected = [125.0 + work as f32, 125.0, 50.0];
        assert_eq!(found.map(|own| (own / left * 100.0).round() / 100.0), expected, "{round} ms");
    }
}

#[test]
fn offers_fade_over_a_quarter_of_a_second() {
    let mut shedder = Shedder { offered: 1_000.0, offered_now: 7.0, ..shedder(1) };
    shedder.end_round(ms(500), ms(0), at(1_000));
    assert_eq!((shedder.offered.round(), shedder.offered_now), (135.0 + 7.0, 0.0));
}

#[test]
fn the_longest_request_fades_and_is_at_most_a_deep_round() {
    for (silence, expected) in [(0, 29_430), (50, 50_000), (500, 100_000)] {
        let mut shedder = Shedder { longest_request: ms(80), ..shedder(1) };
        shedder.end_round(ms(1_000), ms(silence), at(1_000));
        assert_eq!(micros(shedder.longest_request), expected);
    }
}

#[test]
fn slack_grows_in_an_idle_round_unless_a_rank_has_just_yielded() {
    for (cost, slack, round, yielded, expected) in [
        (1, 10, 3, None, 11_500),
        (1, 10, 4, None, 10_000),
        (64, 10, 3, None, 14_000),
        (1, 99, 3, None, 100_000),
        (1, 10, 3, Some(901), 10_000),
        (1, 10, 3, Some(900), 11_500),
    ] {
        let mut shedder =
            Shedder { slack: ms(slack), last_yielded: yielded.map(at), ..shedder(cost) };
        shedder.end_round(ms(round), ms(0), at(1_000));
        assert_eq!(micros(shedder.slack), expected, "{cost} {slack} {round} {yielded:?}");
    }
}

#[test]
fn slack_falls_in_a_round_that_shed_for_lag() {
    for (shed, expected) in [(951, 60_653), (950, 100_000)] {
        let mut shedder = Shedder { slack: ms(100), last_shed_for_lag: at(shed), ..shedder(1) };
        shedder.end_round(ms(50), ms(0), at(1_000));
        assert_eq!(micros(shedder.slack), expected);
    }
}

#[test]
fn overload_is_over_with_a_deep_round_of_slack_and_a_quiet_quarter_of_a_second() {
    for (slack, now, expected) in [(100, 250, true), (99, 250, false), (100, 249, false)] {
        let mut shedder = Shedder { slack: ms(slack), ..shedder(1) };
        assert_eq!(shedder.end_round(ms(4), ms(0), at(now)), expected, "{slack} ms at {now}");
    }
}
