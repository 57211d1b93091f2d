//! Carries script calls to one server, Sentinel's master or a cluster. It knows no script: whatever
//! is [`Batchable`] can be sent.
//!
//! A request goes from the [`Topology`] to the [`Node`] that has its keys, and there into the queue
//! of a pipeline, which packs waiting requests into calls on one connection.

mod batchable;
mod call;
mod connection;
mod dialer;
mod dispatch;
mod endpoint;
mod error;
mod health;
mod job;
mod login;
mod node;
mod pipeline;
mod rotation;
mod script;
mod shared_script;
mod slot;
mod stopwatch;
#[cfg_attr(not(feature = "redis-tls"), path = "no_tls.rs")]
mod tls;
mod topology;
mod trial;
mod up_gauge;

pub(crate) use self::batchable::Batchable;
pub(super) use self::dialer::{ClientSettings, patience};
pub(crate) use self::dispatch::Failure;
pub(super) use self::endpoint::{Endpoint, Role};
pub(super) use self::login::Login;
pub(super) use self::node::Node;
pub(super) use self::rotation::{PasswordSource, Rotation, read_password};
pub(crate) use self::script::{Script, ScriptCall};
pub(crate) use self::shared_script::SharesScript;
pub(crate) use self::slot::Slot;
pub(super) use self::tls::Tls;
pub(super) use self::topology::{Deployment, SlotRange, Topology};
