//! One suite for both frameworks: real sockets, several workers, in memory and on Redis.

#[macro_use]
mod harness;

mod breaker;
mod client;
mod degrading;
mod hints;
mod keys;
mod leaky;
mod limits;
mod outage;
mod replies;
mod routes;
mod spellings;
mod tower_stack;
