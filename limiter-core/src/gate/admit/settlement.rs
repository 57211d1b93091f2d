//! Reserve, then settle: charges that the handler's answer changes.

use std::sync::Arc;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::claim::Claim;
use super::usage::Usage;
use crate::limit::{Charge, Charges};

/// One charge that awaits its final cost.
struct Account {
    limit: Arc<str>,
    estimate: u64,
    charge_on: Option<Arc<[u16]>>,
    charge: Open,
}

/// Where the charge of an account is.
pub(super) enum Open {
    /// At this place among the request's charges.
    Own(usize),
    Shadow(Shadow),
}

/// A shadow limit's charge.
pub(super) enum Shadow {
    Memory(Box<Charge>),
    /// The task that makes the charge in Redis. It waits for the final cost.
    Task(oneshot::Sender<u64>),
}

impl Shadow {
    /// Makes the charge. Its request waits neither for a leaky bucket nor for Redis.
    pub(super) fn reserve(claim: &Claim<'_>, mut charge: Charge) -> Self {
        let runtime = match charge.reserve_now() {
            Ok(allowed) => {
                claim.count(allowed, true);
                return Self::Memory(Box::new(charge));
            }
            Err(runtime) => runtime,
        };
        let mut charges = Charges::from(charge);
        let (state, counters) = (claim.limit.store.state.clone(), claim.counters.clone());
        let (task, cost) = oneshot::channel();
        runtime.spawn(async move {
            if charges.reserve(false).await.is_ok() {
                counters.count(&state, !charges.is_refused());
            }
            let cost = cost.await.unwrap_or(0);
            charges.iter_mut().for_each(|charge| charge.settle(cost));
        });
        Self::Task(task)
    }

    pub(super) fn settle(self, cost: u64) {
        match self {
            Self::Memory(mut charge) => charge.settle(cost),
            // The task has ended only if its runtime has.
            Self::Task(task) => _ = task.send(cost),
        }
    }
}

/// How far a request has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Progress {
    Unserved,
    Running,
    Ended,
}

/// Settles a request's accounts when it is dropped, by how far the request got.
pub(crate) struct Settlement {
    /// All of the request's charges. Those without an account are final.
    pub(super) charges: Charges,
    accounts: SmallVec<[Account; 1]>,
    usage: Option<Usage>,
    progress: Progress,
}

impl Settlement {
    #[inline]
    pub(super) fn new(usage: Option<Usage>) -> Box<Self> {
        let (charges, accounts) = Default::default();
        Box::new(Self { charges, accounts, usage, progress: Progress::Unserved })
    }

    #[inline]
    pub(super) fn open(&mut self, claim: &Claim<'_>, charge: Open) {
        let (limit, charge_on) = (claim.limit.name().clone(), claim.limit.charge_on.clone());
        self.accounts.push(Account { limit, estimate: claim.cost, charge_on, charge });
    }

    #[inline]
    fn close(&mut self, charge: Open, cost: u64) {
        match charge {
            Open::Own(at) => {
                self.charges.iter_mut().skip(at).take(1).for_each(|own| own.settle(cost))
            }
            Open::Shadow(shadow) => shadow.settle(cost),
        }
    }

    /// Takes note that the request is reaching its handler, and returns the [`Usage`] to give it.
    #[inline]
    pub(crate) fn begin(&mut self) -> Option<Usage> {
        self.progress = Progress::Running;
        self.usage.clone()
    }

    /// Gives back what is charged only on other statuses. Returns whether the body matters too.
    #[inline]
    pub(crate) fn answered(&mut self, status: u16) -> bool {
        let is_spared =
            |account: &Account| account.charge_on.as_ref().is_some_and(|on| !on.contains(&status));
        while let Some(at) = self.accounts.iter().position(is_spared) {
            let spared = self.accounts.swap_remove(at);
            self.close(spared.charge, 0);
        }
        self.usage.is_some() && !self.accounts.is_empty()
    }

    /// Takes note that the handler has said all that it will.
    #[inline]
    pub(crate) fn end(&mut self) {
        self.progress = Progress::Ended;
    }
}

impl Drop for Settlement {
    #[inline]
    fn drop(&mut self) {
        while let Some(account) = self.accounts.pop() {
            let reported = self.usage.as_ref().and_then(|usage| usage.reported(&account.limit));
            let cost = match self.progress {
                Progress::Unserved => 0,
                Progress::Running => reported.unwrap_or(0).max(account.estimate),
                Progress::Ended => reported.unwrap_or(account.estimate),
            };
            self.close(account.charge, cost);
        }
    }
}
