//! A limit that is counted in Redis: outage shares, debts and remembered refusals.

mod charge;
mod expiring;
mod reserve;

pub(crate) use self::charge::{RemoteCharge, SharedLimit};
pub(super) use self::reserve::reserve;
