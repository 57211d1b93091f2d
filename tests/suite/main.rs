//! One suite for both frameworks: real sockets, several workers, in memory and on Redis.

#[macro_use]
mod harness;

mod algorithms;
mod auto;
mod bad_bodies;
mod bans;
mod body_keys;
mod breaker;
mod client;
mod client_lists;
mod conditions;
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
mod overrides;
mod places;
mod plans;
mod priorities;
mod protocols;
mod reload;
mod replies;
mod respelling;
mod routes;
mod segments;
mod shadow;
mod shedding;
mod slots;
mod spellings;
mod stale;
mod stale_changes;
mod statuses;
mod tower_stack;
mod uploads;
mod watch;
