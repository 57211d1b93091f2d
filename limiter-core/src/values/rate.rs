//! Rates and durations, read as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::error::ConfigError;

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 86_400 * SECOND;

/// Nanoseconds and spellings, longest unit first. The first spelling is the one printed.
const UNITS: [(u64, &[&str]); 10] = [
    (365 * DAY, &["year", "years", "y", "yr"]),
    (30 * DAY, &["month", "months", "mo"]),
    (7 * DAY, &["week", "weeks", "w", "wk"]),
    (DAY, &["day", "days", "d"]),
    (3_600 * SECOND, &["h", "hour", "hours", "hr", "hrs"]),
    (60 * SECOND, &["min", "minute", "minutes", "m", "mins"]),
    (SECOND, &["s", "second", "seconds", "sec", "secs"]),
    (1_000_000, &["ms", "millisecond", "milliseconds", "msec", "millis"]),
    (1_000, &["us", "µs", "μs", "microsecond", "microseconds"]),
    (1, &["ns", "nanosecond", "nanoseconds"]),
];

/// A count and the period that it refills in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Rate {
    pub(crate) count: u64,
    pub(crate) period: Duration,
}

/// A rate, with what its text says beyond the numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WrittenRate {
    /// A fraction is scaled away: `0.17/s` is 17 in 100 seconds.
    pub(crate) rate: Rate,
    /// If the count had a fraction, what stood before it.
    pub(crate) whole_part: Option<u64>,
    /// Whether the period was one of a unit, such as `month` but not `30days`.
    pub(crate) is_one_unit: bool,
}

impl FromStr for WrittenRate {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let unreadable = |problem: &str| {
            let text = text.escape_debug();
            let fix = r#"write a count and a period, such as "100/s" or "5/10min""#;
            ConfigError::new("rate", format_args!("`{text}` {problem}; {fix}"))
        };
        let lower = text.to_lowercase();
        let (count, period) = ["/", "per", "every"]
            .into_iter()
            .find_map(|separator| lower.split_once(separator))
            .ok_or_else(|| unreadable("has no period"))?;
        let count = ["requests", "request", "reqs", "req", "r"]
            .into_iter()
            .find_map(|noun| count.trim_end().strip_suffix(noun))
            .unwrap_or(count);
        let (whole, fraction) = count.trim().split_once('.').unwrap_or((count.trim(), ""));
        let whole =
            if whole.is_empty() && !fraction.is_empty() { Some(0) } else { whole_number(whole) };
        let whole = whole.ok_or_else(|| unreadable("has no count"))?;
        if whole > 0 && fraction.len() == 3 && fraction.ends_with('0') {
            return Err(unreadable(
                "could have thousands or a fraction, so leave out the point or the last 0",
            ));
        }
        let period = period.trim();
        let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
        let is_one_unit =
            period.strip_prefix('1').unwrap_or(period).trim().chars().all(char::is_alphabetic);
        let period =
            parse_duration(&format!("{one}{period}")).map_err(|error| error.within("rate"))?;
        let fraction = fraction.trim_end_matches('0');
        let scaled = || {
            let times = 10_u32.checked_pow(fraction.len().try_into().ok()?)?;
            let count = scale(&format!("{whole}.{fraction}"), times.into())?;
            Some(Rate { count, period: period.checked_mul(times)? })
        };
        let rate = scaled().ok_or_else(|| unreadable("has a count that cannot be read"))?;
        Ok(Self { rate, whole_part: (!fraction.is_empty()).then_some(whole), is_one_unit })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match in_largest_unit(self.period) {
            (1, unit) => write!(f, "{}/{unit}", self.count),
            (many, unit) => write!(f, "{}/{many}{unit}", self.count),
        }
    }
}

/// Prints a duration in the form that [`parse_duration`] reads.
pub(crate) struct Span(pub(crate) Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, unit) = in_largest_unit(self.0);
        write!(f, "{count}{unit}")
    }
}

