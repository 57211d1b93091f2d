//! What a console adds to a gate's rules: an operator's changes, and the counting of traffic and top keys.
//! Without that cargo feature `no_steering.rs` takes its place.

mod action;
mod compiled;
mod label;
mod top;
mod traffic;

pub(crate) use self::action::{Action, BreakerHold, KeyTarget, Who};
pub(crate) use self::compiled::{
    BypassFn, LimitSteering, Overlay, Steering, allowance, find_limit,
};
pub(crate) use self::label::{Handle, KeyCopy};
pub(crate) use self::top::Counts;
pub(crate) use self::traffic::{Totals, Traffic};
