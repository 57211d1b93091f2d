//! Pure decisions: no I/O and no clock. `now` is always an argument.

pub(crate) mod adaptive;
pub(crate) mod breaker;
pub(crate) mod bucket;
pub(crate) mod fair;
#[cfg(all(feature = "filters", feature = "redis"))]
pub(crate) mod filter;
pub(crate) mod lag;
pub(crate) mod slots;
pub(crate) mod turns;
