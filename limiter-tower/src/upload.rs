//! A request body on its way through the gate.

use std::any::Any;

use http::{Request, Version};
use http_body::Body;
use limiter_core::adapter::{self, Upload};

use crate::request::View;
use crate::servers::{Axum, Server, Tonic};
use crate::watched::{Progress, drain};

/// Drops a request that the gate answers itself. Its body is read away, so that the answer arrives.
#[inline]
pub(crate) fn discard<B: Body + Send + 'static>(request: Request<B>) {
    if !request.body().is_end_stream() && needs_draining(&request) {
        drain(request.into_body());
    }
}

/// HTTP/2 can end one stream without harm to its answer.
fn needs_draining<B: 'static>(request: &Request<B>) -> bool {
    request.version() < Version::HTTP_2 && adapter::may_drain(&View(request))
}

/// Has the request's body report to `upload`. The service expects its own type of body, so only a
/// type that can hold another is watched.
pub(crate) fn watch<B: Body + 'static>(request: &mut Request<B>, upload: Upload) {
    let progress = Progress { needs_draining: needs_draining(request), upload };
    let body: &mut dyn Any = request.body_mut();
    let unwatched = Axum::watch(body, progress).and_then(|progress| Tonic::watch(body, progress));
    if let Some(progress) = unwatched.filter(|_| !body.is::<String>()) {
        progress.upload.assume_waiting();
    }
}
