//! A filter in Redis. Without that feature `no_redis.rs` takes its place.

mod check;
mod client;
mod constructors;
mod lost;
mod rebuild;
mod script;

pub(super) use self::client::SharedFilter;
