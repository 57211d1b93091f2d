//! A response body on its way through the gate.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use limiter_core::adapter::{BodyShape, BodyWatch};
use pin_project_lite::pin_project;

pin_project! {
    /// The response body of a service or a client, or one of the gate's own.
    #[derive(Debug)]
    pub struct GateBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[derive(Debug)]
    #[project = Projection]
    enum Kind<B> {
        Inner { #[pin] body: B, watch: Option<Box<BodyWatch>> },
        Own { bytes: Bytes },
    }
}

impl<B> GateBody<B> {
    #[inline]
    pub(crate) fn inner(body: B) -> Self {
        Self::followed(body, None)
    }

    #[inline]
    pub(crate) fn followed(body: B, watch: Option<Box<BodyWatch>>) -> Self {
        Self { kind: Kind::Inner { body, watch } }
    }

    #[inline]
    pub(crate) fn own(bytes: Bytes) -> Self {
        Self { kind: Kind::Own { bytes } }
    }

    /// The size of a body of the gate's own.
    pub(crate) fn own_length(&self) -> usize {
        if let Kind::Own { bytes } = &self.kind { bytes.len() } else { 0 }
    }
}

impl<B: Body> GateBody<B> {
    pub(crate) fn watched(self, watch: BodyWatch) -> Self {
        let Kind::Inner { body, .. } = self.kind else { return self };
        let shape = match body.size_hint().exact() {
            _ if body.is_end_stream() => BodyShape::Empty,
            Some(size) => BodyShape::Sized(size),
            None => BodyShape::Stream,
        };
        Self::followed(body, watch.follow(shape))
    }
}

impl<B> Default for GateBody<B> {
    fn default() -> Self {
        Self::own(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for GateBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            Projection::Inner { mut body, watch } => {
                watch.iter_mut().for_each(|watch| watch.resume());
                let next = ready!(body.as_mut().poll_frame(cx));
                match (&next, watch.as_mut()) {
                    (_, None) => {}
                    (Some(Ok(frame)), Some(watch)) => {
                        match frame.data_ref() {
                            Some(chunk) => watch.data(chunk),
                            None => {
                                let status =
                                    frame.trailers_ref().and_then(|all| all.get("grpc-status"));
                                watch.trailers(status.map(|status| status.as_bytes()));
                            }
                        }
                        // The server does not poll a body that says it has ended.
                        if body.is_end_stream() {
                            watch.end();
                        }
                    }
                    (None, Some(watch)) => watch.end(),
                    (Some(Err(_)), Some(_)) => {
                        watch.take().into_iter().for_each(|watch| watch.fail())
                    }
                }
                Poll::Ready(next)
            }
            Projection::Own { bytes } if bytes.is_empty() => Poll::Ready(None),
            Projection::Own { bytes } => Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Own { bytes } => bytes.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Own { bytes } => SizeHint::with_exact(bytes.len() as u64),
        }
    }
}
