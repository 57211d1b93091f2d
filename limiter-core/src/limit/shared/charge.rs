//! One charge to a bucket in Redis, or to this replica's share of it.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::ledger::LedgerEntry;
use super::limit::{Binding, SharedLimit};
use super::outbox::Outbox;
use super::readings::CachedReading;
use crate::algorithms::bucket::{self, Bucket, Correction, Demand, Reading};
use crate::limit::holds::Hold;
use crate::limit::local::LocalCharge;
use crate::store::memory::Digest;
use crate::store::redis::{Action, EncodedKey, OnOutage, Op, Step, Steps, StoredKey};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::quota::{Quota, Ticks};
use crate::values::store_error::StoreError;
use crate::values::time::Moment;

impl SharedLimit {
    /// A charge that is yet to be made, and that `share` stands in for during an outage.
    pub(in crate::limit) fn charge(
        self: &Arc<Self>,
        share: LocalCharge,
        key: impl Key,
        on_outage: Option<OnOutage>,
        has_plans: bool,
    ) -> RemoteCharge {
        let binding = self.binding.load_full();
        RemoteCharge {
            limit: self.clone(),
            on_outage: on_outage.unwrap_or(binding.redis.config().on_outage),
            binding,
            demand: share.demand,
            share,
            key: EncodedKey::of(key),
            backdate: !has_plans,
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
    /// A share of a quota is the whole quota, spent `weight` times as fast.
    Share {
        weight: u64,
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
                Some(bucket::decide(self.quota(), self.demand.as_ref(), found.backlog, taken))
            }
            Source::Share { .. } => self.share.decision(),
        }
    }

