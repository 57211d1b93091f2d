//! The console, mounted inside the gate on both frameworks, over real sockets.

mod access;
mod changes;
mod fleet;
mod support;
mod top;
