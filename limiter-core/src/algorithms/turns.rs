//! Who gets which of a leaky bucket's turns.
//!
//! The bucket hands out turns, each at a fixed time, and cannot take one back from the middle. So the
//! requests that wait for one key put their turns together. Each turn goes to the waiter that is first
//! in a fair queue when its time comes, whoever brought it, and one whose request has left is spare.

use std::collections::VecDeque;
use std::time::Duration;

use super::fair::{CallerId, FairQueue, OfferedLoads, Place, Weight};
use crate::values::time::Moment;

/// The order of waiters, before their callers' turns count.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TurnClass {
    LightCallers,
    Others,
}

pub(crate) type TurnPlace = Place<TurnClass>;

/// The turns `T` and the waiters `W` of one key. There are never more waiters than turns, whose number
/// the bucket bounds.
#[derive(Debug)]
pub(crate) struct Line<T, W> {
    /// The time that one turn takes of the bucket.
    cost: Duration,
    /// Earliest first.
    turns: VecDeque<(Moment, T)>,
    waiters: FairQueue<TurnClass, W>,
    loads: OfferedLoads,
}

impl<T, W> Line<T, W> {
    pub(crate) fn new(cost: Duration) -> Self {
        let (turns, waiters, loads) = Default::default();
        Self { cost, turns, waiters, loads }
    }

    /// Counts a request, once, and says where its caller belongs.
    pub(crate) fn ask(&mut self, caller: CallerId, now: Moment) -> TurnClass {
        match self.loads.ask(caller, self.cost, now) {
            Weight::Light => TurnClass::LightCallers,
            Weight::Even | Weight::Heavy => TurnClass::Others,
        }
    }

    /// Whether a request that the bucket has refused could have a spare turn, or another waiter's.
    pub(crate) fn has_turn_for(&self, caller: CallerId, class: TurnClass) -> bool {
        let place = self.waiters.place(class, caller, Duration::ZERO);
        self.waiters.len() < self.turns.len()
            || self.last().is_some_and(|last| place.outranks(&last))
    }

    /// Whether the caller is one of several, and has more than one of the waiters.
    pub(crate) fn is_over_share(&self, caller: CallerId) -> bool {
        (2..self.waiters.len()).contains(&(self.waiters.waiting_for(caller) as usize))
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    fn last(&self) -> Option<TurnPlace> {
        self.waiters.last_up_to(TurnClass::Others)
    }

    /// Adds a waiter, and the `turn` that it brings. Without one, the last waiter may have to go, and
    /// is dropped; that can be the new one.
    pub(crate) fn join(
        &mut self,
        caller: CallerId,
        class: TurnClass,
        turn: Option<(Moment, T)>,
        waiter: W,
    ) -> TurnPlace {
        if let Some((at, turn)) = turn {
            self.turns.insert(self.turns.partition_point(|(other, _)| *other <= at), (at, turn));
        }
        let place = self.waiters.place(class, caller, Duration::ZERO);
        self.waiters.push(place, caller, self.cost, waiter);
        if let Some(last) = self.last().filter(|_| self.waiters.len() > self.turns.len()) {
            self.waiters.remove(last);
        }
        place
    }

    pub(crate) fn leave(&mut self, place: TurnPlace) {
        self.waiters.remove(place);
    }

    /// The first waiter, and the time of its turn.
    pub(crate) fn first(&self) -> Option<(TurnPlace, &W, Moment)> {
        let (place, _, waiter) = self.waiters.iter().next()?;
        Some((place, waiter, self.turns.front()?.0))
    }

    /// Takes out the first waiter and its turn, if that has come.
    pub(crate) fn serve_next(&mut self, now: Moment) -> Option<(W, (Moment, T))> {
        let (place, ..) = self.first().filter(|(.., at)| *at <= now)?;
        self.waiters.serve(place).zip(self.turns.pop_front())
    }

    /// The turns, from the latest to the earliest, which is the order in which a bucket takes them back.
    pub(crate) fn into_turns(self) -> impl Iterator<Item = T> {
        self.turns.into_iter().rev().map(|(_, turn)| turn)
    }
}

#[cfg(test)]
mod tests;
