//! The headers that tell a client its quota.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;

use crate::config::QuotaHeaders;
use crate::values::decision::Decision;
use crate::values::quota::{Quota, gcd};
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

/// The value of a [`Field`].
#[derive(Debug)]
pub enum FieldValue {
    /// To be written in decimal, for which [`digits`] helps.
    Number(u64),
    /// Text that the gate has made itself, and so is valid in a header.
    Text(Bytes),
}

/// Runs `$set` with a [`FieldValue`] as `$value`, of one of `http`'s versions of `HeaderValue`. Each
/// arm repeats `$set`, because merging the arms first would copy the value through the stack, which
/// stalls the CPU.
#[doc(hidden)]
#[macro_export]
macro_rules! with_header_value {
    ($value:ident as $type:ty => $set:expr) => {
        match $value {
            $crate::adapter::FieldValue::Number(number) => match $crate::adapter::digits(number) {
                Some(digits) => {
                    let $value = <$type>::from_static(digits);
                    $set
                }
                None => {
                    let $value = <$type>::from(number);
                    $set
                }
            },
            $crate::adapter::FieldValue::Text(text) => {
                if let Ok($value) = <$type>::from_maybe_shared(text) {
                    $set
                }
            }
        }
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
pub(crate) fn ietf_policy(name: &str, quota: &Quota) -> Bytes {
    const SECOND: u64 = 1_000_000_000;
    const MAX_INTEGER: u64 = 999_999_999_999_999;
    if quota.is_concurrency() {
        return format!(r#""{name}";q={};qu="concurrent-requests""#, quota.burst()).into();
    }
    let rate = quota.rate();
    let common = gcd(nanos(rate.period), SECOND);
    let quota = rate.count.saturating_mul(SECOND / common).min(MAX_INTEGER);
    let window = (nanos(rate.period) / common).min(MAX_INTEGER);
    format!("\"{name}\";q={quota};w={window}").into()
}

/// The state of a request's tightest limit, as the quota headers tell it.
#[derive(Debug)]
pub(crate) struct QuotaStatus {
    /// `None` if the `X-RateLimit` headers are not sent.
    limit: Option<u64>,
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
        policy: impl FnOnce() -> Bytes,
        decision: &Decision,
    ) -> Option<Self> {
        #[inline(never)]
        fn ietf(name: &str, policy: Bytes, decision: Decision) -> Box<[Bytes; 2]> {
            let window =
                decision.retry_after().unwrap_or(Duration::from_nanos(decision.next_token));
            let (remaining, window) = (decision.remaining, seconds_up(window).max(1));
            Box::new([format!("\"{name}\";a={remaining};w={window}").into(), policy])
        }
        if !styles.any() {
            return None;
        }
        Some(Self {
            limit: styles.x_ratelimit.then_some(decision.limit),
            remaining: decision.remaining,
            reset: decision.reset.div_ceil(1_000_000_000),
            ietf: if styles.ietf { Some(ietf(name, policy(), *decision)) } else { None },
        })
    }

    /// The values of [`Self::X_RATELIMIT`], if those are sent.
    #[inline(always)]
    pub(crate) fn x_ratelimit(&self) -> Option<[u64; 3]> {
        Some([self.limit?, self.remaining, self.reset])
    }

    /// What is left to send besides [`Self::X_RATELIMIT`], if anything.
    #[inline]
    pub(crate) fn without_x_ratelimit(self) -> Option<Self> {
        self.ietf.is_some().then_some(Self { limit: None, ..self })
    }

    /// Every header that is sent.
    pub(crate) fn fields(self) -> impl Iterator<Item = (Field, Bytes)> {
        let numbers = self.x_ratelimit().into_iter().flat_map(|all| {
            Self::X_RATELIMIT.into_iter().zip(all.map(|number| number.to_string().into()))
        });
        numbers.chain(self.ietf.into_iter().flat_map(|pair| Self::IETF.into_iter().zip(*pair)))
    }
}

/// The decimal text of a number up to about a million. It comes from a table, which saves an
/// allocation per header. The table's pages of 8 KiB are written when first needed.
#[inline(always)]
pub fn digits(number: u64) -> Option<&'static str> {
    const PAGE: usize = 1_024;
    const ENTRY: usize = 8;
    /// An entry is the number's digits, padding, and a byte that says how many digits there are.
    static PAGES: [OnceLock<Box<str>>; 1_024] = [const { OnceLock::new() }; 1_024];

    #[cold]
    fn write_page(page: usize) -> Box<str> {
        let entry = |number: usize| {
            let count = number.checked_ilog10().unwrap_or(0) as u8 + 1;
            format!("{number:<7}{}", char::from(count))
        };
        (page * PAGE..(page + 1) * PAGE).map(entry).collect()
    }

    let number = usize::try_from(number).ok()?;
    let page = PAGES.get(number / PAGE)?.get_or_init(|| write_page(number / PAGE));
    let start = number % PAGE * ENTRY;
    page.get(start..start + usize::from(*page.as_bytes().get(start + ENTRY - 1)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_decimal_numbers_up_to_its_end() {
        for number in (0..3_000).chain(1_048_000..1_048_576) {
            assert_eq!(digits(number), Some(&*number.to_string()));
        }
        assert_eq!([1_048_576, u64::MAX].map(digits), [None; 2]);
    }

    #[test]
    fn a_policy_has_a_window_of_whole_seconds() {
        let of = |rate: &str| ietf_policy("api", &rate.parse().unwrap());
        assert_eq!(of("20/min"), r#""api";q=20;w=60"#);
        assert_eq!(of("1/2.5s"), r#""api";q=2;w=5"#);
        assert_eq!(of("10/100ms"), r#""api";q=100;w=1"#);
        assert_eq!(of("5 in flight"), r#""api";q=5;qu="concurrent-requests""#);
    }
}
