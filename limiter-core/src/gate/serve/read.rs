//! Reads a request's body for the keys in it, and puts it back for the handler.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::select;
use tokio::task::coop::{cooperative, unconstrained};

use super::adapter::Adapter;
use super::buffers::{Buffers, Share};
use crate::gate::admit::{Admission, Arrival, Denial, Grant};
use crate::gate::identity::RequestView;
use crate::values::refusal::Reason;
use crate::values::time::Clock;

const MAX_BYTES: usize = 64 << 10;
const MAX_TIME: Duration = Duration::from_secs(10);
/// For the whole process. A body that arrives in one piece takes no share.
static BUFFERS: Buffers = Buffers::new(32 << 20);

/// [`Admission::admit`], for an admission that [needs the body](Admission::needs_body).
pub(super) async fn admit_with_body<'r, A: Adapter>(
    admission: &mut Admission<'r>,
    request: &mut A::Request,
    arrival: &Arrival,
    clock: &Clock,
) -> Result<Grant<'r>, Denial<'r>> {
    let mut awaiting = admission.reserve_before_body().await?;
    if awaiting.may_be_served() {
        let body = read::<A>(request, clock).await;
        awaiting.resolve(&A::view(request), arrival, body.as_deref().map_err(|reason| *reason))?;
    }
    awaiting.admit().await
}

/// The whole body. Whatever the result, `request` still yields all that its client sends.
async fn read<A: Adapter>(request: &mut A::Request, clock: &Clock) -> Result<Bytes, Reason> {
    check_head(&A::view(request))?;
    let mut body = A::take_body(request).ok_or(Reason::UnreadableBody)?;
    let (mut buffer, mut excess, deadline) = (Vec::new(), Bytes::new(), clock.now() + MAX_TIME);
    let result = {
        let mut share = None::<Share<'_>>;
        let reading = poll_fn(|cx| {
            // A body that is always ready must still yield, to other tasks and to the deadline.
            while let Poll::Ready(chunk) =
                pin!(cooperative(poll_fn(|cx| A::poll_body(&mut body, cx)))).poll(cx)
            {
                match chunk {
                    None => return Poll::Ready(Ok(())),
                    Some(Err(())) => return Poll::Ready(Err(Reason::MalformedBody)),
                    Some(Ok(chunk)) if buffer.len() + chunk.len() > MAX_BYTES => {
                        excess = chunk;
                        return Poll::Ready(Err(Reason::BodyTooLarge));
                    }
                    // A chunk is copied, because even a small one can keep a large buffer alive.
                    Some(Ok(chunk)) => buffer.extend_from_slice(&chunk),
                }
            }
            if buffer.is_empty() {
                return Poll::Pending;
            }
            let share = share.get_or_insert_with(|| BUFFERS.share());
            share.resize(buffer.capacity());
            _ = ready!(share.evicted.poll_unpin(cx));
            Poll::Ready(Err(Reason::BodyTimeout))
        });
        let expired = pin!(async {
            // The body may have used up the task's budget, and a timer is never ready without one.
            unconstrained(clock.timer(deadline)).await;
            Err(Reason::BodyTimeout)
        });
        select(reading, expired).await.factor_first().0
    };
    let read = Bytes::from(buffer);
    let chunks = [read.clone(), excess].into_iter().filter(|chunk| !chunk.is_empty());
    A::put_back(request, chunks.collect(), body);
    result.map(|()| read)
}

/// Refuses what the headers already show to be unreadable.
fn check_head(request: &impl RequestView) -> Result<(), Reason> {
    let mut is_compressed = false;
    request.header_lines("content-encoding", &mut |line| {
        is_compressed |= !line.is_empty() && !line.eq_ignore_ascii_case(b"identity");
    });
    let length = request.header("content-length").and_then(|length| length.parse().ok());
    if length > Some(MAX_BYTES as u64) {
        Err(Reason::BodyTooLarge)
    } else if is_compressed {
        Err(Reason::CompressedBody)
    } else {
        Ok(())
    }
}
