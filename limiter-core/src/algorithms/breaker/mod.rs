//! The circuit breaker: when it opens, for whom, and how it closes again.

#[cfg(test)]
mod caller_tests;
mod config;
mod evidence;
mod machine;
mod suspects;
#[cfg(test)]
mod tests;

pub use self::config::BreakerConfig;
pub(crate) use self::machine::{Breaker, Generation, Permit, Report};
pub use self::machine::{BreakerState, Outcome};
pub(crate) use self::suspects::{CallerBits, RECENT_SUCCESSES};
