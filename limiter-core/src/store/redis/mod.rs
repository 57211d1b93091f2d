//! State shared through Redis. `client/` carries calls to it, and each script lies beside the code
//! that writes its arguments and reads its reply.

mod client;
mod config;
mod credentials;
mod exit;
mod fleet;
mod handle;
#[cfg(test)]
mod handle_tests;
mod key;
mod limits;
mod random;
mod settings;
mod store;
mod upkeep;

pub(crate) use self::client::{Failure, Script, SharesScript, Slot};
pub(crate) use self::config::{Location, Secret};
pub use self::config::{OnOutage, StoreConfig, TlsConfig};
pub use self::credentials::Credentials;
pub(crate) use self::exit::ExitTasks;
pub(crate) use self::fleet::Fleet;
pub use self::handle::Redis;
pub(crate) use self::handle::WeakRedis;
pub(crate) use self::key::{EncodedKey, StoredKey};
pub(crate) use self::limits::{
    Action, Detail, HolderId, LeaseCall, Op, PLACE_LIFETIME, Step, Steps,
};
pub(crate) use self::random::{random, random_hex};
