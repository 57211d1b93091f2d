//! Who is heavy, who has stalled and who is below its share, at the boundaries.

use super::*;
use crate::algorithms::slots::Priority::{High, Low, Normal};

const A: CallerId = CallerId(1);
const B: CallerId = CallerId(2);
const C: CallerId = CallerId(3);
const MAX_HOLD: Duration = Duration::from_secs(60);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Moment {
    Moment::default() + ms(5_000 + millis)
}

/// The rate at `now`, when all of the `requests` have come at once.
fn rate(requests: u32, now: u64) -> RequestRate {
    let mut rate = RequestRate::default();
    (0..requests).for_each(|_| rate.count(at(now)));
    rate
}

/// A caller that took its slots at time 0. Its calls last 125 ms, so 8 `requests` ask for one slot.
fn holder(held: u32, requests: u32) -> Holder {
    Holder {
        held,
        rate: rate(requests, 0),
        mean_hold: Some(ms(125)),
        last_taken: at(0),
        progress: at(0),
        ..Holder::default()
    }
}

/// The callers `A`, `B`, `C` and so on, where a usual call lasts 100 ms.
fn holders(all: impl IntoIterator<Item = Holder>) -> Holders {
    let mut holders = Holders { usual: Some(ms(100)), ..Holders::default() };
    all.into_iter().zip(1..).for_each(|(own, id)| *holders.entry(CallerId(id), at(0)) = own);
    holders
}

fn surveyed(all: impl IntoIterator<Item = Holder>, limit: u32, now: u64) -> Holders {
    let mut holders = holders(all);
    holders.survey(limit, MAX_HOLD, at(now));
    holders
}

fn heaviest(holders: &Holders) -> Vec<(CallerId, f32)> {
    holders.survey.heaviest.iter().flatten().map(|own| (own.caller, own.weight)).collect()
}

#[test]
fn a_call_costs_the_callers_mean_or_an_eighth_of_the_usual_or_as_long_as_it_has_run() {
    for (held, mean, usual, expected) in [
        (0, None, None, 0),
        (0, None, Some(80), 10),
        (0, Some(30), Some(80), 30),
        (1, Some(30), Some(80), 50),
        (1, Some(70), Some(80), 70),
    ] {
        let own = Holder { mean_hold: mean.map(ms), ..holder(held, 0) };
        assert_eq!(own.cost(usual.map(ms), at(50)), ms(expected), "{own:?}");
    }
}

#[test]
fn a_caller_weighs_what_it_holds_or_asks_for() {
    assert_eq!([8, 24].map(|requests| holder(2, requests).weight(None, at(0))), [2.0, 3.0]);
}

#[test]
fn a_caller_stalls_after_four_of_its_own_calls_within_bounds() {
    for (own, usual, after) in [
        (None, 100, 500),
        (None, 200, 800),
        (Some(100), 200, 800),
        (Some(300), 200, 1_200),
        (Some(900), 200, 3_200),
    ] {
        let own = Holder { mean_served: own.map(ms), ..holder(1, 0) };
        let found = [after - 1, after].map(|now| own.is_stalled(Some(ms(usual)), at(now)));
        assert_eq!(found, [false, true], "{own:?}");
    }
    assert!(!holder(0, 0).is_stalled(Some(ms(100)), at(9_000)));
}

#[test]
fn before_any_answer_only_a_caller_that_asks_for_more_has_stalled() {
    let asking = |requests| Holder { rate: rate(requests, 500), ..holder(1, 0) };
    assert_eq!([1, 2].map(|requests| asking(requests).is_stalled(None, at(500))), [false, true]);
}

#[test]
fn further_slots_are_no_progress_and_are_held_at_the_lowest_priority() {
    let mut holders = holders([Holder { priority: Low, ..holder(0, 0) }]);
    for (priority, now, held, lowest) in
        [(High, 10, 1, High), (Normal, 20, 2, Normal), (High, 30, 3, Normal)]
    {
        holders.take(A, priority, at(now));
        let own = holders.callers.get(A).unwrap();
        assert_eq!((own.held, own.priority), (held, lowest));
        assert_eq!((own.progress, own.last_taken), (at(10), at(now)));
    }
}

#[test]
fn a_flood_of_callers_displaces_neither_those_with_slots_nor_those_that_ask_for_most() {
    let mut holders = holders([holder(1, 0), holder(0, 8), holder(0, 0)]);
    (100..700).for_each(|id| holders.count_request(CallerId(id), at(0)));
    assert_eq!([A, B, C].map(|id| holders.callers.get(id).is_some()), [true, true, false]);
}

