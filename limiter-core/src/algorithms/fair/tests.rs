use std::ops::Range;
use std::time::Duration;

use super::Weight::{Even, Heavy, Light};
use super::*;
use crate::values::time::Moment;

const ANN: CallerId = CallerId(1);
const BOB: CallerId = CallerId(2);
const NOW: Moment = Moment(0);

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Adds callers that weigh as much as their number, or are `pinned`, and returns how many there are then.
fn add(callers: &mut Callers<f32>, ids: Range<u16>, pinned: bool) -> usize {
    for id in ids {
        *callers.entry(CallerId(id.into()), |weight| *weight) =
            if pinned { f32::INFINITY } else { id.into() };
    }
    callers.len()
}

#[test]
fn a_full_table_keeps_its_128_heaviest_for_a_newcomer() {
    let mut callers = Callers::default();
    assert_eq!([0..512, 0..1, 512..513].map(|ids| add(&mut callers, ids, false)), [512, 512, 129]);
    assert_eq!(callers.iter().map(|(caller, _)| caller.0).min(), Some(384));
}

#[test]
fn a_table_that_cannot_be_pruned_grows_to_twice_its_size() {
    let mut callers = Callers::default();
    add(&mut callers, 0..400, true);
    assert_eq!([400..1_024, 1_024..1_025].map(|ids| add(&mut callers, ids, false)), [1_024, 529]);
}

#[test]
fn a_change_or_removal_is_of_one_caller() {
    let mut callers = Callers::default();
    add(&mut callers, 1..3, false);
    *callers.get_mut(BOB).unwrap() = 9.0;
    callers.remove(ANN);
    assert_eq!(Vec::from_iter(callers.iter()), [(BOB, &9.0)]);
}

#[test]
fn callers_64_apart_share_a_bit() {
    assert_eq!([0, 3, 63, 67].map(|id| CallerId(id).bit()), [1, 8, 1 << 63, 8]);
}

#[test]
fn a_rate_fades_in_about_a_second_and_a_request_adds_a_bounded_load() {
    let mut rate = RequestRate::default();
    assert!(rate.is_zero());
    (0..3).for_each(|_| rate.count(NOW));
    assert_eq!([0, 1_000].map(|after| (rate.at(NOW + ms(after)) * 100.0) as u32), [300, 110]);
    assert_eq!([125, 250, 9_000].map(|cost| rate.load(ms(cost), NOW)), [0.375, 0.75, 0.75]);
}

#[test]
fn light_is_under_half_of_the_heaviest_and_at_most_half_of_the_capacity() {
    let cases = [(3.0, 6.1, 6.0), (3.0, 6.0, 6.0), (3.0, 6.1, 5.9)];
    assert_eq!(
        cases.map(|(load, heaviest, capacity)| is_light(load, heaviest, capacity)),
        [true, false, false]
    );
}

#[test]
fn nobody_is_heavy_without_both_the_rate_and_the_load() {
    for (cost, expected) in [(250, [Even, Even, Heavy, Heavy]), (40, [Even, Even, Even, Heavy])] {
        let mut loads = OfferedLoads::default();
        assert_eq!([ANN; 4].map(|caller| loads.ask(caller, ms(cost), NOW)), expected);
    }
}

#[test]
fn callers_are_compared_with_the_heaviest_as_it_is_now() {
    let mut loads = OfferedLoads::default();
    let mut ask = |caller, cost| loads.ask(caller, ms(cost), NOW);
    assert_eq!(
        [ANN, ANN, ANN, BOB, BOB].map(|caller| ask(caller, 100)),
        [Even, Even, Heavy, Light, Heavy]
    );
    assert_eq!(ask(ANN, 1), Even);
}

#[test]
fn a_callers_measured_cost_moves_an_eighth_with_each_request() {
    for (second, expected) in [(112, Even), (128, Heavy)] {
        let mut loads = OfferedLoads::default();
        (0..2).for_each(|_| _ = loads.ask(ANN, ms(1), NOW));
        [40, second].into_iter().for_each(|cost| loads.measure(ANN, ms(cost)));
        assert_eq!(loads.ask(ANN, ms(1), NOW), expected);
    }
}

type Letters = FairQueue<u8, char>;

fn push(queue: &mut Letters, class: u8, caller: CallerId, waiter: char) -> Place<u8> {
    let place = queue.place(class, caller, Duration::ZERO);
    queue.push(place, caller, ms(10), waiter);
    place
}

fn order(queue: &Letters) -> String {
    queue.iter().map(|(.., waiter)| waiter).collect()
}

#[test]
fn each_class_has_its_own_turns() {
    let mut queue = Letters::default();
    let waiters = [(2, ANN, 'a'), (1, ANN, 'b'), (2, ANN, 'c'), (2, BOB, 'x'), (1, BOB, 'y')];
    let [_, _, c, _, y] =
        waiters.map(|(class, caller, name)| push(&mut queue, class, caller, name));
    assert_eq!(order(&queue), "byaxc");
    assert_eq!([0, 1, 2].map(|class| queue.last_up_to(class)), [None, Some(y), Some(c)]);
    assert_eq!([ANN, BOB, CallerId(3)].map(|caller| queue.waiting_for(caller)), [3, 2, 0]);
}

#[test]
fn a_newcomer_starts_from_the_last_served_and_behind_its_calls_in_progress() {
    let mut queue = Letters::default();
    let [a, b, c] = ['a', 'b', 'c'].map(|name| push(&mut queue, 0, ANN, name));
    assert_eq!([a, b].map(|place| queue.serve(place)), [Some('a'), Some('b')]);
    let outranks = [9, 10].map(|in_progress| queue.place(0, BOB, ms(in_progress)).outranks(&c));
    assert_eq!(outranks, [true, false]);
}

#[test]
fn only_a_last_waiter_that_is_not_served_costs_its_caller_nothing() {
    for (gone, is_served, expected) in [(2, false, "abdx"), (1, false, "acxd"), (2, true, "abxd")] {
        let mut queue = Letters::default();
        let places = ['a', 'b', 'c'].map(|name| push(&mut queue, 0, ANN, name));
        let bobs = queue.place(0, BOB, ms(25));
        queue.push(bobs, BOB, ms(10), 'x');
        _ = if is_served { queue.serve(places[gone]) } else { queue.remove(places[gone]) };
        assert_eq!(queue.waiting_for(ANN), 2);
        push(&mut queue, 0, ANN, 'd');
        assert_eq!(order(&queue), expected);
    }
}

#[test]
fn newest_first_ignores_the_callers() {
    let mut queue = Letters::default();
    for (caller, name) in [(ANN, 'a'), (BOB, 'x'), (ANN, 'b')] {
        queue.push(queue.place(0, caller, Duration::ZERO).newest_first(), caller, ms(10), name);
    }
    assert_eq!(order(&queue), "bxa");
}
