//! Pure decisions: no I/O and no clock. `now` is always an argument.

pub(crate) mod breaker;
pub(crate) mod bucket;
pub(crate) mod decision;
