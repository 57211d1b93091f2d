//! One request of an HTTP client, through a backend. It is written once for every client.

use std::time::Duration;

use super::body::{BodyShape, BodyWatch};
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::{Backend, CallError, Retry, Upload, wait_asked_by};

/// The last answer to a request, and what its body holds until it ends, if anything.
type Sent<C> =
    Result<(<C as Outgoing>::Response, Option<Box<BodyWatch>>), CallError<<C as Outgoing>::Error>>;

/// An HTTP client, as a backend sees it. An adapter translates the client's types, and calls [`Self::send`].
pub trait Outgoing: Send + Sized {
    /// The client's request.
    type Request: Send;
    /// The client's response, whose body is still to come.
    type Response: Send;
    /// Why an attempt got no response.
    type Error: Send;

    /// The request's method, in upper case.
    fn method(request: &Self::Request) -> &str;

    /// The first line of the request's header `name`.
    fn request_header<'r>(request: &'r Self::Request, name: &str) -> Option<&'r [u8]>;

    /// A copy of the request, if its body is whole in memory.
    fn copy(request: &mut Self::Request) -> Option<Self::Request>;

    /// Has a streamed request body report to `upload`, so that its own delay or failure is not the backend's.
    fn watch_upload(request: &mut Self::Request, upload: impl FnOnce() -> Upload);

    /// Sends the request once.
    fn attempt(
        &mut self,
        request: Self::Request,
    ) -> impl Future<Output = Result<Self::Response, Self::Error>> + Send;

    /// Whether the client can still make attempts, after one that has failed.
    fn is_usable(&self) -> bool {
        true
    }

    /// Whether `error` arose on this side, as for a bad URL.
    fn is_local(_error: &Self::Error) -> bool {
        false
    }

    /// The response's status.
    fn status(response: &Self::Response) -> u16;

    /// The lines of the response's header `name`.
    fn response_header<'r>(
        response: &'r Self::Response,
        name: &str,
    ) -> impl Iterator<Item = &'r str> + use<'r, Self>;

    /// Whether the response is known to have no body.
    fn is_empty(response: &Self::Response) -> bool;

    /// Sends `request` through `backend`, and again for as long as that is called for and allowed. The watch that
    /// comes with the last answer must follow its body.
    ///
    /// # Errors
    ///
    /// The last attempt's own error, the first one's refusal, or the timeout.
    fn send(
        mut self,
        backend: &Backend,
        priority: Priority,
        mut request: Self::Request,
    ) -> impl Future<Output = Sent<Self>> + Send {
        async move {
            let mut attempts = backend.attempts(priority);
            attempts.start().await.map_err(CallError::Refused)?;
            let is_idempotent = is_idempotent::<Self>(&request);
            let result = loop {
                let may_repeat = is_idempotent && !attempts.is_last();
                let copy = may_repeat.then(|| Self::copy(&mut request)).flatten();
                if copy.is_none() {
                    Self::watch_upload(&mut request, || attempts.call.watch_upload());
                }
                let result =
                    attempts.run(self.attempt(request)).await.map_err(CallError::Refused)?;
                let retry = judge::<Self>(backend, &result);
                let copy = copy.filter(|_| self.is_usable());
                let retry = if copy.is_some() { retry } else { Retry::Never(retry.outcome()) };
                match (attempts.again(retry).await, copy) {
                    (true, Some(copy)) => request = copy,
                    _ => break result,
                }
            };
            let response = result.map_err(CallError::Failed)?;
            // However small a body is, it is still on the network, and can stall or break.
            let shape =
                if Self::is_empty(&response) { BodyShape::Empty } else { BodyShape::Stream };
            Ok((response, BodyWatch::new(Some(attempts.call), None, None).follow(shape)))
        }
    }
}

/// Whether the request's head allows it to be sent twice.
fn is_idempotent<C: Outgoing>(request: &C::Request) -> bool {
    matches!(C::method(request), "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE")
        || C::request_header(request, "idempotency-key")
            .is_some_and(|key| !key.trim_ascii().is_empty())
}

/// Judges the result of an attempt, and pauses the backend if an answer asks for that.
fn judge<C: Outgoing>(backend: &Backend, result: &Result<C::Response, C::Error>) -> Retry {
    let response = match result {
        Ok(response) => response,
        Err(error) if C::is_local(error) => return Retry::Never(Outcome::Ignore),
        Err(_) => return Retry::Soon,
    };
    let (status, lines) = (C::status(response), |name: &str| C::response_header(response, name));
    if let Some(wait) = wait_asked_by(status, lines, backend.clock().wall_time()) {
        backend.pause(wait);
    }
    match status {
        // A retry waits for the pause by itself.
        408 | 429 => Retry::After(Duration::ZERO),
        // The server lacks a method or a version, and will the next time too.
        501 | 505 => Retry::Never(Outcome::Failure),
        500.. => Retry::Soon,
        _ => Retry::Never(Outcome::Success),
    }
}
