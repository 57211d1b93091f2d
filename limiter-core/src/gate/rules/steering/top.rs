//! The heaviest keys of one limit, in fixed memory.
//!
//! A key is counted in one of the few slots that its digest picks, and a new one displaces the lightest there.
//! Light keys thus keep displacing each other, while a heavy one is safe from its second request on. A count is
//! never too high. Every few seconds the table is emptied, and its heaviest keys are kept for a minute.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ops::AddAssign;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::label::KeyCopy;
use crate::limit::Digest;
use crate::values::key::Key;

const SETS: usize = 512;
const WAYS: usize = 4;
/// The length of a period, in seconds.
pub(super) const PERIOD: u64 = 5;
/// The finished periods that are kept. With the running one they make up the last minute.
const CLOSED_PERIODS: usize = 11;
const KEPT_PER_PERIOD: usize = 256;
/// The lowest bit of a slot's key, which is set once the slot has a copy of it.
const COPIED: u64 = 1;
/// One refusal in a slot's `counts`.
const REFUSED: u64 = 1 << 32;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) admitted: u64,
    pub(crate) refused: u64,
}

impl Counts {
    fn of(packed: u64) -> Self {
        Self { admitted: packed % REFUSED, refused: packed / REFUSED }
    }

    pub(crate) fn total(self) -> u64 {
        self.admitted.saturating_add(self.refused)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.admitted = self.admitted.saturating_add(more.admitted);
        self.refused = self.refused.saturating_add(more.refused);
    }
}

#[derive(Default)]
struct Slot {
    /// A digest with [`COPIED`] as its lowest bit; zero if the slot is free.
    key: AtomicU64,
    /// Admissions in the lower half, and refusals in the upper.
    counts: AtomicU64,
}

/// The slots that one key can have, in one cache line.
#[derive(Default)]
#[repr(align(64))]
struct Set([Slot; WAYS]);

#[derive(Clone)]
struct CountedKey {
    digest: u64,
    key: KeyCopy,
    counts: Counts,
}

pub(crate) struct TopKeys {
    sets: Box<[Set]>,
    /// By slot: a key, and its digest with [`COPIED`] set.
    copies: Box<[Mutex<(u64, KeyCopy)>]>,
    /// Oldest first.
    closed: Mutex<VecDeque<Vec<CountedKey>>>,
}

impl Default for TopKeys {
    fn default() -> Self {
        Self {
            sets: (0..SETS).map(|_| Set::default()).collect(),
            copies: (0..SETS * WAYS).map(|_| Mutex::default()).collect(),
            closed: Mutex::default(),
        }
    }
}

impl TopKeys {
    #[inline(always)]
    fn set_of(digest: Digest) -> usize {
        (digest.0 >> 32) as usize % SETS
    }

    #[inline(always)]
    fn find(&self, digest: Digest) -> Option<(usize, &Slot)> {
        let slots = &self.sets[Self::set_of(digest)].0;
        // Without a branch for each way, which no processor could predict.
        let is_own = |way: usize| {
            u32::from(slots[way].key.load(Relaxed) | COPIED == digest.0 | COPIED) << way
        };
        let way = (0..WAYS).fold(0, |found, way| found | is_own(way)).trailing_zeros() as usize;
        Some((way, slots.get(way)?))
    }

    /// Gives `key` a slot before its request is decided, while it can still be copied.
    #[inline(always)]
    pub(super) fn see(&self, digest: Digest, key: impl Key) {
        let way = match self.find(digest) {
            Some((_, slot)) if slot.key.load(Relaxed) & COPIED != 0 => return,
            Some((way, _)) => way,
            None => match self.displace(digest) {
                Some(free) => free,
                // Most keys of a flood never come again, so they are copied only if they do.
                None => return,
            },
        };
        self.copy(digest, way, key);
    }

    /// Takes the lightest slot, and returns its way if it was free.
    #[inline]
    fn displace(&self, digest: Digest) -> Option<usize> {
        let slots = &self.sets[Self::set_of(digest)].0;
        // The weight with the way below it, so that the least is found without a branch.
        let rank = |way: usize| {
            let Slot { key, counts } = &slots[way];
            let weight =
                Counts::of(counts.load(Relaxed)).total() + u64::from(key.load(Relaxed) != 0);
            weight * WAYS as u64 + way as u64
        };
        let way = (0..WAYS).map(rank).fold(u64::MAX, u64::min) as usize % WAYS;
        let slot = &slots[way];
        let was_free = slot.key.load(Relaxed) == 0;
        slot.key.store(digest.0 & !COPIED, Relaxed);
        slot.counts.store(0, Relaxed);
        was_free.then_some(way)
    }

    #[cold]
    fn copy(&self, digest: Digest, way: usize, key: impl Key) {
        let (set, marked) = (Self::set_of(digest), digest.0 | COPIED);
        if let Some(mut copy) = self.copies[set * WAYS + way].try_lock() {
            *copy = (marked, KeyCopy::short(key));
            _ = self.sets[set].0[way].key.compare_exchange(
                marked & !COPIED,
                marked,
                Relaxed,
                Relaxed,
            );
        }
    }

