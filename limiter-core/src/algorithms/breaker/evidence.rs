//! What a closed breaker has seen, and whether that is enough to open it.

use std::time::Duration;

use super::config::BreakerConfig;
use crate::values::time::{Moment, nanos};

/// The window slides in this many steps.
const SLICES: usize = 10;
/// A whole window without an answer opens the breaker on a quarter of `min_calls`, and at least this many.
const FEWEST_UNANSWERED: u64 = 5;

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Counts {
    pub(super) calls: u64,
    pub(super) failures: u64,
}

impl Counts {
    fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, failures: self.failures + other.failures }
    }

    /// Whether the ratio opens the breaker, once there are enough calls.
    pub(super) fn is_too_many(self, config: &BreakerConfig) -> bool {
        self.failures as f64 / self.calls.max(config.min_calls) as f64 >= config.failure_ratio
    }
}

/// The calls of the last `window`.
#[derive(Debug, Default)]
pub(super) struct Window {
    /// Newest first.
    slices: [Counts; SLICES],
    pub(super) slice_end: Moment,
}

impl Window {
    /// Returns the number of slices that have passed.
    pub(super) fn slide(&mut self, now: Moment, window: Duration) -> u64 {
        if now < self.slice_end {
            return 0;
        }
        let slice = window / SLICES as u32;
        let passed = nanos(now.since(self.slice_end)) / nanos(slice) + 1;
        if passed < SLICES as u64 {
            self.slices.rotate_right(passed as usize);
            self.slices[..passed as usize].fill(Counts::default());
            self.slice_end = self.slice_end + slice * passed as u32;
        } else {
            *self = Self { slice_end: now + slice, ..Self::default() };
        }
        passed
    }

    /// Forgets the calls, and keeps the time.
    pub(super) fn clear(&mut self) {
        self.slices = Default::default();
    }

    pub(super) fn count(&mut self, counts: Counts) {
        self.slices[0] = self.slices[0].plus(counts);
    }

    pub(super) fn total(&self) -> Counts {
        self.slices.into_iter().fold(Counts::default(), Counts::plus)
    }

    pub(super) fn is_outage(&self, config: &BreakerConfig) -> bool {
        let total = self.total();
        total.calls >= config.min_calls && total.is_too_many(config)
    }
}

/// The calls since the last success. It shows an outage in which calls are too slow or too few to
/// fill the window, or are given up before they can fail.
#[derive(Debug, Default)]
pub(super) struct Streak {
    failures: u64,
    /// The failed and abandoned calls since the last pause of a window in which none was running.
    pub(super) unanswered: u64,
    first_ended: Moment,
    last_ended: Moment,
    /// Once a stream has broken, it takes a whole answer to end the streak, and not just a head.
    pub(super) has_broken_stream: bool,
}

impl Streak {
    /// Counts a call that `started` and has now failed, or else been abandoned.
    pub(super) fn count(&mut self, failed: bool, started: Moment, window: Duration, now: Moment) {
        if self.unanswered == 0 || started.since(self.last_ended) >= window {
            (self.unanswered, self.first_ended) = (0, now);
        }
        self.failures += u64::from(failed);
        (self.unanswered, self.last_ended) = (self.unanswered + 1, now);
    }

    pub(super) fn is_outage(&self, config: &BreakerConfig) -> bool {
        config.consecutive_failures.is_some_and(|enough| self.failures >= enough)
            || (self.unanswered >= FEWEST_UNANSWERED.max(config.min_calls / 4)
                && self.last_ended.since(self.first_ended) >= config.window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WINDOW: Duration = Duration::from_secs(10);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(100_000 + millis)
    }

    #[test]
    fn the_window_slides_in_whole_slices_and_starts_afresh_after_ten() {
        for (now, passed, end) in
            [(999, 0, 1_000), (1_000, 1, 2_000), (9_500, 9, 10_000), (10_500, 10, 11_500)]
        {
            let mut window = Window { slice_end: at(1_000), ..Window::default() };
            assert_eq!((window.slide(at(now), WINDOW), window.slice_end), (passed, at(end)));
        }
    }

    #[test]
    fn a_window_without_an_answer_is_an_outage_from_five_calls_or_a_quarter_of_the_minimum() {
        for (min_calls, calls, last, expected) in [
            (4, 5, 10_000, true),
            (4, 4, 10_000, false),
            (4, 5, 9_999, false),
            (40, 10, 10_000, true),
            (40, 9, 10_000, false),
        ] {
            let mut streak = Streak::default();
            (1..calls).for_each(|_| streak.count(false, at(0), WINDOW, at(0)));
            streak.count(false, at(0), WINDOW, at(last));
            let config = BreakerConfig::new().window(WINDOW).min_calls(min_calls);
            assert_eq!(streak.is_outage(&config), expected, "{calls} of {min_calls}, until {last}");
        }
    }

    #[test]
    fn a_window_without_a_call_restarts_the_unanswered_but_not_the_failures() {
        for (started, unanswered) in [(9_999, 2), (10_000, 1)] {
            let mut streak = Streak::default();
            streak.count(true, at(0), WINDOW, at(0));
            streak.count(true, at(started), WINDOW, at(20_000));
            assert_eq!((streak.unanswered, streak.failures), (unanswered, 2));
        }
    }
}
