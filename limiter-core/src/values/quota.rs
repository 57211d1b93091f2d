//! How much may pass, and how fast.

use std::time::Duration;

use super::calendar::{CalendarUnit, Period, Zone};
use super::error::{ConfigError, require};
use super::rate::{Rate, WrittenRate};
use super::time::{Moment, nanos};

/// Time in a unit chosen per quota so that both a nanosecond and the refill of one token are whole
/// numbers. All bucket arithmetic is therefore exact. For the other algorithms a tick is a token.
pub(crate) type Ticks = u128;

/// The longest that an empty bucket may take to refill. It keeps every time within the integers
/// that Lua holds exactly.
const MAX_REFILL: Duration = Duration::from_secs(100 * 365 * 86_400);
/// The backlog at which debt saturates: 146 years.
const MAX_BACKLOG_NANOS: u128 = 1 << 62;
/// The largest integer that a structured header field can carry.
const MAX_TOKENS: u64 = 999_999_999_999_999;
const MAX_PER_NANOSECOND: u128 = 1_000;
/// Redis keeps a key's places in one value, which each request rewrites.
const MAX_IN_FLIGHT: u64 = 10_000;

/// How much a key may spend, and by which algorithm that is counted. It [parses](#impl-FromStr-for-Quota)
/// from text.
///
/// Over any time `t`, a bucket passes at most `burst + rate × t`: 60 a minute with the default burst of
/// 60 lets 119 through in the first minute. For at most 60 in any minute, use a
/// [sliding window](Self::sliding_window).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    /// Ticks in a nanosecond.
    pub(crate) per_nano: u32,
    /// Ticks that one token takes to refill.
    pub(crate) interval: u64,
    /// Ticks that an empty bucket takes to refill.
    pub(crate) room: Ticks,
    /// `room` in whole tokens.
    burst: u64,
    /// The rate as it was given: `count` in `period` nanoseconds.
    count: u64,
    pub(crate) period: u64,
    pub(crate) algorithm: Algorithm,
    /// For a calendar, the unit that `period` stands for.
    unit: CalendarUnit,
    /// For a calendar; `None` is UTC, unless its limit has a zone.
    pub(crate) zone: Option<&'static Zone>,
}

/// How a limit counts. `algorithms::bucket` has the first two, and `algorithms::tally` the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    TokenBucket,
    LeakyBucket,
    SlidingWindow,
    Calendar,
    Concurrency,
    /// The bans of a limit, which are kept beside it.
    Ban,
}

impl Quota {
    /// The quota of every limit's bans.
    pub(crate) const BAN: Self = Self::tally(Algorithm::Ban, 1_023, 0);

    /// The quota under which a limit with bans counts the holds of the whole fleet, as places that never run out.
    pub(crate) const HOLDS: Self = Self::tally(Algorithm::Concurrency, MAX_TOKENS, 0);

    /// `count` requests every `period`, of which all `count` may come at once.
    ///
    /// # Errors
    ///
    /// If either is zero or out of range.
    pub fn token_bucket(count: u64, period: Duration) -> Result<Self, ConfigError> {
        require_rate(count, period)?;
        let too_fast = u128::from(count) > period.as_nanos() * MAX_PER_NANOSECOND;
        require(!too_fast, "rate", "must be at most 1,000,000,000,000 a second")?;
        let common = gcd(count, nanos(period));
        let per_nano = u32::try_from(count / common).map_err(|_| {
            ConfigError::new("rate", "a count above 4,294,967,295 must be rounder; end it in zeros")
        })?;
        let interval = nanos(period) / common;
        let room = Ticks::from(count) * Ticks::from(interval);
        Ok(Self {
            per_nano,
            interval,
            room,
            ..Self::tally(Algorithm::TokenBucket, count, nanos(period))
        })
    }

    /// At most `count` requests in any stretch of `length`. It is exact up to a count of 128, and beyond
    /// that may refuse slightly early.
    ///
    /// # Errors
    ///
    /// If either is zero or out of range.
    pub fn sliding_window(count: u64, length: Duration) -> Result<Self, ConfigError> {
        require_rate(count, length)?;
        Ok(Self::tally(Algorithm::SlidingWindow, count, nanos(length)))
    }

    /// `count` requests in each period of the calendar, in UTC unless a
    /// [time zone](Self::in_time_zone) is set.
    ///
    /// # Errors
    ///
    /// If `count` is zero or has over 15 digits.
    pub fn calendar(count: u64, unit: CalendarUnit) -> Result<Self, ConfigError> {
        require_rate(count, unit.nominal())?;
        Ok(Self { unit, ..Self::tally(Algorithm::Calendar, count, nanos(unit.nominal())) })
    }

    /// At most `in_flight` requests at a time. Each holds its place with a [`Permit`](crate::Permit).
    ///
    /// # Errors
    ///
    /// Unless `in_flight` is from 1 to 10,000.
    pub fn concurrency(in_flight: u64) -> Result<Self, ConfigError> {
        require((1..=MAX_IN_FLIGHT).contains(&in_flight), "in_flight", "must be from 1 to 10,000")?;
        Ok(Self::tally(Algorithm::Concurrency, in_flight, 0))
    }

    /// A quota whose ticks are tokens, as for every algorithm but the buckets. `period` is in nanoseconds.
    const fn tally(algorithm: Algorithm, count: u64, period: u64) -> Self {
        let (room, unit) = (count as Ticks, CalendarUnit::Day);
        Self {
            per_nano: 1,
            interval: 1,
            room,
            burst: count,
            count,
            period,
            algorithm,
            unit,
            zone: None,
        }
    }

