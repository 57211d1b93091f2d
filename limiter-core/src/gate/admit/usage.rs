//! What a handler can tell the gate about its request, and read of the gate's decisions.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::values::decision::Decision;

/// Takes the real cost of a request to a route with a `metered` limit. It is in the request's
/// extensions; clone it into the response body to report from there.
///
/// The last report before the body ends counts. If the client leaves or the handler panics first,
/// the larger of that report and the route's cost counts.
///
/// Each adapter has an extractor of the same name, which dereferences to this.
#[derive(Debug, Clone)]
pub struct Usage {
    reports: Arc<Mutex<SmallVec<[Reported; 1]>>>,
    /// The usage of an outer gate, which this one replaced in the extensions and passes reports to.
    outer: Option<Arc<Usage>>,
}

#[derive(Debug)]
struct Reported {
    limit: Arc<str>,
    cost: Option<u64>,
}

impl Usage {
    pub(super) fn new() -> Self {
        Self { reports: Arc::default(), outer: None }
    }

    /// Takes reports for `limit` too.
    #[inline]
    pub(super) fn meter(&mut self, limit: &Arc<str>) {
        self.reports.lock().push(Reported { limit: limit.clone(), cost: None });
    }

    /// This usage, passing its reports on to that of a gate further out.
    #[inline]
    pub(crate) fn inside(self, outer: Option<Self>) -> Self {
        Self { outer: outer.map(Arc::new), ..self }
    }

    /// Reports the whole cost so far, to every metered limit of the route.
    pub fn report(&self, cost: u64) {
        self.change(None, &|_| cost);
    }

    /// Adds to what has been reported, such as for each token of a stream.
    pub fn add(&self, cost: u64) {
        self.change(None, &|before| before.saturating_add(cost));
    }

    /// Reports the whole cost so far to one limit, on a route that meters several things.
    pub fn report_to(&self, limit: &str, cost: u64) {
        self.change(Some(limit), &|_| cost);
    }

    fn change(&self, limit: Option<&str>, change: &dyn Fn(u64) -> u64) {
        for Reported { limit: name, cost } in self.reports.lock().iter_mut() {
            if limit.is_none_or(|limit| limit.eq_ignore_ascii_case(name)) {
                *cost = Some(change(cost.unwrap_or(0)));
            }
        }
        self.outer.iter().for_each(|outer| outer.change(limit, change));
    }

    pub(super) fn reported(&self, limit: &str) -> Option<u64> {
        self.reports.lock().iter().find(|reported| *reported.limit == *limit)?.cost
    }
}

/// What each limit decided for this request. It is in the request's extensions on routes with
/// `expose = true`.
///
/// Each adapter has an extractor of the same name, which dereferences to this.
#[derive(Debug, Clone)]
pub struct Decisions(pub(super) Vec<(Arc<str>, Decision)>);

impl Decisions {
    /// These decisions, and those of a gate further out.
    pub(crate) fn inside(mut self, outer: Option<Self>) -> Self {
        self.0.extend(outer.into_iter().flat_map(|outer| outer.0));
        self
    }

    /// The decision of `limit`; `None` if that limit was not charged.
    pub fn get(&self, limit: &str) -> Option<Decision> {
        self.iter().find(|(name, _)| name.eq_ignore_ascii_case(limit)).map(|(_, decision)| decision)
    }

    /// Each limit that was charged, with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Decision)> {
        self.0.iter().map(|(name, decision)| (&**name, *decision))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_goes_to_every_limit_or_to_the_one_named() {
        let mut usage = Usage::new();
        ["tokens", "bytes"].into_iter().for_each(|limit| usage.meter(&limit.into()));
        usage.report_to("Bytes", 40);
        assert_eq!((usage.reported("tokens"), usage.reported("bytes")), (None, Some(40)));
        usage.add(2);
        assert_eq!((usage.reported("tokens"), usage.reported("bytes")), (Some(2), Some(42)));
    }
}
