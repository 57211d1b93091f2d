//! A configuration, checked and made ready for requests, and the state that lives beside it.

mod backend;
mod compile;
mod context;
mod counters;
mod describe;
mod key;
mod limit;
mod plans;
mod quota;
mod registry;
mod route;
mod set;
mod statuses;
#[cfg_attr(not(feature = "console"), path = "no_steering.rs")]
pub(super) mod steering;

pub(super) use self::backend::{BackendLimit, BackendLimits};
pub use self::context::Answer;
pub(super) use self::context::{Context, FallbackFn, Hooks};
pub(super) use self::counters::LimitCounters;
pub(super) use self::limit::LimitRule;
pub(super) use self::plans::{Allowed, IdentityPlans, PlanRule, Salt};
pub(super) use self::registry::Registry;
pub(super) use self::route::{Cost, RouteOptions, RoutePolicy, RouteRule};
pub(super) use self::set::Rules;
pub(super) use self::statuses::StatusSet;
