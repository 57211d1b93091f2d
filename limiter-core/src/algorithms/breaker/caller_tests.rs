//! The breaker with several callers, with streams, and with clients that leave.

use std::time::Duration;

use super::BreakerState::{Closed, HalfOpen, Open};
use super::Report::{Abandoned, StreamBegan, StreamBroke, StreamEnded};
use super::*;
use crate::algorithms::fair::CallerId;
use crate::values::refusal::Refusal;
use crate::values::time::Moment;

const A: CallerId = CallerId(0);
const B: CallerId = CallerId(1);
const SUCCESS: Report = Report::Judged(Outcome::Success);
const FAILURE: Report = Report::Judged(Outcome::Failure);
const IGNORE: Report = Report::Judged(Outcome::Ignore);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Moment {
    Moment::default() + ms(100_000 + millis)
}

fn config() -> BreakerConfig {
    BreakerConfig::new().min_calls(4).window(ms(10_000)).open_for(ms(4_000)).probes(2)
}

fn call(breaker: &mut Breaker, caller: CallerId, report: Report, now: u64) -> BreakerState {
    let permit = breaker.admit(caller, at(now)).unwrap();
    breaker.record(permit, report, at(now));
    breaker.state()
}

fn after(calls: &[(CallerId, Report)]) -> Breaker {
    let mut breaker = Breaker::new(config(), 7);
    for (caller, report) in calls {
        call(&mut breaker, *caller, *report, 0);
    }
    breaker
}

fn with_a_cut_off() -> Breaker {
    after(&[(A, FAILURE), (A, FAILURE), (A, FAILURE), (B, SUCCESS)])
}

/// `A` has opened it, and `B` has asked since. It probes from 4 s on.
fn opened_by_a() -> Breaker {
    let mut breaker = after(&[(A, FAILURE); 4]);
    assert_eq!(breaker.check(B, at(0)), Err(ms(4_000)));
    breaker.advance(at(4_000));
    breaker
}

#[test]
fn a_caller_that_fails_while_another_is_served_is_cut_off_alone() {
    let mut breaker = with_a_cut_off();
    assert_eq!((breaker.state(), breaker.cut_off(), breaker.window.total().calls), (Closed, 1, 0));
    assert_eq!(breaker.watched_callers().cut_off, A.bit());
    assert_eq!([A, B].map(|caller| breaker.check(caller, at(3_999))), [Err(ms(1)), Ok(())]);
    assert!(breaker.admit(A, at(4_000)).unwrap().is_trial);
    assert_eq!(breaker.check(A, at(4_000)), Err(Refusal::SOON));
}

#[test]
fn a_trial_clears_its_caller_or_cuts_it_off_again_or_is_void() {
    for (report, cut_off, wait) in [
        (SUCCESS, 0, None),
        (StreamBegan, 0, None),
        (IGNORE, 1, None),
        (FAILURE, 1, Some(ms(4_000))),
        (Abandoned, 1, Some(ms(4_000))),
    ] {
        let mut breaker = with_a_cut_off();
        assert_eq!(call(&mut breaker, A, report, 4_000), Closed);
        let found = (breaker.cut_off(), breaker.check(A, at(4_000)).err());
        assert_eq!(found, (cut_off, wait), "{report:?}");
    }
}

#[test]
fn a_call_from_before_its_caller_was_cut_off_is_no_trial() {
    for report in [SUCCESS, FAILURE, IGNORE] {
        let mut breaker = with_a_cut_off();
        breaker.record(Permit::new(breaker.generation(), A, at(0)), report, at(1_000));
        assert_eq!(breaker.check(A, at(1_000)), Err(ms(3_000)), "{report:?}");
    }
}

#[test]
fn a_failed_trial_opens_it_if_nobody_has_been_served_for_a_window() {
    for (now, expected) in [(9_999, Closed), (10_000, Open)] {
        let mut breaker = after(&[(B, SUCCESS), (A, FAILURE), (A, FAILURE), (A, FAILURE)]);
        assert_eq!(call(&mut breaker, A, FAILURE, now), expected);
    }
}

#[test]
fn a_suspect_is_watched_for_a_window() {
    let mut breaker = after(&[(A, FAILURE)]);
    let watched = [9_999, 10_000].map(|now| {
        call(&mut breaker, B, SUCCESS, now);
        breaker.watched_callers().suspects
    });
    assert_eq!(watched, [A.bit(), 0]);
}

#[test]
fn probes_are_kept_for_the_least_blamed_until_they_have_stayed_away_for_open_for() {
    for (ignored_probe, kept_until) in [(None, 8_000), (Some(5_000), 9_000)] {
        let mut breaker = opened_by_a();
        if let Some(now) = ignored_probe {
            call(&mut breaker, B, IGNORE, now);
        }
        assert_eq!(breaker.check(A, at(kept_until - 1)), Err(Refusal::SOON));
        let permit = breaker.admit(A, at(kept_until)).unwrap();
        assert_eq!((permit.probing, permit.is_trial), (true, false));
    }
}

