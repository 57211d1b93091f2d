//! Real time from the CPU's counter, which is several times as fast to read as the system's clock.
//!
//! Some machines restart that counter after a suspend. So its readings are held against the system's
//! clock once a second, and whenever one lies before the last such check.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use parking_lot::Mutex;

/// Nanoseconds for which readings are trusted after a check.
const TRUSTED_FOR: u64 = 1_000_000_000;
/// Nanoseconds by which the counters of two cores may differ.
const SKEW: u64 = 1_000_000;

#[derive(Debug)]
pub(super) struct Counter {
    /// Turns the counter's nanoseconds into this clock's, with wrapping.
    offset: AtomicU64,
    /// The earliest time that is trusted: that of the last check, less [`SKEW`].
    trusted_from: AtomicU64,
    /// The last check, on the system's clock and on this one.
    checked: Mutex<(Instant, u64)>,
}

impl Counter {
    /// A clock that reads [`SKEW`] when the counter reads `start`.
    pub(super) fn new(start: u64, system: Instant) -> Self {
        let offset = SKEW.wrapping_sub(start).into();
        Self { offset, trusted_from: 0.into(), checked: Mutex::new((system, SKEW)) }
    }

    /// The time in nanoseconds, from a `counter` of nanoseconds and the `system`'s clock.
    #[inline]
    pub(super) fn now(&self, counter: impl Fn() -> u64, system: impl Fn() -> Instant) -> u64 {
        let trusted_from = self.trusted_from.load(Acquire);
        let now = counter().wrapping_add(self.offset.load(Relaxed));
        if now.wrapping_sub(trusted_from) < TRUSTED_FOR {
            now
        } else {
            self.check(&counter, &system)
        }
    }

    #[cold]
    fn check(&self, counter: &dyn Fn() -> u64, system: &dyn Fn() -> Instant) -> u64 {
        let mut checked = self.checked.lock();
        let (system, counter) = (system(), counter());
        let elapsed = system.saturating_duration_since(checked.0).as_nanos() as u64;
        let (expected, mut now) =
            (checked.1 + elapsed, counter.wrapping_add(self.offset.load(Relaxed)));
        // A counter that is ahead has run through a suspend, and is right. The calibration may be
        // off by a little.
        if expected.wrapping_sub(now).cast_signed() > (SKEW + elapsed / 100).cast_signed() {
            self.offset.store(expected.wrapping_sub(counter), Relaxed);
            now = expected;
        }
        *checked = (system, now);
        self.trusted_from.store(now.saturating_sub(SKEW), Release);
        now
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The seconds since the start that the clock reads after each step: what the counter then says,
    /// and the seconds that the system's clock has counted.
    fn readings(steps: &[(u64, u64)]) -> Vec<u64> {
        let start = Instant::now();
        let clock = Counter::new(1_000 * SECOND, start);
        let read = |&(counter, system): &(u64, u64)| {
            clock.now(|| counter * SECOND, || start + Duration::from_secs(system)) / SECOND
        };
        steps.iter().map(read).collect()
    }

    #[test]
    fn time_goes_on_after_the_counter_restarts() {
        assert_eq!(readings(&[(1_005, 5), (0, 6), (1, 7), (60, 66), (2, 70)]), [5, 6, 7, 66, 70]);
    }

    #[test]
    fn a_restart_that_lands_after_the_start_loses_no_time() {
        assert_eq!(readings(&[(1_005, 5), (1_010, 5_000), (1_012, 5_002)]), [5, 5_000, 5_002]);
    }

    #[test]
    fn a_suspend_that_the_counter_ran_through_counts() {
        assert_eq!(readings(&[(1_005, 5), (4_605, 6), (4_607, 8)]), [5, 3_605, 3_607]);
    }
}
