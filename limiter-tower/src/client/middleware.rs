//! A backend as middleware for reqwest.

use http::Extensions;
use limiter_core::adapter::Outgoing;
use limiter_core::{Backend, Outcome, Refusal, Retry};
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
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let backend = exchange::for_user(&self.0, extensions);
        let started = Outgoing::start(&backend, exchange::priority(extensions));
        let mut outgoing = started.await.map_err(Error::middleware)?;
        let is_idempotent = exchange::is_idempotent(request.method(), request.headers());
        if let Some(stream) = request.body_mut().as_mut().filter(|body| body.as_bytes().is_none()) {
            *stream =
                Body::wrap(UploadWatch { upload: outgoing.watch_upload(), drain: None }.of(stream));
        }
        loop {
            let copy = is_idempotent.then(|| request.try_clone()).flatten();
            let attempt = next.clone().run(request, extensions);
            let result = outgoing.run(attempt).await.map_err(Error::middleware)?;
            let retry = match &result {
                Ok(response) => exchange::judge(&outgoing, response.status(), response.headers()),
                Err(error) if is_ours(error) => Retry::Never(Outcome::Ignore),
                Err(_) => Retry::Soon,
            };
            match (outgoing.again(retry, copy.is_some()).await, copy) {
                (true, Some(copy)) => request = copy,
                _ => return watched(result?, outgoing),
            }
        }
    }
}

/// Whether `error` is a mistake on this side, such as a bad URL, and says nothing about the backend.
fn is_ours(error: &Error) -> bool {
    matches!(error, Error::Middleware(_)) || error.is_builder() || error.is_redirect()
}

fn watched(response: Response, outgoing: Outgoing<'_>) -> Result<Response, Error> {
    let Some(watch) = outgoing.into_watch(response.content_length() == Some(0)) else {
        return Ok(response);
    };
    // reqwest keeps a converted response's URL only in an extension that its builder sets.
    let with_url = http::Response::builder().url(response.url().clone()).body(());
    let mut response = http::Response::<Body>::from(response);
    response
        .extensions_mut()
        .extend(with_url.map_err(Error::middleware)?.into_parts().0.extensions);
    Ok(response.map(|body| Body::wrap(GateBody::followed(body, Some(watch)))).into())
}