    /// The quota that a rate in text stands for under `algorithm`, which is neither a leaky bucket nor
    /// concurrency.
    pub(crate) fn written(algorithm: Algorithm, written: WrittenRate) -> Result<Self, ConfigError> {
        let Rate { count, period } = written.rate;
        let whole = r#"only a bucket takes a fraction; write a whole count, such as "17/100s""#;
        match (algorithm, written.whole_part) {
            (Algorithm::SlidingWindow | Algorithm::Calendar, Some(_)) => {
                Err(ConfigError::new("rate", whole))
            }
            (Algorithm::SlidingWindow, _) => Self::sliding_window(count, period),
            (Algorithm::Calendar, _) => {
                // Thirty days are not a month, though 24 hours are taken for a day.
                let is_meant = |unit: &CalendarUnit| {
                    written.is_one_unit || !matches!(unit, CalendarUnit::Month | CalendarUnit::Year)
                };
                Self::calendar(
                    count,
                    CalendarUnit::of(period).filter(is_meant).ok_or_else(no_unit)?,
                )
            }
            (_, whole_part) => {
                Self::token_bucket(count, period)?.with_burst(whole_part.unwrap_or(count).max(1))
            }
        }
    }

    /// Sets a calendar's time zone, by its IANA name such as `Europe/Berlin`.
    ///
    /// # Errors
    ///
    /// If the zone is unknown, or this is not a calendar quota.
    pub fn in_time_zone(self, name: &str) -> Result<Self, ConfigError> {
        let only = r#"only a calendar has one; remove it, or set algorithm = "calendar""#;
        require(self.algorithm == Algorithm::Calendar, "time_zone", only)?;
        Ok(Self { zone: Some(Zone::named(name)?), ..self })
    }

    /// These numbers under the algorithm of `limit`, with its time zone or queue if this has none.
    pub(crate) fn adapted_to(self, limit: &Self) -> Result<Self, ConfigError> {
        let Rate { count, period } = self.rate();
        let quota = match limit.algorithm {
            algorithm if algorithm == self.algorithm => self,
            _ if self.is_concurrency() || limit.is_concurrency() => {
                return Err(ConfigError::new(
                    "",
                    "a rate and a number in flight cannot stand for each other",
                ));
            }
            Algorithm::LeakyBucket => Self::leaky_bucket(count, period, limit.burst - 1)?,
            Algorithm::SlidingWindow => Self::sliding_window(count, period)?,
            Algorithm::Calendar => {
                Self::calendar(count, CalendarUnit::of(period).ok_or_else(no_unit)?)?
            }
            _ => Self::token_bucket(count, period)?,
        };
        Ok(Self { zone: quota.zone.or(limit.zone), ..quota })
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
    /// If `burst` is zero or would take over 100 years to refill, or this is not a token bucket.
    pub fn with_burst(self, burst: u64) -> Result<Self, ConfigError> {
        require(!self.is_leaky(), "burst", "a leaky bucket has none; set `queue` or `max_wait`")?;
        require(self.is_bucket(), "burst", "only a token bucket has one; remove it")?;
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

    /// The largest cost that can ever pass: a token bucket's burst, a leaky bucket's queue plus 1, or the
    /// count of another algorithm.
    #[inline]
    pub const fn burst(&self) -> u64 {
        self.burst
    }

    /// The kind of state that it keeps, as the keys in Redis name it. What was spent carries over between
    /// two quotas only if this is the same.
    pub(crate) fn state_kind(&self) -> &'static str {
        match self.algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => "bucket",
            Algorithm::SlidingWindow => "window",
            Algorithm::Calendar => "calendar",
            Algorithm::Concurrency if *self == Self::HOLDS => "holds",
            Algorithm::Concurrency => "places",
            Algorithm::Ban => "ban",
        }
    }

    pub(crate) fn rate(&self) -> Rate {
        Rate { count: self.count, period: Duration::from_nanos(self.period) }
    }

    /// Zero for a quota without a rate.
    pub(crate) fn per_second(&self) -> f64 {
        if self.is_concurrency() {
            0.0
        } else {
            self.count as f64 / self.rate().period.as_secs_f64()
        }
    }

    /// The calendar's period that holds `time`, in nanoseconds since 1970.
    #[inline]
    pub(crate) fn period_at(&self, time: u64) -> Period {
        self.zone.unwrap_or_else(Zone::utc).period_at(self.unit, time)
    }

    /// Whether its state is a bucket. Otherwise it is a tally.
    #[inline]
    pub(crate) fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    #[inline]
    pub(crate) fn is_concurrency(&self) -> bool {
        self.algorithm == Algorithm::Concurrency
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

fn require_rate(count: u64, period: Duration) -> Result<(), ConfigError> {
    require(count > 0, "rate", "the count must be at least 1")?;
    require(count <= MAX_TOKENS, "rate", "the count must have at most 15 digits")?;
    require(!period.is_zero(), "rate", "the period must be longer than zero")?;
    require(period <= MAX_REFILL, "rate", "the period must be at most 100 years")
}

fn no_unit() -> ConfigError {
    let fix = r#"for another length, set algorithm = "sliding_window""#;
    ConfigError::new(
        "rate",
        format_args!("a calendar counts by the minute, hour, day, week, month or year; {fix}"),
    )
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
