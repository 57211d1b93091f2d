//! A backend as middleware for reqwest.

use http::{Extensions, HeaderValue};
use limiter_core::adapter::{BodyWatch, Outgoing, Upload};
use limiter_core::{Backend, CallError, Refusal};
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Error, Middleware, Next};

use super::exchange;
use crate::body::GateBody;
use crate::watched::UploadWatch;

/// Sends the requests of a `reqwest_middleware` client through a [`Backend`].
///
/// It pauses the backend when an answer has `Retry-After` or tells of an exhausted quota. It retries failed
/// connections, 408, 429 and most 5xx, if the request is idempotent or has an `Idempotency-Key`, and its body is no
/// stream. The last answer is returned whatever its status, and holds the backend's slot until its body ends.
///
/// A [`Priority`](crate::Priority) or an [`Identity`](crate::Identity) that is given to `with_extension` applies to
/// the request.
#[derive(Debug, Clone)]
pub struct BackendMiddleware(Backend);

impl BackendMiddleware {
    /// Middleware for calls to `backend`.
    pub fn new(backend: &Backend) -> Self {
        Self(backend.clone())
    }

    /// The backend's refusal, if that is why a request has failed with `error`.
    pub fn refusal(error: &Error) -> Option<&Refusal> {
        match error {
            Error::Middleware(error) => error.downcast_ref(),
            Error::Reqwest(_) => None,
        }
    }
}

#[async_trait::async_trait]
impl Middleware for BackendMiddleware {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let backend = exchange::for_user(&self.0, extensions);
        let priority = exchange::priority(extensions);
        match (Client { next, extensions }).send(&backend, priority, request).await {
            Ok((response, None)) => Ok(response),
            Ok((response, Some(watch))) => watched(response, watch),
            Err(CallError::Refused(refusal)) => Err(Error::middleware(refusal)),
            Err(CallError::Failed(error)) => Err(error),
        }
    }
}

/// The rest of the middleware and the client, for the attempts at one request.
struct Client<'a> {
    next: Next<'a>,
    extensions: &'a mut Extensions,
}

impl<'a> Outgoing for Client<'a> {
    type Request = Request;
    type Response = Response;
    type Error = Error;

    fn method(request: &Request) -> &str {
        request.method().as_str()
    }

    fn request_header<'r>(request: &'r Request, name: &str) -> Option<&'r [u8]> {
        request.headers().get(name).map(HeaderValue::as_bytes)
    }

    fn copy(request: &mut Request) -> Option<Request> {
        request.try_clone()
    }

    fn watch_upload(request: &mut Request, upload: impl FnOnce() -> Upload) {
        if let Some(stream) = request.body_mut().as_mut().filter(|body| body.as_bytes().is_none()) {
            *stream = Body::wrap(UploadWatch { upload: upload(), drain: None }.of(stream));
        }
    }

    fn attempt(
        &mut self,
        request: Request,
    ) -> impl Future<Output = Result<Response, Error>> + Send {
        self.next.clone().run(request, self.extensions)
    }

    fn is_local(error: &Error) -> bool {
        matches!(error, Error::Middleware(_)) || error.is_builder() || error.is_redirect()
    }

    fn status(response: &Response) -> u16 {
        response.status().as_u16()
    }

    fn response_header<'r>(
        response: &'r Response,
        name: &str,
    ) -> impl Iterator<Item = &'r str> + use<'r, 'a> {
        exchange::lines(response.headers(), name)
    }

    fn is_empty(response: &Response) -> bool {
        response.content_length() == Some(0)
    }
}

/// `response`, with a body that reports to `watch`.
fn watched(response: Response, watch: Box<BodyWatch>) -> Result<Response, Error> {
    // reqwest keeps a converted response's URL only in an extension that its builder sets.
    let with_url = http::Response::builder().url(response.url().clone()).body(());
    let mut response = http::Response::<Body>::from(response);
    response
        .extensions_mut()
        .extend(with_url.map_err(Error::middleware)?.into_parts().0.extensions);
    Ok(response.map(|body| Body::wrap(GateBody::followed(body, Some(watch)))).into())
}
