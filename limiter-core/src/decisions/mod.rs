//! Pure decisions: no I/O and no clock. `now` is always an argument.

pub(crate) mod adaptive;
pub(crate) mod breaker;
pub(crate) mod bucket;
mod congestion;
pub(crate) mod decision;
pub(crate) mod slots;
