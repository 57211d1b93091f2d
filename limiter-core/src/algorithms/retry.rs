//! How often, and how soon, failed calls are made again.

use std::time::Duration;

use crate::values::error::{ConfigError, require};
use crate::values::time::{Moment, nanos};

/// The longest backoff. Without a `timeout`, no retry waits longer for anything else either.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_ATTEMPTS: u64 = 10;

/// The budget looks back two seconds. A longer memory would let healthy traffic pay for a storm of retries
/// at the start of an outage.
const SLICE: Duration = Duration::from_millis(250);
const SLICES: usize = 8;
/// The retries allowed in that time beyond the budget, so that a quiet backend has some.
const SPARE_RETRIES: u64 = 5;

/// The settings of a backend's retries: its `retry` table.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct RetryConfig {
    pub(crate) attempts: u64,
    pub(crate) budget: f64,
    pub(crate) backoff: Duration,
}

impl RetryConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self { attempts: 3, budget: 0.1, backoff: Duration::from_millis(100) }
    }

    /// The most attempts at one call, the first included; 1 retries nothing. Default 3.
    pub fn attempts(self, attempts: u64) -> Self {
        Self { attempts, ..self }
    }

    /// The most retries, as a share of the calls, beyond a few a second. Default 0.1.
    pub fn budget(self, budget: f64) -> Self {
        Self { budget, ..self }
    }

    /// The first retry waits a random time up to this, and each further one up to twice as long.
    /// Default 100 ms.
    pub fn backoff(self, backoff: Duration) -> Self {
        Self { backoff, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let attempts = "must be from 1 to 10; the first attempt counts too";
        require((1..=MAX_ATTEMPTS).contains(&self.attempts), "attempts", attempts)?;
        let budget = "must be from 0 to 1; 0.1 allows one retry for ten calls";
        require((0.0..=1.0).contains(&self.budget), "budget", budget)?;
        let is_usable = (Duration::from_millis(1)..=MAX_WAIT).contains(&self.backoff);
        require(is_usable, "backoff", "must be from 1ms to 10s")
    }

    /// The longest backoff after this many attempts.
    pub(crate) fn max_backoff(&self, attempts: u64) -> Duration {
        let doublings = attempts.saturating_sub(1).min(MAX_ATTEMPTS);
        self.backoff.saturating_mul(1 << doublings).min(MAX_WAIT)
    }
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self::new()
    }
}

/// The latest calls and retries.
#[derive(Debug, Default)]
pub(crate) struct RetryBudget {
    slices: [Slice; SLICES],
    /// The number of the latest slice, counted from the clock's start.
    latest: u64,
}

#[derive(Debug, Default, Clone, Copy)]
struct Slice {
    calls: u64,
    retries: u64,
}

impl RetryBudget {
    /// Counts a first attempt.
    pub(crate) fn count_call(&mut self, now: Moment) {
        self.slice_at(now).calls += 1;
    }

    /// Counts a retry, unless that would make them more than `share` of the calls.
    pub(crate) fn take_retry(&mut self, share: f64, now: Moment) -> bool {
        self.slice_at(now);
        let calls: u64 = self.slices.iter().map(|slice| slice.calls).sum();
        let retries: u64 = self.slices.iter().map(|slice| slice.retries).sum();
        let fits = retries < SPARE_RETRIES + (calls as f64 * share) as u64;
        self.slice_at(now).retries += u64::from(fits);
        fits
    }

    /// Empties the slices that `now` has reached. A clock that has gone back stays in the latest.
    fn slice_at(&mut self, now: Moment) -> &mut Slice {
        let index = |number: u64| (number % SLICES as u64) as usize;
        let number = self.latest.max(now.0 / nanos(SLICE));
        for reached in (self.latest + 1..=number).take(SLICES) {
            self.slices[index(reached)] = Slice::default();
        }
        self.latest = number;
        &mut self.slices[index(number)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(millis: u64) -> Moment {
        Moment(millis * 1_000_000)
    }

    fn retries(budget: &mut RetryBudget, now: Moment) -> usize {
        (0..10_000).take_while(|_| budget.take_retry(0.1, now)).count()
    }

    #[test]
    fn calls_pay_for_retries_for_two_seconds() {
        let mut budget = RetryBudget::default();
        assert_eq!(retries(&mut budget, at(0)), 5);
        (0..200).for_each(|_| budget.count_call(at(100)));
        assert_eq!(retries(&mut budget, at(1_999)), 20);
        assert_eq!(retries(&mut budget, at(2_000)), 0);
        assert_eq!(retries(&mut budget, at(500)), 0);
        assert_eq!(retries(&mut budget, at(3_600_000)), 5);
    }

    #[test]
    fn the_backoff_doubles_up_to_ten_seconds() {
        let config = RetryConfig::new().backoff(Duration::from_secs(3));
        assert_eq!([1, 2, 3, 99].map(|made| config.max_backoff(made).as_secs()), [3, 6, 10, 10]);
    }

    #[test]
    fn each_setting_has_its_range() {
        let (config, ms, nano) =
            (RetryConfig::new(), Duration::from_millis(1), Duration::from_nanos(1));
        for (field, configs) in [
            ("attempts", [0, 1, 10, 11].map(|attempts| config.attempts(attempts))),
            ("budget", [-0.01, 0.0, 1.0, 1.01].map(|budget| config.budget(budget))),
            (
                "backoff",
                [ms - nano, ms, MAX_WAIT, MAX_WAIT + nano].map(|wait| config.backoff(wait)),
            ),
        ] {
            let errors = configs.map(|config| config.validate().err());
            let fields = errors.each_ref().map(|error| error.as_ref().map(ConfigError::field));
            assert_eq!(fields, [Some(field), None, None, Some(field)]);
        }
    }

    #[test]
    fn each_quarter_second_is_forgotten_in_its_turn() {
        let mut budget = RetryBudget::default();
        assert_eq!(retries(&mut budget, at(250)), 5);
        (0..30).for_each(|_| budget.count_call(at(500)));
        assert_eq!(
            [500, 2_249, 2_250, 4_249, 4_250].map(|now| retries(&mut budget, at(now))),
            [3, 0, 5, 0, 5]
        );
    }

    proptest! {
        #![proptest_config(limiter_testkit::proptest_config(64))]

        #[test]
        fn no_retry_is_beyond_the_share_of_the_last_two_seconds(
            share in 0.0..1.0,
            steps in prop::collection::vec((0..40_u64, any::<bool>()), 1..600),
        ) {
            let (mut budget, mut now) = (RetryBudget::default(), 0);
            let (mut calls, mut retries) = (Vec::new(), Vec::new());
            for (gap, is_call) in steps {
                now += gap;
                if is_call {
                    budget.count_call(at(now));
                    calls.push(now);
                } else if budget.take_retry(share, at(now)) {
                    retries.push(now);
                    let within = |times: &[u64], span| {
                        times.iter().filter(|time| now - **time < span).count() as f64
                    };
                    prop_assert!(within(&retries, 1_750) <= 5.0 + share * within(&calls, 2_000));
                }
            }
        }
    }
}
