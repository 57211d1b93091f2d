//! The pipeline from a request to a [`Grant`] or a [`Denial`]. It knows no framework.
//!
//! ```text
//! resolve (claim.rs) -> reserve -> wait (turns.rs) -> slot and permit (admission.rs) -> Grant
//! ```
//!
//! Limits that answer at once from memory need only the first two steps. The *short path* takes those
//! in `short.rs`, and allocates nothing for up to four keys. Every other request takes the *guarded
//! path*, in `admission.rs`. One with a key in its body goes through the first three steps twice, in
//! `deferred.rs`.

mod admission;
mod backend_limits;
mod claim;
mod deferred;
mod grant;
mod settlement;
mod short;
#[cfg(test)]
mod tests;
mod turns;
mod usage;

pub(super) use self::admission::Admission;
pub(super) use self::claim::{Arrival, Claim, Denial};
pub(super) use self::grant::Grant;
pub(super) use self::settlement::Settlement;
pub(super) use self::short::AtOnce;
pub use self::usage::{Decisions, Usage};