    /// The tokens that the bucket lacked for this charge; zero unless it was refused.
    pub(in crate::limit) fn shortfall(&self) -> u64 {
        match (self.source, self.demand) {
            (Source::None, _) => 0,
            (_, None) => u64::MAX,
            (Source::Redis { found, .. }, Some(demand)) => {
                demand.shortfall(self.quota(), found.backlog)
            }
            (Source::Share { weight }, _) => self.share.shortfall().div_ceil(weight),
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
    pub(in crate::limit) fn cache_refusal(&self) {
        if let Source::Redis { found, asked: Some(asked), .. } = self.source {
            let (quota, answered) = (*self.quota(), self.now());
            let reading = CachedReading { quota, backlog: found.backlog, asked, answered };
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
        let is_up = redis.is_up(self.step(Op::Peek).key.as_bytes());
        if is_up
            && readings.may_peek(self.share.digest, now)
            && let Ok(found) = self.ask(Op::Peek).await
        {
            self.record_answer(found, false, now);
        } else if self.on_outage == OnOutage::Local && is_up {
            let found = self.share.bucket().read(self.share.state.clock.now());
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
        let found = self.ask(Op::Peek).await?;
        self.source = Source::Redis { found, taken: false, asked: None };
        Ok(())
    }

    pub(in crate::limit) async fn reset(&self) -> Result<(), StoreError> {
        self.ask(Op::Reset).await?;
        self.limit.outbox.forget(self.share.digest);
        Ok(())
    }

    /// Changes a charge that was taken to one of `cost`, and drops `hold` once a new attempt would
    /// see that.
    pub(in crate::limit) fn settle(&mut self, cost: u64, hold: Option<Hold>) {
        let (Some(demand), quota) = (self.demand, *self.quota()) else { return };
        let amount = quota.ticks_of(cost).min(quota.max_backlog());
        let (correction, backlog) = match self.source {
            Source::Redis { found, taken: true, asked: Some(asked) } => {
                self.source = Source::Redis { found, taken: false, asked: Some(asked) };
                let Some(correction) = bucket::settle(&quota, &demand, found, amount) else {
                    return;
                };
                let now = found.now + quota.ticks_in(self.now().since(asked));
                self.mirror(|backlog| {
                    let mut bucket = Bucket { full_at: now + backlog };
                    bucket.correct(correction, now);
                    bucket.backlog(now)
                });
                (correction, found.backlog + demand.amount)
            }
            Source::Share { weight } if self.share.taken => {
                self.share.settle(cost.saturating_mul(weight));
                let correction = match amount.abs_diff(demand.amount) {
                    0 => return,
                    more if amount > demand.amount => Correction::Debit { amount: more },
                    less => Correction::Refund { amount: less },
                };
                (correction, 0)
            }
            _ => return,
        };
        // Others may have emptied the bucket since it was read.
        self.ledger_key().add(Op::Correct(correction), backlog.max(quota.room), hold);
    }

    pub(super) fn quota(&self) -> &Quota {
        &self.share.tier.quota
    }

    pub(super) fn now(&self) -> Moment {
        self.limit.outbox.clock.now()
    }

    pub(super) fn step(&self, op: Op) -> Step {
        let action = Action { quota: *self.quota(), op, backdate: self.backdate };
        Step { key: StoredKey::new(&self.binding.stem, &self.key), action }
    }

    async fn ask(&self, op: Op) -> Result<Reading, StoreError> {
        self.send_corrections(self.now());
        let readings = self.binding.redis.send(Steps::from([self.step(op)])).await?;
        Ok(readings.first().copied().unwrap_or_default())
    }

    /// Queues what Redis has yet to be told about this key, ahead of the next call.
    pub(super) fn send_corrections(&self, now: Moment) {
        let (outbox, digest) = (&self.limit.outbox, self.share.digest);
        let report = || {
            let spent = self.share.bucket().read(self.share.state.clock.now()).backlog;
            if spent > 0 {
                self.ledger_key().add(Op::Raise(spent), spent, None);
            }
        };
        if self.limit.has_moved(digest, self.quota(), now, report) || outbox.is_catching_up(now) {
            outbox.send_now(&self.binding.redis, digest, now);
        }
    }

    /// Refuses without asking, if the cost can never fit or the bucket is known to be too low.
    pub(super) fn refuse_locally(&mut self, now: Moment) -> bool {
        let readings = &self.limit.outbox.readings;
        let known = |demand| readings.refusal(self.share.digest, self.quota(), demand, now);
        let Some(backlog) = self.demand.as_ref().map_or(Some(0), known) else { return false };
        self.source =
            Source::Redis { found: Reading { backlog, now: 0 }, taken: false, asked: None };
        true
    }

    /// Takes in Redis's answer to a call made at `asked`.
    pub(super) fn record_answer(&mut self, found: Reading, taken: bool, asked: Moment) {
        self.source = Source::Redis { found, taken, asked: Some(asked) };
        let backlog = found.backlog + self.demand.filter(|_| taken).map_or(0, |own| own.amount);
        // Just after an outage, Redis may not have heard from the other replicas yet, and must not
        // refill the share.
        let is_catching_up = self.limit.outbox.is_catching_up(asked);
        self.mirror(|own| if is_catching_up { backlog.max(own) } else { backlog });
    }

    /// Lets the share follow the bucket in Redis, so that an outage starts from what is left.
    fn mirror(&self, change: impl FnOnce(Ticks) -> Ticks) {
        if self.on_outage == OnOutage::Local {
            self.share.bucket().set_backlog(self.share.state.clock.now(), change);
        }
    }

    /// Turns this into a charge to this replica's share, which is yet to be made.
    pub(super) fn use_share(&mut self) -> &mut LocalCharge {
        let (weight, quota) = (self.binding.fleet.size(), *self.quota());
        self.share.demand = self.demand.map(|demand| {
            let amount = (demand.amount * Ticks::from(weight)).min(quota.max_backlog() / 2);
            let share = Demand::of_amount(&quota, amount);
            Demand { tolerance: share.free + (demand.tolerance - demand.free), ..share }
        });
        self.source = Source::Share { weight };
        &mut self.share
    }

    pub(super) fn ledger_key(&self) -> LedgerKey {
        LedgerKey {
            outbox: self.limit.outbox.clone(),
            digest: self.share.digest,
            key: StoredKey::new("", &self.key),
            quota: *self.quota(),
            backdate: self.backdate,
            weight: self.binding.fleet.size(),
        }
    }
}

/// What is needed to correct one bucket, even after its request and its limit are gone.
pub(super) struct LedgerKey {
    outbox: Arc<Outbox>,
    digest: Digest,
    key: StoredKey,
    pub(super) quota: Quota,
    backdate: bool,
    weight: u64,
}

impl LedgerKey {
    /// Enters `op`, for a bucket whose `backlog` is at most this much.
    pub(super) fn add(self, op: Op, backlog: Ticks, hold: Option<Hold>) {
        let Self { outbox, digest, key, quota, backdate, weight } = self;
        let (action, now) = (Action { quota, op, backdate }, outbox.clock.now());
        outbox.add(digest, LedgerEntry::new(key, action, backlog, weight, now).holding(hold), now);
    }
}
