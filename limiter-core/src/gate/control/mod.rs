//! The public handle to a gate: building it, changing its rules, and looking at it.

mod builder;
mod entry;
mod handle;
mod named;
mod reload;
mod snapshot;
mod watch;

pub use self::builder::GateBuilder;
pub use self::entry::{serve, start_worker};
pub use self::handle::Gate;
pub use self::named::NamedLimit;
pub use self::snapshot::{
    BackendSnapshot, LimitSnapshot, OverloadSnapshot, Snapshot, StoreSnapshot,
};
