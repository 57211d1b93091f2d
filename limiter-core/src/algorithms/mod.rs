//! Pure decisions: no I/O and no clock. `now` is always an argument.

pub(crate) mod adaptive;
pub(crate) mod ban;
pub(crate) mod breaker;
pub(crate) mod bucket;
pub(crate) mod counting;
pub(crate) mod demand;
pub(crate) mod fair;
#[cfg(all(feature = "filters", feature = "redis"))]
pub(crate) mod filter;
pub(crate) mod lag;
#[cfg(feature = "redis")]
pub(crate) mod lease;
pub(crate) mod pause;
pub(crate) mod retry;
pub(crate) mod slots;
pub(crate) mod tally;
pub(crate) mod turns;
