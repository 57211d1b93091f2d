//! A backend as a tower layer.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::{HeaderValue, Request, Response};
use http_body::Body;
use limiter_core::adapter::{Outgoing, Upload};
use limiter_core::{Backend, CallError};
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

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let backend = exchange::for_user(&self.backend, request.extensions()).into_owned();
        let client = Client { service: self.inner.clone(), is_usable: true, bodies: PhantomData };
        Box::pin(async move {
            let priority = exchange::priority(request.extensions());
            let (response, watch) = client.send(&backend, priority, request).await?;
            Ok(response.map(|body| GateBody::followed(body, watch)))
        })
    }
}

/// The inner service, for the attempts at one request.
struct Client<S, In, Out> {
    service: S,
    /// A service that has failed to become ready must not be called again.
    is_usable: bool,
    bodies: PhantomData<fn(In) -> Out>,
}

impl<S, In, Out> Outgoing for Client<S, In, Out>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Send,
    In: Body + Send + 'static,
    Out: Body + Send + 'static,
{
    type Request = Request<In>;
    type Response = Response<Out>;
    type Error = S::Error;

    fn method(request: &Request<In>) -> &str {
        request.method().as_str()
    }

    fn request_header<'r>(request: &'r Request<In>, name: &str) -> Option<&'r [u8]> {
        request.headers().get(name).map(HeaderValue::as_bytes)
    }

    fn copy(request: &mut Request<In>) -> Option<Request<In>> {
        let mut copy = Request::new(replay::copy(request.body_mut())?);
        *copy.method_mut() = request.method().clone();
        *copy.uri_mut() = request.uri().clone();
        *copy.version_mut() = request.version();
        *copy.headers_mut() = request.headers().clone();
        *copy.extensions_mut() = request.extensions().clone();
        Some(copy)
    }

    fn watch_upload(request: &mut Request<In>, upload: impl FnOnce() -> Upload) {
        if !request.body().is_end_stream() {
            upload::attach(UploadWatch { upload: upload(), drain: None }, request.body_mut());
        }
    }

    async fn attempt(&mut self, request: Request<In>) -> Result<Response<Out>, S::Error> {
        poll_fn(|cx| self.service.poll_ready(cx)).await.inspect_err(|_| self.is_usable = false)?;
        self.service.call(request).await
    }

    fn is_usable(&self) -> bool {
        self.is_usable
    }

    fn status(response: &Response<Out>) -> u16 {
        response.status().as_u16()
    }

    fn response_header<'r>(
        response: &'r Response<Out>,
        name: &str,
    ) -> impl Iterator<Item = &'r str> + use<'r, S, In, Out> {
        exchange::lines(response.headers(), name)
    }

    fn is_empty(response: &Response<Out>) -> bool {
        response.body().is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use std::future::{Ready, ready};
    use std::sync::Arc;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use limiter_core::BackendConfig;
    use tower::ServiceExt;

    use super::*;

    /// Counts how often it is asked whether it is ready.
    #[derive(Clone, Default)]
    struct NeverReady(Arc<AtomicUsize>);

    impl Service<Request<String>> for NeverReady {
        type Response = Response<String>;
        type Error = &'static str;
        type Future = Ready<Result<Response<String>, &'static str>>;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), &'static str>> {
            self.0.fetch_add(1, Relaxed);
            Poll::Ready(Err("closed"))
        }

        fn call(&mut self, _: Request<String>) -> Self::Future {
            ready(Err("called"))
        }
    }

    #[tokio::test]
    async fn a_service_that_fails_to_become_ready_is_not_tried_again() {
        let backend = Backend::new("vendor", BackendConfig::new()).unwrap();
        let service = NeverReady::default();
        let client = BackendLayer::new(&backend).layer(service.clone());
        let error = client.oneshot(Request::new(String::new())).await.unwrap_err();
        assert_eq!((error, service.0.load(Relaxed)), (CallError::Failed("closed"), 1));
    }
}
