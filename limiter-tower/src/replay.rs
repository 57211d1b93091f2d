//! A request body that is read twice: by the gate and then the handler, or by two attempts of a client.

use std::any::Any;
use std::collections::VecDeque;
use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full};

type BoxError = Box<dyn Error + Send + Sync>;
type BoxBody = UnsyncBoxBody<Bytes, BoxError>;

/// Yields what the gate has read, and then the rest.
#[derive(Debug, Default)]
pub struct Replay {
    read: VecDeque<Result<Frame<Bytes>, BoxError>>,
    /// `None` once it has ended.
    rest: Option<BoxBody>,
}

impl Replay {
    fn of(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> Self {
        Self { read: VecDeque::new(), rest: Some(body.map_err(Into::into).boxed_unsync()) }
    }

    /// Takes a body whose type can hold another, and copies one that is in memory.
    pub(crate) fn take(body: &mut (impl Body + 'static)) -> Option<Self> {
        if body.is_end_stream() {
            return Some(Self::default());
        }
        let body: &mut dyn Any = body;
        #[cfg(feature = "axum")]
        if let Some(body) = body.downcast_mut::<axum::body::Body>() {
            return Some(Self::of(std::mem::take(body)));
        }
        (body.downcast_mut::<BoxBody>().map(std::mem::take).map(Self::of))
            .or_else(|| body.downcast_ref::<Full<Bytes>>().cloned().map(Self::of))
            .or_else(|| body.downcast_ref::<String>().cloned().map(Self::of))
    }

    /// The next data for the gate. Trailers and errors are kept for the handler.
    pub(crate) fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ()>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let last = match ready!(Pin::new(rest).poll_frame(cx)) {
            Some(Ok(frame)) => match frame.into_data() {
                Ok(data) => return Poll::Ready(Some(Ok(data))),
                Err(trailers) => Some(Ok(trailers)),
            },
            last => last,
        };
        let failure = matches!(last, Some(Err(_))).then_some(Err(()));
        self.rest = None;
        self.read.extend(last);
        Poll::Ready(failure)
    }

    /// Undoes [`Self::take`], with the `chunks` that the gate has read in front.
    pub(crate) fn put_back(mut self, chunks: Vec<Bytes>, body: &mut dyn Any) {
        chunks.into_iter().rev().for_each(|chunk| self.read.push_front(Ok(Frame::data(chunk))));
        #[cfg(feature = "axum")]
        if let Some(body) = body.downcast_mut::<axum::body::Body>() {
            return *body = axum::body::Body::new(self);
        }
        if let Some(body) = body.downcast_mut::<BoxBody>() {
            *body = self.boxed_unsync();
        }
    }
}

/// A copy of `body`, if it is whole in memory and of a type that is known here.
pub(crate) fn copy<B: Body + 'static>(body: &mut B) -> Option<B> {
    fn cast<B: 'static>(body: impl Any) -> Option<B> {
        (&mut Some(body) as &mut dyn Any).downcast_mut::<Option<B>>()?.take()
    }
    fn clone<T: Any + Clone, B: Any>(body: &B) -> Option<B> {
        cast((body as &dyn Any).downcast_ref::<T>()?.clone())
    }
    let plain = clone::<Full<Bytes>, B>(body)
        .or_else(|| clone::<Empty<Bytes>, B>(body))
        .or_else(|| clone::<String, B>(body));
    if plain.is_some() {
        return plain;
    }
    // A box does not tell what it holds. A body in memory knows its size, and gives it all at once.
    let mut replay = body.size_hint().exact().and_then(|_| Replay::take(body))?;
    let first = match replay.poll_data(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(chunk))) => Some(chunk),
        _ => None,
    };
    let whole = replay.is_end_stream().then(|| Full::new(first.clone().unwrap_or_default()));
    replay.put_back(first.into_iter().collect(), body);
    #[cfg(feature = "axum")]
    if let Some(copy) = cast(axum::body::Body::new(whole.clone()?)) {
        return Some(copy);
    }
    cast::<B>(Replay::of(whole?).boxed_unsync())
}

impl Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match (self.read.pop_front(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (next, _) => Poll::Ready(next),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.read.is_empty() && self.rest.iter().all(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let read = self.read.iter().flatten().filter_map(Frame::data_ref).map(Bytes::len);
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint);
        SizeHint::with_exact(read.sum::<usize>() as u64) + rest
    }
}
