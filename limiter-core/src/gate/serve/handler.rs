//! Polling a handler, on either path.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::gate::identity::Client;
use crate::overload;

/// Polls the `handler` of a request from `client`, and tells the lag's monitor of an answer that comes after a wait.
#[inline(always)]
pub(super) fn poll_handler<F: Future>(
    handler: Pin<&mut F>,
    client: Client,
    has_waited: &mut bool,
    cx: &mut Context<'_>,
) -> Poll<F::Output> {
    let _current = client.enter();
    let polled = handler.poll(cx);
    match polled {
        Poll::Pending => *has_waited = true,
        Poll::Ready(_) if *has_waited => overload::see_answer(),
        Poll::Ready(_) => {}
    }
    polled
}