    /// Counts a decision, unless its key has been displaced meanwhile.
    #[inline(always)]
    pub(super) fn count(&self, digest: Digest, is_admitted: bool) {
        if let Some((_, slot)) = self.find(digest) {
            slot.counts.fetch_add(if is_admitted { 1 } else { REFUSED }, Relaxed);
        }
    }

    /// The keys of the running period. If it `ends`, the slots are emptied and only the heaviest are returned.
    fn running(&self, ends: bool) -> Vec<CountedKey> {
        let read = |word: &AtomicU64| if ends { word.swap(0, Relaxed) } else { word.load(Relaxed) };
        let slots = self.sets.iter().flat_map(|set| &set.0).zip(&self.copies);
        let entry = |(slot, copy): (&Slot, &Mutex<(u64, KeyCopy)>)| {
            let (digest, counts) = (read(&slot.key), Counts::of(read(&slot.counts)));
            let mut copy = copy.lock();
            let (copied, key) = if ends { std::mem::take(&mut *copy) } else { copy.clone() };
            // A request that its plan blocks has no key. Its digest is zero, so it counts in a free slot.
            let has_key = digest & COPIED != 0 && copied == digest;
            (has_key && counts.total() > 0).then_some(CountedKey { digest, key, counts })
        };
        let mut entries = Vec::from_iter(slots.filter_map(entry));
        if ends {
            entries.sort_unstable_by_key(|entry| Reverse(entry.counts.total()));
            entries.truncate(KEPT_PER_PERIOD);
            entries.shrink_to_fit();
        }
        entries
    }

    /// Starts the next period, and forgets the oldest. To be called after each [`PERIOD`].
    pub(super) fn close_period(&self) {
        let mut closed = self.closed.lock();
        if closed.len() == CLOSED_PERIODS {
            closed.pop_front();
        }
        closed.push_back(self.running(true));
    }

    /// The keys that are known of the last minute, heaviest first.
    pub(crate) fn heaviest(&self) -> Vec<(KeyCopy, Counts)> {
        let (closed, mut sums) = (self.closed.lock(), HashMap::new());
        for CountedKey { digest, key, counts } in
            closed.iter().flatten().chain(&self.running(false))
        {
            sums.entry(*digest).or_insert_with(|| (key.clone(), Counts::default())).1 += *counts;
        }
        let mut keys = Vec::from_iter(sums.into_values());
        keys.sort_unstable_by_key(|(_, counts)| Reverse(counts.total()));
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gate::rules::steering::label::Handle;

    fn request(top: &TopKeys, key: u64, is_admitted: bool) {
        let digest = Digest(fastrand::Rng::with_seed(key).u64(..));
        top.see(digest, key);
        top.count(digest, is_admitted);
    }

    /// Sends 3 million requests over a minute, and checks the ten heaviest keys against the truth.
    fn assert_finds_the_top_ten(mut next_key: impl FnMut(&mut fastrand::Rng) -> usize) {
        let (top, mut truth, mut rng) =
            (TopKeys::default(), vec![0; 1_000_010], fastrand::Rng::with_seed(7));
        for period in 0..=CLOSED_PERIODS {
            if period > 0 {
                top.close_period();
            }
            for _ in 0..250_000 {
                let key = next_key(&mut rng);
                truth[key] += 1;
                request(&top, key as u64, true);
            }
        }
        let found = HashMap::<_, _>::from_iter(
            top.heaviest().iter().take(10).map(|(key, counts)| (key.handle(), counts.admitted)),
        );
        for (key, &count) in truth.iter().enumerate().take(10) {
            let counted = found.get(&Handle::of(key)).copied().unwrap_or(0);
            assert!(
                counted <= count && counted * 10 >= count * 9,
                "key {key}: {counted} of {count}"
            );
        }
    }

    #[test]
    fn the_ten_heaviest_of_a_million_zipf_keys_are_counted_within_a_tenth() {
        assert_finds_the_top_ten(|rng| 1_000_000_f64.powf(rng.f64()) as usize - 1);
    }

    #[test]
    fn ten_keys_with_one_request_in_2000_of_an_even_flood_are_counted_within_a_tenth() {
        assert_finds_the_top_ten(|rng| {
            if rng.usize(..200) == 0 { rng.usize(..10) } else { 10 + rng.usize(..1_000_000) }
        });
    }

    #[test]
    fn a_decision_without_a_key_adds_no_top_key() {
        let top = TopKeys::default();
        top.count(Digest::default(), false);
        assert!(top.heaviest().is_empty());
        top.close_period();
        assert!(top.heaviest().is_empty());
    }

    #[test]
    fn a_few_keys_are_counted_exactly_and_forgotten_after_a_minute() {
        let top = TopKeys::default();
        [(1, true), (2, true), (1, false), (1, false)]
            .into_iter()
            .for_each(|(key, ok)| request(&top, key, ok));
        (0..CLOSED_PERIODS).for_each(|_| top.close_period());
        let counts =
            Vec::from_iter(top.heaviest().into_iter().map(|(_, own)| (own.admitted, own.refused)));
        assert_eq!(counts, [(1, 2), (1, 0)]);
        top.close_period();
        assert!(top.heaviest().is_empty());
    }
}
