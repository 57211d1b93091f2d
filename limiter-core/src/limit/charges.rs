//! A request's charges, which are made together or not at all.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, join_all, select};
use smallvec::SmallVec;
use tokio::runtime::Handle;

use super::charge::Charge;
use super::local::{self, LocalCharge};
use super::part::Part;
use super::shared::{self, RemoteCharge};
use crate::values::decision::{Decision, Verdict};
use crate::values::store_error::StoreError;
use crate::values::time::nanos;

/// How long a request waits for tokens that others hold, and then what it is told to wait.
const HOLD_WAIT: Duration = Duration::from_secs(1);

/// How often it tries meanwhile, if the tokens may be held on another replica.
const POLL_EVERY: Duration = Duration::from_millis(50);

/// The charges of one request, each to a different key.
#[derive(Debug, Default)]
pub(crate) struct Charges {
    charges: SmallVec<[Charge; 1]>,
    /// Whether the request was refused only for tokens that other requests hold and may give back.
    kept_out_by_holds: bool,
}

impl From<Charge> for Charges {
    #[inline(always)]
    fn from(charge: Charge) -> Self {
        Self { charges: [charge].into(), kept_out_by_holds: false }
    }
}

impl Charges {
    #[inline(always)]
    pub(crate) fn push(&mut self, charge: Charge) {
        self.charges.push(charge);
    }

    pub(crate) fn remove(&mut self, index: usize) -> Charge {
        self.charges.remove(index)
    }

    /// The charges, in the order pushed.
    #[inline]
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Charge> {
        self.charges.iter_mut()
    }

    /// Makes every charge final. The result holds their places in flight, if they have any.
    pub(crate) fn keep(mut self: Box<Self>) -> Option<Box<Self>> {
        self.iter_mut().for_each(Charge::keep);
        Some(self)
            .filter(|all| all.charges.iter().any(|own| own.local().tier.quota.is_concurrency()))
    }

    /// Makes the charge at `index` final at `cost`.
    #[inline]
    pub(crate) fn settle(&mut self, index: usize, cost: u64) {
        if let Some(charge) = self.charges.get_mut(index) {
            charge.settle(cost);
        }
    }

    /// The decision on each charge, in the order pushed; `None` where no store answered.
    #[inline]
    pub(crate) fn decisions(&self) -> impl Iterator<Item = Option<Decision>> {
        self.charges.iter().map(|charge| {
            charge.decision().map(|decision| match decision.verdict {
                Verdict::Later if self.kept_out_by_holds => {
                    Decision { wait: nanos(HOLD_WAIT), ..decision }
                }
                _ => decision,
            })
        })
    }

    #[inline]
    pub(crate) fn is_refused(&self) -> bool {
        self.charges.iter().any(Charge::is_refused)
    }

    /// For a request that is finally refused: bans the keys of those limits that have refused it and have
    /// bans.
    pub(crate) fn start_bans(&mut self) {
        if !self.kept_out_by_holds {
            self.charges.iter_mut().for_each(Charge::start_ban);
        }
    }

    /// The keys that are asked, of which a limit with bans has several.
    pub(crate) fn keys(&mut self) -> usize {
        self.charges.iter_mut().flat_map(Charge::parts).count()
    }

    /// A runtime on which to wait for Redis in the background; `None` if no charge goes there.
    pub(crate) fn redis_runtime(&mut self) -> Option<Handle> {
        self.remote().next().map(|remote| remote.runtime())
    }

    /// Makes all charges, or none if a limit refuses.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable and a limit has `on_outage = "refuse"`. The other charges are then
    /// made if `despite_outage` is set, and otherwise none is. A refusal is no error: see
    /// [`Self::is_refused`].
    pub(crate) async fn reserve(&mut self, despite_outage: bool) -> Result<(), StoreError> {
        let (mut deadline, mut may_wait) = (None, true);
        loop {
            self.charges.iter_mut().flat_map(|charge| &mut charge.hold).for_each(|h| h.attempt());
            self.remote().for_each(|remote| remote.forget_verdict());
            let mut result = Ok(());
            match &mut self.charges[..] {
                [Charge { bans: None, own: Part::Memory(only), .. }] => only.reserve(),
                [Charge { bans: None, own: Part::Redis(only), .. }] => {
                    let only = &mut [&mut **only];
                    if let Some(now) = shared::screen(only) {
                        result = Box::pin(shared::reserve(only, now)).await;
                    }
                }
                all if all.iter().any(|charge| matches!(charge.own, Part::Redis(_))) => {
                    result = Box::pin(self.reserve_in_both(despite_outage)).await;
                }
                _ => local::reserve(&mut self.in_memory(|_| true)),
            }
            let taken = !self.is_refused() && (result.is_ok() || despite_outage);
            for charge in &mut self.charges {
                if !taken {
                    charge.correct(0, None);
                }
                charge.hold.iter_mut().for_each(|hold| hold.decide(taken));
            }
            if taken || result.is_err() {
                return result;
            }
            let fits_or_may_wait = |charge: &Charge| {
                (charge.hold.is_some() && !charge.is_banned()) || charge.shortfall() == 0
            };
            if self.charges.iter().all(fits_or_may_wait)
                && Box::pin(self.wait_for_holds(&mut deadline, &mut may_wait)).await
            {
                continue;
            }
            if !self.kept_out_by_holds {
                self.remote().for_each(|remote| remote.cache_refusal());
            }
            return Ok(());
        }
    }

