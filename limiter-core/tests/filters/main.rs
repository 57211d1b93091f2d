//! Bloom and cuckoo filters, in memory and on real Redis.
#![cfg(feature = "filters")]

mod behaviour;
#[cfg(feature = "redis")]
mod faults;
#[cfg(feature = "redis")]
mod layout;
mod rates;
mod source;
mod support;
