//! What the gate sees of a request, who it is from, and so which buckets it is charged to.

mod address;
mod condition;
mod current;
mod fields;
mod forwarding;
mod head;
mod hints;
mod json;
mod keys;
mod request;
mod spelling;

#[cfg(feature = "console")]
pub(super) use self::address::Address;
pub(super) use self::address::{Clients, Networks};
pub(super) use self::condition::Conditions;
pub(super) use self::current::Client;
pub(super) use self::fields::{BodyFields, is_field_in_both_formats};
pub use self::head::RequestHead;
pub(super) use self::hints::{GateHints, LimitHints, Once, built_in_worker};
pub(super) use self::keys::{Caller, HandlerKey, KeyFn, KeySource, RequestKey};
pub use self::request::{Identity, Peer, RequestView};
pub(super) use self::spelling::{host, value};
