//! How much may pass, and how fast.

use std::time::Duration;

use super::error::{ConfigError, require};
use super::rate::Rate;
use super::time::{Moment, nanos};

/// Time in a unit chosen per quota so that both a nanosecond and the refill of one token are whole
/// numbers. All bucket arithmetic is therefore exact.
pub(crate) type Ticks = u128;

/// The longest that an empty bucket may take to refill. It keeps every time within the integers
/// that Lua holds exactly.
const MAX_REFILL: Duration = Duration::from_secs(100 * 365 * 86_400);
/// The backlog at which debt saturates: 146 years.
const MAX_BACKLOG_NANOS: u128 = 1 << 62;
/// The largest integer that a structured header field can carry.
const MAX_TOKENS: u64 = 999_999_999_999_999;
const MAX_PER_NANOSECOND: u128 = 1_000;

/// A rate, and the burst or the wait that is tolerated on top of it.
///
/// Over any time `t`, at most `burst + rate × t` passes: 60 a minute with the default burst of 60
/// lets 119 through in the first minute. For no more than 60 in any minute, set the burst to 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Quota {
    /// Ticks in a nanosecond.
    pub(crate) per_nano: u32,
    /// Ticks that one token takes to refill.
    pub(crate) interval: u64,
    /// Ticks that an empty bucket takes to refill.
    pub(crate) room: Ticks,
    /// `room` in whole tokens.
    burst: u64,
    pub(crate) algorithm: Algorithm,
}

/// How a limit counts. Each is a pure module of `algorithms`; the two buckets share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Algorithm {
    TokenBucket,
    LeakyBucket,
    SlidingWindow,
    Calendar,
    Concurrency,
}

impl Quota {
    /// `count` requests every `period`, of which all `count` may come at once.
    ///
    /// # Errors
    ///
    /// If either is zero or out of range.
    pub fn token_bucket(count: u64, period: Duration) -> Result<Self, ConfigError> {
        require(count > 0, "rate", "the count must be at least 1")?;
        require(count <= MAX_TOKENS, "rate", "the count must have at most 15 digits")?;
        require(!period.is_zero(), "rate", "the period must be longer than zero")?;
        require(period <= MAX_REFILL, "rate", "the period must be at most 100 years")?;
        let too_fast = u128::from(count) > period.as_nanos() * MAX_PER_NANOSECOND;
        require(!too_fast, "rate", "must be at most 1,000,000,000,000 a second")?;
        let common = gcd(count, nanos(period));
        let per_nano = u32::try_from(count / common).map_err(|_| {
            ConfigError::new("rate", "a count above 4,294,967,295 must be rounder; end it in zeros")
        })?;
        let interval = nanos(period) / common;
        let room = Ticks::from(count) * Ticks::from(interval);
        Ok(Self { per_nano, interval, room, burst: count, algorithm: Algorithm::TokenBucket })
    }

    /// `count` requests every `period`, evenly spaced. Up to `queue` requests wait their turn
    /// behind the one that leaves now.
    ///
    /// # Errors
    ///
    /// If `count` or `period` is zero, or any of the three is out of range.
    pub fn leaky_bucket(count: u64, period: Duration, queue: u64) -> Result<Self, ConfigError> {
        Self::leaky(Rate { count, period }, Some(queue), None)
    }

    /// A leaky bucket held to the tighter of its two bounds.
    pub(crate) fn leaky(
        rate: Rate,
        queue: Option<u64>,
        max_wait: Option<Duration>,
    ) -> Result<Self, ConfigError> {
        let quota = Self {
            algorithm: Algorithm::LeakyBucket,
            ..Self::token_bucket(rate.count, rate.period)?
        };
        let by_queue = queue.map(|queue| (quota.ticks_of(queue), "queue"));
        let by_wait = max_wait.map(|wait| (quota.ticks_in(wait), "max_wait"));
        let (wait, field) = by_queue.into_iter().chain(by_wait).min().ok_or_else(|| {
            ConfigError::new("algorithm", "a leaky bucket needs `queue`, `max_wait` or both")
        })?;
        quota.with_room(wait + quota.ticks_of(1), field)
    }

