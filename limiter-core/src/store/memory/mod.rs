//! State in this process.
//!
//! A limit's [`Table`](table::Table) is many small hash tables, each behind its own lock. That keeps
//! every pause short: growing, sweeping or evicting touches a few thousand keys at most. Requests do
//! that work, so no task or runtime is needed.

mod buckets;
mod digest;
mod limit_table;
mod lock;
mod reservation;
mod shard;
mod table;
mod tallies;
mod tier;

pub(crate) use self::digest::{Digest, Digester};
pub(crate) use self::limit_table::{KeyRef, LimitTable};
pub(crate) use self::lock::YieldingLock;
pub(crate) use self::reservation::{Reservation, reserve_all};
pub(crate) use self::table::{DEFAULT_MAX_KEYS, require_max_keys};
pub(crate) use self::tier::Tier;
