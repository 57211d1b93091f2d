//! What a route's rule asks for, and how the rules that match one request add up.

use std::time::Duration;

use smallvec::SmallVec;

use super::counters::RouteCounters;
use super::degrade::FallbackFn;
use super::reply::Reply;
use super::routes::{Matches, Pattern};
use super::stale::Stale;
use crate::algorithms::slots::Priority;
use crate::values::refusal::{Reason, Refusal};

/// One entry of `[routes]`.
pub(crate) struct Rule {
    pub(super) pattern: Pattern,
    pub(super) exempt: bool,
    pub(super) terms: Terms,
    /// Set if all that it asks is one limit that answers at once, from memory.
    pub(super) sole_cost: Option<Cost>,
    pub(super) fallback: Option<Reply>,
    pub(super) fallback_fn: Option<FallbackFn>,
    pub(super) stale: Option<Stale>,
    pub(super) counters: RouteCounters,
}

impl Rule {
    pub(super) fn lists(&self, limit: usize) -> bool {
        self.terms.costs.iter().any(|cost| cost.limit == limit)
    }
}

/// What one rule, or all that match a request, ask for.
#[derive(Debug, Default, Clone)]
pub(super) struct Terms {
    /// Sorted by limit, each once.
    pub(super) costs: SmallVec<[Cost; 4]>,
    pub(super) guards: Guards,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Cost {
    /// An index into the gate's limits.
    pub(super) limit: usize,
    pub(super) tokens: u64,
    /// An index into the gate's counters of limits.
    pub(super) counters: usize,
}

/// The settings for which the most specific rule wins.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Guards {
    /// The index of the most specific rule.
    pub(super) route: Option<u16>,
    /// An index into the gate's backends.
    pub(super) backend: Option<u16>,
    /// The index of the rule whose fallback applies.
    pub(super) fallback: Option<u16>,
    /// The index of the rule whose `stale` applies.
    pub(super) stale: Option<u16>,
    pub(super) priority: Option<Priority>,
    pub(super) degraded: Option<bool>,
    pub(super) expose: Option<bool>,
}

impl Guards {
    /// Whether the handler's answer is of no concern to the gate.
    #[inline]
    pub(super) fn are_open(self) -> bool {
        self.backend.is_none() && self.fallback.is_none() && self.stale.is_none()
    }

    /// The manual switch.
    #[inline]
    pub(super) fn switch(self) -> Result<(), Refusal> {
        /// An operator's decision lasts longer than a hiccup.
        const WAIT: Duration = Duration::from_secs(5);
        match self.degraded {
            Some(true) => Err(Refusal::new(Reason::SwitchedOff).retry_in(WAIT)),
            _ => Ok(()),
        }
    }

    /// Fills the gaps from a broader rule.
    #[inline]
    fn or(self, broader: Self) -> Self {
        Self {
            route: self.route.or(broader.route),
            expose: self.expose.or(broader.expose),
            backend: self.backend.or(broader.backend),
            fallback: self.fallback.or(broader.fallback),
            // What is safe to replay on one route need not be on a narrower one.
            stale: self.stale,
            priority: self.priority.or(broader.priority),
            degraded: self.degraded.or(broader.degraded),
        }
    }
}

impl Terms {
    #[inline]
    pub(super) fn add(&mut self, cost: Cost) {
        match self.costs.binary_search_by_key(&cost.limit, |known| known.limit) {
            Ok(at) => self.costs[at].tokens = self.costs[at].tokens.max(cost.tokens),
            Err(at) => self.costs.insert(at, cost),
        }
    }

    /// The terms of all `matches`. `merged` is used if there is more than one.
    #[inline]
    pub(super) fn of<'a, 'r: 'a>(matches: &Matches<'r>, merged: &'a mut Self) -> &'a Self {
        if let Some(only) = matches.only() {
            return &only.terms;
        }
        merged.guards.stale = matches.rules().next().and_then(|rule| rule.terms.guards.stale);
        for Rule { terms, .. } in matches.rules() {
            terms.costs.iter().for_each(|cost| merged.add(*cost));
            merged.guards = merged.guards.or(terms.guards);
        }
        merged
    }
}
