//! The periods of a calendar in a time zone.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use parking_lot::Mutex;

use super::error::ConfigError;

const SECOND: u64 = 1_000_000_000;

/// The period with which a [calendar quota](crate::Quota::calendar) starts again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum CalendarUnit {
    Minute,
    Hour,
    Day,
    /// It starts on Monday.
    Week,
    Month,
    Year,
}

impl CalendarUnit {
    const ALL: [Self; 6] =
        [Self::Minute, Self::Hour, Self::Day, Self::Week, Self::Month, Self::Year];

    /// Its length as a rate is read, in which a month has 30 days and a year 365.
    pub(crate) const fn nominal(self) -> Duration {
        const DAY: u64 = 86_400;
        Duration::from_secs([60, 3_600, DAY, 7 * DAY, 30 * DAY, 365 * DAY][self as usize])
    }

    /// The unit whose [nominal](Self::nominal) length is `length`.
    pub(crate) fn of(length: Duration) -> Option<Self> {
        Self::ALL.into_iter().find(|unit| unit.nominal() == length)
    }
}

/// One period, in nanoseconds since 1970. The end belongs to the next one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Period {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl Period {
    /// The bits of a packed period that hold its length in seconds, enough for two years.
    const LENGTH_BITS: u32 = 26;

    fn of_seconds(start: u64, end: u64) -> Self {
        Self { start: start.saturating_mul(SECOND), end: end.saturating_mul(SECOND) }
    }

    fn pack(self) -> u64 {
        (self.start / SECOND) << Self::LENGTH_BITS | ((self.end - self.start) / SECOND)
    }

    #[inline]
    fn unpack(packed: u64) -> Self {
        let start = packed >> Self::LENGTH_BITS;
        Self::of_seconds(start, start + packed % (1 << Self::LENGTH_BITS))
    }
}

/// A time zone. Each is loaded once and kept, so that a quota can refer to it and still be `Copy`.
pub(crate) struct Zone {
    rules: TimeZone,
    /// By unit, the periods that were last worked out, packed. Redis is told of three at a time.
    recent: [[AtomicU64; 4]; CalendarUnit::ALL.len()],
    next_recent: AtomicUsize,
}

impl Zone {
    fn new(rules: TimeZone) -> Self {
        Self { rules, recent: Default::default(), next_recent: 0.into() }
    }

    #[inline]
    pub(crate) fn utc() -> &'static Self {
        static UTC: LazyLock<Zone> = LazyLock::new(|| Zone::new(TimeZone::UTC));
        &UTC
    }

    /// The zone with this IANA name, in any letter case.
    pub(crate) fn named(name: &str) -> Result<&'static Self, ConfigError> {
        static LOADED: Mutex<Vec<&'static Zone>> = Mutex::new(Vec::new());
        let name = name.trim().replace(' ', "_");
        let mut loaded = LOADED.lock();
        if let Some(zone) = loaded.iter().find(|zone| zone.name().eq_ignore_ascii_case(&name)) {
            return Ok(zone);
        }
        let rules = TimeZone::get(&name).ok().filter(|rules| rules.iana_name().is_some());
        let zone = Box::leak(Box::new(Self::new(rules.ok_or_else(|| unknown_zone(&name))?)));
        loaded.push(zone);
        Ok(zone)
    }

    pub(crate) fn name(&self) -> &str {
        self.rules.iana_name().unwrap_or("UTC")
    }

    /// The period that holds `time`, in nanoseconds since 1970.
    #[inline]
    pub(crate) fn period_at(&self, unit: CalendarUnit, time: u64) -> Period {
        let mut recent =
            self.recent[unit as usize].iter().map(|own| Period::unpack(own.load(Relaxed)));
        let known = recent.find(|period| (period.start..period.end).contains(&time));
        known.unwrap_or_else(|| self.compute_period(unit, time))
    }

    #[cold]
    fn compute_period(&self, unit: CalendarUnit, time: u64) -> Period {
        let second = time / SECOND;
        let bounds = Timestamp::from_second(second.cast_signed()).and_then(|at| match unit {
            CalendarUnit::Minute | CalendarUnit::Hour => self.by_the_clock(unit, at),
            _ => self.by_the_date(unit, at),
        });
        // Neither fails before the year 9999, and `time` ends in 2554.
        let [start, end] =
            bounds.map_or([second, second + 1], |b| b.map(|s| s.max(0).cast_unsigned()));
        let (period, recent) = (Period::of_seconds(start, end), &self.recent[unit as usize]);
        recent[self.next_recent.fetch_add(1, Relaxed) % recent.len()].store(period.pack(), Relaxed);
        period
    }

    /// A change of the clocks ends a minute or an hour, so an hour that comes twice is two periods.
    fn by_the_clock(&self, unit: CalendarUnit, at: Timestamp) -> Result<[i64; 2], jiff::Error> {
        let length = unit.nominal().as_secs().cast_signed();
        let local = at.as_second() + i64::from(self.rules.to_offset(at).seconds());
        let start = at.as_second() - local.rem_euclid(length);
        let changed = self.rules.preceding(at.checked_add(1.second())?).next();
        let changes = self.rules.following(at).next();
        let [changed, changes] =
            [changed, changes].map(|own| own.map(|c| c.timestamp().as_second()));
        Ok([
            start.max(changed.unwrap_or(i64::MIN)),
            (start + length).min(changes.unwrap_or(i64::MAX)),
        ])
    }

    fn by_the_date(&self, unit: CalendarUnit, at: Timestamp) -> Result<[i64; 2], jiff::Error> {
        let today = self.rules.to_datetime(at).date();
        let (first, step) = match unit {
            CalendarUnit::Year => (today.first_of_year(), 1.year()),
            CalendarUnit::Month => (today.first_of_month(), 1.month()),
            CalendarUnit::Week => {
                (today.checked_sub(today.weekday().to_monday_zero_offset().days())?, 1.week())
            }
            _ => (today, 1.day()),
        };
        let midnight = |steps: i64| {
            let date = first.checked_add(step.checked_mul(steps)?)?;
            Ok::<_, jiff::Error>(self.rules.to_timestamp(date.into())?.as_second())
        };
        // Clocks that change across midnight can show a date from the period before or after.
        let steps =
            i64::from(at.as_second() >= midnight(1)?) - i64::from(at.as_second() < midnight(0)?);
        Ok([midnight(steps)?, midnight(steps + 1)?])
    }
}

fn unknown_zone(name: &str) -> ConfigError {
    let typed: String = name.chars().take(64).flat_map(char::to_lowercase).collect();
    let distance = |known: &str| {
        let known = known.to_lowercase();
        let city = known.rsplit('/').next().unwrap_or_default();
        strsim::damerau_levenshtein(&typed, &known).min(strsim::damerau_levenshtein(&typed, city))
    };
    let nearest = jiff::tz::db().available().min_by_key(|known| distance(known.as_str()));
    let fix = match nearest.filter(|known| 4 * distance(known.as_str()) < typed.len()) {
        Some(known) => format!("did you mean `{known}`?"),
        None => r#"use a name such as "Europe/Berlin" or "UTC""#.to_owned(),
    };
    ConfigError::new(
        "time_zone",
        format_args!("unknown time zone `{}`; {fix}", name.escape_debug()),
    )
}

impl PartialEq for Zone {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl fmt::Debug for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
