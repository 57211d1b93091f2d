//! The script that charges limits, and the code that writes its arguments and reads its reply.

mod action;
mod batch;
#[cfg(test)]
mod buckets_tests;
#[cfg(test)]
mod support_tests;
#[cfg(test)]
mod tallies_tests;

pub(crate) use self::action::{Action, Detail, Op, PLACE_LIFETIME, PlaceId, Step};
pub(super) use self::batch::SOURCE;
pub(crate) use self::batch::Steps;
