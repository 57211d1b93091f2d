//! One charge to a bucket in Redis, and what this replica remembers about such buckets.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::notes::Notes;
use super::{Charge, Home};
use crate::algorithms::bucket::Correction;
use crate::metrics::{self, Labels};
use crate::store::memory::Reading;
use crate::store::redis::{EncodedKey, Fleet, OnOutage, Op, Redis, Rule, Step, StoredKey};
use crate::values::quota::{Quota, Ticks};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment};

/// How long a refusal is repeated without asking, and so how late a reset or a refund on another
/// replica can take effect.
const REFUSAL_MEMORY: Duration = Duration::from_secs(1);

/// How long after an outage the replicas are given to report what they granted.
const SETTLING: Duration = Duration::from_secs(10);

/// A meter's place in Redis.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) redis: Redis,
    stem: String,
    pub(crate) fleet: Arc<Fleet>,
    /// Real time, as Redis's buckets do not follow a test's clock.
    pub(super) clock: Clock,
    pub(super) fallbacks: metrics::Counter,
    empty: Notes<Sighting>,
    /// Tokens granted during an outage, which Redis has yet to be told of.
    owed: Notes<u64>,
    unsettled_until: AtomicU64,
}

/// A bucket as Redis had it, some time between `asked` and `heard`.
#[derive(Debug, Clone, Copy)]
struct Sighting {
    quota: Quota,
    backlog: Ticks,
    asked: Moment,
    heard: Moment,
}

impl Shared {
    pub(crate) fn new(redis: &Redis, name: &str) -> Self {
        Self {
            redis: redis.clone(),
            stem: redis.stem("bucket", name),
            fleet: redis.join_fleet(name),
            clock: Clock::system(),
            fallbacks: metrics::OUTAGE_DECISIONS.with(&Labels::NONE.and("limit", name.to_owned())),
            empty: Notes::new(),
            owed: Notes::new(),
            unsettled_until: 0.into(),
        }
    }
}

/// What a charge needs in order to go to Redis.
#[derive(Debug)]
pub(crate) struct Remote {
    pub(crate) key: EncodedKey,
    pub(crate) on_outage: OnOutage,
    /// See [`Rule::backdate`].
    pub(crate) backdate: bool,
}

impl Charge {
    pub(crate) fn remote(self, remote: Remote) -> Self {
        Self { remote: Some(remote), ..self }
    }

    /// `None` for a limit in memory.
    pub(super) fn step(&self, op: Op) -> Option<(&Redis, Step)> {
        let (shared, remote) = (self.meter.shared.as_ref()?, self.remote.as_ref()?);
        let rule = Rule { quota: self.tier.quota, op, backdate: remote.backdate };
        Some((&shared.redis, Step { key: StoredKey::new(&shared.stem, &remote.key), rule }))
    }

    /// `None` for a limit in memory.
    pub(super) fn run_remote(
        &self,
        op: Op,
    ) -> Option<impl Future<Output = Result<Reading, StoreError>> + use<>> {
        let (redis, step) = self.step(op)?;
        let call = redis.run([step].into());
        Some(async move { Ok(call.await?.first().copied().unwrap_or_default()) })
    }

    pub(super) async fn reset_remote(&self) -> Result<(), StoreError> {
        if let (Some(call), Some(shared)) = (self.run_remote(Op::Reset), &self.meter.shared) {
            call.await?;
            shared.empty.take(self.digest);
            shared.owed.take(self.digest);
        }
        Ok(())
    }

    pub(super) fn correct_remote(&self, correction: Correction) {
        if let (Some((redis, step)), Some(shared)) =
            (self.step(Op::Correct(correction)), &self.meter.shared)
        {
            shared.empty.take(self.digest);
            redis.run_detached(step);
        }
    }

    pub(super) fn on_outage(&self) -> Option<OnOutage> {
        self.remote.as_ref().map(|remote| remote.on_outage)
    }