#[test]
fn the_usual_time_follows_answers_and_one_slow_call_moves_it_little() {
    for (usual, held_for, is_served, expected) in [
        (None, 9_000, true, Some(9_000)),
        (None, 9_000, false, None),
        (Some(100), 132, true, Some(101)),
        (Some(100), 9_000, true, Some(125)),
        (Some(100), 9_000, false, Some(100)),
    ] {
        let mut holders = Holders { usual: usual.map(ms), ..holders([holder(1, 0)]) };
        holders.release(A, at(0), is_served, 8, at(held_for));
        assert_eq!(holders.usual, expected.map(ms), "{usual:?} {held_for} {is_served}");
    }
}

#[test]
fn a_caller_is_forgotten_with_its_last_answer_unless_it_has_found_the_pool_full() {
    for (held, found_full, is_served, left) in [
        (1, false, true, None),
        (2, false, true, Some(1)),
        (1, true, true, Some(0)),
        (1, false, false, Some(0)),
    ] {
        let mut holders = holders([holder(held, 0)]);
        if found_full {
            holders.count_request(A, at(0));
        }
        assert!(holders.release(A, at(0), is_served, 8, at(10)));
        assert_eq!(holders.callers.get(A).map(|own| own.held), left);
    }
}

#[test]
fn an_answer_or_an_early_end_is_progress_and_a_stall_wipes_out_the_answers() {
    for (progress, is_served, now, expected) in [
        (0, true, 900, (900, 4)),
        (0, false, 499, (499, 3)),
        (0, false, 500, (0, 0)),
        (1, false, 500, (1, 3)),
    ] {
        let mut holders = holders([Holder { served: 3, progress: at(progress), ..holder(2, 0) }]);
        holders.release(A, at(0), is_served, 8, at(now));
        let own = holders.callers.get(A).unwrap();
        assert_eq!((own.progress, own.served), (at(expected.0), expected.1), "at {now}");
    }
}

#[test]
fn every_call_moves_the_mean_hold_and_only_an_answer_the_mean_served() {
    for (is_served, mean_served) in [(true, 65), (false, 45)] {
        let mut holders = holders([Holder { mean_served: Some(ms(45)), ..holder(2, 0) }]);
        holders.release(A, at(0), is_served, 8, at(205));
        let own = holders.callers.get(A).unwrap();
        assert_eq!((own.mean_hold, own.mean_served), (Some(ms(135)), Some(ms(mean_served))));
    }
}

#[test]
fn an_unanswered_call_is_its_callers_fault_if_that_is_heavy_and_only_others_are_served() {
    for (held, limit, served, other_served_at, blames_backend) in [
        (2, 8, 0, 1, false),
        (1, 8, 0, 1, true),
        (2, 8, 1, 1, true),
        (2, 8, 0, 0, true),
        (4, 32, 0, 1, false),
        (3, 32, 0, 1, true),
        (8, 800, 0, 1, false),
        (7, 800, 0, 1, true),
    ] {
        let mut holders = holders([Holder { served, ..holder(held, 0) }, holder(1, 0)]);
        holders.release(B, at(0), true, limit, at(other_served_at));
        let found = holders.release(A, at(0), false, limit, at(10));
        assert_eq!(found, blames_backend, "{held} of {limit}, {served}, {other_served_at}");
    }
}

#[test]
fn a_survey_lasts_ten_milliseconds_or_one_change_for_every_16_callers() {
    for (changes, now, made) in [(1, 9, 0), (2, 9, 9), (0, 10, 10)] {
        let mut holders = surveyed((0..32).map(|_| holder(1, 0)), 64, 0);
        (0..changes).for_each(|_| holders.count_request(A, at(0)));
        holders.survey(64, MAX_HOLD, at(now));
        assert_eq!(holders.survey.made, at(made), "after {changes} changes, at {now}");
    }
}

#[test]
fn a_caller_is_heavy_from_an_eighth_of_the_slots_and_from_two_held_or_one_asked_for() {
    for (limit, held, requests, weight) in [
        (32, 4, 0, Some(4.0)),
        (32, 0, 32, Some(4.0)),
        (32, 3, 31, None),
        (32, 4, 40, Some(5.0)),
        (4, 2, 0, Some(2.0)),
        (4, 0, 8, Some(1.0)),
        (4, 1, 7, None),
    ] {
        let found = heaviest(&surveyed([holder(held, requests)], limit, 0));
        assert_eq!(found, Vec::from_iter(weight.map(|own| (A, own))), "{limit} {held} {requests}");
    }
}

#[test]
fn a_caller_is_no_rival_once_it_has_had_no_slot_for_two_calls_or_its_slots_are_taken_back() {
    for (held, requests, absent_from) in [(0, 100, 250), (1, 100, 60_000), (4, 0, 60_000)] {
        let found = [absent_from - 1, absent_from].map(|now| {
            let own = Holder { rate: rate(requests, now), ..holder(held, 0) };
            heaviest(&surveyed([own], 8, now)).len()
        });
        assert_eq!(found, [1, 0], "with {held} slots");
    }
}

