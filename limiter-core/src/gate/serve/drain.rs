//! Reads away the body of a request that is answered without it.
//!
//! An HTTP/1 server that closes a connection with data unread resets it. A client or a proxy that is
//! still sending then sees a broken pipe in place of the answer.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::gate::identity::RequestView;

const MAX_BYTES: u64 = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(10);
/// A client that has stopped sending has either read its answer, or is holding the connection open.
const MAX_SILENCE: Duration = Duration::from_secs(2);
/// The bodies that are read at once in this process. Each keeps a connection open.
static DRAINS: Semaphore = Semaphore::const_new(256);

/// Whether the unread body of an HTTP/1 `request` is worth [draining](drain). It is not if it is too
/// large, or if the client waits to be asked for it.
pub fn may_drain(request: &impl RequestView) -> bool {
    let length = request.header("content-length").and_then(|length| length.parse().ok());
    length <= Some(MAX_BYTES) && request.header("expect").is_none()
}

/// Reads a body to its end in the background, within bounds on bytes, time and number.
/// `poll_chunk` gives the size of each chunk, and `None` at the end or at an error.
pub fn drain(mut poll_chunk: impl FnMut(&mut Context<'_>) -> Poll<Option<usize>> + Send + 'static) {
    let (Ok(runtime), Ok(permit)) = (Handle::try_current(), DRAINS.try_acquire()) else { return };
    runtime.spawn(async move {
        let (_permit, mut read) = (permit, 0);
        let to_the_end = async {
            while read <= MAX_BYTES
                && let Ok(Some(size)) = timeout(MAX_SILENCE, poll_fn(&mut poll_chunk)).await
            {
                read += size as u64;
                tokio::task::coop::consume_budget().await;
            }
        };
        // Past the deadline the connection is simply closed.
        _ = timeout(MAX_TIME, to_the_end).await;
    });
}
