//! A time in which a backend takes no calls, and the ramp on which they then resume.

use std::time::Duration;

use crate::values::time::Moment;

const MAX_RAMP: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pause {
    pub(crate) until: Moment,
    /// From `until` on, the share of calls that pass grows evenly from none to all in this time.
    pub(crate) ramp: Duration,
}

/// Where on the ramp one call may go, from 0 to 1. Drawn at random, it spreads a fleet's calls without any
/// agreement between replicas.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RampPoint(f64);

impl RampPoint {
    pub(crate) const START: Self = Self(0.0);
    pub(crate) const END: Self = Self(1.0);

    pub(crate) fn random() -> Self {
        Self(fastrand::f64())
    }
}

impl Pause {
    /// A pause whose ramp is a quarter as long as itself.
    pub(crate) fn of(length: Duration, now: Moment) -> Self {
        Self { until: now + length, ramp: (length / 4).min(MAX_RAMP) }
    }

    /// Both pauses together. A short one never cuts a longer one, or its ramp, short.
    pub(crate) fn merged(self, other: Self) -> Self {
        let until = self.until.max(other.until);
        let end = self.resumes_at(RampPoint::END).max(other.resumes_at(RampPoint::END));
        Self { until, ramp: end.since(until) }
    }

    /// This pause, cut to what one of `max` that begins `now` would be.
    pub(crate) fn capped(self, max: Duration, now: Moment) -> Self {
        let longest = Self::of(max, now);
        Self { until: self.until.min(longest.until), ramp: self.ramp.min(longest.ramp) }
    }

    pub(crate) fn resumes_at(self, point: RampPoint) -> Moment {
        self.until + self.ramp.mul_f64(point.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::default() + Duration::from_secs(seconds)
    }

    fn pause(length: u64, start: u64) -> Pause {
        Pause::of(Duration::from_secs(length), at(start))
    }

    fn span(pause: Pause) -> [Moment; 2] {
        [RampPoint::START, RampPoint::END].map(|point| pause.resumes_at(point))
    }

    #[test]
    fn the_ramp_is_a_quarter_and_at_most_ten_seconds() {
        assert_eq!(span(pause(8, 100)), [at(108), at(110)]);
        assert_eq!(span(pause(300, 0)), [at(300), at(310)]);
    }

    #[test]
    fn a_short_pause_takes_nothing_from_a_long_one() {
        assert_eq!(span(pause(40, 0).merged(pause(4, 1))), [at(40), at(50)]);
        assert_eq!(span(pause(4, 41).merged(pause(40, 0))), [at(45), at(50)]);
        assert_eq!(span(pause(40, 0).merged(pause(4, 60))), [at(64), at(65)]);
    }

    #[test]
    fn calls_resume_all_along_the_ramp() {
        fastrand::seed(1);
        let second = |_| pause(16, 0).resumes_at(RampPoint::random()).since(at(0)).as_secs();
        assert!(std::collections::BTreeSet::from_iter((0..100).map(second)).into_iter().eq(16..20));
    }

    #[test]
    fn a_cap_counts_from_now() {
        let max = Duration::from_secs(4);
        assert_eq!(span(pause(300, 0).capped(max, at(20))), [at(24), at(25)]);
        assert_eq!(pause(4, 0).capped(max, at(2)), pause(4, 0));
    }
}