    /// Memory goes first, so that what it refuses is not charged to Redis. But a place in a queue
    /// cannot always be given back, so it is taken only once Redis has agreed.
    async fn reserve_in_both(&mut self, despite_outage: bool) -> Result<(), StoreError> {
        let is_queue = |charge: &LocalCharge| charge.tier.quota.is_leaky();
        self.in_memory(is_queue).iter_mut().for_each(|queue| queue.peek());
        local::reserve(&mut self.in_memory(|charge| !is_queue(charge)));
        let mut result = Ok(());
        if !self.is_refused() {
            let mut remote: SmallVec<[_; 4]> = self.remote().collect();
            if let Some(now) = shared::screen(&mut remote) {
                result = shared::reserve(&mut remote, now).await;
            }
        }
        if self.is_refused() {
            // The client is told the longest wait, which may be that of a limit not yet asked.
            let unasked = self.remote().filter(|remote| remote.decision().is_none());
            join_all(unasked.map(RemoteCharge::predict_verdict)).await;
        } else if result.is_ok() || despite_outage {
            local::reserve(&mut self.in_memory(is_queue));
        }
        result
    }

    /// After a refusal by limits whose costs are provisional: if only other requests' holds keep
    /// this one out, waits for one to be settled. Returns whether to try again.
    async fn wait_for_holds(
        &mut self,
        deadline: &mut Option<tokio::time::Instant>,
        may_wait: &mut bool,
    ) -> bool {
        let (charges, kept_out) = (&mut self.charges, &mut self.kept_out_by_holds);
        let waits = *may_wait;
        let settled = async {
            let (mut refused, mut polls) = (SmallVec::<[_; 1]>::new(), false);
            for charge in charges.iter_mut() {
                let shortfall = charge.shortfall();
                let is_place = charge.local().tier.quota.is_concurrency();
                let is_held_in_fleet = shortfall > 0 && charge.is_held_in_fleet(shortfall);
                let Some(hold) = charge.hold.as_mut().filter(|_| shortfall > 0) else { continue };
                *kept_out = is_held_in_fleet || hold.is_kept_out_by_others(shortfall).await;
                polls |= is_held_in_fleet;
                if !*kept_out {
                    return false;
                }
                refused.push((hold, is_place));
            }
            let Some((hold, is_place)) = refused.pop().filter(|_| waits) else { return false };
            let joined = hold.join_waiters();
            if joined {
                let again = tokio::time::sleep(if polls { POLL_EVERY } else { 2 * HOLD_WAIT });
                let settled = async {
                    if is_place {
                        hold.all_are_settled().await
                    } else {
                        hold.another_is_settled().await
                    }
                };
                select(pin!(settled), pin!(again)).await;
            }
            joined
        };
        // The wait is for other requests to end, so it runs on real time even under a test's clock.
        let expired = async {
            let at = *deadline.get_or_insert_with(|| tokio::time::Instant::now() + HOLD_WAIT);
            tokio::time::sleep_until(at).await;
        };
        let again = match select(pin!(settled), pin!(expired)).await {
            Either::Left((again, _)) => again,
            // The bucket has also refilled meanwhile, so one last attempt may pass.
            Either::Right(_) => std::mem::take(may_wait),
        };
        *may_wait &= deadline.is_none_or(|at| tokio::time::Instant::now() < at);
        // A busy key always has a place that is being freed, and its requests must not queue for those.
        *may_wait &= !self
            .charges
            .iter()
            .any(|own| own.local().tier.quota.is_concurrency() && own.is_refused());
        self.kept_out_by_holds &= !again;
        again
    }

    #[inline]
    fn in_memory(
        &mut self,
        wanted: impl Fn(&LocalCharge) -> bool,
    ) -> SmallVec<[&mut LocalCharge; 4]> {
        let local = self.charges.iter_mut().flat_map(Charge::parts).filter_map(|part| match part {
            Part::Memory(local) if wanted(local) => Some(local),
            _ => None,
        });
        local.collect()
    }

    #[inline]
    fn remote(&mut self) -> impl Iterator<Item = &mut RemoteCharge> {
        self.charges.iter_mut().flat_map(Charge::parts).filter_map(|part| match part {
            Part::Memory(_) => None,
            Part::Redis(remote) => Some(&mut **remote),
        })
    }
}