#[test]
fn after_a_good_probe_a_blamed_caller_has_one_trial_which_cannot_open_it() {
    for (report, state, wait) in [
        (SUCCESS, Closed, None),
        (IGNORE, HalfOpen, None),
        (FAILURE, HalfOpen, Some(Refusal::SOON)),
        (Abandoned, HalfOpen, Some(Refusal::SOON)),
    ] {
        let mut breaker = opened_by_a();
        call(&mut breaker, B, SUCCESS, 4_000);
        let found = (call(&mut breaker, A, report, 4_000), breaker.check(A, at(4_000)).err());
        assert_eq!(found, (state, wait), "{report:?}");
    }
}

#[test]
fn an_abandoned_probe_passes_the_turn_to_the_next_caller() {
    let mut breaker = opened_by_a();
    assert_eq!(call(&mut breaker, B, Abandoned, 4_000), HalfOpen);
    assert_eq!([A, B].map(|caller| breaker.check(caller, at(4_000))), [Ok(()), Err(Refusal::SOON)]);
}

#[test]
fn a_stream_is_one_call_and_fails_if_it_breaks() {
    for (end, failures) in [(StreamEnded, 0), (StreamBroke, 1)] {
        let total = after(&[(A, StreamBegan), (A, end)]).window.total();
        assert_eq!((total.calls, total.failures), (1, failures));
    }
}

#[test]
fn an_answer_ends_a_run_of_failures_but_after_a_broken_stream_only_a_whole_one() {
    for (reports, expected) in [
        (&[FAILURE, Abandoned][..], Open),
        (&[Abandoned, Abandoned], Closed),
        (&[FAILURE, SUCCESS], Closed),
        (&[FAILURE, StreamBegan], Closed),
        (&[StreamBroke, StreamBegan], Open),
        (&[StreamBroke, SUCCESS], Closed),
        (&[StreamBroke, StreamEnded], Closed),
        (&[StreamBroke, StreamBroke, StreamBegan], Open),
    ] {
        let enough = reports.len() as u64;
        let mut breaker = Breaker::new(config().min_calls(100).consecutive_failures(enough), 7);
        assert!(reports.iter().all(|report| call(&mut breaker, A, *report, 0) == Closed));
        assert_eq!(call(&mut breaker, A, FAILURE, 0), expected, "{reports:?}");
    }
}

#[test]
fn a_client_that_leaves_is_a_suspect_only_while_nobody_gets_an_answer() {
    assert_eq!(after(&[(A, Abandoned), (B, Abandoned)]).watched_callers().suspects, B.bit());
}

#[test]
fn summed_successes_end_a_run_of_failures_and_speak_for_the_backend() {
    for (calls, callers, expected) in [(0, None, Open), (1, None, Closed), (1, Some(B), Closed)] {
        let mut breaker = Breaker::new(config().min_calls(100).consecutive_failures(2), 7);
        call(&mut breaker, A, FAILURE, 0);
        breaker.add_successes(calls, callers.into_iter());
        assert_eq!(call(&mut breaker, A, FAILURE, 0), expected);
        if expected == Closed {
            call(&mut breaker, A, FAILURE, 0);
            assert_eq!(breaker.cut_off(), usize::from(callers.is_some()));
        }
    }
}

#[test]
fn other_settings_clear_the_suspects_and_another_window_the_calls_too() {
    for (config, suspects, calls) in
        [(config(), A.bit(), 1), (config().probes(9), 0, 1), (config().window(ms(9_000)), 0, 0)]
    {
        let mut breaker = after(&[(A, FAILURE)]);
        breaker.configure(Some(config), at(0));
        let found = (breaker.watched_callers().suspects, breaker.window.total().calls);
        assert_eq!(found, (suspects, calls), "{config:?}");
    }
}

#[test]
fn it_closes_at_once_if_new_settings_ask_for_no_more_probes_than_have_passed() {
    for (probes, expected) in [(1, Closed), (3, HalfOpen)] {
        let mut breaker = opened_by_a();
        call(&mut breaker, B, SUCCESS, 4_000);
        breaker.configure(Some(config().probes(probes)), at(4_000));
        assert_eq!(breaker.state(), expected);
    }
}

#[test]
fn only_other_settings_cut_a_doubled_wait_down_to_open_for() {
    let mut breaker = opened_by_a();
    assert_eq!([4_000, 8_000].map(|now| call(&mut breaker, B, FAILURE, now)), [Open; 2]);
    let doubled = breaker.check(A, at(8_000));
    let waits = [4_000, 60_000, 1_000].map(|open_for| {
        breaker.configure(Some(config().open_for(ms(open_for))), at(8_000));
        breaker.check(A, at(8_000))
    });
    assert_eq!(waits, [doubled, doubled, Err(ms(1_000))]);
}
