//! A `[routes."PATTERN"]` table.

use std::time::Duration;

use crate::algorithms::slots::Priority;
use crate::values::reply::Reply;

/// Who may be sent a stale copy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Anyone without credentials. Requests with credentials neither leave nor get a copy.
    Public,
    /// The [`Identity`](crate::Identity) that it was made for.
    User,
}

/// A route's `stale` setting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stale {
    pub(crate) max_age: Duration,
    pub(crate) audience: Audience,
}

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
    pub(crate) stale: Option<Stale>,
    pub(crate) priority: Option<Priority>,
    pub(crate) degraded: Option<bool>,
    pub(crate) expose: Option<bool>,
    pub(crate) exempt: bool,
}

impl Route {
    /// The largest cost that it lists for `limit`; `None` if it does not name that limit.
    pub(crate) fn cost_for(&self, limit: &str) -> Option<u64> {
        let named = self.limits.iter().filter(|(own, _)| own.trim().eq_ignore_ascii_case(limit));
        named.map(|(_, cost)| *cost).max()
    }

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

    /// The answer in place of a 503, a 504 or the handler's own 5xx. A 2xx one answers a method
    /// that writes only if the rule's pattern names that method.
    pub fn fallback(self, reply: Reply) -> Self {
        Self { fallback: Some(reply), ..self }
    }

    /// Keeps good answers for `max_age`, to send before the fallback. Narrower rules do not inherit it.
    pub fn stale(self, max_age: Duration, audience: Audience) -> Self {
        Self { stale: Some(Stale { max_age, audience }), ..self }
    }

    /// Who is shed first when the process or the backend is overloaded. Default [`Priority::Normal`].
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// The manual switch: answer as if the breaker were open.
    pub fn degraded(self, degraded: bool) -> Self {
        Self { degraded: Some(degraded), ..self }
    }

    /// Puts the request's [`Decisions`](crate::Decisions) in its extensions, which allocates.
    pub fn expose(self) -> Self {
        Self { expose: Some(true), ..self }
    }

    /// Cuts the route off from broader rules, for the exact spelling of its path only.
    pub fn exempt(self) -> Self {
        Self { exempt: true, ..self }
    }
}
