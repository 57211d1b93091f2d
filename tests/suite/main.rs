//! One suite for both frameworks: real sockets, several workers, in memory and on Redis.

#[macro_use]
mod harness;

mod breaker;
mod client;
mod degrading;
mod hints;
mod hooks;
mod keys;
mod leaky;
mod limits;
mod metered;
mod named;
mod outage;
mod plans;
mod priorities;
mod reload;
mod replies;
mod routes;
mod shadow;
mod slots;
mod spellings;
mod stale;
mod tower_stack;
mod watch;
