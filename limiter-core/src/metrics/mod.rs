//! Metrics, sent to whichever recorders of the `metrics` facade are installed.

mod catalog;
#[cfg_attr(not(feature = "console"), path = "no_own.rs")]
pub(crate) mod own;
mod series;

pub(crate) use self::catalog::*;
pub(crate) use self::series::{Counter, Gauge, Histogram, Labels, is_recorded};
