//! Guards for calls to something that can fail or slow down.

mod call;
mod circuit;
mod config;
mod handle;
mod slots;
mod state;
mod upload;

pub(crate) use self::call::Call;
pub use self::config::BackendConfig;
pub use self::handle::{Backend, CallError};
pub use self::slots::Load;
pub(crate) use self::slots::Slot;
pub(crate) use self::state::BackendState;
pub use self::upload::Upload;
