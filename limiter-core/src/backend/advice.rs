//! What the headers of a vendor's answer say about when to call again.

use std::time::{Duration, SystemTime};

use jiff::SignedDuration;

/// Headers that give what is left of a quota, and when it starts again.
const QUOTA_HEADERS: [[&str; 2]; 4] = [
    ["x-ratelimit-remaining", "x-ratelimit-reset"],
    ["ratelimit-remaining", "ratelimit-reset"],
    ["x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
    ["x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
];
/// A reset from this on is a Unix time and not a wait, which would be 31 years. From a thousand times as
/// much on, it is one in milliseconds.
const FIRST_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);
/// Resets are rounded up to whole seconds, so one this close may be due at once. Pausing for it after a good
/// answer would waste most of a quota by the second.
const ROUNDING: Duration = Duration::from_secs(1);

/// The wait that an answer asks for, if any. `lines` gives the lines of a header, and `now` is the date here.
pub(crate) fn wait_asked_by<'a, I: Iterator<Item = &'a str>>(
    status: u16,
    lines: impl Fn(&str) -> I,
    now: SystemTime,
) -> Option<Duration> {
    let header = |name| lines(name).next().map(str::trim);
    // Times are on the vendor's clock, which may differ from ours.
    let now = || header("date").and_then(date).unwrap_or(now);
    // On other answers the header tells when to follow a redirect or to poll a job.
    let is_refusal = matches!(status, 403 | 429 | 500..);
    let asked = is_refusal.then(|| retry_after(header("retry-after")?, now)).flatten();
    asked.or_else(|| {
        let pairs = QUOTA_HEADERS.iter().filter(|[left, _]| header(left).is_some_and(is_zero));
        let resets = pairs.filter_map(|[_, reset]| header(reset));
        let resets = resets.chain(lines("ratelimit").flat_map(exhausted_resets));
        let longest = resets.filter_map(|text| reset(text, now)).max();
        longest.filter(|wait| is_refusal || *wait > ROUNDING)
    })
}

fn date(text: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text).ok()
}

fn is_zero(text: &str) -> bool {
    text.trim().parse() == Ok(0.0)
}

/// Whole seconds or a date, as RFC 9110 has it.
fn retry_after(text: &str, now: impl Fn() -> SystemTime) -> Option<Duration> {
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some(Duration::from_secs(text.parse().unwrap_or(u64::MAX)));
    }
    Some(date(text)?.duration_since(now()).unwrap_or_default())
}

/// Seconds, a Unix time, or a duration such as `6m0s`.
fn reset(text: &str, now: impl Fn() -> SystemTime) -> Option<Duration> {
    let Ok(number) = text.trim().parse() else {
        return text.parse::<SignedDuration>().ok()?.try_into().ok();
    };
    let unix_time = match Duration::try_from_secs_f64(number).ok()? {
        wait if wait < FIRST_UNIX_TIME => return Some(wait),
        seconds if seconds < 1_000 * FIRST_UNIX_TIME => seconds,
        milliseconds => milliseconds / 1_000,
    };
    Some(unix_time.saturating_sub(now().duration_since(SystemTime::UNIX_EPOCH).ok()?))
}

