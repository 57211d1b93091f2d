//! Charges that stay open until the handler's status or its report gives their real cost.

use std::sync::Arc;

use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::claim::Claim;
use super::usage::Usage;
use crate::gate::rules::StatusSet;
use crate::limit::{Charge, Charges};

/// One charge that awaits its final cost.
struct OpenCharge {
    limit: Arc<str>,
    estimate: u64,
    charge_on: Option<StatusSet>,
    charge: ChargeRef,
}

/// Where an [`OpenCharge`] finds the charge itself.
pub(super) enum ChargeRef {
    /// An index into [`Settlement::charges`].
    Index(usize),
    Shadow(ShadowCharge),
}

/// A shadow limit's charge, which is reserved alone and takes no hold.
pub(super) enum ShadowCharge {
    Memory(Box<Charges>),
    /// The task that makes the charge in Redis. It waits for the final cost.
    Task(oneshot::Sender<u64>),
}

impl ShadowCharge {
    /// Makes the charge. Its request waits neither for a leaky bucket nor for Redis.
    pub(super) fn reserve(claim: &Claim<'_>, charge: Charge) -> Self {
        let mut charges = Charges::from(charge);
        let Some(runtime) = charges.redis_runtime() else {
            // Without a hold, a charge in memory has nothing to wait for.
            let made = charges.reserve(false).now_or_never();
            debug_assert!(made.is_some());
            charges.start_bans();
            claim.count(!charges.is_refused(), true);
            return Self::Memory(Box::new(charges));
        };
        let (state, counters) = (claim.limit.store.keys.state.clone(), claim.counters.clone());
        let (steering, seen) = (claim.limit.steering.clone(), claim.seen);
        let (task, cost) = oneshot::channel();
        runtime.spawn(async move {
            if charges.reserve(false).await.is_ok() {
                charges.start_bans();
                counters.count(&state, !charges.is_refused());
                steering.inspect(|steering| steering.count(seen, !charges.is_refused()));
            }
            charges.settle(0, cost.await.unwrap_or(0));
        });
        Self::Task(task)
    }

    pub(super) fn settle(self, cost: u64) {
        match self {
            Self::Memory(mut charges) => charges.settle(0, cost),
            // The task has ended only if its runtime has.
            Self::Task(task) => _ = task.send(cost),
        }
    }
}

/// How far a request has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The request has not reached its handler.
    Unserved,
    /// The handler has the request, or its response body is unfinished.
    Running,
    /// The handler's reports are complete.
    Ended,
}

/// A request's charges to limits with `metered` or `charge_on`, and its places in flight. Dropping it
/// frees the places and settles the rest: at nothing if the handler never ran, and otherwise by its reports and the route's estimate.
pub(crate) struct Settlement {
    /// All of the request's charges. Those that `open` does not refer to are final.
    pub(super) charges: Charges,
    open: SmallVec<[OpenCharge; 1]>,
    usage: Option<Usage>,
    progress: Progress,
    /// Whether a charge is a place in flight, which is held until the body ends.
    has_places: bool,
}

impl Settlement {
    #[inline]
    pub(super) fn new(usage: Option<Usage>) -> Box<Self> {
        let (charges, open) = Default::default();
        Box::new(Self { charges, open, usage, progress: Progress::Unserved, has_places: false })
    }

    #[inline]
    pub(super) fn add(&mut self, claim: &Claim<'_>, charge: ChargeRef) {
        let (limit, charge_on) = (claim.limit.name().clone(), claim.limit.charge_on.clone());
        self.has_places |= claim.limit.has_places();
        self.open.push(OpenCharge { limit, estimate: claim.cost, charge_on, charge });
    }

    #[inline]
    fn close(&mut self, charge: ChargeRef, cost: u64) {
        match charge {
            ChargeRef::Index(at) => self.charges.settle(at, cost),
            ChargeRef::Shadow(shadow) => shadow.settle(cost),
        }
    }

    /// Takes note that the request is reaching its handler, and returns the [`Usage`] to give it.
    #[inline]
    pub(crate) fn begin(&mut self) -> Option<Usage> {
        self.progress = Progress::Running;
        self.usage.clone()
    }

    /// Gives back each charge whose `charge_on` does not list `status`. Returns whether the
    /// settlement must last as long as the body, for a place in flight or a report that may still come.
    #[inline]
    pub(crate) fn answered(&mut self, status: u16) -> bool {
        let is_spared =
            |open: &OpenCharge| open.charge_on.as_ref().is_some_and(|on| !on.contains(status));
        while let Some(at) = self.open.iter().position(is_spared) {
            let spared = self.open.swap_remove(at);
            self.close(spared.charge, 0);
        }
        self.has_places || (self.usage.is_some() && !self.open.is_empty())
    }

    /// Takes note that the handler's reports are complete, so that a cost below the estimate counts.
    #[inline]
    pub(crate) fn end(&mut self) {
        self.progress = Progress::Ended;
    }
}

impl Drop for Settlement {
    #[inline]
    fn drop(&mut self) {
        while let Some(open) = self.open.pop() {
            let reported = self.usage.as_ref().and_then(|usage| usage.reported(&open.limit));
            let cost = match self.progress {
                Progress::Unserved => 0,
                Progress::Running => reported.unwrap_or(0).max(open.estimate),
                Progress::Ended => reported.unwrap_or(open.estimate),
            };
            self.close(open.charge, cost);
        }
    }
}
