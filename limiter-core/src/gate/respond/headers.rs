//! The headers that tell a client its quota.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;

use crate::config::QuotaHeaders;
use crate::values::decision::Decision;
use crate::values::quota::gcd;
use crate::values::rate::Rate;
use crate::values::time::{nanos, seconds_up};

/// A response header that the gate sets often, so that an adapter can keep its name ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Field {
    ContentType,
    RetryAfter,
    Limit,
    Remaining,
    Reset,
    RateLimit,
    RateLimitPolicy,
}

impl Field {
    /// The header's name, in lower case.
    #[inline]
    pub const fn name(self) -> &'static str {
        match self {
            Self::ContentType => "content-type",
            Self::RetryAfter => "retry-after",
            Self::Limit => "x-ratelimit-limit",
            Self::Remaining => "x-ratelimit-remaining",
            Self::Reset => "x-ratelimit-reset",
            Self::RateLimit => "ratelimit",
            Self::RateLimitPolicy => "ratelimit-policy",
        }
    }
}

/// Turns a [`Field`] into a constant of a type with a `const fn from_static`, such as `HeaderName`.
#[doc(hidden)]
#[macro_export]
macro_rules! header_name {
    ($name:ty, $field:expr) => {
        $crate::header_name!($name, $field;
            ContentType RetryAfter Limit Remaining Reset RateLimit RateLimitPolicy)
    };
    ($name:ty, $field:expr; $($variant:ident)+) => {
        match $field {$(
            $crate::adapter::Field::$variant => {
                const { <$name>::from_static($crate::adapter::Field::$variant.name()) }
            }
        )+}
    };
}

/// Which styles of quota headers are sent.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HeaderStyles {
    x_ratelimit: bool,
    ietf: bool,
}

impl HeaderStyles {
    pub(crate) fn new(list: &[QuotaHeaders]) -> Self {
        let x_ratelimit = list.contains(&QuotaHeaders::XRateLimit);
        Self { x_ratelimit, ietf: list.contains(&QuotaHeaders::IetfDraft12) }
    }

    #[inline]
    pub(crate) fn any(self) -> bool {
        self.x_ratelimit || self.ietf
    }
}

/// The `RateLimit-Policy` of a limit. Its window is whole seconds, so 1/2.5s is 2 in 5.
pub(crate) fn policy(name: &str, rate: Rate) -> Bytes {
    const SECOND: u64 = 1_000_000_000;
    const MAX_INTEGER: u64 = 999_999_999_999_999;
    let common = gcd(nanos(rate.period), SECOND);
    let quota = rate.count.saturating_mul(SECOND / common).min(MAX_INTEGER);
    let window = (nanos(rate.period) / common).min(MAX_INTEGER);
    format!("\"{name}\";q={quota};w={window}").into()
}

/// The state of a request's tightest limit, as the quota headers tell it.
#[derive(Debug)]
pub(crate) struct QuotaStatus {
    x_ratelimit: bool,
    limit: u64,
    pub(crate) remaining: u64,
    /// Seconds until full.
    pub(crate) reset: u64,
    /// The values of `RateLimit` and `RateLimit-Policy`, if those are sent.
    pub(crate) ietf: Option<Box<[Bytes; 2]>>,
}

impl QuotaStatus {
    pub(crate) const X_RATELIMIT: [Field; 3] = [Field::Limit, Field::Remaining, Field::Reset];
    pub(crate) const IETF: [Field; 2] = [Field::RateLimit, Field::RateLimitPolicy];

    /// `None` if no quota headers are sent.
    #[inline(always)]
    pub(crate) fn new(
        styles: HeaderStyles,
        name: &str,
        policy: &Bytes,
        decision: &Decision,
    ) -> Option<Self> {
        #[inline(never)]
        fn ietf(name: &str, policy: &Bytes, remaining: u64, window: Duration) -> Box<[Bytes; 2]> {
            let window = seconds_up(window).max(1);
            Box::new([format!("\"{name}\";a={remaining};w={window}").into(), policy.clone()])
        }
        let window = || decision.retry_after().unwrap_or(Duration::from_nanos(decision.next_token));
        styles.any().then(|| Self {
            x_ratelimit: styles.x_ratelimit,
            limit: decision.limit,
            remaining: decision.remaining,
            reset: decision.reset.div_ceil(1_000_000_000),
            ietf: styles.ietf.then(|| ietf(name, policy, decision.remaining, window())),
        })
    }

    /// The values of [`Self::X_RATELIMIT`], if those are sent.
    #[inline(always)]
    pub(crate) fn x_ratelimit(&self) -> Option<[Bytes; 3]> {
        self.x_ratelimit.then(|| [number(self.limit), number(self.remaining), number(self.reset)])
    }

    /// What is left to send besides [`Self::X_RATELIMIT`], if anything.
    #[inline]
    pub(crate) fn without_x_ratelimit(self) -> Option<Self> {
        self.ietf.is_some().then_some(Self { x_ratelimit: false, ..self })
    }

    /// Every header that is sent.
    pub(crate) fn fields(self) -> impl Iterator<Item = (Field, Bytes)> {
        let numbers =
            self.x_ratelimit().into_iter().flat_map(|all| Self::X_RATELIMIT.into_iter().zip(all));
        numbers.chain(self.ietf.into_iter().flat_map(|pair| Self::IETF.into_iter().zip(*pair)))
    }
}

/// Decimal text. Up to about a million it is a slice of a table, which saves an allocation per
/// header. The table's pages of 8 KiB are written when first needed.
#[inline(always)]
pub(crate) fn number(value: u64) -> Bytes {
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
