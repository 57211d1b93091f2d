//! The rules in words.

use std::fmt::{self, Display};

use super::rules::Rules;
use super::terms::{Cost, Terms};
use crate::values::rate::Span;

/// Each route with all that applies to it, what it inherits included.
impl Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rule in self.routes.rules() {
            let (matches, mut merged) = (self.routes.find_for(&rule.pattern), Terms::default());
            let Terms { costs, guards } = Terms::of(&matches, &mut merged);
            writeln!(f, "{}{}", rule.pattern.text, if rule.exempt { "  (exempt)" } else { "" })?;
            if costs.is_empty() {
                writeln!(f, "  no limits")?;
            }
            for Cost { limit, tokens, .. } in costs {
                write!(f, "  limit {}", self.limits[*limit])?;
                if *tokens == 1 { writeln!(f) } else { writeln!(f, ", cost {tokens}") }?;
            }
            if let Some(backend) = self.backend(*guards) {
                writeln!(f, "  backend {backend}")?;
            }
            if let Some(priority) = guards.priority {
                writeln!(f, "  priority {}", format!("{priority:?}").to_lowercase())?;
            }
            if let Some(stale) = self.rule(guards.stale).and_then(|rule| rule.stale) {
                let audience = format!("{:?}", stale.audience).to_lowercase();
                writeln!(f, "  stale for {}, {audience}", Span(stale.max_age))?;
            }
            let fallback = self.rule(guards.fallback);
            if fallback.is_some_and(|rule| rule.fallback_fn.is_some()) {
                writeln!(f, "  fallback in code")?;
            }
            if let Some(reply) = fallback.and_then(|rule| rule.fallback.as_ref()) {
                writeln!(f, "  fallback {}, {} bytes", reply.status, reply.body.len())?;
            }
            if guards.degraded == Some(true) {
                writeln!(f, "  degraded")?;
            }
        }
        for limit in &self.limits {
            if !self.routes.rules().iter().any(|rule| rule.lists(limit.index)) {
                writeln!(f, "named by no route: limit {limit}")?;
            }
        }
        Ok(())
    }
}
