//! One charge to a bucket in Redis, and what this replica remembers about such buckets.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::runtime::Handle;

use super::expiring::ExpiringMap;
use crate::algorithms::bucket::{self, Correction, Demand, Reading};
use crate::limit::holds::Hold;
use crate::limit::local::LocalCharge;
use crate::limit::state::LimitState;
use crate::metrics::{self, Counter};
use crate::store::redis::{EncodedKey, Fleet, OnOutage, Op, Redis, Rule, Step, StoredKey};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::quota::{Quota, Ticks};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment};

/// How long a refusal is repeated without asking, and so how late a reset or a refund on another
/// replica can take effect.
const REFUSAL_MEMORY: Duration = Duration::from_secs(1);
/// How long after an outage the replicas are given to report what they granted.
const SETTLING: Duration = Duration::from_secs(10);

/// A limit's state in Redis, as one replica knows it.
#[derive(Debug)]
pub(crate) struct SharedLimit {
    name: Arc<str>,
    location: ArcSwap<Location>,
    /// Real time, as Redis's buckets do not follow a test's clock.
    pub(super) clock: Clock,
    pub(super) outage_decisions: Counter,
    refusals: ExpiringMap<CachedRefusal>,
    /// Tokens granted during an outage, which Redis has yet to be told of.
    owed: ExpiringMap<u64>,
    unsettled_until: AtomicU64,
}

#[derive(Debug)]
pub(super) struct Location {
    pub(super) redis: Redis,
    stem: String,
    fleet: Arc<Fleet>,
}

impl Location {
    fn new(redis: &Redis, name: &str) -> Arc<Self> {
        let (stem, fleet) = (redis.stem("bucket", name), redis.join_fleet(name));
        Arc::new(Self { redis: redis.clone(), stem, fleet })
    }
}

/// A bucket as Redis had it, some time between `asked` and `heard`.
#[derive(Debug, Clone, Copy)]
struct CachedRefusal {
    quota: Quota,
    backlog: Ticks,
    asked: Moment,
    heard: Moment,
}

impl SharedLimit {
    pub(crate) fn new(redis: &Redis, state: &Arc<LimitState>) -> Arc<Self> {
        Arc::new(Self {
            name: state.name.clone(),
            location: ArcSwap::new(Location::new(redis, &state.name)),
            clock: Clock::system(),
            outage_decisions: metrics::OUTAGE_DECISIONS.with(&state.labels),
            refusals: ExpiringMap::new(),
            owed: ExpiringMap::new(),
            unsettled_until: 0.into(),
        })
    }

    /// Goes on under other store settings, with the same shares and debts.
    pub(crate) fn move_to(&self, redis: &Redis) {
        self.location.store(Location::new(redis, &self.name));
    }

    /// The size of the fleet that an outage divides the quota by.
    pub(crate) fn replicas(&self) -> u64 {
        self.location.load().fleet.size()
    }

