//! The timestamps of logs.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

/// 2200 is later than any log, and well within a gate's clock.
const LATEST: Duration = Duration::from_secs(7_258_118_400);

/// Reads timestamps. Most are the same text as the one before.
#[derive(Default)]
pub(super) struct Times {
    last: String,
    value: Option<SystemTime>,
}

impl Times {
    /// As Apache and nginx write it, RFC 3339, or a number since 1970. A time without a zone is in UTC.
    pub(super) fn read(&mut self, text: &str) -> Option<SystemTime> {
        if text != self.last {
            text.clone_into(&mut self.last);
            self.value = parse(text.trim());
        }
        self.value
    }
}

fn parse(text: &str) -> Option<SystemTime> {
    let time = match text.as_bytes().get(2) {
        Some(b'/') => {
            let (civil, zone) = text.split_once(' ').unwrap_or((text, "+0000"));
            let text = format!("{civil} {}", zone.replace(':', ""));
            Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", text).ok()?
        }
        _ => {
            if let Ok(number) = text.parse() {
                return from_number(number);
            }
            let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
            text.parse().ok().or_else(in_utc)?
        }
    };
    since_1970(time.as_duration().try_into().ok()?)
}

/// Seconds, milliseconds, microseconds or nanoseconds, whichever gives a time before [`LATEST`].
pub(super) fn from_number(number: f64) -> Option<SystemTime> {
    [1.0, 1e3, 1e6, 1e9].into_iter().find_map(|unit| {
        // A double has no digits to spare below a microsecond.
        since_1970(Duration::from_micros(
            (number >= 0.0).then_some((number / unit * 1e6).round() as u64)?,
        ))
    })
}

fn since_1970(time: Duration) -> Option<SystemTime> {
    (time < LATEST).then(|| SystemTime::UNIX_EPOCH + time)
}
