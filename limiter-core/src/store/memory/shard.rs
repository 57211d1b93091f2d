//! One small part of a table.

use std::time::Duration;

use hashbrown::HashTable;

use super::digest::Digest;
use crate::values::time::Moment;

/// The states per shard that newcomers share when the table has no room to make.
const OVERFLOW_STATES: usize = 64;

/// What a table keeps for each key. The default is a key that has spent nothing.
pub(crate) trait State: Clone + Default {
    /// What all keys of a table share, and is needed to read a state.
    type Context;

    /// Whether a request could not tell this state from the default, so that it can be dropped.
    fn is_idle(&self, context: &Self::Context, now: Moment) -> bool;

    /// The part of its allowance that the key has spent, where 1 is all of it.
    fn spent(&self, context: &Self::Context, now: Moment) -> f32;

    /// The time until it is idle.
    fn time_to_idle(&self, context: &Self::Context, now: Moment) -> Duration;
}

#[derive(Debug, Default)]
pub(crate) struct Shard<S> {
    pub(super) keys: HashTable<(Digest, S)>,
    /// The latest time seen. Earlier ones are raised to it, so a clock that steps back or a thread
    /// that was slow to get the lock neither refuses inside the burst nor creates tokens.
    pub(super) now: Moment,
    pub(super) next_sweep: Moment,
    overflow: Option<Box<[S; OVERFLOW_STATES]>>,
}

impl<S: State> Shard<S> {
    #[inline(always)]
    pub(super) fn find(&mut self, digest: Digest) -> Option<&mut S> {
        self.keys.find_mut(digest.0, |(own, _)| *own == digest).map(|(_, state)| state)
    }

    pub(super) fn insert(&mut self, digest: Digest, state: S) {
        self.keys.insert_unique(digest.0, (digest, state), |(own, _)| own.0);
    }

    /// The overflow state that `digest` may have been spending from.
    pub(super) fn overflow(&self, digest: Digest) -> Option<S> {
        self.overflow.as_ref().map(|states| states[digest.0 as usize % OVERFLOW_STATES].clone())
    }

    pub(super) fn set_overflow(&mut self, digest: Digest, state: S) {
        let unspent = || Box::new(std::array::from_fn(|_| S::default()));
        self.overflow.get_or_insert_with(unspent)[digest.0 as usize % OVERFLOW_STATES] = state;
    }

    /// The states of all keys, and the overflow states.
    pub(super) fn states(&mut self) -> impl Iterator<Item = &mut S> {
        let overflow = self.overflow.iter_mut().flat_map(|states| states.iter_mut());
        self.keys.iter_mut().map(|(_, state)| state).chain(overflow)
    }

    /// Drops the idle keys, and returns how many there were.
    pub(super) fn sweep(&mut self, context: &S::Context) -> usize {
        let (now, before) = (self.now, self.keys.len());
        self.keys.retain(|(_, state)| !state.is_idle(context, now));
        // Keeping room for as many keys as there were spares steady traffic any reallocation.
        if self.keys.capacity() > 4 * before.max(8) {
            self.keys.shrink_to(before, |(own, _)| own.0);
        }
        self.overflow.take_if(|states| states.iter().all(|state| state.is_idle(context, now)));
        before - self.keys.len()
    }
}
