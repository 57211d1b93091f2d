//! One charge to a key in Redis, or to this replica's share of it.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::leases::LeaseCharge;
use super::ledger_key::LedgerKey;
use super::limit::{Binding, SharedLimit};
use super::places::Place;
use super::readings::CachedReading;
use crate::algorithms::bucket::Bucket;
use crate::algorithms::demand::{Ban, Correction, Demand, Reading};
use crate::algorithms::{ban, counting};
use crate::limit::holds::Hold;
use crate::limit::local::LocalCharge;
use crate::store::redis::{
    Action, Detail, EncodedKey, HolderId, OnOutage, Op, Step, Steps, StoredKey,
};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::quota::{Algorithm, Quota, Ticks};
use crate::values::store_error::StoreError;
use crate::values::time::Moment;

/// What a charge to Redis needs to know of its limit's settings.
pub(crate) struct RemoteOptions {
    /// `None` to follow the store's setting.
    pub(in crate::limit) on_outage: Option<OnOutage>,
    pub(in crate::limit) quota_varies: bool,
    pub(in crate::limit) has_bans: bool,
    pub(in crate::limit) may_lease: bool,
}

impl SharedLimit {
    /// A charge that is yet to be made, and that `share` stands in for during an outage.
    pub(in crate::limit) fn charge(
        self: &Arc<Self>,
        share: LocalCharge,
        key: impl Key,
        options: RemoteOptions,
    ) -> RemoteCharge {
        let binding = self.binding.load_full();
        RemoteCharge {
            limit: self.clone(),
            on_outage: options.on_outage.unwrap_or(binding.redis.config().on_outage),
            binding,
            demand: share.demand,
            share,
            key: EncodedKey::of(key),
            backdate: !options.quota_varies,
            has_bans: options.has_bans,
            may_lease: options.may_lease,
            place: HolderId::NONE,
            may_hold_place: false,
            source: Source::None,
        }
    }
}

/// One request's charge to a limit in Redis.
#[derive(Debug)]
pub(crate) struct RemoteCharge {
    pub(super) limit: Arc<SharedLimit>,
    pub(super) binding: Arc<Binding>,
    /// `None` if the cost can never fit.
    pub(super) demand: Option<Demand>,
    pub(super) share: LocalCharge,
    key: EncodedKey,
    pub(super) on_outage: OnOutage,
    backdate: bool,
    /// Whether a refusal by this charge starts a ban.
    pub(super) has_bans: bool,
    may_lease: bool,
    /// For a place in flight: that of the latest attempt.
    place: HolderId,
    /// Whether Redis has given that place, or may yet. A request that is dropped while it waits for
    /// Redis must free it too.
    pub(super) may_hold_place: bool,
    source: Source,
}

/// Who decided the latest attempt.
#[derive(Debug, Clone, Copy)]
enum Source {
    None,
    /// `asked` is `None` if the reading came from the cache.
    Redis {
        found: Reading,
        taken: bool,
        asked: Option<Moment>,
    },
    Lease {
        charge: LeaseCharge,
        taken: bool,
    },
    /// A share of a quota is the whole quota, spent `weight` times as fast.
    Share {
        weight: u64,
        at: Moment,
    },
}

impl RemoteCharge {
    pub(in crate::limit) fn share(&self) -> &LocalCharge {
        &self.share
    }

    /// `None` if no store has answered.
    pub(in crate::limit) fn decision(&self) -> Option<Decision> {
        match self.source {
            Source::None => None,
            Source::Redis { found, taken, .. } => {
                Some(counting::decide(self.quota(), self.demand.as_ref(), &found, taken))
            }
            Source::Lease { charge, taken } => Some(counting::decide(
                self.quota(),
                self.demand.as_ref(),
                &charge.leased.found,
                taken,
            )),
            Source::Share { .. } => self.share.decision(),
        }
    }

