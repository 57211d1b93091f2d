//! A request's life: admission, the handler, and the answer. It is written once for every framework.

mod adapter;
mod body;
mod buffers;
mod degrade;
mod drain;
mod extract;
mod future;
mod guarded;
mod handler;
mod judge;
mod outgoing;
mod read;
mod response;

pub use self::adapter::{Adapter, ReplyTo};
pub use self::body::{BodyShape, BodyWatch};
pub use self::drain::Drain;
pub use self::extract::{Missing, client_address};
pub use self::future::GateFuture;
pub(super) use self::future::serve;
pub use self::guarded::Guarded;
pub use self::outgoing::Outgoing;
