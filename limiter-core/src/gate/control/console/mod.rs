//! The console: a JSON API, a page and Prometheus text, with which an operator sees and steers a gate.

mod api;
mod change_request;
mod changes;
mod exchange;
mod fleet;
mod handle;
mod http;
mod keys;
#[cfg_attr(not(feature = "redis"), path = "no_link.rs")]
mod link;
mod report;
mod state;
mod token;
mod upkeep;
mod views;

pub use self::handle::{Console, answer, mount};
pub use self::http::ConsoleRequest;
