//! A request body on its way through the gate.

use std::cell::RefCell;
use std::rc::Rc;

use actix_web::HttpRequest;
use actix_web::dev::Payload;
use actix_web::http::Version;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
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

/// What reads the `unread` body of a request that the gate answers. Once an answer has ended, actix
/// itself waits only a second for the rest.
#[inline]
pub(crate) fn drain(
    request: &HttpRequest,
    mut unread: Payload,
) -> Option<LocalBoxFuture<'static, ()>> {
    let is_needed = !matches!(unread, Payload::None) && request.version() < Version::HTTP_2;
    let drain = is_needed.then(|| Drain::of(&View(request)))??;
    Some(Box::pin(
        drain.run(move |cx| unread.poll_next_unpin(cx).map(|chunk| Some(chunk?.ok()?.len()))),
    ))
}
