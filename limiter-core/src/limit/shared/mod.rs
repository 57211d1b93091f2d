//! A limit that is counted in Redis.
//!
//! While Redis is unreachable, each replica grants from its *share* of the quota, in memory. What a
//! share grants, and every change to a charge that was made, is a *correction*: it enters the limit's
//! ledger and stays there until Redis has confirmed it.
//!
//! A key that is busy is served from a *lease*: tokens that this replica has taken ahead of time.

mod attempt;
mod busy;
mod charge;
mod expiring;
mod leases;
mod ledger;
mod ledger_key;
mod limit;
mod outbox;
mod places;
mod query;
mod readings;
mod reserve;
mod settle;

pub(crate) use self::charge::{RemoteCharge, RemoteOptions};
pub(crate) use self::limit::SharedLimit;
pub(super) use self::reserve::{reserve, screen};
