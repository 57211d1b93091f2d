//! The gate's own answers.

use bytes::Bytes;

use super::error::{ConfigError, is_token, require};
use super::problem;
use super::refusal::{Refusal, retry_seconds};
use super::store_error::StoreError;

/// A response in no framework's terms: a refusal, or a route's fallback.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Reply {
    pub(crate) status: u16,
    pub(crate) content_type: Option<Bytes>,
    /// Seconds.
    pub(crate) retry_after: Option<u64>,
    pub(crate) headers: Vec<(String, Bytes)>,
    pub(crate) body: Bytes,
    /// What it was made from, if anything. It then says nothing about a backend further out.
    pub(crate) refusal: Option<Refusal>,
    /// Whether the body is still the gate's own, which repeats the status.
    pub(crate) has_problem_body: bool,
}

impl Reply {
    /// An empty reply. A `status` outside 200 to 599 is sent as 500.
    pub fn new(status: u16) -> Self {
        let (headers, body) = Default::default();
        Self {
            status,
            content_type: None,
            retry_after: None,
            headers,
            body,
            refusal: None,
            has_problem_body: false,
        }
    }

    /// Sets the status, also in the usual body of a refusal.
    pub fn with_status(mut self, status: u16) -> Self {
        if std::mem::replace(&mut self.status, status) != status
            && self.has_problem_body
            && let Some(refusal) = &self.refusal
        {
            self.body = problem::with_status(refusal, self.valid_status());
        }
        self
    }

    /// Sets the body and its `Content-Type`.
    pub fn with_body(self, content_type: impl Into<Bytes>, body: impl Into<Bytes>) -> Self {
        Self {
            content_type: Some(content_type.into()),
            body: body.into(),
            has_problem_body: false,
            ..self
        }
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

    /// Whether it was made from a [`Refusal`]. A breaker further out ignores such a reply.
    pub fn is_refusal(&self) -> bool {
        self.refusal.is_some()
    }

    /// The refusal that it was made from.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    /// For adapters, which move the refusal to the response's extensions.
    #[doc(hidden)]
    #[inline]
    pub fn take_refusal(&mut self) -> Option<Refusal> {
        self.refusal.take()
    }

    /// The status, the header lines and the body, as they are to be sent.
    #[inline]
    pub fn into_parts(mut self) -> (u16, Vec<(String, Bytes)>, Bytes) {
        if self.content_type.is_some() || self.retry_after.is_some() {
            self = self.with_fields_as_headers();
        }
        (self.valid_status(), self.headers, self.body)
    }

    fn with_fields_as_headers(mut self) -> Self {
        let retry_after = self.retry_after.map(|seconds| seconds.to_string().into());
        for (name, value) in
            [("content-type", self.content_type.take()), ("retry-after", retry_after)]
        {
            if let Some(value) = value.filter(|_| self.header(name).is_none()) {
                self.headers.push((name.to_owned(), value));
            }
        }
        self
    }

    #[inline]
    pub(crate) fn valid_status(&self) -> u16 {
        if (200..600).contains(&self.status) { self.status } else { 500 }
    }

    /// The first line of this name that [`Self::with_header`] has added.
    #[inline]
    pub(crate) fn header(&self, name: &str) -> Option<&[u8]> {
        let line = self.headers.iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
        line.map(|(_, value)| &**value)
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let is_text = |value: &Bytes| !value.iter().any(u8::is_ascii_control);
        require((200..600).contains(&self.status), "status", "must be from 200 to 599")?;
        let bodiless = matches!(self.status, 204 | 205 | 304) && !self.body.is_empty();
        require(!bodiless, "body", "a reply with this status can have none")?;
        require(self.content_type.iter().all(is_text), "content_type", "must be one line")?;
        let headers = self.headers.iter().all(|(name, value)| is_token(name) && is_text(value));
        require(headers, "headers", "each needs a valid name and a value of one line")
    }

    /// The usual reply to `refusal`, whose [`problem::body`] is `body`.
    #[inline]
    pub(crate) fn problem(refusal: &Refusal, body: Bytes) -> Self {
        Self {
            status: refusal.status(),
            content_type: Some(Bytes::from_static(problem::CONTENT_TYPE.as_bytes())),
            retry_after: refusal.retry_after().map(retry_seconds),
            headers: Vec::new(),
            body,
            refusal: Some(refusal.clone()),
            has_problem_body: true,
        }
    }

    /// Marks a stale copy or a fallback as the answer to `refusal`, which no cache may keep. Some
    /// caches obey a header of their own in place of `Cache-Control`, so those go too.
    pub(crate) fn degraded(mut self, refusal: &Refusal) -> Self {
        self.headers.retain(|(name, _)| !is_caching_header(&name.to_ascii_lowercase()));
        self.refusal = Some(refusal.clone());
        self.with_header("x-degraded", refusal.reason().as_str())
            .with_header("cache-control", "no-store")
    }
}

/// The usual reply. [`Gate::reply`](crate::Gate::reply) also applies the gate's `reply_fn`.
impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::problem(&refusal, problem::body(&refusal))
    }
}

/// A 503 with `store_unavailable`, which does not repeat the error.
impl From<StoreError> for Reply {
    fn from(_: StoreError) -> Self {
        Refusal::store_unavailable().into()
    }
}

/// Whether the header `name`, in lower case, tells some cache what it may keep.
pub(crate) fn is_caching_header(name: &str) -> bool {
    name.ends_with("cache-control")
        || matches!(
            name,
            "surrogate-control" | "edge-control" | "expires" | "x-accel-expires" | "pragma"
        )
}
