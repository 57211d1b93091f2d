//! Who is blamed for which history of calls. A caller is a letter: a capital for a failure, and a small
//! one for a success.

use super::Fault::{Backend, Callers, Undecided};
use super::*;

const WINDOW: u64 = 10_000;
const OPEN_FOR: u64 = 5_000;
const A: CallerId = id('a');
const B: CallerId = id('b');

const fn id(letter: char) -> CallerId {
    CallerId(letter.to_ascii_lowercase() as u64 - 'a' as u64)
}

fn at(millis: u64) -> Moment {
    Moment::default() + Duration::from_millis(100_000 + millis)
}

fn config() -> BreakerConfig {
    let [window, open_for] = [WINDOW, OPEN_FOR].map(Duration::from_millis);
    BreakerConfig::new().failure_ratio(0.5).window(window).open_for(open_for)
}

fn play(suspects: &mut Suspects, history: &str, now: u64) {
    for call in history.chars() {
        match call.is_uppercase() {
            true => suspects.count_failure(id(call), 1, at(now)),
            false => suspects.count_success(id(call), at(now)),
        }
    }
}

fn after(history: &str) -> Suspects {
    let mut suspects = Suspects::default();
    play(&mut suspects, history, 0);
    suspects
}

fn judged(history: &str) -> Suspects {
    let mut suspects = after(history);
    suspects.judge(&config(), at(0));
    suspects
}

fn cut_off(suspects: &Suspects) -> String {
    ('a'..='z').filter(|letter| suspects.cut_off_until(id(*letter)).is_some()).collect()
}

fn bits(suspects: &Suspects) -> (u64, u64) {
    (suspects.bits.suspects, suspects.bits.cut_off)
}

fn counts(suspects: &Suspects, caller: CallerId) -> Option<(f32, f32, u32)> {
    suspects.callers.get(caller).map(|own| (own.calls, own.failures, own.in_a_row))
}

fn fade(suspects: &mut Suspects, slices: u64, now: u64) {
    suspects.fade(slices, config().window, at(now));
}

/// Fails a trial of `A`, which then waits a second for each time that it has been cut off.
fn fail_trial(suspects: &mut Suspects, now: u64) -> Fault {
    suspects.fail_trial(A, |times| Duration::from_secs(times.into()), &config(), at(now))
}

#[test]
fn a_caller_is_clean_up_to_half_the_ratio_and_failing_from_the_ratio_or_three_in_a_row() {
    for (calls, failures, in_a_row, expected) in [
        (8.0, 2.0, 2, (true, false)),
        (8.0, 2.1, 0, (false, false)),
        (8.0, 3.9, 2, (false, false)),
        (8.0, 4.0, 0, (false, true)),
        (100.0, 3.0, 3, (false, true)),
    ] {
        let own = Suspect { calls, failures, in_a_row, ..Suspect::default() };
        assert_eq!((own.is_clean(&config()), own.is_failing(&config())), expected, "{own:?}");
    }
}

#[test]
fn a_callers_calls_count_from_its_first_failure_and_a_broken_stream_counts_once() {
    let mut suspects = after("aabAAaA");
    assert_eq!([A, B].map(|own| counts(&suspects, own)), [Some((4.0, 3.0, 1)), None]);
    suspects.count_failure(A, 0, at(0));
    assert_eq!(counts(&suspects, A), Some((4.0, 4.0, 2)));
}

#[test]
fn callers_are_at_fault_if_they_fail_repeatedly_while_a_clean_one_is_served() {
    for (history, fault, callers) in [
        ("z", Backend, ""),
        ("AA", Backend, ""),
        ("AAaaaaaaa", Backend, ""),
        ("Az", Undecided, ""),
        ("zAA", Undecided, "a"),
        ("AzA", Callers, "a"),
        ("yAAz", Callers, "a"),
        ("AAaaz", Callers, "a"),
        ("AAaaaz", Undecided, ""),
        ("AABz", Callers, "a"),
        ("AAzBB", Callers, "ab"),
        ("AABbbb", Callers, "a"),
        ("AABbb", Backend, ""),
    ] {
        let mut suspects = after(history);
        let found = (suspects.judge(&config(), at(0)), cut_off(&suspects));
        assert_eq!(found, (fault, callers.into()), "{history}");
        assert_eq!(suspects.cut_off_count(), callers.len(), "{history}");
    }
}

