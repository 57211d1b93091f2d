//! A request body on its way through the gate.

use std::any::Any;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Buf;
use http::{Request, Version};
use http_body::{Body, Frame, SizeHint};
use limiter_core::adapter::{self, Upload};

use crate::request::View;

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

fn drain(body: impl Body + Send + 'static) {
    let mut body = Box::pin(body);
    adapter::drain(move |cx| {
        body.as_mut()
            .poll_frame(cx)
            .map(|frame| Some(frame?.ok()?.data_ref().map_or(0, Buf::remaining)))
    });
}

/// Has the request's body report to `upload`. The service expects its own type of body, so only a
/// type that can hold another is watched.
pub(crate) fn watch<B: Body + 'static>(request: &mut Request<B>, upload: Upload) {
    let progress = Progress { needs_draining: needs_draining(request), upload };
    let body: &mut dyn Any = request.body_mut();
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut::<axum::body::Body>() {
        *body = axum::body::Body::new(Watched { body: std::mem::take(body), progress });
        return;
    }
    #[cfg(feature = "tonic")]
    if let Some(body) = body.downcast_mut::<tonic::body::Body>() {
        *body = tonic::body::Body::new(Watched { body: std::mem::take(body), progress });
        return;
    }
    if !body.is::<String>() {
        progress.upload.assume_waiting();
    }
}

struct Progress {
    upload: Upload,
    /// False once the body has ended.
    needs_draining: bool,
}

/// If it is dropped unfinished, as at a timeout, the rest of it is read away.
#[allow(dead_code, reason = "only the cargo features `axum` and `tonic` make one")]
struct Watched<B: Body + Default + Send + 'static> {
    body: B,
    progress: Progress,
}

impl<B: Body + Default + Send + Unpin + 'static> Body for Watched<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        self.progress.upload.observe(&polled);
        self.progress.needs_draining &= !matches!(polled, Poll::Ready(None | Some(Err(_))));
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: Body + Default + Send + 'static> Drop for Watched<B> {
    fn drop(&mut self) {
        if self.progress.needs_draining && !self.body.is_end_stream() {
            drain(std::mem::take(&mut self.body));
        }
    }
}
