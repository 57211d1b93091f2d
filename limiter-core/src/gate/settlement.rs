//! Reserve, then settle: charges that a handler's answer changes, and what a handler can read of them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::adapter::Adapter;
use super::limit::LimitRule;
use crate::algorithms::decision::Decision;
use crate::limit::Charge;

/// Takes the real cost of a request to a route with a `metered` limit. It is in the request's
/// extensions; clone it into the response body to report from there.
///
/// The last report before the body ends counts. If the client leaves or the handler panics first,
/// the larger of that and the route's estimate does.
#[derive(Debug, Clone)]
pub struct Usage {
    reports: Arc<Mutex<Vec<Reported>>>,
    /// That of a gate further out, whose place in the extensions this took.
    outer: Option<Arc<Usage>>,
}

#[derive(Debug)]
struct Reported {
    limit: Arc<str>,
    cost: Option<u64>,
}

impl Usage {
    pub(super) fn new(limits: impl Iterator<Item = Arc<str>>) -> Self {
        Self {
            reports: Arc::new(Mutex::new(
                limits.map(|limit| Reported { limit, cost: None }).collect(),
            )),
            outer: None,
        }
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

    fn reported(&self, limit: &str) -> Option<u64> {
        self.reports.lock().iter().find(|reported| *reported.limit == *limit)?.cost
    }
}

/// What each limit decided for this request. It is in the request's extensions on routes with
/// `expose = true`.
#[derive(Debug, Clone)]
pub struct Decisions(Vec<(Arc<str>, Decision)>);

impl Decisions {
    pub(super) fn of(charges: &[Charge]) -> Self {
        Self(charges.iter().filter_map(|c| Some((c.meter.name.clone(), c.decision()?))).collect())
    }

    /// `None` if that limit was not charged.
    pub fn get(&self, limit: &str) -> Option<Decision> {
        self.iter().find(|(name, _)| name.eq_ignore_ascii_case(limit)).map(|(_, decision)| decision)
    }

    /// Each limit that was charged, with its name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Decision)> {
        self.0.iter().map(|(name, decision)| (&**name, *decision))
    }
}

/// Who is told a final cost.
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Payee {
    Own(Charge),
    /// The task that charges a shadow limit in Redis.
    #[cfg(feature = "redis")]
    Task(tokio::sync::oneshot::Sender<u64>),
}

pub(super) struct Account {
    name: Arc<str>,
    estimate: u64,
    charge_on: Option<Arc<[u16]>>,
    payee: Payee,
}

impl Account {
    pub(super) fn new(limit: &LimitRule, estimate: u64, payee: Payee) -> Self {
        Self { name: limit.meter.name.clone(), estimate, charge_on: limit.charge_on.clone(), payee }
    }

    fn close(self, cost: u64) {
        match self.payee {
            Payee::Own(mut charge) => charge.settle(cost),
            #[cfg(feature = "redis")]
            Payee::Task(task) => drop(task.send(cost)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Progress {
    Unserved,
    Running,
    Ended,
}

/// Settles when dropped, by how far the request got.
pub(crate) struct Settlement {
    accounts: Vec<Account>,
    usage: Option<Usage>,
    decisions: Option<Decisions>,
    progress: Progress,
}

impl Settlement {
    pub(super) fn new(
        accounts: Vec<Account>,
        usage: Option<Usage>,
        decisions: Option<Decisions>,
    ) -> Self {
        Self { accounts, usage, decisions, progress: Progress::Unserved }
    }

    /// For a request that is about to reach its handler.
    pub(super) fn begin<A: Adapter>(&mut self, request: &mut A::Request) {
        self.progress = Progress::Running;
        if let Some(usage) = &self.usage {
            A::extend(request, |outer: Option<Usage>| Usage {
                outer: outer.map(Arc::new),
                ..usage.clone()
            });
        }
        if let Some(mut decisions) = self.decisions.take() {
            A::extend(request, |outer: Option<Decisions>| {
                decisions.0.extend(outer.into_iter().flat_map(|outer| outer.0));
                decisions
            });
        }
    }

    /// Gives back what is charged only on other statuses. Returns whether the body matters too.
    pub(super) fn answered(&mut self, status: u16) -> bool {
        let spared = |account: &mut Account| {
            account.charge_on.as_ref().is_some_and(|on| !on.contains(&status))
        };
        self.accounts.extract_if(.., spared).for_each(|account| account.close(0));
        self.usage.is_some() && !self.accounts.is_empty()
    }

    /// For a handler that has said all it will.
    pub(super) fn end(mut self) {
        self.progress = Progress::Ended;
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        for account in self.accounts.drain(..) {
            let reported = self.usage.as_ref().and_then(|usage| usage.reported(&account.name));
            let cost = match self.progress {
                Progress::Unserved => 0,
                Progress::Running => reported.unwrap_or(0).max(account.estimate),
                Progress::Ended => reported.unwrap_or(account.estimate),
            };
            account.close(cost);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_goes_to_every_limit_or_to_the_one_named() {
        let usage = Usage::new(["tokens", "bytes"].into_iter().map(Arc::from));
        usage.report_to("Bytes", 40);
        assert_eq!((usage.reported("tokens"), usage.reported("bytes")), (None, Some(40)));
        usage.add(2);
        assert_eq!((usage.reported("tokens"), usage.reported("bytes")), (Some(2), Some(42)));
    }
}