#[test]
fn at_most_eight_callers_are_blamed_and_only_for_three_quarters_of_the_failures() {
    for (often, times, rest, fault, callers) in [
        ("ABCDEFGH", 1, "", Undecided, ""),
        ("ABCDEFGHI", 1, "", Backend, ""),
        ("ABCDEFGH", 2, "I", Callers, "abcdefgh"),
        ("ABCDEFGHI", 2, "", Backend, ""),
        ("A", 17, "BCDEFGHIJKLMNOP", Callers, "a"),
        ("A", 16, "BCDEFGHIJKLMNOP", Backend, ""),
        // Less than one failure in 32 is chance.
        ("A", 62, "BB", Callers, "ab"),
        ("A", 63, "BB", Callers, "a"),
    ] {
        let history = format!("{}{rest}z", often.repeat(times));
        let mut suspects = after(&history);
        let found = (suspects.judge(&config(), at(0)), cut_off(&suspects));
        assert_eq!(found, (fault, callers.into()), "{history}");
    }
}

#[test]
fn a_success_speaks_for_the_backend_for_one_window() {
    let faults = [WINDOW - 1, WINDOW].map(|now| after("AAz").judge(&config(), at(now)));
    assert_eq!(faults, [Callers, Backend]);
}

#[test]
fn the_success_of_a_caller_that_is_cut_off_says_nothing() {
    let mut suspects = judged("AAz");
    play(&mut suspects, "BBa", WINDOW);
    assert_eq!(suspects.judge(&config(), at(WINDOW)), Backend);
}

#[test]
fn an_outage_blames_those_who_failed_and_were_not_served_within_the_window() {
    for (now, expected) in [(WINDOW - 1, [0, 1, 7, 0]), (WINDOW, [1, 1, 7, 0])] {
        let mut suspects = after("aAABB");
        suspects.blame(id('c'), 7);
        assert_eq!(suspects.judge(&config(), at(now)), Backend);
        assert_eq!(['a', 'b', 'c', 'd'].map(|own| suspects.blame_of(id(own))), expected);
    }
}

#[test]
fn a_caller_that_is_cut_off_waits_has_all_the_blame_and_is_not_judged_twice() {
    let suspects = judged("AAz");
    assert_eq!((suspects.cut_off_until(A), suspects.blame_of(A)), (Some(at(OPEN_FOR)), u32::MAX));
    assert_eq!(counts(&suspects, A), Some((0.0, 0.0, 2)));
}

#[test]
fn the_latest_six_callers_to_succeed_are_remembered_apart_from_suspects() {
    for (history, expected) in
        [("aaa", "a"), ("abcdefg", "bcdefg"), ("abcdefag", "acdefg"), ("abcdefGg", "abcdef")]
    {
        let mut suspects = Suspects::default();
        history
            .chars()
            .zip(0..)
            .for_each(|(call, now)| play(&mut suspects, &call.to_string(), now));
        let mut found: Vec<_> =
            suspects.recent_successes.iter().flatten().map(|own| own.caller).collect();
        found.sort_by_key(|caller| caller.0);
        assert_eq!(found, expected.chars().map(id).collect::<Vec<_>>(), "{history}");
    }
}

#[test]
fn counts_fade_by_a_fifth_with_each_slice() {
    let mut suspects = after(&"Aa".repeat(25));
    fade(&mut suspects, 2, 0);
    let (calls, failures, _) = counts(&suspects, A).unwrap();
    assert_eq!((calls.round(), failures.round()), (32.0, 16.0));
}

#[test]
fn a_suspect_is_forgotten_after_a_window_or_thirty_if_it_is_cut_off() {
    let (mut suspects, last) = (judged("AABz"), OPEN_FOR + 30 * WINDOW);
    let found = [WINDOW - 1, WINDOW, last - 1, last].map(|now| {
        fade(&mut suspects, 1, now);
        bits(&suspects)
    });
    assert_eq!(found, [(0b11, 0b01), (0b01, 0b01), (0b01, 0b01), (0, 0)]);
}

