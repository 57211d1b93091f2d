//! What slots, queues, the breaker and shedding use to tell callers apart and share fairly.

mod callers;
mod offered;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use self::callers::{CallerId, Callers};
pub(crate) use self::offered::{OfferedLoads, RequestRate, Weight, is_light, moving_mean};
pub(crate) use self::queue::{FairQueue, Place};
