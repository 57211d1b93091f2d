//! One suite for both frameworks: real sockets, several workers, in memory and on Redis.

#[macro_use]
mod harness;

mod auto;
mod bad_bodies;
mod body_keys;
mod breaker;
mod client;
mod debts;
mod degrading;
mod explain;
mod extractors;
mod fairness;
mod hints;
mod holds;
mod hooks;
mod keys;
mod leaky;
mod limits;
mod metered;
mod named;
mod outage;
mod plans;
mod priorities;
mod protocols;
mod reload;
mod replies;
mod respelling;
mod routes;
mod shadow;
mod shedding;
mod slots;
mod spellings;
mod stale;
mod stale_changes;
mod tower_stack;
mod uploads;
mod watch;
