//! The program `limiter`, run as a process.

mod files;
mod online;
mod replay;
mod support;