/// The resets of the quotas in a `RateLimit` line that have nothing left. Its drafts write them as
/// `"name";r=0;t=5` in a list, or one as `remaining=0, reset=5`.
fn exhausted_resets(line: &str) -> impl Iterator<Item = &str> {
    fn value<'a>(members: &'a str, separator: char, name: &str) -> Option<&'a str> {
        members.split(separator).find_map(|own| own.trim().strip_prefix(name)?.strip_prefix('='))
    }
    let reset = |members, separator, [left, reset]: [&str; 2]| {
        value(members, separator, reset)
            .filter(|_| value(members, separator, left).is_some_and(is_zero))
    };
    let listed = line.split(',').filter_map(move |quota| reset(quota, ';', ["r", "t"]));
    listed.chain(reset(line, ',', ["remaining", "reset"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sun, 06 Nov 2033 08:49:37 GMT.
    const NOW: u64 = 2_014_879_777;

    /// The milliseconds that an answer with these header lines asks for.
    fn asked(status: u16, head: &str) -> Option<u128> {
        let lines = |name: &str| {
            let all = head.lines().filter_map(|line| line.split_once(':'));
            Vec::from_iter(all.filter(|(own, _)| *own == name).map(|(_, value)| value)).into_iter()
        };
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(NOW);
        wait_asked_by(status, lines, now).map(|wait| wait.as_millis())
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let dates = [
            "Sun, 06 Nov 2033 08:49:41 GMT",
            "Sunday, 06-Nov-33 08:49:41 GMT",
            "Sun Nov  6 08:49:41 2033",
        ];
        for value in ["4", " 004 "].into_iter().chain(dates) {
            assert_eq!(asked(429, &format!("retry-after:{value}")), Some(4_000), "{value}");
        }
        assert_eq!(asked(503, "retry-after: Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        assert!(asked(429, &format!("retry-after: {}", "9".repeat(400))) > Some(1 << 60));
    }

    #[test]
    fn a_date_counts_from_the_vendors_own() {
        let head =
            "date: Sun, 06 Nov 1994 08:49:37 GMT\nretry-after: Sun, 06 Nov 1994 08:49:44 GMT";
        assert_eq!(asked(429, head), Some(7_000));
    }

    #[test]
    fn a_malformed_one_is_ignored() {
        for value in ["", "soon", "-4", "+4", "4.5", "4s", "1e3", "4, 4", "NaN", "٤", "Sun, 99 Nov"]
        {
            assert_eq!(asked(429, &format!("retry-after: {value}")), None, "{value}");
        }
        for value in ["", "soon", "-4", "inf", "NaN", "1e400", "-3s"] {
            let head = format!("x-ratelimit-remaining: 0\nx-ratelimit-reset: {value}");
            assert_eq!(asked(429, &head), None, "{value}");
        }
    }

    #[test]
    fn only_a_refusal_is_obeyed() {
        let statuses = [200, 202, 301, 404, 413, 403, 429, 503, 529];
        let obeyed = statuses.map(|status| asked(status, "retry-after: 4").is_some());
        assert_eq!(obeyed, [false, false, false, false, false, true, true, true, true]);
    }

    #[test]
    fn a_quota_with_nothing_left_is_waited_for() {
        for head in [
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 90",
            "x-ratelimit-remaining: 0.0\nx-ratelimit-reset: 2014879867",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 2014879867000",
            "ratelimit-remaining: 0\nratelimit-reset: 90",
            "x-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 1m30s",
            "ratelimit: limit=10, remaining=0, reset=90",
            "ratelimit: \"day\";r=7;t=9000, \"burst\";r=0;t=5\nratelimit: \"hour\"; r=0; t=90",
        ] {
            assert_eq!([200, 429].map(|status| asked(status, head)), [Some(90_000); 2], "{head}");
        }
        assert_eq!(asked(429, "x-ratelimit-remaining: 1\nx-ratelimit-reset: 90"), None);
    }

    #[test]
    fn a_resets_size_tells_a_wait_from_a_time_in_seconds_or_milliseconds() {
        for (value, seconds) in [
            (999_999_999_u64, 999_999_999),
            (1_000_000_000, 0),
            (999_999_999_999, 999_999_999_999 - NOW),
            (1_000_000_000_000, 0),
        ] {
            let head = format!("x-ratelimit-remaining: 0\nx-ratelimit-reset: {value}");
            assert_eq!(asked(429, &head), Some(u128::from(seconds) * 1_000), "{value}");
        }
    }

    #[test]
    fn retry_after_outranks_a_reset_and_a_good_answer_outranks_rounding() {
        let head = "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1";
        assert_eq!([200, 429].map(|status| asked(status, head)), [None, Some(1_000)]);
        assert_eq!(asked(429, &format!("{head}\nretry-after: 3")), Some(3_000));
    }
}
