//! One limit in either store, and the charges that a request makes to several.

mod charge;
mod charges;
mod holds;
pub(crate) mod limiter;
mod local;
mod part;
#[cfg(feature = "redis")]
pub(crate) mod redis_limiter;
#[cfg_attr(not(feature = "redis"), path = "no_shared.rs")]
mod shared;
mod state;
mod turns;

pub(crate) use self::charge::{Bans, Charge, Keys, LimitStore, Terms};
pub(crate) use self::charges::Charges;
pub(crate) use self::shared::SharedLimit;
pub(crate) use self::state::{LimitState, Plans};
pub(crate) use self::turns::{Appeal, Turns};
// The gate reaches the tables in memory only through this module, so that it knows no algorithm.
pub(crate) use crate::store::memory::{Digest, Reservation, Tier, require_max_keys, reserve_all};
