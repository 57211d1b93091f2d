//! Why something was not served.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::time::seconds_up;

/// The cause of a [`Refusal`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// Over a limit: 429.
    RateLimited,
    /// The cost is more than the bucket holds when full, so waiting cannot help: 429.
    CostTooHigh,
    /// Refused lately by a limit that bans, and the ban has not ended: 429.
    Banned,
    /// The client is in `client.deny`, or its plan or override is `"blocked"`: 403.
    Blocked,
    /// The backend's breaker is open: 503.
    BreakerOpen,
    /// The backend has no free slot, or the process is behind with its work: 503.
    Overloaded,
    /// The backend is paused, as when its vendor has sent `Retry-After`: 503.
    Paused,
    /// One of the backend's own limits has nothing left: 503.
    BackendLimited,
    /// The route has `degraded = true`: 503.
    SwitchedOff,
    /// Redis is unreachable and `on_outage` is `"refuse"`: 503.
    StoreUnavailable,
    /// The backend's `timeout` passed: 504.
    Timeout,
    /// The handler failed, on a route with a degraded answer to send in its place.
    HandlerFailed,
    /// A part of the key came with different values, or twice in the body: 400.
    AmbiguousKey,
    /// A part of the key is over 16 KiB: 400.
    KeyTooLong,
    /// A body with a key in it is over 64 KiB: 413.
    BodyTooLarge,
    /// A body with a key in it has a `Content-Encoding`: 415.
    CompressedBody,
    /// The body is in a format or a charset that its limits cannot read, such as multipart: 415.
    UnsupportedBody,
    /// The body is broken or nested too deeply, or its key is not a plain value in an object: 400.
    MalformedBody,
    /// A body with a key in it arrived too slowly: 408.
    BodyTimeout,
    /// The service's type of body cannot be put back once the gate has read it: 500.
    UnreadableBody,
    /// The server did not pass on the client's address: 500.
    NoClientAddress,
}

impl Reason {
    pub(crate) const COUNT: usize = Self::NoClientAddress as usize + 1;

    /// The name used in reply bodies and the `X-Degraded` header, such as `breaker_open`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RateLimited => "rate_limited",
            Self::CostTooHigh => "cost_too_high",
            Self::Banned => "banned",
            Self::Blocked => "blocked",
            Self::BreakerOpen => "breaker_open",
            Self::Overloaded => "overloaded",
            Self::Paused => "paused",
            Self::BackendLimited => "backend_limited",
            Self::SwitchedOff => "switched_off",
            Self::StoreUnavailable => "store_unavailable",
            Self::Timeout => "timeout",
            Self::HandlerFailed => "handler_failed",
            Self::AmbiguousKey => "ambiguous_key",
            Self::KeyTooLong => "key_too_long",
            Self::BodyTooLarge => "body_too_large",
            Self::CompressedBody => "compressed_body",
            Self::UnsupportedBody => "unsupported_body",
            Self::MalformedBody => "malformed_body",
            Self::BodyTimeout => "body_timeout",
            Self::UnreadableBody => "unreadable_body",
            Self::NoClientAddress => "no_client_address",
        }
    }

    /// Whether a limit refuses for this reason with 429, or with its own `status`.
    pub(crate) fn is_from_limit(self) -> bool {
        self.status() == 429
    }

    /// The HTTP status that stands for this reason.
    pub fn status(self) -> u16 {
        match self {
            Self::AmbiguousKey | Self::KeyTooLong | Self::MalformedBody => 400,
            Self::Blocked => 403,
            Self::BodyTimeout => 408,
            Self::BodyTooLarge => 413,
            Self::CompressedBody | Self::UnsupportedBody => 415,
            Self::RateLimited | Self::CostTooHigh | Self::Banned => 429,
            Self::HandlerFailed | Self::UnreadableBody | Self::NoClientAddress => 500,
            Self::BreakerOpen
            | Self::Overloaded
            | Self::Paused
            | Self::BackendLimited
            | Self::SwitchedOff
            | Self::StoreUnavailable => 503,
            Self::Timeout => 504,
        }
    }
}

impl Serialize for Reason {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.as_str())
    }
}

/// Whole seconds, as in `Retry-After`. Zero would invite a retry that cannot pass.
#[inline]
pub(super) fn retry_seconds(wait: Duration) -> u64 {
    seconds_up(wait).max(1)
}

/// A request or call that was refused: why, by what, and for how long.
///
/// A response that was made from one has it in its extensions. It serializes with `retry_after` in
/// whole seconds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    reason: Reason,
    status: u16,
    name: Option<Arc<str>>,
    retry_after: Option<Duration>,
    is_over_share: bool,
}

impl Refusal {
    /// The wait that is suggested when nothing tells how long the trouble will last.
    pub(crate) const SOON: Duration = Duration::from_secs(1);

    pub(crate) fn new(reason: Reason) -> Self {
        Self {
            reason,
            status: reason.status(),
            name: None,
            retry_after: None,
            is_over_share: false,
        }
    }

    pub(crate) fn store_unavailable() -> Self {
        Self::new(Reason::StoreUnavailable).retry_in(Self::SOON)
    }

    pub(crate) fn by(self, name: &Arc<str>) -> Self {
        Self { name: Some(name.clone()), ..self }
    }

    pub(crate) fn retry_in(self, wait: impl Into<Option<Duration>>) -> Self {
        Self { retry_after: wait.into(), ..self }
    }

    /// A limit's own `status` stands in for 429, and for nothing else.
    pub(crate) fn with_limit_status(self, status: u16) -> Self {
        if self.status == 429 { Self { status, ..self } } else { self }
    }

    /// This refusal by a limit, restated for a backend's own.
    pub(crate) fn for_backend(self) -> Self {
        let reason = if self.reason == Reason::StoreUnavailable {
            self.reason
        } else {
            Reason::BackendLimited
        };
        Self {
            reason,
            status: reason.status(),
            retry_after: self.retry_after.or(Some(Self::SOON)),
            ..self
        }
    }

    pub(crate) fn over_share(self, is_over_share: bool) -> Self {
        Self { is_over_share, ..self }
    }

    /// Whether the caller was singled out, for taking more than its share or for failing while others
    /// succeed. Another caller might have been served.
    pub fn is_over_share(&self) -> bool {
        self.is_over_share
    }

    /// The cause.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// The HTTP status of the usual reply: the reason's, unless the limit has its own.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The limit or backend that refused, if it has a name.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// When trying again can succeed. `None` if waiting does not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl Serialize for Refusal {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut out = out.serialize_struct("Refusal", 5)?;
        out.serialize_field("reason", &self.reason)?;
        out.serialize_field("status", &self.status)?;
        out.serialize_field("name", &self.name())?;
        out.serialize_field("retry_after", &self.retry_after.map(retry_seconds))?;
        out.serialize_field("is_over_share", &self.is_over_share)?;
        out.end()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.reason.as_str())?;
        if let Some(name) = &self.name {
            write!(f, " ({name})")?;
        }
        self.retry_after.map_or(Ok(()), |wait| write!(f, ", retry in {wait:?}"))
    }
}

impl std::error::Error for Refusal {}
