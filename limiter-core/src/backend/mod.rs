//! Guards for calls to something that can fail or slow down.

mod advice;
mod attempts;
mod call;
mod circuit;
mod config;
mod handle;
mod pause;
mod request;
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
pub use self::handle::{Backend, CallError};
pub(crate) use self::request::CallRequest;
pub use self::slots::Load;
pub(crate) use self::slots::Slot;
pub(crate) use self::state::{BackendState, CallLimits, Charging};
pub use self::upload::Upload;
