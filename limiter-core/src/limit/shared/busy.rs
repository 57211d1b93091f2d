//! Finds the keys that are asked for often, in fixed memory.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::store::memory::Digest;
use crate::values::time::Moment;

/// A key is busy once it has had this many requests within one [`SPAN`].
pub(super) const BUSY_REQUESTS: u32 = 8;
/// The bits of a time in nanoseconds that do not count, which makes spans of 134 ms.
const SPAN: u32 = 27;
const SLOTS: usize = 16_384;

/// Each slot counts the requests in a row of the last key that hashed to it. Keys that share a slot can
/// only delay each other's detection, and one that has a lease no longer comes here.
#[derive(Debug, Default)]
pub(super) struct BusyKeys(OnceLock<Box<[AtomicU32]>>);

impl BusyKeys {
    /// Counts a request, and returns whether it makes its key busy.
    pub(super) fn count(&self, key: Digest, now: Moment) -> bool {
        let slots = self.0.get_or_init(|| (0..SLOTS).map(|_| AtomicU32::new(0)).collect());
        let slot = &slots[key.0 as usize % SLOTS];
        // The count is in the lowest bits, below a mark of the key and the span.
        let mark =
            ((key.0 >> 32) as u32).wrapping_add((now.0 >> SPAN) as u32).wrapping_mul(BUSY_REQUESTS);
        let before = slot.load(Relaxed).wrapping_sub(mark);
        let count = if before < BUSY_REQUESTS { before + 1 } else { 1 };
        slot.store(mark + count % BUSY_REQUESTS, Relaxed);
        count == BUSY_REQUESTS
    }
}
