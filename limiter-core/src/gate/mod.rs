//! The gate in front of a service's handlers.
//!
//! Each of these modules imports only from those before it. To follow a request, start at
//! [`serve::serve`].

mod routes;

mod identity;

mod respond;

mod rules;

mod admit;

mod serve;

mod control;

pub use self::admit::{Decisions, Usage};
#[cfg(feature = "console")]
pub use self::control::console::Console;
#[cfg(feature = "offline")]
pub use self::control::offline;
pub use self::control::{
    BackendSnapshot, Gate, GateBuilder, LimitSnapshot, NamedLimit, OverloadSnapshot, Snapshot,
    StoreSnapshot,
};
pub use self::identity::{Identity, Peer, RequestHead, RequestView};
pub use self::rules::Answer;

/// For those who connect the gate to another web framework. It changes between releases.
pub mod adapter {
    #[cfg(feature = "console")]
    pub use super::control::console::{ConsoleRequest, answer, mount};
    pub use super::control::{serve, start_worker};
    pub use super::respond::{Field, FieldValue, digits};
    pub use super::serve::{
        Adapter, BodyShape, BodyWatch, Drain, GateFuture, Guarded, Missing, Outgoing, ReplyTo,
        client_address,
    };
    pub use crate::backend::Upload;
    pub use crate::overload::Ticker;
}
