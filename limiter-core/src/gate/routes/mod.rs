//! Route patterns, and the search for all that a request matches.

mod pattern;
mod router;
mod template;

pub(super) use self::pattern::{Pattern, method_named};
pub(super) use self::router::{Matches, RouteId, Router};
pub(super) use self::template::decode;
