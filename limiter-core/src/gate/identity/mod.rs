//! Who a request is from, and so which bucket it is charged to.

mod address;
mod forwarding;
mod keys;

pub(super) use self::address::{Address, Clients, Networks};
pub(super) use self::keys::{Caller, KeyFn, Source};
