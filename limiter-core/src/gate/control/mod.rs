//! The public handle to a gate: building it, changing its rules, and looking at it.

mod builder;
#[cfg(feature = "console")]
pub(super) mod console;
mod entry;
mod handle;
mod named;
#[cfg(feature = "offline")]
pub mod offline;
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
