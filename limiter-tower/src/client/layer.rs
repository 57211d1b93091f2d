//! A backend as a tower layer.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use limiter_core::{Backend, CallError};
use tower_layer::Layer;
use tower_service::Service;

use super::exchange;
use crate::body::GateBody;
use crate::replay;

/// Sends an HTTP client's requests through a [`Backend`].
///
/// It pauses the backend when an answer has `Retry-After` or tells of an exhausted quota. It retries errors, 408,
/// 429 and most 5xx, if the request is idempotent or has an `Idempotency-Key`, and its body is in memory. The last
/// answer is returned whatever its status, and holds the backend's slot until its body ends.
///
/// A [`Priority`](crate::Priority) or an [`Identity`](crate::Identity) among a request's extensions applies to it.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use limiter_tower::{Backend, BackendConfig, BackendLayer};
/// use tower::{Layer, ServiceExt};
/// # let client = tower::service_fn(async |_| Ok::<_, std::io::Error>(http::Response::new(String::new())));
///
/// let vendor = Backend::new("vendor", BackendConfig::new())?;
/// let client = BackendLayer::new(&vendor).layer(client);
/// let response = client.oneshot(http::Request::get("http://vendor.example/").body(String::new())?).await?;
/// assert_eq!(response.status(), 200);
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct BackendLayer(Backend);

impl BackendLayer {
    /// A layer for calls to `backend`.
    pub fn new(backend: &Backend) -> Self {
        Self(backend.clone())
    }
}

impl<S> Layer<S> for BackendLayer {
    type Service = BackendService<S>;

    fn layer(&self, inner: S) -> BackendService<S> {
        BackendService { backend: self.0.clone(), inner }
    }
}

/// The service that [`BackendLayer`] makes. It is always ready: each attempt waits for the client, under the
/// backend's timeout, so that a refused call does not.
#[derive(Debug, Clone)]
pub struct BackendService<S> {
    backend: Backend,
    inner: S,
}

impl<S, In, Out> Service<Request<In>> for BackendService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send>,
    S: Clone + Send + 'static,
    In: Body + Send + 'static,
    Out: Body + Send + 'static,
{
    type Response = Response<GateBody<Out>>;
    type Error = CallError<S::Error>;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let backend = exchange::for_user(&self.backend, request.extensions()).into_owned();
        let mut inner = self.inner.clone();
        Box::pin(async move {
            let mut outgoing = exchange::start(&backend, request.extensions());
            let is_idempotent = exchange::is_idempotent(request.method(), request.headers());
            loop {
                let (head, mut body) = request.into_parts();
                let copy = is_idempotent.then(|| replay::copy(&mut body)).flatten();
                let copy = copy.map(|body| Request::from_parts(head.clone(), body));
                let inner = &mut inner;
                let send = || async move {
                    poll_fn(|cx| inner.poll_ready(cx)).await.map_err(Failure::Unready)?;
                    inner.call(Request::from_parts(head, body)).await.map_err(Failure::Call)
                };
                let result = outgoing.attempt(send).await.map_err(CallError::Refused)?;
                let goes_on = match &result {
                    Ok(own) => exchange::answered(
                        &mut outgoing,
                        own.status(),
                        own.headers(),
                        copy.is_some(),
                    ),
                    Err(Failure::Call(_)) => outgoing.failed(false, copy.is_some()),
                    Err(Failure::Unready(_)) => outgoing.failed(false, false),
                };
                request = match (copy.filter(|_| goes_on), result) {
                    (Some(copy), _) => copy,
                    (None, Ok(response)) => {
                        return Ok(response
                            .map(|body| GateBody::inner(body).watched(outgoing.into_watch())));
                    }
                    (None, Err(Failure::Unready(error) | Failure::Call(error))) => {
                        return Err(CallError::Failed(error));
                    }
                };
            }
        })
    }
}

enum Failure<E> {
    /// After this a service must not be called again.
    Unready(E),
    Call(E),
}
