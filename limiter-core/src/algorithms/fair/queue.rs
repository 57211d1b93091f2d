//! A queue that serves its callers in turn, and each caller's waiters in order.
//!
//! This is start-time fair queueing. A waiter's *tag* is the cost of all that its caller has ahead of
//! it, counted from the tag that was served last in its class. Waiters go by class, then tag, then arrival.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::callers::CallerId;
use crate::values::time::nanos;

/// Where a waiter stands. A lesser class `C` goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place<C> {
    pub(crate) class: C,
    tag: u64,
    arrival: u64,
}

impl<C: Ord> Place<C> {
    /// This place, restated for a class that is served newest first whoever the callers are.
    pub(crate) fn newest_first(self) -> Self {
        Self { tag: 0, arrival: u64::MAX - self.arrival, ..self }
    }

    /// Whether a newcomer here may displace the waiter at `other` from a full queue.
    pub(crate) fn outranks(&self, other: &Self) -> bool {
        (&self.class, self.tag) < (&other.class, other.tag)
    }
}

/// Waiters `W` in classes `C`. The queue has no bound of its own, so its user must keep one.
#[derive(Debug)]
pub(crate) struct FairQueue<C, W> {
    waiters: BTreeMap<Place<C>, Waiter<W>>,
    /// Has an entry for each caller that is waiting.
    tails: AHashMap<CallerId, Tail<C>>,
    served: Tags<C>,
    arrivals: u64,
}

#[derive(Debug)]
struct Waiter<W> {
    caller: CallerId,
    /// The tag of its caller's next waiter.
    next_tag: u64,
    value: W,
}

#[derive(Debug)]
struct Tail<C> {
    waiters: u32,
    next: Tags<C>,
}

/// A tag for each class, which is zero until it is set.
#[derive(Debug)]
struct Tags<C>(SmallVec<[(C, u64); 2]>);

impl<C: Eq + Copy> Tags<C> {
    fn get(&self, class: C) -> u64 {
        self.0.iter().find(|(own, _)| *own == class).map_or(0, |(_, tag)| *tag)
    }

    fn set(&mut self, class: C, tag: u64) {
        self.0.retain(|(own, _)| *own != class);
        self.0.push((class, tag));
    }

    fn raise(&mut self, class: C, tag: u64) {
        self.set(class, self.get(class).max(tag));
    }
}

impl<C, W> Default for FairQueue<C, W> {
    fn default() -> Self {
        Self {
            waiters: BTreeMap::new(),
            tails: AHashMap::new(),
            served: Tags(SmallVec::new()),
            arrivals: 0,
        }
    }
}

impl<C: Ord + Copy, W> FairQueue<C, W> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn waiting_for(&self, caller: CallerId) -> u32 {
        self.tails.get(&caller).map_or(0, |tail| tail.waiters)
    }

    /// Where a newcomer would stand, whose caller has calls of the cost `in_progress` already.
    pub(crate) fn place(&self, class: C, caller: CallerId, in_progress: Duration) -> Place<C> {
        let behind_own = self.tails.get(&caller).map_or(0, |tail| tail.next.get(class));
        let tag = self.served.get(class).saturating_add(nanos(in_progress)).max(behind_own);
        Place { class, tag, arrival: self.arrivals }
    }

    pub(crate) fn push(&mut self, place: Place<C>, caller: CallerId, cost: Duration, waiter: W) {
        let tail =
            self.tails.entry(caller).or_insert(Tail { waiters: 0, next: Tags(SmallVec::new()) });
        tail.waiters += 1;
        let next_tag = place.tag.saturating_add(nanos(cost).max(1));
        tail.next.raise(place.class, next_tag);
        self.arrivals += 1;
        self.waiters.insert(place, Waiter { caller, next_tag, value: waiter });
    }

    /// The waiters, from the first to the last.
    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = (Place<C>, CallerId, &W)> {
        self.waiters.iter().map(|(place, waiter)| (*place, waiter.caller, &waiter.value))
    }

    /// The last waiter of `class` or of one before it.
    pub(crate) fn last_up_to(&self, class: C) -> Option<Place<C>> {
        let end = Place { class, tag: u64::MAX, arrival: u64::MAX };
        self.waiters.range(..=end).next_back().map(|(place, _)| *place)
    }

    /// Takes out a waiter whose turn has come.
    pub(crate) fn serve(&mut self, place: Place<C>) -> Option<W> {
        self.served.raise(place.class, place.tag);
        self.take(place, true)
    }

    /// Takes out a waiter that has left or is displaced; `None` if it is out already.
    pub(crate) fn remove(&mut self, place: Place<C>) -> Option<W> {
        self.take(place, false)
    }

    fn take(&mut self, place: Place<C>, is_served: bool) -> Option<W> {
        let Waiter { caller, next_tag, value } = self.waiters.remove(&place)?;
        if let Entry::Occupied(mut tail) = self.tails.entry(caller) {
            tail.get_mut().waiters -= 1;
            // A last waiter that is not served costs its caller nothing.
            if !is_served && tail.get().next.get(place.class) == next_tag {
                tail.get_mut().next.set(place.class, place.tag);
            }
            if tail.get().waiters == 0 {
                tail.remove();
            }
        }
        if self.waiters.is_empty() {
            self.served.0.clear();
        }
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(arrivals: &[(u64, u64)]) -> Vec<usize> {
        let mut queue = FairQueue::default();
        for (number, &(caller, millis)) in arrivals.iter().enumerate() {
            let place = queue.place((), CallerId(caller), Duration::ZERO);
            queue.push(place, CallerId(caller), Duration::from_millis(millis), number);
        }
        let next = || {
            let (first, ..) = queue.iter().next()?;
            queue.serve(first)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn one_caller_is_served_in_order_and_several_in_turn() {
        assert_eq!(order(&[(1, 5); 4]), [0, 1, 2, 3]);
        assert_eq!(order(&[(1, 5), (1, 5), (1, 5), (2, 5), (2, 5), (3, 5)]), [0, 3, 5, 1, 4, 2]);
    }

    #[test]
    fn a_caller_with_cheap_calls_gets_more_of_them() {
        assert_eq!(order(&[(1, 30), (1, 30), (2, 10), (2, 10), (2, 10)]), [0, 2, 3, 4, 1]);
    }
}
