//! One attempt at a charge: what this replica can decide alone, the step for Redis, and what its answer changes here.

use super::charge::{RemoteCharge, Source};
use super::limit::SharedLimit;
use super::readings::CachedReading;
use crate::algorithms::ban;
use crate::algorithms::demand::{Correction, Demand, Reading};
use crate::limit::local::LocalCharge;
use crate::store::redis::{HolderId, OnOutage, Op, Step};
use crate::values::quota::{Algorithm, Ticks};
use crate::values::time::Moment;

impl RemoteCharge {
    /// Takes the charge from its key's lease, if that has enough. Returns whether it did.
    #[inline]
    pub(super) fn take_leased(&mut self) -> bool {
        let cost = self.demand.filter(|_| self.may_lease && self.limit.leases.count() > 0);
        let take = |demand: Demand| {
            self.limit.leases.take(
                self.share.digest,
                self.quota(),
                self.quota().tokens_in(demand.amount),
            )
        };
        let Some(charge) = cost.and_then(take) else { return false };
        self.source = Source::Lease { charge, taken: true };
        true
    }

    /// Refuses without asking, if the cost can never fit or the bucket is known to be too low.
    pub(super) fn refuse_locally(&mut self, now: Moment) -> bool {
        let readings = &self.limit.outbox.readings;
        let known = |demand| readings.refusal(self.share.digest, self.quota(), demand, now);
        let Some(found) = self.demand.as_ref().map_or(Some(Reading::default()), known) else {
            return false;
        };
        self.source = Source::Redis { found, taken: false, asked: None };
        true
    }

    /// Gives up this replica's lease on the key, if Redis might otherwise lack just those tokens for this charge.
    pub(super) fn give_up_lease_if_needed(&self) -> Option<impl Future<Output = ()>> {
        let (leases, digest, quota) = (&self.limit.leases, self.share.digest, self.quota());
        let demand = self.demand.filter(|_| leases.count() > 0 && !self.is_leased())?;
        let is_in_the_way = leases.is_in_the_way(digest, quota, quota.tokens_in(demand.amount));
        is_in_the_way.then(|| Box::pin(leases.give_up(digest, &self.binding.redis)))
    }

    /// Queues the corrections that Redis must see first, and returns the step that takes `demand`.
    pub(super) fn begin_attempt(&mut self, demand: Demand, now: Moment) -> Step {
        self.send_corrections(now);
        if self.quota().is_concurrency() {
            // Each attempt has a new id, because the call that frees an earlier one's place may be repeated.
            (self.place, self.may_hold_place) = (HolderId::new(self.limit.outbox.id), true);
        }
        self.step(Op::Take(demand))
    }

    /// Queues what Redis has yet to be told about this key, ahead of the next call.
    pub(super) fn send_corrections(&self, now: Moment) {
        let (outbox, digest) = (&self.limit.outbox, self.share.digest);
        let report = || {
            let found = self.share.read();
            let op = match self.quota().algorithm {
                Algorithm::Ban => {
                    ban::restated(&found).map(|ban| Op::Correct(Correction::Ban(ban)))
                }
                // Requests that began in memory free their places there.
                Algorithm::Concurrency => None,
                _ => (found.backlog > 0).then_some(Op::Raise(found.backlog)),
            };
            op.into_iter().for_each(|op| self.ledger_key().add(op, found.backlog, None));
        };
        if self.limit.report_spent_in_memory(digest, self.quota(), now, report)
            || outbox.is_catching_up(now)
        {
            outbox.send_now(&self.binding.redis, digest, now);
        }
    }

    /// Takes in Redis's answer to a call made at `asked`.
    pub(super) fn record_answer(&mut self, found: Reading, taken: bool, asked: Moment) {
        self.source = Source::Redis { found, taken, asked: Some(asked) };
        let backlog = found.backlog + self.demand.filter(|_| taken).map_or(0, |own| own.amount);
        // Just after an outage, Redis may not have heard from the other replicas yet, and must not
        // refill the share.
        let is_catching_up = self.limit.outbox.is_catching_up(asked);
        match self.quota().algorithm {
            Algorithm::Concurrency => return self.record_place(taken, asked),
            Algorithm::TokenBucket if taken && self.may_lease => {
                let (LocalCharge { digest, tier, .. }, cost) =
                    (&self.share, self.quota().tokens_in(backlog - found.backlog));
                self.limit.leases.miss(*digest, &self.key, tier, cost, &self.binding.redis, asked);
            }
            Algorithm::Calendar => self.limit.set_redis_time(asked, found.now as u64),
            Algorithm::Ban => {
                self.mirror(|own| if is_catching_up { own } else { 0 });
                return ban::restated(&found).into_iter().for_each(|ban| self.share.ban(ban));
            }
            // The request's own tokens come back last, also where older ones have made room for them.
            Algorithm::SlidingWindow if taken && !is_catching_up => {
                self.mirror(|own| own.min(found.backlog))
            }
            _ => {}
        }
        self.mirror(|own| if is_catching_up { backlog.max(own) } else { backlog });
    }

    /// A share counts only this replica's own places, because it would not see the others being freed.
    fn record_place(&mut self, taken: bool, asked: Moment) {
        self.may_hold_place = taken;
        if taken {
            self.hold_place(Some(asked));
            self.share.demand = self
                .share_demand(self.binding.fleet.size())
                .map(|own| Demand { tolerance: Ticks::MAX, ..own });
            self.share.reserve();
        }
    }

    /// Takes note that Redis has not answered, and `on_outage` has been applied.
    pub(super) fn record_outage(&self) {
        if self.share.taken || self.on_outage == OnOutage::Allow {
            self.hold_place(None);
        }
    }

    /// Has the request's place in flight renewed from now on, if it has one. `told` is when Redis was
    /// asked for it, or `None` if it was granted without Redis.
    fn hold_place(&self, told: Option<Moment>) {
        let SharedLimit { places, outbox, .. } = &*self.limit;
        self.place()
            .into_iter()
            .for_each(|place| places.insert(place, told, outbox, &self.binding.redis));
    }

    /// For a request that is finally refused: lets the next ones be answered without asking Redis.
    /// A place in flight can be freed at any moment, so its refusal is never repeated.
    pub(in crate::limit) fn cache_refusal(&self) {
        if let Source::Redis { found, asked: Some(asked), .. } = self.source
            && !self.quota().is_concurrency()
        {
            let (quota, answered) = (*self.quota(), self.now());
            let reading = CachedReading { quota, demand: self.demand, found, asked, answered };
            self.limit.outbox.readings.put(self.share.digest, reading);
        }
    }
}