#[test]
fn a_survey_finds_the_two_heaviest_in_any_order() {
    for (held, expected) in [
        ([3, 4, 5], [(C, 5.0), (B, 4.0)]),
        ([5, 4, 3], [(A, 5.0), (B, 4.0)]),
        ([4, 3, 5], [(C, 5.0), (A, 4.0)]),
    ] {
        let holders = surveyed(held.map(|held| holder(held, 0)), 12, 0);
        assert_eq!((heaviest(&holders), holders.survey.most_held), (expected.to_vec(), 5));
    }
}

#[test]
fn only_the_slots_of_heavy_callers_count_as_stalled() {
    for (now, stalled) in [(499, 0), (500, 5)] {
        let holders = surveyed([1, 2, 3].map(|held| holder(held, 0)), 6, now);
        assert_eq!((holders.survey.stalled, holders.have_stalled()), (stalled, stalled > 0));
    }
}

#[test]
fn a_callers_rival_is_the_heaviest_of_the_others() {
    let heavy = Holder { priority: High, mean_hold: Some(ms(200)), ..holder(6, 0) };
    let holders = surveyed([heavy, holder(2, 0)], 12, 0);
    let found = [A, B, C].map(|caller| {
        let Standing { rival, held, cost, .. } = holders.standing(caller, 0, 12, at(0));
        (rival.map(|own| (own.caller, own.cost, own.priority)), held, cost)
    });
    let [a, b] = [(A, ms(200), High), (B, ms(125), Normal)].map(Some);
    assert_eq!(found, [(b, 6, ms(200)), (a, 2, ms(125)), (a, 0, ms(100) / 8)]);
}

#[test]
fn a_light_caller_asks_for_little_and_holds_little_or_briefly() {
    // The pool has 10 slots.
    for (held, requests, cost, rivals_weight, expected) in [
        (5, 0, 125, 8, true),
        (6, 0, 125, 23, false),
        (6, 0, 125, 24, true),
        (6, 0, 50, 8, true),
        (6, 0, 51, 8, false),
        (0, 31, 125, 8, true),
        (0, 32, 125, 8, false),
        (0, 40, 125, 24, true),
        (0, 41, 125, 24, false),
    ] {
        let own = Holder { mean_hold: Some(ms(cost)), ..holder(held, requests) };
        let rival = Holder { mean_hold: Some(ms(200)), ..holder(rivals_weight, 0) };
        let found = surveyed([own, rival], 10, 0).standing(A, 0, 10, at(0)).is_light;
        assert_eq!(found, expected, "{held} {requests} {cost} {rivals_weight}");
    }
}

#[test]
fn a_heavy_caller_is_below_its_share_while_one_more_slot_leaves_it_behind_another() {
    for (held, waiting, is_below) in [(4, 0, true), (5, 0, false), (1, 3, true), (2, 3, false)] {
        let holders = surveyed([holder(held, 80), holder(6, 0)], 12, 0);
        let found = holders.standing(A, waiting, 12, at(0));
        assert_eq!(
            (found.is_light, found.rival.is_some(), found.is_over_share),
            (false, is_below, !is_below),
            "{held} held and {waiting} waiting"
        );
    }
}

#[test]
fn a_caller_is_over_its_share_only_if_it_is_heavy_and_not_alone() {
    for (held, requests, others, expected) in
        [(4, 0, 1, true), (0, 32, 1, true), (3, 31, 1, false), (32, 0, 0, false)]
    {
        let all = [holder(held, requests), holder(1, 0)].into_iter().take(1 + others);
        let found = surveyed(all, 32, 0).standing(A, 0, 32, at(0)).is_over_share;
        assert_eq!(found, expected, "{held} {requests} {others}");
    }
}

#[test]
fn a_light_caller_borrows_stalled_slots_as_far_as_its_calls_are_answered() {
    // The pool has 10 slots.
    for (held, served, requests, progress, stalled, expected) in [
        (0, 0, 0, 500, 8, 8),
        (0, 0, 0, 500, 40, 10),
        (0, 0, 80, 500, 8, 0),
        (1, 0, 0, 500, 8, 0),
        (1, 1, 0, 500, 8, 8),
        (1, 1, 0, 0, 8, 0),
        (5, 9, 0, 500, 40, 10),
        (6, 9, 0, 500, 40, 0),
    ] {
        let (rate, progress) = (rate(requests, 500), at(progress));
        let own = Holder { served, rate, progress, last_taken: at(500), ..holder(held, 0) };
        let found = surveyed([own, holder(stalled, 0)], 10, 500).standing(A, 0, 10, at(500));
        assert_eq!(found.may_borrow, expected, "{held} {served} {requests} {progress:?} {stalled}");
    }
}
