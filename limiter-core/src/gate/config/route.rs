//! A `[routes."PATTERN"]` table.

use crate::gate::reply::Reply;

/// What applies to the requests that match a pattern.
///
/// Every rule that matches applies. Limits add up; for the other settings the most specific rule
/// wins.
#[derive(Debug, Default, Clone)]
#[must_use]
pub struct Route {
    pub(crate) limits: Vec<(String, u64)>,
    pub(crate) backend: Option<String>,
    pub(crate) fallback: Option<Reply>,
    pub(crate) exempt: bool,
}

impl Route {
    /// A rule that adds nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Charges the limit `name` once per request.
    pub fn limit(self, name: impl Into<String>) -> Self {
        self.limit_at_cost(name, 1)
    }

    /// Charges the limit `name` with `cost` per request.
    pub fn limit_at_cost(mut self, name: impl Into<String>, cost: u64) -> Self {
        self.limits.push((name.into(), cost));
        self
    }

    /// Puts the handler behind the backend `name`.
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// The answer in place of a 503, a 504 or the handler's own 5xx.
    pub fn fallback(self, reply: Reply) -> Self {
        Self { fallback: Some(reply), ..self }
    }

    /// Cuts the route off from broader rules, for the exact spelling of its path only.
    pub fn exempt(self) -> Self {
        Self { exempt: true, ..self }
    }
}
