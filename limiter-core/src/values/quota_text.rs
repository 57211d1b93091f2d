//! A quota in words, such as `100/min, burst 20`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::error::{ConfigError, require};
use super::quota::{Algorithm, Quota};
use super::rate::{WrittenRate, whole_number};

/// Reads a quota as a database or a setting may hold it, which is also how it is printed.
///
/// | Text | Quota |
/// | --- | --- |
/// | `100/min`, or `100/min, burst 20` | A token bucket |
/// | `5/s evenly, queue 20` | A leaky bucket |
/// | `5/15min sliding` | A sliding window |
/// | `10000/month calendar`, or `1/day calendar in Europe/Berlin` | A calendar quota |
/// | `5 in flight` | Concurrency |
impl FromStr for Quota {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        require(text.len() <= 256, "rate", "a quota must be at most 256 bytes")?;
        let text = text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
        let around = |word| {
            let (before, after) = text.split_once(word)?;
            Some([before, after].map(|part| part.trim_matches([' ', ','])))
        };
        let count = |field, text| {
            whole_number(text)
                .ok_or_else(|| ConfigError::new(field, "needs a whole number, such as 20"))
        };
        if let Some([places, ""]) = around("in flight") {
            Self::concurrency(count("in_flight", places)?)
        } else if let Some([rate, "" | "window"]) = around("sliding") {
            Self::written(Algorithm::SlidingWindow, rate.parse()?)
        } else if let Some([rate, zone]) = around("calendar") {
            let quota = Self::written(Algorithm::Calendar, rate.parse()?)?;
            let zone = zone.strip_prefix("in ").unwrap_or(zone);
            if zone.is_empty() { Ok(quota) } else { quota.in_time_zone(zone) }
        } else if let Some([rate, queue]) = around("evenly") {
            let queue = count("queue", queue.trim_start_matches("queue "))?;
            Self::leaky(rate.parse::<WrittenRate>()?.rate, Some(queue), None)
        } else if let Some([rate, burst]) = around("burst") {
            Self::written(Algorithm::TokenBucket, rate.parse()?)?.with_burst(count("burst", burst)?)
        } else {
            Self::written(Algorithm::TokenBucket, text.parse()?)
        }
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, burst) = (self.rate(), self.burst());
        match (self.algorithm, self.zone) {
            (Algorithm::TokenBucket, _) => write!(f, "{rate}, burst {burst}"),
            (Algorithm::LeakyBucket, _) => write!(f, "{rate} evenly, queue {}", burst - 1),
            (Algorithm::SlidingWindow | Algorithm::Ban, _) => write!(f, "{rate} sliding"),
            (Algorithm::Calendar, None) => write!(f, "{rate} calendar"),
            (Algorithm::Calendar, Some(zone)) => write!(f, "{rate} calendar in {}", zone.name()),
            (Algorithm::Concurrency, _) => write!(f, "{burst} in flight"),
        }
    }
}

impl Serialize for Quota {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_are_read_as_people_type_them_and_as_they_are_printed() {
        for (typed, printed) in [
            ("1,000/min", "1000/min, burst 1000"),
            (" 100 per Minute,  BURST 1,500 ", "100/min, burst 1500"),
            ("0.17/s", "17/100s, burst 1"),
            ("2.5/s", "25/10s, burst 2"),
            ("5/s evenly queue 20", "5/s evenly, queue 20"),
            ("5/15min, sliding window", "5/15min sliding"),
            ("10000/month calendar", "10000/month calendar"),
            ("1/day calendar in america/new york", "1/day calendar in America/New_York"),
            ("5 In Flight", "5 in flight"),
        ] {
            let quota: Quota = typed.parse().unwrap();
            assert_eq!((quota.to_string(), printed.parse()), (printed.to_owned(), Ok(quota)));
        }
    }

    #[test]
    fn a_quota_with_no_meaning_names_its_field() {
        for (text, field) in [
            ("many in flight", "in_flight"),
            ("5/s, burst", "burst"),
            ("5/s evenly", "queue"),
            ("0.5/s sliding", "rate"),
            ("5/30days calendar", "rate"),
            ("5/2h calendar", "rate"),
            ("1/day calendar in Berlin", "time_zone"),
        ] {
            assert_eq!(text.parse::<Quota>().unwrap_err().field(), field, "{text}");
        }
    }
}
