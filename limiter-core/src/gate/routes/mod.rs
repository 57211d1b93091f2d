//! Route patterns, and the search for all that a request matches.

mod pattern;
mod router;

pub(super) use self::pattern::{Pattern, decode, method_named};
pub(super) use self::router::{Matches, RouteId, Router};
