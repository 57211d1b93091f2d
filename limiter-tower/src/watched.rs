//! A request body that reports its progress.

#![allow(dead_code, reason = "only the cargo features `axum`, `tonic` and `reqwest` watch a body")]

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Buf;
use http_body::{Body, Frame, SizeHint};
use limiter_core::adapter::{Drain, Upload};

/// Reads `body` to its end in the background.
pub(crate) fn drain_in_background(body: impl Body + Send + 'static, drain: Drain) {
    let mut body = Box::pin(body);
    drain.spawn(move |cx| {
        body.as_mut()
            .poll_frame(cx)
            .map(|frame| Some(frame?.ok()?.data_ref().map_or(0, Buf::remaining)))
    });
}

/// What a request body reports its progress to, and the permission to drain it.
pub(crate) struct UploadWatch {
    pub(crate) upload: Upload,
    /// `None` once the body has ended.
    pub(crate) drain: Option<Drain>,
}

impl UploadWatch {
    pub(crate) fn of<B: Body + Default + Send>(self, body: &mut B) -> Watched<B> {
        Watched { body: std::mem::take(body), progress: self }
    }
}

/// A request body that reports to an [`UploadWatch`]. If it is dropped unfinished, as at a timeout,
/// the rest of it is drained.
pub(crate) struct Watched<B: Body + Default + Send + 'static> {
    body: B,
    progress: UploadWatch,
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
        self.progress.drain.take_if(|_| matches!(polled, Poll::Ready(None | Some(Err(_)))));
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
        if let Some(drain) = self.progress.drain.filter(|_| !self.body.is_end_stream()) {
            drain_in_background(std::mem::take(&mut self.body), drain);
        }
    }
}
