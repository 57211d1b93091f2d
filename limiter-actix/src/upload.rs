//! A request body on its way through the gate.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;

use actix_web::HttpRequest;
use actix_web::dev::Payload;
use actix_web::http::Version;
use futures_util::future::{LocalBoxFuture, MaybeDone, maybe_done};
use futures_util::{FutureExt, StreamExt, stream};
use limiter_core::adapter::{Drain, Upload};

use crate::request::View;

/// `payload` as the handler gets it, reporting to `upload`.
pub(crate) fn watched(payload: Rc<RefCell<Payload>>, upload: Upload) -> Payload {
    let watched = stream::poll_fn(move |cx| {
        let polled = payload.borrow_mut().poll_next_unpin(cx);
        upload.observe(&polled);
        polled
    });
    Payload::Stream { payload: Box::pin(watched) }
}

/// A request body that is being drained. The future keeps the payload when it is done, because actix
/// would go on reading a dropped one without a bound.
pub(crate) type Draining = Pin<Box<MaybeDone<LocalBoxFuture<'static, Payload>>>>;

/// What reads the `unread` body of a request that the gate answers. Once an answer has ended, actix
/// itself waits only a second for the rest.
#[inline]
pub(crate) fn drain(request: &HttpRequest, mut unread: Payload) -> Option<Draining> {
    let is_needed = !matches!(unread, Payload::None) && request.version() < Version::HTTP_2;
    let drain = is_needed.then(|| Drain::of(&View(request)))??;
    let draining = async move {
        drain.run(|cx| unread.poll_next_unpin(cx).map(|chunk| Some(chunk?.ok()?.len()))).await;
        unread
    };
    Some(Box::pin(maybe_done(draining.boxed_local())))
}
