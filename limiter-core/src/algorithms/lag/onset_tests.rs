//! When lag is noticed, and when it becomes overload, to the millisecond.

use super::onset::deep_round;
use super::*;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Moment {
    Moment::default() + ms(5_000 + millis)
}

/// A backlog since time 0, of requests so cheap that a round of 100 ms is deep.
fn backlog() -> Backlog {
    let mut backlog = Backlog::new(at(0), ms(0));
    assert!((0..1_000).all(|_| !backlog.is_overload(ms(0), ms(0), at(0))));
    backlog
}

fn restarted() -> Lag {
    let mut lag = Lag::default();
    lag.restart(at(0));
    lag
}

fn request(lag: &mut Lag, now: u64) -> bool {
    lag.admit(Priority::Normal, CallerId::UNNAMED, at(now)).is_ok()
}

#[test]
fn a_deep_round_is_22_requests_within_bounds() {
    assert_eq!([1, 10, 100].map(|cost| deep_round(ms(cost))), [100, 220, 1_000].map(ms));
}

#[test]
fn a_silence_is_no_part_of_a_requests_cost() {
    let mut backlog = Backlog::new(at(0), ms(20));
    assert!((0..4).all(|_| !backlog.is_overload(ms(0), ms(0), at(0))));
    assert_eq!(backlog.cost(at(100)), ms(20));
}

#[test]
fn a_deep_round_is_overload_once_it_persists_and_outweighs_its_silence() {
    for (round, silence, now, expected) in [
        (101, 0, 350, true),
        (100, 0, 350, false),
        (101, 0, 349, false),
        (151, 10, 360, true),
        (150, 10, 360, false),
        (151, 10, 359, false),
    ] {
        let (round, silence, now, mut ended) = (ms(round), ms(silence), at(now), backlog());
        ended.end_round(round, silence, now);
        let verdicts =
            [backlog().is_overload(round, silence, now), ended.is_overload(ms(0), ms(0), now)];
        assert_eq!(verdicts, [expected; 2], "{round:?} with {silence:?} at {now:?}");
    }
}

#[test]
fn rounds_of_half_the_depth_are_overload_after_a_second() {
    for (round, silence, first) in [(50, 0, 1_001), (50, 10, 1_051), (49, 0, 1_501)] {
        let mut backlog = backlog();
        backlog.end_round(ms(round), ms(silence), at(500));
        assert_eq!(
            (500..2_000).find(|now| backlog.is_overload(ms(0), ms(0), at(*now))),
            Some(first)
        );
    }
}

#[test]
fn a_runtime_is_calm_while_its_rounds_are_under_ten_milliseconds() {
    let mut lag = restarted();
    assert_eq!([1, 7].map(|now| lag.current(at(now))), [0, 5].map(ms));
    let calm = [9, 19, 29, 38].map(|now| {
        lag.beat(at(now));
        lag.calm_until()
    });
    assert_eq!((calm, lag.current(at(38))), ([Some(at(19)), None, None, Some(at(48))], ms(7)));
    assert!(request(&mut lag, 47) && lag.calm_until().is_some());
    assert!(request(&mut lag, 48) && lag.calm_until().is_none());
}

#[test]
fn a_beat_is_urgent_while_shedding_unless_the_last_was_on_time() {
    let mut lag = restarted();
    assert_eq!((1..1_000).find(|now| !request(&mut lag, *now)), Some(351));
    let is_urgent = [351, 354, 358].map(|now| {
        lag.beat(at(now));
        lag.is_beat_urgent()
    });
    assert_eq!(is_urgent, [true, false, true]);
    let mut behind = restarted();
    behind.beat(at(50));
    assert!(!behind.is_beat_urgent());
}

#[test]
fn a_time_with_answers_is_no_silence() {
    for has_answers in [false, true] {
        let mut lag = restarted();
        assert!((1..=100).all(|now| request(&mut lag, now)));
        (101..400).filter(|_| has_answers).for_each(|now| lag.see_answer(at(now)));
        assert_eq!(request(&mut lag, 400), !has_answers);
    }
}