#[test]
fn a_bit_that_two_callers_share_is_set_while_either_needs_it() {
    let (mut suspects, twin) = (after("AA"), CallerId(64));
    (0..2).for_each(|_| suspects.count_failure(twin, 1, at(0)));
    assert_eq!(bits(&suspects), (1, 0));
    play(&mut suspects, "z", 0);
    suspects.judge(&config(), at(0));
    assert_eq!(bits(&suspects), (1, 1));
    fade(&mut suspects, 1, 0);
    assert_eq!(bits(&suspects), (1, 1));
    let found = [A, twin].map(|caller| {
        suspects.pass_trial(caller, at(0));
        bits(&suspects)
    });
    assert_eq!(found, [(1, 1), (1, 0)]);
}

#[test]
fn a_flood_of_callers_displaces_neither_the_cut_off_nor_those_that_fail_most() {
    let mut suspects = judged("AAz");
    play(&mut suspects, "BBC", 0);
    (100..700).for_each(|caller| suspects.count_failure(CallerId(caller), 1, at(0)));
    assert_eq!([A, B, id('c')].map(|own| counts(&suspects, own).is_some()), [true, true, false]);
}

#[test]
fn a_suspect_has_one_trial_for_each_opening_unless_that_is_void() {
    let mut suspects = judged("AABz");
    assert_eq!([A, B, id('c')].map(|own| suspects.may_try(own)), [false, true, false]);
    suspects.begin_trial(B, at(0));
    assert!(!suspects.may_try(B));
    suspects.void_trial(B, at(0));
    assert!(suspects.may_try(B));
    suspects.begin_trial(B, at(0));
    suspects.open();
    assert!(suspects.may_try(B));
}

#[test]
fn a_trial_holds_off_the_next_for_a_moment_unless_it_is_void() {
    let mut suspects = judged("AAz");
    suspects.begin_trial(A, at(6_000));
    assert_eq!(suspects.cut_off_until(A), Some(at(6_000) + Refusal::SOON));
    suspects.void_trial(A, at(6_100));
    assert_eq!(suspects.cut_off_until(A), Some(at(6_100)));
}

#[test]
fn opening_clears_those_who_were_cut_off_without_proof() {
    let mut suspects = judged("AAzBB");
    suspects.open();
    assert_eq!((cut_off(&suspects), bits(&suspects)), ("a".into(), (0b11, 0b01)));
}

#[test]
fn a_failed_trial_blames_the_backend_only_without_proof_and_without_a_recent_success() {
    for (before, since, now, fault) in [
        ("zAA", "", WINDOW - 1, Undecided),
        ("zAA", "", WINDOW, Backend),
        ("zAA", "z", WINDOW - 1, Callers),
        ("AAz", "", WINDOW - 1, Callers),
        ("AAz", "", WINDOW, Callers),
        ("A", "", WINDOW, Undecided),
    ] {
        let mut suspects = judged(before);
        play(&mut suspects, since, 0);
        assert_eq!(fail_trial(&mut suspects, now), fault, "{before} {since} {now}");
    }
}

#[test]
fn each_failed_trial_counts_towards_the_wait() {
    let mut suspects = judged("AAz");
    for (now, until) in [(5_000, 7_000), (7_000, 10_000)] {
        fail_trial(&mut suspects, now);
        assert_eq!(suspects.cut_off_until(A), Some(at(until)));
    }
}

#[test]
fn a_passed_trial_is_a_fresh_start_that_is_watched_for_a_window() {
    let mut suspects = judged("AAz");
    suspects.pass_trial(A, at(5_000));
    assert_eq!((counts(&suspects, A), suspects.blame_of(A)), (Some((1.0, 0.0, 0)), 0));
    let found = [5_000 + WINDOW - 1, 5_000 + WINDOW].map(|now| {
        fade(&mut suspects, 1, now);
        bits(&suspects)
    });
    assert_eq!(found, [(1, 0), (0, 0)]);
}

#[test]
fn closing_forgets_everything_but_who_is_cut_off() {
    let mut suspects = judged("zAAB");
    suspects.forget_failures();
    assert_eq!([A, B].map(|own| counts(&suspects, own)), [Some((0.0, 0.0, 0)), None]);
    assert_eq!((suspects.cut_off_until(A), bits(&suspects)), (Some(at(OPEN_FOR)), (1, 1)));
}