    /// Sets how many requests a token bucket lets through at once.
    ///
    /// # Errors
    ///
    /// If `burst` is zero or would take over 100 years to refill, or the bucket is a leaky one.
    pub fn with_burst(self, burst: u64) -> Result<Self, ConfigError> {
        require(!self.is_leaky(), "burst", "a leaky bucket has none; set `queue` or `max_wait`")?;
        require(burst > 0, "burst", "must be at least 1")?;
        self.with_room(self.ticks_of(burst), "burst")
    }

    fn with_room(self, room: Ticks, field: &str) -> Result<Self, ConfigError> {
        let refills = room <= self.ticks_in(MAX_REFILL);
        require(refills, field, "is too large: at this rate it takes over 100 years")?;
        let burst = self.tokens_in(room);
        require(burst <= MAX_TOKENS, field, "is too large: it must have at most 15 digits")?;
        Ok(Self { room, burst, ..self })
    }

    /// The largest cost that can ever pass: a token bucket's burst, or a leaky bucket's queue plus 1.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.burst
    }

    #[inline]
    pub(crate) fn is_leaky(&self) -> bool {
        self.algorithm == Algorithm::LeakyBucket
    }

    #[inline]
    pub(crate) fn ticks_of(&self, tokens: u64) -> Ticks {
        Ticks::from(tokens) * Ticks::from(self.interval)
    }

    #[inline]
    pub(crate) fn ticks_in(&self, span: Duration) -> Ticks {
        self.ticks_at(Moment(nanos(span)))
    }

    #[inline]
    pub(crate) fn ticks_at(&self, moment: Moment) -> Ticks {
        Ticks::from(moment.0) * Ticks::from(self.per_nano)
    }

    /// The whole tokens in `ticks`. Neither divisor here is ever zero; saying so with `max` lets the compiler drop
    /// a division whose result is not used.
    #[inline]
    pub(crate) fn tokens_in(&self, ticks: Ticks) -> u64 {
        match u64::try_from(ticks) {
            // A 64-bit division is several times as fast, and nearly always enough.
            Ok(ticks) => ticks / self.interval.max(1),
            Err(_) => u64::try_from(ticks / Ticks::from(self.interval.max(1))).unwrap_or(u64::MAX),
        }
    }

    pub(crate) fn duration_of(&self, ticks: Ticks) -> Duration {
        Duration::from_nanos(self.nanos_in(ticks))
    }

    /// `ticks` in nanoseconds, rounded up so that whoever waits this long has waited enough.
    #[inline]
    pub(crate) fn nanos_in(&self, ticks: Ticks) -> u64 {
        match u64::try_from(ticks) {
            Ok(ticks) if self.per_nano == 1 => ticks,
            Ok(ticks) => ticks.div_ceil(self.per_nano.max(1).into()),
            Err(_) => {
                u64::try_from(ticks.div_ceil(self.per_nano.max(1).into())).unwrap_or(u64::MAX)
            }
        }
    }

    #[inline]
    pub(crate) fn max_backlog(&self) -> Ticks {
        MAX_BACKLOG_NANOS * Ticks::from(self.per_nano)
    }

    pub(crate) fn refills_faster_than(&self, other: &Self) -> bool {
        self.ticks_at(Moment(other.interval)) > other.ticks_at(Moment(self.interval))
    }
}

pub(crate) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn zeros_and_extremes_are_errors_that_name_the_field() {
        let field = |quota: Result<Quota, ConfigError>| quota.unwrap_err().field().to_owned();
        let valid = Quota::token_bucket(1, SECOND).unwrap();
        assert_eq!(field(Quota::token_bucket(0, SECOND)), "rate");
        assert_eq!(field(Quota::token_bucket(u64::MAX, SECOND)), "rate");
        assert_eq!(field(Quota::token_bucket(1, Duration::ZERO)), "rate");
        assert_eq!(field(Quota::token_bucket(1, Duration::MAX)), "rate");
        assert_eq!(field(valid.with_burst(0)), "burst");
        assert_eq!(field(valid.with_burst(u64::MAX)), "burst");
        assert_eq!(field(Quota::leaky_bucket(1, SECOND, u64::MAX)), "queue");
    }

    #[test]
    fn a_leaky_bucket_takes_its_tighter_bound() {
        let rate = Rate { count: 5, period: SECOND };
        assert_eq!(Quota::leaky(rate, Some(20), Some(2 * SECOND)).unwrap().burst(), 11);
        assert_eq!(Quota::leaky(rate, Some(3), Some(2 * SECOND)).unwrap().burst(), 4);
    }
}