    /// The key as the latest attempt found it, in Redis or in the share.
    pub(in crate::limit) fn found(&self) -> Option<Reading> {
        match self.source {
            Source::None => None,
            Source::Redis { found, .. } => Some(found),
            Source::Lease { charge, .. } => Some(charge.leased.found),
            Source::Share { .. } => self.share.found,
        }
    }

    /// The tokens that the key lacked for this charge; zero unless it was refused.
    pub(in crate::limit) fn shortfall(&self) -> u64 {
        match (self.source, self.demand) {
            (Source::None | Source::Lease { .. }, _) => 0,
            (_, None) => u64::MAX,
            (Source::Redis { found, .. }, Some(demand)) => {
                demand.shortfall(self.quota(), found.backlog)
            }
            (Source::Share { weight, .. }, _) => self.share.shortfall().div_ceil(weight),
        }
    }

    pub(in crate::limit) fn runtime(&self) -> Handle {
        self.binding.redis.runtime()
    }

    /// Makes the charge ready for an attempt. Nothing is taken at this point.
    pub(in crate::limit) fn forget_verdict(&mut self) {
        self.source = Source::None;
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

    /// For a request that another limit has refused: learns whether this one would too, and for how
    /// long. It asks Redis only now and then, and otherwise goes by what this replica knows.
    pub(in crate::limit) async fn predict_verdict(&mut self) {
        let now = self.now();
        if self.refuse_locally(now) {
            return;
        }
        let (redis, readings) = (&self.binding.redis, &self.limit.outbox.readings);
        let is_up = redis.is_up(self.step(Op::Reset).key.as_bytes());
        if is_up
            && readings.may_peek(self.share.digest, now)
            && let Ok(found) = self.ask(Op::Peek(self.demand)).await
        {
            self.record_answer(found, false, now);
        } else if self.on_outage == OnOutage::Local && is_up {
            let found = self.share.key().read(self.demand.as_ref(), self.share.state.clock.now());
            self.source = Source::Redis { found, taken: false, asked: None };
        } else if self.on_outage == OnOutage::Local {
            self.use_share().peek();
        }
        if self.shortfall() == 0 {
            self.forget_verdict();
        }
    }

    /// Reads the bucket without charging it.
    pub(in crate::limit) async fn peek(&mut self) -> Result<(), StoreError> {
        let found = self.ask(Op::Peek(self.demand)).await?;
        self.source = Source::Redis { found, taken: false, asked: None };
        Ok(())
    }

    pub(in crate::limit) async fn reset(&self) -> Result<(), StoreError> {
        self.limit.leases.forget(self.share.digest);
        if self.quota().is_bucket() {
            // Other replicas' leases run out by themselves, and can give nothing back once they are unlisted.
            // This is a call of its own, as one with two keys fails while their slot is moving.
            let lists = self.binding.redis.stem("leases", &self.share.state.name);
            let list = Step { key: StoredKey::new(&lists, &self.key), ..self.step(Op::Reset) };
            self.binding.redis.send(Steps::from([list])).await?;
        }
        self.ask(Op::Reset).await?;
        self.limit.outbox.forget(self.share.digest);
        Ok(())
    }

    /// Changes a charge that was taken to one of `cost`, and drops `hold` once a new attempt would
    /// see that.
    pub(in crate::limit) fn settle(&mut self, cost: u64, hold: Option<Hold>) {
        let (Some(demand), quota) = (self.demand, *self.quota()) else { return };
        if quota.is_concurrency() {
            return self.free_place(hold);
        }
        let amount = quota.ticks_of(cost).min(quota.max_backlog());
        let (correction, backlog, charged) = match self.source {
            Source::Redis { found, taken: true, asked: Some(asked) } => {
                self.source = Source::Redis { found, taken: false, asked: Some(asked) };
                let Some(correction) = counting::settle(&quota, &demand, &found, amount) else {
                    return;
                };
                let now = found.now + quota.ticks_in(self.now().since(asked));
                self.mirror(|backlog| match quota.is_bucket() {
                    true => {
                        let mut bucket = Bucket { full_at: now + backlog };
                        bucket.correct(correction, now);
                        bucket.backlog(now)
                    }
                    false => (backlog + amount).saturating_sub(demand.amount),
                });
                (correction, found.backlog + demand.amount, asked)
            }
            Source::Lease { charge, taken: true } => {
                self.source = Source::Lease { charge, taken: false };
                let Some(correction) = self.settle_lease(&charge, &demand, cost) else { return };
                (correction, 0, self.now())
            }
            Source::Share { weight, at } if self.share.taken => {
                self.share.settle(cost.saturating_mul(weight));
                let correction = match amount.abs_diff(demand.amount) {
                    0 => return,
                    more if amount > demand.amount => Correction::Debit { amount: more },
                    less => Correction::Refund { amount: less },
                };
                (correction, 0, at)
            }
            _ => return,
        };
        let key =
            if amount > demand.amount { self.ledger_key() } else { self.ledger_key_at(charged) };
        // Others may have emptied the bucket since it was read.
        key.add(Op::Correct(correction), backlog.max(quota.room), hold);
    }

    /// Changes a charge to a lease to one of `cost`, and returns what the lease could not take or give back.
    fn settle_lease(&self, charge: &LeaseCharge, demand: &Demand, cost: u64) -> Option<Correction> {
        let (quota, leases, digest) = (self.quota(), &self.limit.leases, self.share.digest);
        let taken = quota.tokens_in(demand.amount);
        let uncovered = match cost.checked_sub(taken) {
            Some(more) => taken + leases.take_more(digest, quota, more),
            None if leases.give_back(digest, charge, taken - cost) => return None,
            None => cost,
        };
        counting::settle(quota, demand, &charge.leased.found_at_least(), quota.ticks_of(uncovered))
    }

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

    /// Gives up this replica's lease on the key, if Redis might otherwise lack just those tokens for this charge.
    pub(super) fn clear_the_way(&self) -> Option<impl Future<Output = ()>> {
        let (leases, digest, quota) = (&self.limit.leases, self.share.digest, self.quota());
        let demand = self.demand.filter(|_| leases.count() > 0 && !self.is_leased())?;
        let is_in_the_way = leases.is_in_the_way(digest, quota, quota.tokens_in(demand.amount));
        is_in_the_way.then(|| Box::pin(leases.give_up(digest, &self.binding.redis)))
    }

    pub(super) fn is_leased(&self) -> bool {
        matches!(self.source, Source::Lease { .. })
    }

    /// Starts `ban`, which follows from what this charge has [found](Self::found).
    pub(in crate::limit) fn ban(&self, ban: Ban) {
        let on_any_clock = Ban { end: None, ..ban };
        self.share.ban(on_any_clock);
        let ban = if matches!(self.source, Source::Redis { .. }) { ban } else { on_any_clock };
        self.ledger_key().add(Op::Correct(Correction::Ban(ban)), 0, None);
    }

    /// Whether what it takes outlasts its request, so that Redis must learn what a share has granted.
    pub(super) fn is_lasting(&self) -> bool {
        !matches!(self.quota().algorithm, Algorithm::Concurrency | Algorithm::Ban)
    }

    pub(super) fn quota(&self) -> &Quota {
        &self.share.tier.quota
    }

    pub(super) fn now(&self) -> Moment {
        self.limit.outbox.clock.now()
    }

    fn step(&self, op: Op) -> Step {
        let action = Action { quota: *self.quota(), op, detail: self.detail() };
        Step { key: StoredKey::new(&self.binding.stem, &self.key), action }
    }

    fn detail(&self) -> Detail {
        match self.quota().algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket if self.backdate => Detail::Backdate,
            Algorithm::Calendar => {
                Detail::Period(self.quota().period_at(self.limit.redis_time(self.now())).start)
            }
            Algorithm::Concurrency => Detail::Place(self.place),
            _ => Detail::None,
        }
    }

