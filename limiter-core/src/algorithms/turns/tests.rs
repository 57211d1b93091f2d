use super::TurnClass::{LightCallers, Others};
use super::*;

const ANN: CallerId = CallerId(1);
const BOB: CallerId = CallerId(2);

/// Each turn is its own time, and each waiter a letter.
type Letters = Line<u64, char>;

fn join(line: &mut Letters, caller: CallerId, turn: Option<u64>, waiter: char) -> TurnPlace {
    line.join(caller, Others, turn.map(|at| (Moment(at), at)), waiter)
}

/// Ann waits as a, b and c, with turns at 10, 20 and 30.
fn anns_line() -> (Letters, [TurnPlace; 3]) {
    let mut line = Line::new(Duration::from_millis(100));
    let places =
        [(10, 'a'), (30, 'b'), (20, 'c')].map(|(at, name)| join(&mut line, ANN, Some(at), name));
    (line, places)
}

fn served(line: &mut Letters, now: u64) -> Vec<(char, u64)> {
    std::iter::from_fn(|| line.serve_next(Moment(now)))
        .map(|(name, (_, turn))| (name, turn))
        .collect()
}

#[test]
fn each_turn_goes_to_the_first_waiter_when_its_time_comes() {
    let (mut line, _) = anns_line();
    join(&mut line, BOB, Some(40), 'x');
    assert_eq!(served(&mut line, 9), []);
    assert_eq!(served(&mut line, 20), [('a', 10), ('x', 20)]);
    assert_eq!(served(&mut line, 40), [('b', 30), ('c', 40)]);
}

#[test]
fn a_newcomer_without_a_turn_displaces_only_a_waiter_that_it_outranks() {
    let (mut line, _) = anns_line();
    let asks = [(ANN, Others), (ANN, LightCallers), (BOB, Others)];
    assert_eq!(asks.map(|(caller, class)| line.has_turn_for(caller, class)), [false, true, true]);
    join(&mut line, ANN, None, 'd');
    join(&mut line, BOB, None, 'x');
    assert_eq!(served(&mut line, 30), [('a', 10), ('x', 20), ('b', 30)]);
    assert!(!line.has_turn_for(BOB, LightCallers));
}

#[test]
fn the_turn_of_a_waiter_that_has_left_is_spare() {
    let (mut line, [first, ..]) = anns_line();
    line.leave(first);
    assert_eq!((line.waiting(), line.has_turn_for(ANN, Others)), (2, true));
    join(&mut line, ANN, None, 'd');
    assert_eq!(served(&mut line, 30), [('b', 10), ('c', 20), ('d', 30)]);
}

#[test]
fn a_caller_is_over_its_share_with_several_waiters_beside_anothers() {
    let (mut line, _) = anns_line();
    assert!(!line.is_over_share(ANN));
    join(&mut line, BOB, Some(40), 'x');
    assert_eq!([ANN, BOB].map(|caller| line.is_over_share(caller)), [true, false]);
}

#[test]
fn a_caller_is_light_only_beside_a_heavy_one() {
    let (mut line, _) = anns_line();
    let classes = [ANN, ANN, ANN, BOB, ANN].map(|caller| line.ask(caller, Moment(0)));
    assert_eq!(classes, [Others, Others, Others, LightCallers, Others]);
}

#[test]
fn unused_turns_go_back_from_the_latest() {
    assert_eq!(Vec::from_iter(anns_line().0.into_turns()), [30, 20, 10]);
}
