//! Whom a lagging runtime takes for heavy, and when it stops shedding.

use super::*;

const HEAVY: CallerId = CallerId(1);
const LIGHT: CallerId = CallerId(2);

fn at(millis: u64) -> Moment {
    Moment::default() + Duration::from_millis(5_000 + millis)
}

/// One caller has sent a request every millisecond since the beat at 0, and the one at 351 was shed.
fn overloaded() -> Lag {
    let mut lag = Lag::default();
    lag.restart(at(0));
    let first_shed = (1..999).find(|now| lag.admit(Priority::Normal, HEAVY, at(*now)).is_err());
    assert_eq!(first_shed, Some(351));
    lag
}

#[test]
fn the_caller_that_built_the_backlog_is_over_its_share_once_another_comes() {
    let mut lag = overloaded();
    let found = [HEAVY, LIGHT, HEAVY].map(|caller| lag.admit(Priority::Normal, caller, at(352)));
    assert_eq!(found, [false, false, true].map(|is_over_share| Err(Shed { is_over_share })));
}

#[test]
fn shedding_ends_after_a_quarter_of_a_second_of_idle_rounds() {
    let mut lag = overloaded();
    let end = (351..999).step_by(2).find(|now| {
        lag.beat(at(*now));
        !lag.is_shedding()
    });
    assert_eq!((end, lag.calm_until()), (Some(601), Some(at(611))));
}

#[test]
fn a_request_costs_its_caller_only_the_time_since_the_runtime_was_last_idle() {
    // Four requests a second are heavy from 37.5 ms each.
    for (beat, admitted, now, expected) in [
        (None, 110, 148, Weight::Heavy),
        (None, 110, 147, Weight::Even),
        (None, 0, 137, Weight::Even),
        (Some(103), 100, 140, Weight::Even),
        (Some(104), 100, 140, Weight::Heavy),
    ] {
        let mut lag = Lag::default();
        lag.restart(at(100));
        beat.into_iter().for_each(|beat| lag.beat(at(beat)));
        let ask = |lag: &mut Lag| lag.loads.ask(HEAVY, Duration::ZERO, at(now));
        assert!((0..3).all(|_| ask(&mut lag) == Weight::Even));
        lag.measure(HEAVY, at(admitted), at(now));
        assert_eq!(ask(&mut lag), expected, "{beat:?} {admitted} {now}");
    }
}
