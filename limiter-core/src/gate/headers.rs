//! The headers that tell a client its quota.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;

use super::adapter::{Adapter, Field, header};
use super::config::QuotaHeaders;
use crate::algorithms::decision::Decision;
use crate::values::quota::gcd;
use crate::values::rate::Rate;
use crate::values::time::{nanos, seconds_up};

/// Which families of headers are sent.
#[derive(Debug, Clone, Copy)]
pub(super) struct Families {
    x_ratelimit: bool,
    ietf: bool,
}

impl Families {
    pub(super) fn new(list: &[QuotaHeaders]) -> Self {
        let x_ratelimit = list.contains(&QuotaHeaders::XRateLimit);
        Self { x_ratelimit, ietf: list.contains(&QuotaHeaders::IetfDraft12) }
    }

    #[inline]
    pub(super) fn any(self) -> bool {
        self.x_ratelimit || self.ietf
    }
}

/// The `RateLimit-Policy` of a limit. Its window is whole seconds, so 1/2.5s is 2 in 5.
pub(super) fn policy(name: &str, rate: Rate) -> Bytes {
    const SECOND: u64 = 1_000_000_000;
    const LARGEST_INTEGER: u64 = 999_999_999_999_999;
    let common = gcd(nanos(rate.period), SECOND);
    let quota = rate.count.saturating_mul(SECOND / common).min(LARGEST_INTEGER);
    let window = (nanos(rate.period) / common).min(LARGEST_INTEGER);
    format!("\"{name}\";q={quota};w={window}").into()
}

/// The state of a request's tightest limit.
#[derive(Debug)]
pub(crate) struct Report {
    x_ratelimit: bool,
    limit: u64,
    remaining: u64,
    /// Seconds until full.
    reset: u64,
    /// `RateLimit` and `RateLimit-Policy`.
    ietf: Option<Box<[Bytes; 2]>>,
}

impl Report {
    #[inline]
    pub(super) fn new(families: Families, name: &str, policy: &Bytes, decision: &Decision) -> Self {
        let remaining = decision.remaining();
        let ietf = families.ietf.then(|| {
            let window = decision.retry_after().unwrap_or_else(|| decision.next_token_after());
            let window = seconds_up(window.max(Duration::from_nanos(1)));
            Box::new([format!("\"{name}\";a={remaining};w={window}").into(), policy.clone()])
        });
        let (limit, reset) = (decision.limit(), seconds_up(decision.reset_after()));
        Self { x_ratelimit: families.x_ratelimit, limit, remaining, reset, ietf }
    }

    pub(super) fn fields(self) -> impl Iterator<Item = (Field, Bytes)> {
        let numbers = [
            (Field::Limit, self.limit),
            (Field::Remaining, self.remaining),
            (Field::Reset, self.reset),
        ];
        let numbers = numbers
            .into_iter()
            .filter(move |_| self.x_ratelimit)
            .map(|(field, n)| (field, number(n)));
        let ietf = self
            .ietf
            .into_iter()
            .flat_map(|pair| [Field::RateLimit, Field::RateLimitPolicy].into_iter().zip(*pair));
        numbers.chain(ietf)
    }

    /// Writes the headers, unless a gate further in has written tighter ones.
    #[inline(never)]
    pub(super) fn write<A: Adapter>(self, output: &mut A::Output) {
        if self.x_ratelimit && self.is_tighter_than::<A>(output, Field::Remaining) {
            A::set_headers(output, [Field::Limit, Field::Remaining, Field::Reset], self.numbers());
        }
        self.write_ietf::<A>(output);
    }

    /// Writes all headers of a new response at once, which takes half the time.
    #[inline]
    pub(super) fn write_with<A: Adapter>(
        self,
        output: &mut A::Output,
        content_type: Bytes,
        retry_after: u64,
    ) {
        use Field::{ContentType, Limit, Remaining, Reset, RetryAfter};
        if self.x_ratelimit {
            let [limit, remaining, reset] = self.numbers();
            let values = [content_type, number(retry_after), limit, remaining, reset];
            A::set_headers(output, [ContentType, RetryAfter, Limit, Remaining, Reset], values);
        } else {
            A::set_headers(output, [ContentType, RetryAfter], [content_type, number(retry_after)]);
        }
        self.write_ietf::<A>(output);
    }

