//! The script that charges limits, and the code that writes its arguments and reads its reply.

mod action;
mod batch;
#[cfg(test)]
mod buckets_tests;
mod leases;
#[cfg(test)]
mod leases_tests;
#[cfg(test)]
mod support_tests;
#[cfg(test)]
mod tallies_tests;

pub(crate) use self::action::{Action, Detail, HolderId, Op, PLACE_LIFETIME, Step};
pub(super) use self::batch::SOURCE;
pub(crate) use self::batch::Steps;
pub(crate) use self::leases::LeaseCall;
