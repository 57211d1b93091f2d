//! The gate's own answers.

use std::time::Duration;

use bytes::Bytes;

use super::adapter::Field;
use super::headers::number;
use super::request::is_token;
use crate::values::error::{ConfigError, require};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::seconds_up;

pub(super) const PROBLEM: &str = "application/problem+json";

/// Whole seconds. Zero would invite a retry that cannot pass.
#[inline]
pub(super) fn retry_seconds(wait: Duration) -> u64 {
    seconds_up(wait).max(1)
}

/// A response in no framework's terms: a refusal, or a route's fallback.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Reply {
    pub(super) status: u16,
    pub(super) content_type: Option<Bytes>,
    /// Seconds.
    pub(super) retry_after: Option<u64>,
    pub(super) headers: Vec<(String, Bytes)>,
    pub(super) body: Bytes,
}

impl Reply {
    /// An empty reply. A `status` outside 200 to 599 is sent as 500.
    pub fn new(status: u16) -> Self {
        let (headers, body) = Default::default();
        Self { status, content_type: None, retry_after: None, headers, body }
    }

    /// Sets the status.
    pub fn with_status(self, status: u16) -> Self {
        Self { status, ..self }
    }

    /// Sets the body and its `Content-Type`.
    pub fn with_body(self, content_type: impl Into<Bytes>, body: impl Into<Bytes>) -> Self {
        Self { content_type: Some(content_type.into()), body: body.into(), ..self }
    }

    /// Adds a header line. One that HTTP forbids, such as a value with a line break, is not sent.
    pub fn with_header(mut self, name: impl Into<String>, value: impl Into<Bytes>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// The status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The body.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// The status, the header lines and the body, as they are to be sent.
    pub fn into_parts(mut self) -> (u16, Vec<(String, Bytes)>, Bytes) {
        let own: Vec<_> =
            self.own_fields().map(|(field, value)| (field.name().to_owned(), value)).collect();
        self.headers.extend(own);
        (self.valid_status(), self.headers, self.body)
    }

    pub(super) fn valid_status(&self) -> u16 {
        if (200..600).contains(&self.status) { self.status } else { 500 }
    }

    /// Takes the headers that have fields of their own here, unless a line of that name replaces them.
    #[inline]
    pub(super) fn own_fields(&mut self) -> impl Iterator<Item = (Field, Bytes)> + use<> {
        let fields = [
            (Field::ContentType, self.content_type.take()),
            (Field::RetryAfter, self.retry_after.map(number)),
        ];
        fields
            .map(|(field, value)| Some((field, value.filter(|_| !self.has_header(field.name()))?)))
            .into_iter()
            .flatten()
    }

    fn has_header(&self, name: &str) -> bool {
        self.headers.iter().any(|(own, _)| own.eq_ignore_ascii_case(name))
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let is_text = |value: &Bytes| !value.iter().any(u8::is_ascii_control);
        require((200..600).contains(&self.status), "status", "must be from 200 to 599")?;
        let bodiless = matches!(self.status, 204 | 205 | 304) && !self.body.is_empty();
        require(!bodiless, "body", "a reply with this status can have none")?;
        require(self.content_type.iter().all(is_text), "content_type", "must be one line")?;
        let headers = self.headers.iter().all(|(name, value)| is_token(name) && is_text(value));
        require(headers, "headers", "each needs a valid name and a value of one line")
    }

    /// An RFC 9457 problem with `body`, which is [`problem_body`] of `refusal`.
    pub(super) fn problem(refusal: &Refusal, body: Bytes) -> Self {
        Self {
            retry_after: refusal.retry_after().map(retry_seconds),
            ..Self::new(refusal.reason().status()).with_body(PROBLEM, body)
        }
    }

    /// Marks a reply as a stand-in, which no cache may keep.
    pub(super) fn degraded(mut self, reason: Reason) -> Self {
        self.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("cache-control"));
        self.with_header("x-degraded", reason.as_str()).with_header("cache-control", "no-store")
    }
}

/// How to give the gate the client's address.
pub(super) const NO_ADDRESS: &str = "The gate cannot see the client's address. With axum, serve \
    app.into_make_service_with_connect_info::<SocketAddr>(); with tonic, turn on the cargo feature tonic; with another tower server, put the \
    peer's SocketAddr in the request's extensions; in an actix test, set peer_addr. On a Unix \
    socket, add unix to client.trusted_proxies, under tower put Peer::Unix in the extensions, and \
    have the proxy send the forwarding header.";

/// Nothing in it needs escaping: names are plain ASCII, and no text of the request is repeated.
pub(super) fn problem_body(refusal: &Refusal) -> Bytes {
    let reason = refusal.reason();
    let detail = match reason {
        Reason::RateLimited => "Too many requests. Try again after the time in Retry-After.",
        Reason::CostTooHigh => "The request costs more than the limit ever allows.",
        Reason::BreakerOpen => "The backend is failing, and is being given time to recover.",
        Reason::Overloaded => "The backend is too busy.",
        Reason::SwitchedOff => "This is switched off for now.",
        Reason::StoreUnavailable => "The rate limit cannot be checked just now.",
        Reason::Timeout => "The backend did not answer in time.",
        Reason::HandlerFailed => "The backend failed.",
        Reason::AmbiguousKey => "A value that a limit counts by came twice. Send it once.",
        Reason::KeyTooLong => "A value that a limit counts by is longer than 16 KiB.",
        Reason::NoClientAddress => NO_ADDRESS,
    };
    let status = reason.status();
    let (kind, title) = match status {
        400 => (None, "Bad Request"),
        429 => (Some("quota-exceeded"), "Too Many Requests"),
        503 => (Some("temporary-reduced-capacity"), "Service Unavailable"),
        504 => (None, "Gateway Timeout"),
        _ => (None, "Internal Server Error"),
    };
    let policies = refusal.name().filter(|_| kind.is_some());
    let policies = policies.map(|name| format!(r#","violated-policies":["{name}"]"#));
    let kind = kind.map_or("about:blank".to_owned(), |kind| {
        format!("https://iana.org/assignments/http-problem-types#{kind}")
    });
    let (reason, policies) = (reason.as_str(), policies.unwrap_or_default());
    format!(
        r#"{{"type":"{kind}","title":"{title}","status":{status},"detail":"{detail}","reason":"{reason}"{policies}}}"#
    )
    .into()
}