    #[inline(always)]
    fn numbers(&self) -> [Bytes; 3] {
        [number(self.limit), number(self.remaining), number(self.reset)]
    }

    #[inline(always)]
    fn write_ietf<A: Adapter>(self, output: &mut A::Output) {
        // The draft warns that a client may take them for the quota of a redirect's target.
        if self.ietf.is_some()
            && !matches!(A::status(output), Some(300..400))
            && self.is_tighter_than::<A>(output, Field::RateLimit)
            && let Some(values) = self.ietf
        {
            A::set_headers(output, [Field::RateLimit, Field::RateLimitPolicy], *values);
        }
    }

    /// A limit that refused is the tightest, whatever it has left.
    #[inline(always)]
    fn is_tighter_than<A: Adapter>(&self, output: &A::Output, field: Field) -> bool {
        header::<A>(output, field.name()).is_none_or(|theirs| self.beats::<A>(output, theirs))
    }

    #[cold]
    fn beats<A: Adapter>(&self, output: &A::Output, theirs: &[u8]) -> bool {
        let read = |text: &str| text.split(';').next()?.trim().parse::<u64>().ok();
        let theirs = str::from_utf8(theirs).ok().and_then(|text| read(text.rsplit(";a=").next()?));
        let refills_later = || {
            let reset =
                header::<A>(output, Field::Reset.name()).and_then(|v| str::from_utf8(v).ok());
            reset.and_then(read).is_some_and(|reset| self.reset > reset)
        };
        theirs.is_none_or(|theirs| {
            A::status(output) != Some(429)
                && (self.remaining < theirs || (self.remaining == theirs && refills_later()))
        })
    }
}

/// Decimal text. Up to about a million it is a slice of a table, which saves an allocation per
/// header. The table's pages of 8 KiB are written when first needed.
#[inline(always)]
pub(super) fn number(value: u64) -> Bytes {
    const PAGE: u64 = 1_024;
    /// Each number's digits, and in the last byte how many they are.
    static PAGES: [OnceLock<Box<[[u8; 8]]>>; 1_024] = [const { OnceLock::new() }; 1_024];

    #[cold]
    fn write_page(page: u64) -> Box<[[u8; 8]]> {
        let write = |value| {
            let (mut entry, mut buffer) = ([0; 8], itoa::Buffer::new());
            let digits = buffer.format(value).as_bytes();
            entry[..digits.len()].copy_from_slice(digits);
            entry[7] = digits.len() as u8;
            entry
        };
        (page * PAGE..(page + 1) * PAGE).map(write).collect()
    }

    #[inline(never)]
    fn allocate(value: u64) -> Bytes {
        Bytes::copy_from_slice(itoa::Buffer::new().format(value).as_bytes())
    }

    let Some(page) = usize::try_from(value / PAGE).ok().and_then(|page| PAGES.get(page)) else {
        return allocate(value);
    };
    let entry = &page.get_or_init(|| write_page(value / PAGE))[(value % PAGE) as usize];
    Bytes::from_static(&entry[..entry[7].into()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_decimal_on_both_sides_of_the_table() {
        for value in (0..3_000).chain(1_048_000..1_049_000).chain([u64::MAX]) {
            assert_eq!(number(value), value.to_string());
        }
    }

    #[test]
    fn a_policy_has_a_window_of_whole_seconds() {
        let of = |rate: &str| policy("api", rate.parse().unwrap());
        assert_eq!(of("20/min"), r#""api";q=20;w=60"#);
        assert_eq!(of("1/2.5s"), r#""api";q=2;w=5"#);
        assert_eq!(of("10/100ms"), r#""api";q=100;w=1"#);
    }
}
