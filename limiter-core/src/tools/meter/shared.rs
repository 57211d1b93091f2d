//! Charges to buckets in Redis, and what becomes of them while it is away.

use smallvec::SmallVec;

use super::{Charge, Home};
use crate::decisions::bucket::Correction;
use crate::decisions::decision::Decision;
use crate::stores::memory::{Reading, Request, reserve_all};
use crate::stores::redis::{EncodedKey, OnOutage, Op, Redis, Rule, Step, StoredKey};
use crate::values::store_error::StoreError;

/// A meter's place in Redis.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) redis: Redis,
    stem: String,
}

impl Shared {
    pub(crate) fn new(redis: &Redis, name: &str) -> Self {
        Self { redis: redis.clone(), stem: redis.stem("bucket", name) }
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
    pub(crate) fn step(&self, op: Op) -> Option<(&Redis, Step)> {
        let (shared, remote) = (self.meter.shared.as_ref()?, self.remote.as_ref()?);
        let rule = Rule { quota: self.tier.quota, op, backdate: remote.backdate };
        Some((&shared.redis, Step { key: StoredKey::new(&shared.stem, &remote.key), rule }))
    }

    /// A limit that lets everything pass during an outage answers as a full bucket.
    pub(crate) fn decision_or_full(&self) -> Decision {
        let full = || Decision::new(&self.tier.quota, self.demand.as_ref(), 0).uncharged(0);
        self.decision().unwrap_or_else(full)
    }

    /// Reads the bucket in Redis without charging it.
    pub(crate) async fn peek_remote(&mut self) -> Result<(), StoreError> {
        if let Some((redis, step)) = self.step(Op::Peek) {
            self.found = redis.run([step].into()).await?.first().map(|found| (Home::Redis, *found));
        }
        Ok(())
    }

    pub(crate) async fn reset_remote(&self) -> Result<(), StoreError> {
        self.place().reset();
        if let Some((redis, step)) = self.step(Op::Reset) {
            redis.run([step].into()).await?;
        }
        Ok(())
    }

    pub(super) fn correct_remote(&self, correction: Correction) {
        if let Some((redis, step)) = self.step(Op::Correct(correction)) {
            redis.run_detached(step);
        }
    }

    fn is_refused(&self) -> bool {
        self.decision().is_some_and(|decision| !decision.is_allowed())
    }

    fn on_outage(&self) -> Option<OnOutage> {
        self.remote.as_ref().map(|remote| remote.on_outage)
    }
}

/// Makes those of `charges` that go to Redis, all or none. Each one's decision tells which.
///
/// # Errors
///
/// If Redis is away and a limit refuses then.
pub(crate) async fn charge_remote(charges: &mut [Charge]) -> Result<(), StoreError> {
    let mut remote: SmallVec<[_; 4]> = charges.iter_mut().filter(|c| c.remote.is_some()).collect();
    if let Some(hopeless) = remote.iter_mut().find(|charge| charge.demand.is_none()) {
        hopeless.found = Some((Home::Redis, Reading::default()));
        return Ok(());
    }
    let Some(meter) = remote.first().map(|charge| charge.meter.clone()) else { return Ok(()) };
    let Some(Shared { redis, .. }) = &meter.shared else { return Ok(()) };
    let steps = remote.iter().filter_map(|charge| Some(charge.step(Op::Take(charge.demand?))?.1));
    match redis.run(steps.collect()).await {
        Ok(readings) => {
            let fits = |(charge, found): (&&mut Charge, &Reading)| {
                charge.demand.is_some_and(|demand| demand.fits(found.backlog))
            };
            let taken = remote.iter().zip(&readings).all(fits);
            for (charge, found) in remote.iter_mut().zip(readings) {
                (charge.found, charge.taken) = (Some((Home::Redis, found)), taken);
            }
        }
        Err(error) => {
            let refuses = remote.iter().any(|c| c.on_outage() == Some(OnOutage::Refuse));
            remote.retain(|charge| charge.on_outage() == Some(OnOutage::Local));
            reserve_in_memory(&mut remote, redis.replicas());
            if refuses {
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Makes the charges that wait for Redis's verdict: places in a queue cannot always be given back,
/// so none is taken for a request that may yet be refused.
pub(crate) fn charge_queues(charges: &mut [Charge]) {
    if !charges.iter().any(Charge::is_refused) {
        let waiting = charges.iter_mut().filter(|c| c.remote.is_none() && c.found.is_none());
        reserve_in_memory(&mut waiting.collect::<SmallVec<[_; 4]>>(), 1);
    }
}

fn reserve_in_memory(charges: &mut [&mut Charge], weight: u64) {
    let Some(now) = charges.first().map(|charge| charge.meter.clock.now()) else { return };
    let home = Home::Memory { weight };
    let mut requests: SmallVec<[_; 4]> =
        charges.iter().map(|charge| Request::new(charge.place(), charge.demand_in(home))).collect();
    let taken = reserve_all(&mut requests, now);
    let readings: SmallVec<[_; 4]> = requests.into_iter().map(|request| request.found).collect();
    for (charge, found) in charges.iter_mut().zip(readings) {
        (charge.found, charge.taken) = (Some((home, found)), taken);
    }
}
