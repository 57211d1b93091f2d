//! The configuration, as the file and the builder both fill it. Nothing here is checked: that is
//! done once, when rules are compiled from it.

mod client;
mod condition;
mod file;
mod limit;
mod model;
mod reader;
mod route;
#[cfg_attr(not(feature = "redis"), path = "no_store.rs")]
mod store;

pub use self::client::{ClientConfig, QuotaHeaders};
pub(crate) use self::condition::Attribute;
pub use self::condition::{Condition, Expected};
pub(crate) use self::limit::{Allowance, Size, Statuses};
pub use self::limit::{Limit, Plan};
pub use self::model::Config;
pub(crate) use self::model::Settings;
pub(crate) use self::route::Stale;
pub use self::route::{Audience, Route};
