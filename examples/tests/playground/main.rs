//! The playground, run as a process.

mod alone;
mod fleet;
mod incident;
mod page;
mod support;
