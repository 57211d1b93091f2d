//! A response body on its way through the gate.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use actix_web::body::{BodySize, MessageBody};
use bytes::Bytes;
use limiter_core::adapter::{BodyShape, BodyWatch};
use pin_project_lite::pin_project;

use crate::upload::Draining;

pin_project! {
    /// The service's response body, or one of the gate's own.
    pub struct GateBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = Projection]
    enum Kind<B> {
        Inner { #[pin] body: B, watch: Option<Box<BodyWatch>> },
        // The body ends only once the request's has been drained.
        Own { bytes: Bytes, draining: Option<Draining> },
    }
}

impl<B: MessageBody> GateBody<B> {
    #[inline]
    pub(crate) fn inner(body: B) -> Self {
        Self { kind: Kind::Inner { body, watch: None } }
    }

    #[inline]
    pub(crate) fn own(bytes: Bytes, draining: Option<Draining>) -> Self {
        Self { kind: Kind::Own { bytes, draining } }
    }

    pub(crate) fn watched(self, mut watch: BodyWatch) -> Self {
        let Kind::Inner { body, .. } = self.kind else { return self };
        if matches!(body.size(), BodySize::None | BodySize::Sized(0)) {
            return Self { kind: Kind::Inner { body, watch: watch.follow(BodyShape::Empty) } };
        }
        match body.try_into_bytes() {
            Ok(bytes) => {
                watch.data(&bytes);
                watch.end();
                Self::own(bytes, None)
            }
            Err(body) => {
                Self { kind: Kind::Inner { body, watch: watch.follow(BodyShape::Stream) } }
            }
        }
    }
}

impl<B> std::fmt::Debug for GateBody<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("GateBody").finish_non_exhaustive()
    }
}

impl<B: MessageBody> MessageBody for GateBody<B> {
    type Error = Box<dyn Error>;

    fn size(&self) -> BodySize {
        match &self.kind {
            Kind::Inner { body, .. } => body.size(),
            Kind::Own { bytes, .. } => bytes.size(),
        }
    }

    fn poll_next(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, Self::Error>>> {
        match self.project().kind.project() {
            Projection::Own { bytes, draining: Some(draining) } if bytes.is_empty() => {
                draining.as_mut().poll(cx).map(|()| None)
            }
            Projection::Own { bytes, .. } => Pin::new(bytes).poll_next(cx).map_err(Into::into),
            Projection::Inner { body, watch } => {
                watch.iter_mut().for_each(|watch| watch.resume());
                let next = ready!(body.poll_next(cx));
                match (&next, watch.as_mut()) {
                    (_, None) => {}
                    (Some(Ok(chunk)), Some(watch)) => watch.data(chunk),
                    (None, Some(watch)) => watch.end(),
                    (Some(Err(_)), Some(_)) => {
                        watch.take().into_iter().for_each(|watch| watch.fail())
                    }
                }
                Poll::Ready(next).map_err(Into::into)
            }
        }
    }

    fn try_into_bytes(self) -> Result<Bytes, Self> {
        match self.kind {
            Kind::Own { bytes, draining: None } => Ok(bytes),
            Kind::Inner { body, watch: None } => body.try_into_bytes().map_err(Self::inner),
            kind => Err(Self { kind }),
        }
    }
}
