//! A backend as a tower layer.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use limiter_core::adapter::Outgoing;
use limiter_core::{Backend, CallError, Retry};
use tower_layer::Layer;
use tower_service::Service;

use super::exchange;
use crate::body::GateBody;
use crate::watched::UploadWatch;
use crate::{replay, upload};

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
            let started = Outgoing::start(&backend, exchange::priority(request.extensions()));
            let mut outgoing = started.await.map_err(CallError::Refused)?;
            let is_idempotent = exchange::is_idempotent(request.method(), request.headers());
            loop {
                let (head, mut body) = request.into_parts();
                let copy = is_idempotent.then(|| replay::copy(&mut body)).flatten();
                let mut copy = copy.map(|body| Request::from_parts(head.clone(), body));
                if copy.is_none() && !body.is_end_stream() {
                    upload::attach(
                        UploadWatch { upload: outgoing.watch_upload(), drain: None },
                        &mut body,
                    );
                }
                let attempt = async {
                    // A service that has failed to become ready must not be called again.
                    poll_fn(|cx| inner.poll_ready(cx)).await.inspect_err(|_| copy = None)?;
                    inner.call(Request::from_parts(head, body)).await
                };
                let result = outgoing.run(attempt).await.map_err(CallError::Refused)?;
                let judge =
                    |own: &Response<Out>| exchange::judge(&outgoing, own.status(), own.headers());
                let retry = result.as_ref().map_or(Retry::Soon, judge);
                match (outgoing.again(retry, copy.is_some()).await, copy) {
                    (true, Some(copy)) => request = copy,
                    _ => {
                        let response = result.map_err(CallError::Failed)?;
                        let watch = outgoing.into_watch(response.body().is_end_stream());
                        return Ok(response.map(|body| GateBody::followed(body, watch)));
                    }
                }
            }
        })
    }
}
