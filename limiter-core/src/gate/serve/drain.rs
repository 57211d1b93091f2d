//! Reads and discards the body of a request that is answered without it.
//!
//! An HTTP/1 server that closes a connection with data unread resets it. A client or a proxy that is
//! still sending then sees a broken pipe in place of the answer.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::gate::identity::RequestView;

const MAX_BYTES: u64 = 32 << 20;
const MAX_TIME: Duration = Duration::from_secs(10);
/// A client that has stopped sending has either read its answer, or is holding the connection open.
const MAX_SILENCE: Duration = Duration::from_secs(2);
/// The bodies that are read at once in this process. Each keeps a connection open.
static DRAINS: Semaphore = Semaphore::const_new(256);

/// Permission to read and discard the body of one HTTP/1 request.
#[derive(Debug, Clone, Copy)]
pub struct Drain {
    /// Whether the client has said that it waits to be asked for the body. It may send it anyway.
    pub expects_continue: bool,
}

impl Drain {
    /// `None` if the body is too large to be worth reading.
    pub fn of(request: &impl RequestView) -> Option<Self> {
        let length = request.header("content-length").and_then(|length| length.parse().ok());
        (length <= Some(MAX_BYTES))
            .then(|| Self { expects_continue: request.header("expect").is_some() })
    }

    /// Reads the body to its end, within bounds on bytes, time and number. `poll_chunk` gives the
    /// size of each chunk, and `None` at the end or at an error.
    pub async fn run(self, mut poll_chunk: impl FnMut(&mut Context<'_>) -> Poll<Option<usize>>) {
        let (Ok(_permit), mut read) = (DRAINS.try_acquire(), 0) else { return };
        let to_the_end = async {
            // Reading before the answer is on its way would have the server ask for the body.
            if self.expects_continue {
                sleep(Duration::from_millis(50)).await;
            }
            while read <= MAX_BYTES
                && let Ok(Some(size)) = timeout(MAX_SILENCE, poll_fn(&mut poll_chunk)).await
            {
                read += size as u64;
                tokio::task::coop::consume_budget().await;
            }
        };
        // Past the deadline the connection is simply closed.
        _ = timeout(MAX_TIME, to_the_end).await;
    }

    /// [Reads the body](Self::run) in the background, if there is a Tokio runtime.
    pub fn spawn(
        self,
        poll_chunk: impl FnMut(&mut Context<'_>) -> Poll<Option<usize>> + Send + 'static,
    ) {
        drop(Handle::try_current().map(|runtime| runtime.spawn(self.run(poll_chunk))));
    }
}
