//! A backend as middleware for reqwest.

use http::Extensions;
use limiter_core::adapter::{BodyShape, BodyWatch};
use limiter_core::{Backend, Refusal};
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Error, Middleware, Next};

use super::exchange;
use crate::body::GateBody;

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
        let mut outgoing = exchange::start(&backend, extensions);
        let is_idempotent = exchange::is_idempotent(request.method(), request.headers());
        loop {
            let copy = is_idempotent.then(|| request.try_clone()).flatten();
            let (next, extensions) = (next.clone(), &mut *extensions);
            let send = move || next.run(request, extensions);
            let result = outgoing.attempt(send).await.map_err(Error::middleware)?;
            let goes_on = match &result {
                Ok(own) => {
                    exchange::answered(&mut outgoing, own.status(), own.headers(), copy.is_some())
                }
                Err(error) => outgoing.failed(is_ours(error), copy.is_some()),
            };
            match copy.filter(|_| goes_on) {
                Some(copy) => request = copy,
                None => return result.and_then(|own| watched(own, outgoing.into_watch())),
            }
        }
    }
}

fn is_ours(error: &Error) -> bool {
    matches!(error, Error::Middleware(_)) || error.is_builder() || error.is_redirect()
}

fn watched(response: Response, watch: BodyWatch) -> Result<Response, Error> {
    let shape = response.content_length().map_or(BodyShape::Stream, BodyShape::Sized);
    let Some(watch) = watch.follow(shape) else { return Ok(response) };
    // reqwest keeps a converted response's URL only in an extension that its builder sets.
    let with_url = http::Response::builder().url(response.url().clone()).body(());
    let mut response = http::Response::<Body>::from(response);
    response
        .extensions_mut()
        .extend(with_url.map_err(Error::middleware)?.into_parts().0.extensions);
    Ok(response.map(|body| Body::wrap(GateBody::followed(body, Some(watch)))).into())
}
