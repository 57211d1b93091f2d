//! What a web framework supplies so that the gate can run a request through it.

use std::future::Future;
use std::task::{Context, Poll};

use bytes::Bytes;

use super::body::BodyWatch;
use crate::backend::Upload;
use crate::gate::admit::{Decisions, Usage};
use crate::gate::identity::RequestView;
use crate::gate::respond::{Field, FieldValue};
use crate::overload::Ticker;
use crate::values::refusal::Reason;
use crate::values::reply::Reply;

/// What an adapter has left of a request when the gate answers that request itself.
#[allow(missing_debug_implementations, reason = "a framework's types need not have it")]
pub enum ReplyTo<A: Adapter + ?Sized> {
    /// The handler never got the request.
    Request(A::Request),
    /// The handler took the request and gave nothing back.
    Stub(A::Stub),
    /// The handler answered, and that answer is being replaced.
    Output(A::Stub, A::Output),
}

/// Translates between one framework and the gate. It makes no decisions.
pub trait Adapter {
    /// The service behind the gate. A clone holds none of its capacity, and is not ready.
    type Service: Clone;
    /// The framework's request.
    type Request;
    /// The service's future.
    type Future: Future;
    /// The result of the gate's future: a response or the service's error.
    type Output;
    /// What is needed to answer a request after the handler has taken it.
    type Stub;
    /// A request's body, while the gate reads it.
    type Body;
    /// The framework's extractor for a [`Usage`].
    type Usage: From<Usage> + Clone + Send + Sync + 'static;
    /// The framework's extractor for the [`Decisions`].
    type Decisions: From<Decisions> + Clone + Send + Sync + 'static;

    /// The gate's view of `request`.
    fn view(request: &Self::Request) -> impl RequestView;
    /// Readies a request for its handler, and keeps what [`ReplyTo::Stub`] needs. If the request has a
    /// body and `upload` gives an [`Upload`], the body reports to that.
    fn hand_over(
        request: &mut Self::Request,
        upload: impl FnOnce() -> Option<Upload>,
    ) -> Self::Stub;
    /// Sets the request's extension of type `T` to the result of `make`, which gets the old one.
    fn extend<T: Clone + Send + Sync + 'static>(
        request: &mut Self::Request,
        make: impl FnOnce(Option<T>) -> T,
    );

    /// Takes the body out of `request`. `None`, and the body stays, if it could not be put back.
    fn take_body(request: &mut Self::Request) -> Option<Self::Body>;
    /// The body's next data. Trailers and the cause of an error stay in `body`, for the handler.
    fn poll_body(body: &mut Self::Body, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ()>>>;
    /// Gives `request` a body that yields the data that was `read`, and then the `rest`.
    fn put_back(request: &mut Self::Request, read: Vec<Bytes>, rest: Self::Body);

    /// Readies the service; `Err` is the answer to send if that fails.
    fn poll_ready(
        service: &mut Self::Service,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Self::Output>>;
    /// Calls the ready service.
    fn call(service: &mut Self::Service, request: Self::Request) -> Self::Future;
    /// Wraps the service's result.
    fn output(result: <Self::Future as Future>::Output) -> Self::Output;

    /// Starts a task on the current Tokio runtime, in the queue in which handlers wait to run.
    fn spawn(ticker: Ticker);

    /// A response of the gate's own.
    fn respond(reply_to: ReplyTo<Self>, reply: Reply) -> Self::Output;
    /// The reason of the [refusal](Reply::refusal) that the response was made from, if any.
    fn reason(output: &Self::Output) -> Option<Reason>;
    /// The response's status; `None` for an error that will not become a response.
    fn status(output: &Self::Output) -> Option<u16>;
    /// The name, in lower case, and the value of each of a response's header lines.
    fn headers(output: &Self::Output) -> impl Iterator<Item = (&str, &[u8])>;
    /// Sets headers, replacing any of the same names. `fields` are distinct, and in the order in which
    /// [`Field`] declares them.
    fn set_headers<const N: usize>(
        output: &mut Self::Output,
        fields: [Field; N],
        values: [FieldValue; N],
    );
    /// Has the body of the service's response report to `watch`.
    fn watch_body(output: Self::Output, watch: BodyWatch) -> Self::Output;
}

/// The first line of a response header. Responses have few, so comparing beats hashing the name.
#[inline]
pub(super) fn header<'a, A: Adapter>(output: &'a A::Output, name: &str) -> Option<&'a [u8]> {
    A::headers(output).find(|(own, _)| *own == name).map(|(_, value)| value)
}
