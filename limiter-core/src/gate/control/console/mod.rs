//! The console: a JSON API, a page and Prometheus text, with which an operator sees and steers a gate.

mod api;
mod exchange;
mod fleet;
mod handle;
mod http;
mod keys;
mod ledger;
#[cfg_attr(not(feature = "redis"), path = "no_link.rs")]
mod link;
mod orders;
mod report;
mod state;
mod token;
mod upkeep;
mod views;

pub use self::handle::{Console, answer, mount};
pub use self::http::ConsoleRequest;
