//! What a web framework supplies so that the gate can run a request through it.

use std::future::Future;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::body::BodyWatch;
use super::request::RequestView;
use crate::backend::Upload;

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

/// What is left of a request when the gate answers it.
#[derive(Debug)]
pub enum Asker<Request, Stub, Output> {
    /// The handler never got it.
    Request(Request),
    /// The handler took it and gave nothing back.
    Stub(Stub),
    /// The handler answered, and that answer is being replaced.
    Output(Stub, Output),
}

/// Translates between one framework and the gate. It makes no decisions.
pub trait Adapter {
    /// The service behind the gate.
    type Service;
    /// The framework's request.
    type Request;
    /// The service's future.
    type Future: Future;
    /// The result of the gate's future: a response or the service's error.
    type Output;
    /// What is needed to answer a request after the handler has taken it.
    type Stub;

    /// The gate's view of `request`.
    fn view(request: &Self::Request) -> impl RequestView;

    /// Keeps what [`Asker::Stub`] needs.
    fn stub(request: &Self::Request) -> Self::Stub;

    /// If the request has a body, has it report to the [`Upload`] that `start` gives.
    fn watch_upload(request: &mut Self::Request, start: impl FnOnce() -> Upload);

    /// Puts `make` of the request's extension of that type in its place.
    fn extend<T: Clone + Send + Sync + 'static>(
        request: &mut Self::Request,
        make: impl FnOnce(Option<T>) -> T,
    );

    /// A handle for a request that has to wait. It must not hold any capacity of the service.
    fn detach(service: &mut Self::Service) -> Self::Service;

    /// Readies a detached service; `Err` is the answer to send if that fails.
    fn poll_ready(
        service: &mut Self::Service,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Self::Output>>;

    /// Calls the ready service.
    fn call(service: &mut Self::Service, request: Self::Request) -> Self::Future;

    /// Wraps the service's result.
    fn output(result: <Self::Future as Future>::Output) -> Self::Output;

    /// A response of the gate's own, as yet without headers.
    fn respond(
        asker: Asker<Self::Request, Self::Stub, Self::Output>,
        status: u16,
        body: Bytes,
    ) -> Self::Output;

    /// Marks a response as a gate's, in a way that the client does not see.
    fn mark(output: &mut Self::Output);

    /// Whether a gate further in has marked this response.
    fn is_marked(output: &Self::Output) -> bool;

    /// `None` for an error that will not become a response.
    fn status(output: &Self::Output) -> Option<u16>;

    /// The name, in lower case, and the value of each of a response's header lines.
    fn headers(output: &Self::Output) -> impl Iterator<Item = (&str, &[u8])>;

    /// Has the body of the service's response report to `watch`.
    fn watch_body(output: Self::Output, watch: BodyWatch) -> Self::Output;

    /// Replaces headers. `fields` are in their declared order, each once.
    fn set_headers<const N: usize>(
        output: &mut Self::Output,
        fields: [Field; N],
        values: [Bytes; N],
    );

    /// Adds a header line, unless HTTP forbids its name or value.
    fn append_header(output: &mut Self::Output, name: &str, value: Bytes);
}

/// The first line of a response header. Responses have few, so comparing beats hashing the name.
#[inline]
pub(super) fn header<'a, A: Adapter>(output: &'a A::Output, name: &str) -> Option<&'a [u8]> {
    A::headers(output).find(|(own, _)| *own == name).map(|(_, value)| value)
}
