//! Who gets one of a backend's slots, who may wait for one, and who is refused.
//!
//! No slot is kept idle for anyone. Instead, when all are taken, a request that outranks others or is
//! below its share may wait for the next one.

mod cohorts;
mod holders;
mod pool;
mod settings;

pub(crate) use self::pool::{Ending, Full, Pool, Prospect, SlotHold, SlotPlace, SlotRequest};
pub use self::settings::{Concurrency, Priority};
pub(crate) use self::settings::{PoolSettings, QueueSize};
