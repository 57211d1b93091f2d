//! What the client needs to know of a request.

use redis::{Cmd, Value};

/// A request that may share one script call with others of its type. Each type has connections of
/// its own, so that a large cache value holds up no rate limit.
pub(crate) trait Batchable: Send + Sized + 'static {
    /// What a call has gathered of its requests.
    type Batch: Default + Send;
    type Reply: Send;

    /// Whether calls are shared at all. Few are then kept in flight, so that they grow large.
    const SHARES_CALLS: bool;
    /// Whether an error reply begins an outage. A cache's missing permission must not take the limits
    /// off Redis. Without this, requests also go to a full server, which still reads and deletes.
    const ERRORS_ARE_OUTAGES: bool;

    /// Its keys, which must share a cluster slot.
    fn keys(&self) -> impl Iterator<Item = &[u8]>;

    /// Whether its sender would rather learn that its slot is moving than wait for the move to end.
    fn fails_while_moving(&self) -> bool {
        false
    }

    /// Adds this request to `batch`. False if there is no room, which an empty batch always has.
    fn join(&self, batch: &mut Self::Batch) -> bool;

    /// The call for `batch`, whose first request this is. `with_source` is set for a server that
    /// lacks the script.
    fn command(&self, batch: &Self::Batch, with_source: bool) -> Cmd;

    /// The reply to each request, in the order in which they joined; `None` if `value` is misshapen.
    fn replies(batch: &Self::Batch, value: Value) -> Option<impl Iterator<Item = Self::Reply>>;
}
