//! The configuration, as the file, the builder and serde fill it. Nothing here is checked: that is
//! done once, when rules are compiled from it.

mod client;
mod condition;
mod embed;
mod fields;
mod file;
mod limit;
mod model;
mod reader;
mod route;
#[cfg_attr(not(feature = "redis"), path = "no_store.rs")]
mod store;
#[cfg(all(test, feature = "redis"))]
mod tests;
mod tree;
mod words;
mod writer;

pub use self::client::{ClientConfig, QuotaHeaders};
pub(crate) use self::condition::Attribute;
pub use self::condition::{Condition, Expected};
pub(crate) use self::limit::{Allowance, BanConfig, Size, Statuses};
pub use self::limit::{Limit, Plan};
pub use self::model::Config;
pub(crate) use self::model::Settings;
pub(crate) use self::route::Stale;
pub use self::route::{Audience, Route};
