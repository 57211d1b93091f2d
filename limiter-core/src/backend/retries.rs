//! The retry budget that all of a backend's callers in this process share.

use parking_lot::Mutex;

use crate::algorithms::retry::{RetryBudget, RetryConfig};
use crate::metrics::{self, Counter, Labels};
use crate::values::time::Moment;

#[derive(Debug)]
pub(super) struct Retries {
    account: Mutex<Account>,
    granted: Counter,
    over_budget: Counter,
}

#[derive(Debug, Default)]
struct Account {
    config: RetryConfig,
    budget: RetryBudget,
}

impl Retries {
    pub(super) fn new(labels: &Labels) -> Self {
        let of = |outcome| metrics::RETRIES.with(&labels.and("outcome", outcome));
        Self { account: Mutex::default(), granted: of("granted"), over_budget: of("over_budget") }
    }

    pub(super) fn configure(&self, config: RetryConfig) {
        self.account.lock().config = config;
    }

    pub(super) fn config(&self) -> RetryConfig {
        self.account.lock().config
    }

    pub(super) fn count_call(&self, now: Moment) {
        self.account.lock().budget.count_call(now);
    }

    /// Takes one retry from the budget, if it has one.
    pub(super) fn take(&self, now: Moment) -> bool {
        let mut account = self.account.lock();
        let share = account.config.budget;
        let is_granted = account.budget.take_retry(share, now);
        drop(account);
        if is_granted { &self.granted } else { &self.over_budget }.increment(1);
        is_granted
    }
}