    /// Refuses without asking, if the cost can never fit or the bucket is known to be too low.
    /// Other replicas only make it lower, short of a reset or a refund.
    pub(super) fn refuse_locally(&mut self, now: Moment) -> bool {
        let (quota, shared) = (&self.tier.quota, self.meter.shared.as_ref());
        let known = |demand: crate::algorithms::bucket::Demand| {
            let notes = shared.map(|shared| &shared.empty).filter(|notes| !notes.is_empty())?;
            let seen = notes.get(self.digest, now).filter(|seen| seen.quota == *quota)?;
            let backlog = |from| seen.backlog.saturating_sub(quota.ticks_in(now.since(from)));
            // The least that it can be decides; the most that it can be gives the wait.
            (!demand.fits(backlog(seen.asked))).then(|| backlog(seen.heard))
        };
        let backlog = self.demand.map_or(Some(0), known);
        self.found = backlog.map(|backlog| (Home::Redis, Reading { backlog, now: 0 }));
        self.found.is_some()
    }

    /// Takes in Redis's answer to a call made at `asked`.
    pub(super) fn heard(&mut self, found: Reading, taken: bool, asked: Moment) {
        (self.found, self.taken) = (Some((Home::Redis, found)), taken);
        let (Some(demand), Some(shared)) = (self.demand, &self.meter.shared) else { return };
        if !demand.fits(found.backlog) {
            let (quota, heard) = (self.tier.quota, shared.clock.now());
            let seen = Sighting { quota, backlog: found.backlog, asked, heard };
            shared.empty.put(self.digest, asked, REFUSAL_MEMORY, |_| seen);
        }
        if self.on_outage() == Some(OnOutage::Local)
            && self.place().has_own_bucket(self.meter.clock.now())
        {
            // An outage then starts from what is left, not from a fresh burst. Just after one, Redis
            // may not have heard from the other replicas yet, and must not refill the share.
            let backlog = found.backlog + if taken { demand.amount } else { 0 };
            let backlog = backlog.min(self.tier.quota.most_backlog());
            let unsettled = asked.0 < shared.unsettled_until.load(Relaxed);
            self.place().update(self.meter.clock.now(), |bucket, now| {
                bucket.full_at = (now + backlog).max(if unsettled { bucket.full_at } else { 0 });
            });
        }
    }

    /// Takes note of a charge to this replica's share that Redis has certainly not seen.
    pub(super) fn owe(&mut self) {
        if let (true, Some(demand)) = (self.taken, self.demand) {
            self.owing = true;
            let tokens = self.tier.quota.tokens_in(demand.amount);
            self.change_debt(|owed| owed.saturating_add(tokens));
        }
    }

    /// Does nothing unless this charge is owed.
    pub(super) fn change_debt(&self, change: impl FnOnce(u64) -> u64) {
        if let (true, Some(shared)) = (self.owing, &self.meter.shared) {
            let (quota, now) = (&self.tier.quota, shared.clock.now());
            let span = quota.duration_of(quota.room) * 2;
            shared.owed.put(self.digest, now, span, |owed| change(owed.unwrap_or(0)));
            shared.unsettled_until.store((now + SETTLING).0, Relaxed);
        }
    }

    /// Redis's bucket refilled during the outage while the shares were being spent, so what they
    /// have not regained is added to it. Otherwise each flap would grant a burst.
    pub(super) fn repay(&self, key: &StoredKey, now: Moment) {
        let Some(shared) = self.meter.shared.as_ref().filter(|shared| !shared.owed.is_empty())
        else {
            return;
        };
        if shared.owed.get(self.digest, now).is_some()
            && shared.redis.is_up(key.as_bytes())
            && let Some(owed) = shared.owed.take(self.digest)
        {
            let spent = self.place().reserve(None, self.meter.clock.now(), |_| false).backlog;
            let amount =
                self.tier.quota.ticks_of(owed).min(spent / Ticks::from(shared.fleet.size()));
            self.correct_remote(Correction::Debit { amount });
        }
    }
}
