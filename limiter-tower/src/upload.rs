//! A request body on its way through the gate.

use std::any::Any;

use bytes::Bytes;
use http::header::CONNECTION;
use http::{HeaderMap, HeaderValue, Request, Version};
use http_body::Body;
use http_body_util::Full;
use limiter_core::adapter::{Drain, Upload};

use crate::request::View;
use crate::servers::{Axum, Server, Tonic};
use crate::watched::{UploadWatch, drain_in_background};

/// Drops a request that the gate answers itself. Its body is drained, so that the answer arrives.
#[inline]
pub(crate) fn discard<B: Body + Send + 'static>(request: Request<B>, answer: &mut HeaderMap) {
    if !request.body().is_end_stream()
        && let Some(drain) = drain_of(&request)
    {
        // A client that holds its body back must not send another request in its place.
        if drain.expects_continue {
            drop(answer.try_insert(CONNECTION, HeaderValue::from_static("close")));
        }
        drain_in_background(request.into_body(), drain);
    }
}

/// The permission to drain the body. HTTP/2 needs no draining: it can end
/// one stream without harm to its answer.
fn drain_of<B: 'static>(request: &Request<B>) -> Option<Drain> {
    (request.version() < Version::HTTP_2).then(|| Drain::of(&View(request)))?
}

/// Has the request's body report to `upload`. The service expects its own type of body, so only a
/// type that can hold another is watched.
pub(crate) fn watch<B: Body + 'static>(request: &mut Request<B>, upload: Upload) {
    let progress = UploadWatch { drain: drain_of(request), upload };
    let body: &mut dyn Any = request.body_mut();
    let is_in_memory = body.is::<String>() || body.is::<Full<Bytes>>();
    if !is_in_memory && let Some(progress) = attach(progress, body) {
        progress.upload.assume_waiting();
    }
}

/// Has `body` report to `progress` if its type allows, and otherwise hands that back.
pub(crate) fn attach(progress: UploadWatch, body: &mut dyn Any) -> Option<UploadWatch> {
    Axum::watch(body, progress).and_then(|progress| Tonic::watch(body, progress))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::future::pending;
    use std::net::SocketAddr;

    use http::Response;
    use limiter_core::{BreakerState, Gate};
    use tower::{Layer, ServiceExt, service_fn};

    use super::*;
    use crate::service::GateLayer;

    #[tokio::test]
    async fn a_body_in_memory_does_not_excuse_a_timeout() {
        let rules = "routes.'*'.backend = 'db'\n\
            backends.db = { timeout = '1ms', breaker = { min_calls = 1, open_for = '1h' } }";
        let gate = Gate::from_toml(rules).unwrap();
        let hangs = service_fn(|_| pending::<Result<Response<String>, Infallible>>());
        let request = Request::post("/").extension(SocketAddr::from(([127, 0, 0, 1], 1)));
        let request = request.body(Full::new(Bytes::from("data"))).unwrap();
        let response = GateLayer::new(&gate).layer(hangs).oneshot(request).await.unwrap();
        assert_eq!(response.status(), 504);
        assert_eq!(gate.backend("db").unwrap().breaker_state(), BreakerState::Open);
    }
}