    /// The charge in Redis that `share` is the same as in memory.
    pub(in crate::limit) fn charge(
        self: &Arc<Self>,
        share: LocalCharge,
        key: impl Key,
        on_outage: Option<OnOutage>,
        has_plans: bool,
    ) -> RemoteCharge {
        let location = self.location.load_full();
        RemoteCharge {
            limit: self.clone(),
            on_outage: on_outage.unwrap_or(location.redis.config().on_outage),
            location,
            demand: share.demand,
            share,
            key: EncodedKey::of(key),
            backdate: !has_plans,
            verdict: Verdict::None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct RemoteCharge {
    pub(super) limit: Arc<SharedLimit>,
    pub(super) location: Arc<Location>,
    pub(super) demand: Option<Demand>,
    pub(super) share: LocalCharge,
    key: EncodedKey,
    pub(super) on_outage: OnOutage,
    backdate: bool,
    verdict: Verdict,
}

#[derive(Debug, Clone, Copy)]
enum Verdict {
    None,
    /// `asked` is `None` if the reading was remembered.
    Redis {
        found: Reading,
        taken: bool,
        asked: Option<Moment>,
    },
    /// A share of a quota is the whole quota, spent `weight` times as fast.
    Share {
        weight: u64,
        owing: bool,
    },
}

impl RemoteCharge {
    pub(in crate::limit) fn share(&self) -> &LocalCharge {
        &self.share
    }

    /// `None` if no store has answered.
    pub(in crate::limit) fn decision(&self) -> Option<Decision> {
        match self.verdict {
            Verdict::None => None,
            Verdict::Redis { found, taken, .. } => {
                Some(bucket::decide(self.quota(), self.demand.as_ref(), found.backlog, taken))
            }
            Verdict::Share { .. } => self.share.decision(),
        }
    }

    /// The tokens that the bucket lacked for this charge; zero unless it was refused.
    pub(in crate::limit) fn shortfall(&self) -> u64 {
        match (self.verdict, self.demand) {
            (Verdict::None, _) => 0,
            (_, None) => u64::MAX,
            (Verdict::Redis { found, .. }, Some(demand)) => {
                demand.shortfall(self.quota(), found.backlog)
            }
            (Verdict::Share { weight, .. }, _) => self.share.shortfall().div_ceil(weight),
        }
    }

    pub(in crate::limit) fn runtime(&self) -> Handle {
        self.location.redis.runtime()
    }

    /// Makes it ready for an attempt. Nothing is taken at this point.
    pub(in crate::limit) fn forget_verdict(&mut self) {
        self.verdict = Verdict::None;
    }

    /// For a request that is finally refused: lets the next ones be answered without asking Redis.
    pub(in crate::limit) fn remember(&self) {
        if let Verdict::Redis { found, asked: Some(asked), .. } = self.verdict {
            let (quota, heard) = (*self.quota(), self.limit.clock.now());
            let seen = CachedRefusal { quota, backlog: found.backlog, asked, heard };
            self.limit.refusals.put(self.share.digest, asked, REFUSAL_MEMORY, |_| seen);
        }
    }

    /// For a request that another limit has refused: learns this one's wait, if that is cheap.
    pub(in crate::limit) async fn estimate(&mut self) {
        self.refuse_locally(self.limit.clock.now());
    }

    /// Reads the bucket without charging it.
    pub(in crate::limit) async fn peek(&mut self) -> Result<(), StoreError> {
        let readings = self.location.redis.run([self.step(Op::Peek)].into()).await?;
        let found = readings.first().copied().unwrap_or_default();
        self.verdict = Verdict::Redis { found, taken: false, asked: None };
        Ok(())
    }

    pub(in crate::limit) async fn reset(&self) -> Result<(), StoreError> {
        self.location.redis.run([self.step(Op::Reset)].into()).await?;
        self.limit.refusals.take(self.share.digest);
        self.limit.owed.take(self.share.digest);
        Ok(())
    }

    /// Changes a charge that was taken to one of `cost`, and drops `hold` once the bucket shows it.
    pub(in crate::limit) fn settle(&mut self, cost: u64, hold: Option<Hold>) {
        let (Some(demand), quota) = (self.demand, *self.quota()) else { return };
        match &mut self.verdict {
            Verdict::Redis { found, taken: taken @ true, .. } => {
                *taken = false;
                if let Some(correction) =
                    bucket::settle(&quota, &demand, *found, quota.ticks_of(cost))
                {
                    self.correct(correction, hold);
                }
            }
            &mut Verdict::Share { weight, owing } if self.share.taken => {
                self.share.settle(cost.saturating_mul(weight));
                let held = quota.tokens_in(demand.amount);
                if owing {
                    self.change_debt(|owed| owed.saturating_add(cost).saturating_sub(held));
                }
            }
            _ => {}
        }
    }

    fn quota(&self) -> &Quota {
        &self.share.tier.quota
    }

    pub(super) fn step(&self, op: Op) -> Step {
        let rule = Rule { quota: *self.quota(), op, backdate: self.backdate };
        Step { key: StoredKey::new(&self.location.stem, &self.key), rule }
    }

    fn correct(&self, correction: Correction, hold: Option<Hold>) {
        self.limit.refusals.take(self.share.digest);
        let call = self.location.redis.run([self.step(Op::Correct(correction))].into());
        self.runtime().spawn(async move {
            drop(call.await);
            drop(hold);
        });
    }

    /// Refuses without asking, if the cost can never fit or the bucket is known to be too low.
    /// Other replicas only make it lower, short of a reset or a refund.
    pub(super) fn refuse_locally(&mut self, now: Moment) -> bool {
        let (quota, refusals) = (self.quota(), &self.limit.refusals);
        let known = |demand: Demand| {
            let seen = (!refusals.is_empty()).then(|| refusals.get(self.share.digest, now))??;
            let backlog = |from| seen.backlog.saturating_sub(quota.ticks_in(now.since(from)));
            // The least that it can be decides; the most that it can be gives the wait.
            (seen.quota == *quota && !demand.fits(backlog(seen.asked))).then(|| backlog(seen.heard))
        };
        let Some(backlog) = self.demand.map_or(Some(0), known) else { return false };
        self.verdict =
            Verdict::Redis { found: Reading { backlog, now: 0 }, taken: false, asked: None };
        true
    }

    /// Takes in Redis's answer to a call made at `asked`.
    pub(super) fn heard(&mut self, found: Reading, taken: bool, asked: Moment) {
        self.verdict = Verdict::Redis { found, taken, asked: Some(asked) };
        if let (Some(demand), OnOutage::Local) = (self.demand, self.on_outage) {
            // An outage then starts from what is left, not from a fresh burst. Just after one, Redis
            // may not have heard from the other replicas yet, and must not refill the share.
            let backlog = found.backlog + if taken { demand.amount } else { 0 };
            let unsettled = asked.0 < self.limit.unsettled_until.load(Relaxed);
            let mirror = |own: Ticks| if unsettled { backlog.max(own) } else { backlog };
            self.share.bucket().set_backlog(self.share.state.clock.now(), mirror);
        }
    }

    /// Turns this into a charge to this replica's share, which is yet to be made.
    pub(super) fn fall_back(&mut self) -> &mut LocalCharge {
        let (weight, quota) = (self.location.fleet.size(), *self.quota());
        self.share.demand = self.demand.map(|demand| {
            let amount = (demand.amount * Ticks::from(weight)).min(quota.max_backlog() / 2);
            let share = Demand::of_amount(&quota, amount);
            Demand { tolerance: share.free + (demand.tolerance - demand.free), ..share }
        });
        self.verdict = Verdict::Share { weight, owing: false };
        &mut self.share
    }

    /// Takes note of a charge to this replica's share that Redis has certainly not seen.
    pub(super) fn owe(&mut self) {
        if let (Verdict::Share { owing, .. }, true, Some(demand)) =
            (&mut self.verdict, self.share.taken, self.demand)
        {
            *owing = true;
            let tokens = self.quota().tokens_in(demand.amount);
            self.change_debt(|owed| owed.saturating_add(tokens));
        }
    }

    fn change_debt(&self, change: impl FnOnce(u64) -> u64) {
        let (quota, now) = (self.quota(), self.limit.clock.now());
        let span = quota.duration_of(quota.room) * 2;
        self.limit.owed.put(self.share.digest, now, span, |owed| change(owed.unwrap_or(0)));
        self.limit.unsettled_until.store((now + SETTLING).0, Relaxed);
    }

    /// Redis's bucket refilled during the outage while the shares were being spent, so what they
    /// have not regained is added to it. Otherwise each flap would grant a burst.
    pub(super) fn repay(&self, key: &StoredKey, now: Moment) {
        let (owed, digest) = (&self.limit.owed, self.share.digest);
        if !owed.is_empty()
            && owed.get(digest, now).is_some()
            && self.location.redis.is_up(key.as_bytes())
            && let Some(owed) = owed.take(digest)
        {
            let spent = self.share.bucket().read(self.share.state.clock.now()).backlog;
            let amount =
                self.quota().ticks_of(owed).min(spent / Ticks::from(self.location.fleet.size()));
            self.correct(Correction::Debit { amount }, None);
        }
    }
}