    /// The step that takes `demand`, after those that Redis must see first.
    pub(super) fn begin_attempt(&mut self, demand: Demand, now: Moment) -> Step {
        self.send_corrections(now);
        if self.quota().is_concurrency() {
            // The call that frees an earlier attempt's place may be repeated.
            (self.place, self.may_hold_place) = (HolderId::new(self.limit.outbox.id), true);
        }
        self.step(Op::Take(demand))
    }

    async fn ask(&self, op: Op) -> Result<Reading, StoreError> {
        self.send_corrections(self.now());
        let readings = self.binding.redis.send(Steps::from([self.step(op)])).await?;
        Ok(readings.first().copied().unwrap_or_default())
    }

    /// Queues what Redis has yet to be told about this key, ahead of the next call.
    fn send_corrections(&self, now: Moment) {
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
        if self.limit.has_moved(digest, self.quota(), now, report) || outbox.is_catching_up(now) {
            outbox.send_now(&self.binding.redis, digest, now);
        }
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

    /// Lets the share follow the key in Redis, so that an outage starts from what is left.
    fn mirror(&self, change: impl FnOnce(Ticks) -> Ticks) {
        if self.on_outage == OnOutage::Local {
            self.share.key().set_backlog(self.share.state.clock.now(), change);
        }
    }

    /// Turns this into a charge to this replica's share, which is yet to be made.
    pub(super) fn use_share(&mut self) -> &mut LocalCharge {
        let weight = self.binding.fleet.size();
        self.share.demand = self.share_demand(weight);
        self.source = Source::Share { weight, at: self.now() };
        &mut self.share
    }

    fn share_demand(&self, weight: u64) -> Option<Demand> {
        let quota = *self.quota();
        self.demand.map(|demand| {
            let amount = (demand.amount * Ticks::from(weight)).min(quota.max_backlog() / 2);
            let share = Demand::of_amount(&quota, amount);
            Demand { tolerance: share.free + (demand.tolerance - demand.free), ..share }
        })
    }

    /// This request's place in flight, if its quota has places.
    fn place(&self) -> Option<Place> {
        let (quota, amount) = (*self.quota(), self.demand?.amount);
        quota.is_concurrency().then(|| Place {
            id: self.place,
            key: self.key.clone(),
            digest: self.share.digest,
            quota,
            amount,
        })
    }

    /// Has the place that was granted renewed. Redis was `told` of it then, or has yet to be.
    fn hold_place(&self, told: Option<Moment>) {
        let SharedLimit { places, outbox, .. } = &*self.limit;
        self.place()
            .into_iter()
            .for_each(|place| places.insert(place, told, outbox, &self.binding.redis));
    }

    fn free_place(&mut self, hold: Option<Hold>) {
        self.share.settle(0);
        if let Source::Redis { taken, .. } = &mut self.source {
            *taken = false;
        }
        if self.limit.places.remove(self.place) | std::mem::take(&mut self.may_hold_place)
            && let Some(place) = self.place()
        {
            place.free(&self.limit.outbox, hold);
        }
    }

    /// What is needed to correct a charge that is made now.
    pub(super) fn ledger_key(&self) -> LedgerKey {
        self.ledger_key_at(self.now())
    }

    fn ledger_key_at(&self, charged: Moment) -> LedgerKey {
        let (limit, quota) = (&self.limit, *self.quota());
        let lifetime = match quota.algorithm {
            Algorithm::Calendar => {
                let time = limit.redis_time(charged);
                quota.period_at(time).end.saturating_sub(time)
            }
            _ => quota.period,
        };
        LedgerKey {
            outbox: limit.outbox.clone(),
            digest: self.share.digest,
            key: StoredKey::new("", &self.key),
            quota,
            detail: self.detail(),
            weight: self.binding.fleet.size(),
            tokens_expire: charged + Duration::from_nanos(lifetime),
        }
    }
}
