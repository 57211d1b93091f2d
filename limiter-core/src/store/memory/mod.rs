//! State in this process.
//!
//! A limit's [`Table`](table::Table) is many small hash tables, each behind its own lock. That keeps
//! every pause short: growing, sweeping or evicting touches a few thousand keys at most. Requests do
//! that work, so no task or runtime is needed.

mod buckets;
mod digest;
mod lock;
mod shard;
mod table;

pub(crate) use self::buckets::{BucketRef, Buckets, Reservation, Tier, reserve_all};
pub(crate) use self::digest::{Digest, Digester};
pub(crate) use self::lock::YieldingLock;
pub(crate) use self::table::{DEFAULT_MAX_KEYS, require_max_keys};
