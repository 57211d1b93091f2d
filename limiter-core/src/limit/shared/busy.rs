//! Finds the keys that are asked for often, in fixed memory.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::store::memory::Digest;
use crate::values::time::Moment;

/// A key is busy once it has had this many requests within one span.
pub(super) const BUSY_REQUESTS: u8 = 8;
/// Requests are counted in spans of 2^27 ns, which is 134 ms.
const SPAN_BITS: u32 = 27;
const SETS: usize = 8_192;
/// With fewer counters for a key to choose from, two busy keys could keep displacing each other.
const WAYS: usize = 4;

/// A set-associative table of counters, allocated at first use. A counter's four bytes are two of its key's
/// digest, the lowest of its span's number, and the count. Keys that have a lease are not counted, and threads
/// that race can only lose a count.
#[derive(Debug, Default)]
pub(super) struct BusyKeys(OnceLock<Box<[[AtomicU32; WAYS]]>>);

impl BusyKeys {
    /// Counts a request, and returns whether it makes its key busy.
    pub(super) fn count(&self, key: Digest, now: Moment) -> bool {
        let sets = self.0.get_or_init(|| (0..SETS).map(|_| Default::default()).collect());
        let (set, span) = (&sets[key.0 as usize % SETS], (now.0 >> SPAN_BITS) as u8);
        let [high, low, ..] = key.0.to_be_bytes();
        let read = |counter: &AtomicU32| match counter.load(Relaxed).to_be_bytes() {
            [first, second, own_span, count] if own_span == span => {
                ([first, second] == [high, low], count)
            }
            _ => (false, 0),
        };
        // The key's own counter, or else the lowest.
        let counters = set.iter().map(|counter| (counter, read(counter)));
        let Some((counter, (is_own, count))) =
            counters.min_by_key(|(_, (is_own, count))| (!is_own, *count))
        else {
            return false;
        };
        let count = if is_own { count + 1 } else { 1 };
        counter.store(u32::from_be_bytes([high, low, span, count % BUSY_REQUESTS]), Relaxed);
        count == BUSY_REQUESTS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_one_of_many_busy_keys_is_found() {
        let (busy, mut rng) = (BusyKeys::default(), fastrand::Rng::with_seed(1));
        let mut keys = Vec::from_iter((0..3_000).map(|_| Digest(rng.u64(..))));
        for _ in 0..2 * BUSY_REQUESTS {
            keys.retain(|key| !busy.count(*key, Moment(0)));
        }
        assert_eq!(keys, []);
    }

    #[test]
    fn a_flood_of_quiet_keys_and_a_slow_one_make_none_busy() {
        let (busy, mut rng) = (BusyKeys::default(), fastrand::Rng::with_seed(2));
        assert!((0..200_000).all(|_| !busy.count(Digest(rng.u64(..)), Moment(0))));
        assert!(
            (0..1_000).all(|request| !busy.count(Digest(7), Moment(request << (SPAN_BITS - 2))))
        );
    }
}
