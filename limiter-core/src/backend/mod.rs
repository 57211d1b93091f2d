//! Guards for calls to something that can fail or slow down.

mod advice;
mod attempts;
mod call;
mod circuit;
mod config;
mod entry;
mod handle;
mod pause;
mod retries;
#[cfg_attr(not(feature = "redis"), path = "no_shared_pause.rs")]
mod shared_pause;
mod slots;
mod state;
mod upload;

pub(crate) use self::advice::wait_asked_by;
pub use self::attempts::Retry;
pub(crate) use self::call::Call;
pub use self::config::BackendConfig;
pub(crate) use self::entry::Entry;
pub use self::handle::{Backend, CallError};
pub use self::slots::Load;
pub(crate) use self::slots::Slot;
pub(crate) use self::state::{BackendState, CallLimits, Charging};
pub use self::upload::Upload;