fn in_largest_unit(span: Duration) -> (u128, &'static str) {
    let nanos = span.as_nanos();
    UNITS
        .iter()
        .map(|(unit, names)| (u128::from(*unit), names[0]))
        .find(|(unit, _)| nanos >= *unit && nanos.is_multiple_of(*unit))
        .map_or((0, "s"), |(unit, name)| (nanos / unit, name))
}

/// Digits, which may be grouped in threes. `1,5` is refused: it is 1.5 in much of the world.
pub(crate) fn whole_number(text: &str) -> Option<u64> {
    let mut groups = text.split(|c: char| c == ',' || c.is_whitespace());
    let mut digits = groups.next().filter(|first| !first.is_empty())?.replace('_', "");
    for group in groups {
        digits.push_str(Some(group).filter(|group| group.len() == 3)?);
    }
    digits.parse().ok()
}

/// Reads a duration as the configuration file does: `200ms`, `2.5 s`, `1h 30min`, `7 Days`.
///
/// `m` is always minutes, a month is 30 days and a year is 365.
///
/// # Errors
///
/// If a number or its unit is missing, or the unit is unknown.
pub fn parse_duration(text: &str) -> Result<Duration, ConfigError> {
    let unreadable = || {
        let fix = r#"write a number and a unit, such as "200ms" or "2.5s""#;
        ConfigError::new("", format_args!("`{}` is not a duration; {fix}", text.escape_debug()))
    };
    let lower = text.to_lowercase();
    let mut rest = lower.trim();
    let mut total = 0_u64;
    loop {
        let (number, tail) = split_while(rest, |c| c.is_ascii_digit() || c == '.' || c == '_');
        let (name, tail) = split_while(tail, char::is_alphabetic);
        if number.is_empty() || name.is_empty() {
            return Err(unreadable());
        }
        let (unit, _) = UNITS.iter().find(|(_, names)| names.contains(&name)).ok_or_else(|| {
            ConfigError::unknown("", "unit", name, UNITS.iter().flat_map(|unit| unit.1).copied())
        })?;
        let part = scale(&number.replace('_', ""), *unit);
        total = part.and_then(|part| total.checked_add(part)).ok_or_else(unreadable)?;
        rest = tail;
        if rest.is_empty() {
            return Ok(Duration::from_nanos(total));
        }
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    let (head, tail) = text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()));
    (head, tail.trim_start())
}

/// `decimal × unit` in integers, since a float would make 0.1 s inexact.
fn scale(decimal: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit.into())? / divisor).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_read_as_people_type_them() {
        for (text, count, millis) in [
            ("100/s", 100, 1_000),
            (" 100 Per Second ", 100, 1_000),
            ("100r/s", 100, 1_000),
            ("60R/M", 60, 60_000),
            ("5 / 10 MIN", 5, 600_000),
            ("1/2.5s", 1, 2_500),
            ("1,000 requests per day", 1_000, 86_400_000),
            ("1_000\u{a0}/\u{a0}1h 30m", 1_000, 5_400_000),
            ("1 every 0.1 seconds", 1, 100),
            ("0.17/s", 17, 100_000),
            (".5/s", 5, 10_000),
            ("2.0/s", 2, 1_000),
            ("0.010/s", 1, 100_000),
            ("1,000.125/s", 1_000_125, 1_000_000),
        ] {
            let expected = Rate { count, period: Duration::from_millis(millis) };
            for text in [text, &expected.to_string()] {
                assert_eq!(text.parse::<WrittenRate>().unwrap().rate, expected, "{text}");
            }
        }
    }

    #[test]
    fn unclear_rates_are_refused() {
        for text in [
            "100",
            "",
            "/s",
            "10.000/s",
            "./s",
            "1.2.3/s",
            "1.-5/s",
            "0.00000000001/s",
            "1,5/s",
            "-1/s",
            "5/",
            "5/10",
            "5/1.2.3s",
            "1/9999999y",
        ] {
            assert_eq!(text.parse::<WrittenRate>().unwrap_err().field(), "rate", "{text}");
        }
        let typo = "5/minuet".parse::<WrittenRate>().unwrap_err();
        assert!(typo.to_string().contains("did you mean `minute`"), "{typo}");
    }
}
