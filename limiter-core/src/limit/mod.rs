//! A named limit's buckets, wherever they are kept, and charges that can be taken back.

pub(crate) mod limiter;
#[cfg(feature = "redis")]
mod notes;
#[cfg(feature = "redis")]
pub(crate) mod redis_limiter;
#[cfg(feature = "redis")]
mod remote;
#[cfg(feature = "redis")]
mod shared;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use smallvec::SmallVec;

#[cfg(feature = "redis")]
pub(crate) use self::shared::{Remote, Shared};
use crate::algorithms::bucket::{Correction, Demand};
use crate::algorithms::decision::Decision;
use crate::metrics::{self, Histogram, Labels};
use crate::store::memory::{Digest, Place, Reading, Request, Table, Tier, reserve_all};
use crate::values::quota::{Quota, Ticks};
use crate::values::store_error::StoreError;
use crate::values::time::Clock;

/// The state of one named limit.
#[derive(Debug)]
pub(crate) struct Meter {
    pub(crate) name: Arc<str>,
    /// Its buckets or, if those are in Redis, this replica's shares of them.
    pub(crate) table: Table,
    pub(crate) clock: Clock,
    refusals: AtomicU64,
    waits: Histogram,
    #[cfg(feature = "redis")]
    pub(crate) shared: Option<Shared>,
}

impl Meter {
    /// A meter in memory, and its first tier.
    pub(crate) fn new(name: &str, quota: Quota, max_keys: u64, clock: Clock) -> (Self, Tier) {
        let name = Arc::<str>::from(name);
        let (table, tier) = Table::new(Some(&name), quota, max_keys);
        let meter = Self {
            waits: metrics::WAIT.with(&Labels::NONE.and("limit", name.clone())),
            name,
            table,
            clock,
            refusals: 0.into(),
            #[cfg(feature = "redis")]
            shared: None,
        };
        (meter, tier)
    }

    #[inline]
    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    pub(crate) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    /// `None` for a limit in memory.
    pub(crate) fn replicas(&self) -> Option<u64> {
        #[cfg(feature = "redis")]
        return self.shared.as_ref().map(|shared| shared.fleet.size());
        #[cfg(not(feature = "redis"))]
        None
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.shared.is_some();
        #[cfg(not(feature = "redis"))]
        false
    }
}

/// Where a charge was decided.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Home {
    /// In the meter's table, at this many times its cost: a share of a quota is the whole quota
    /// spent faster.
    Memory { weight: u64 },
    #[cfg(feature = "redis")]
    Redis,
}

/// One request's charge to one limit, kept for as long as it may have to be changed.
#[derive(Debug)]
pub(crate) struct Charge {
    pub(crate) meter: Arc<Meter>,
    tier: Tier,
    digest: Digest,
    /// `None` if the cost can never fit.
    demand: Option<Demand>,
    #[cfg(feature = "redis")]
    remote: Option<Remote>,
    /// It was made to a share, and Redis is to be told.
    #[cfg(feature = "redis")]
    owing: bool,
    /// `None` until a store has been asked.
    found: Option<(Home, Reading)>,
    taken: bool,
}

impl Charge {
    pub(crate) fn new(
        meter: Arc<Meter>,
        tier: Tier,
        digest: Digest,
        demand: Option<Demand>,
    ) -> Self {
        Self {
            meter,
            tier,
            digest,
            demand,
            #[cfg(feature = "redis")]
            remote: None,
            #[cfg(feature = "redis")]
            owing: false,
            found: None,
            taken: false,
        }
    }

    /// The charge that `request` stands for, not yet made.
    pub(crate) fn like(meter: &Arc<Meter>, request: &Request<'_>) -> Self {
        Self::new(meter.clone(), *request.place.tier, request.place.digest, request.demand)
    }

    /// Marks it as already made, in memory.
    pub(crate) fn taken_at(self, found: Reading) -> Self {
        Self { found: Some((Home::Memory { weight: 1 }, found)), taken: true, ..self }
    }

    /// `None` if no store was asked.
    pub(crate) fn decision(&self) -> Option<Decision> {
        let (home, Reading { backlog, .. }) = self.found?;
        let decision = Decision::new(&self.tier.quota, self.demand_in(home).as_ref(), backlog);
        Some(if self.taken { decision } else { decision.uncharged(backlog) })
    }

    fn is_refused(&self) -> bool {
        self.decision().is_some_and(|decision| !decision.is_allowed())
    }

    /// Makes a charge to a limit in memory, alone. Returns whether it passed.
    pub(crate) fn make_in_memory(&mut self) -> bool {
        reserve_in_memory([&mut *self].into_iter().collect());
        self.taken
    }

    /// Reads the bucket without charging it.
    pub(crate) async fn peek(self) -> Result<Decision, StoreError> {
        #[cfg(feature = "redis")]
        if let Some(call) = self.run_remote(crate::store::redis::Op::Peek) {
            let backlog = call.await?.backlog;
            return Ok(
                Decision::new(&self.tier.quota, self.demand.as_ref(), backlog).uncharged(backlog)
            );
        }
        Ok(self.place().peek(self.demand.as_ref(), self.meter.clock.now()))
    }

    pub(crate) async fn reset(self) -> Result<(), StoreError> {
        self.place().reset();
        #[cfg(feature = "redis")]
        self.reset_remote().await?;
        Ok(())
    }

    /// Changes a charge that was made to `cost`. What is less is refunded, and what is more becomes
    /// a debt that later requests wait out.
    pub(crate) fn settle(&mut self, cost: u64) {
        let (true, Some((home, _)), Some(demand)) = (self.taken, self.found, self.demand) else {
            return;
        };
        let quota = self.tier.quota;
        let held = quota.tokens_in(demand.amount);
        let weight = match home {
            Home::Memory { weight } => weight,
            #[cfg(feature = "redis")]
            Home::Redis => 1,
        };
        let amount =
            quota.ticks_of(cost.abs_diff(held).saturating_mul(weight)).min(quota.most_backlog());
        #[cfg(feature = "redis")]
        self.change_debt(|owed| owed.saturating_add(cost).saturating_sub(held));
        match cost.cmp(&held) {
            // A queue's later places have been promised their times. And if what has refilled
            // meanwhile came back too, slow requests that end up free could bank tokens.
            std::cmp::Ordering::Less if quota.leaky || cost == 0 => self.shorten(home, amount),
            std::cmp::Ordering::Less => self.correct(home, Correction::Refund { amount }),
            std::cmp::Ordering::Greater => self.correct(home, Correction::Debit { amount }),
            std::cmp::Ordering::Equal => {}
        }
        self.taken = false;
    }

    /// Takes the charge back, as far as that lets nobody through too early.
    pub(crate) fn withdraw(&mut self) {
        if let (true, Some((home, _))) = (self.taken, self.found)
            && let Some(demand) = self.demand_in(home)
        {
            #[cfg(feature = "redis")]
            self.change_debt(|owed| {
                owed.saturating_sub(self.demand.map_or(0, |d| self.tier.quota.tokens_in(d.amount)))
            });
            self.shorten(home, demand.amount);
            self.taken = false;
        }
    }

    fn shorten(&self, home: Home, amount: Ticks) {
        if let (Some((_, found)), Some(decision)) = (self.found, self.decision()) {
            self.correct(home, decision.withdrawal(amount, found.now));
        }
    }

    fn correct(&self, home: Home, correction: Correction) {
        match home {
            Home::Memory { .. } => self.place().correct(correction, self.meter.clock.now()),
            #[cfg(feature = "redis")]
            Home::Redis => self.correct_remote(correction),
        }
    }

    fn demand_in(&self, home: Home) -> Option<Demand> {
        match (home, self.demand?) {
            (Home::Memory { weight: weight @ 2.. }, demand) => {
                let quota = &self.tier.quota;
                let amount = (demand.amount * Ticks::from(weight)).min(quota.most_backlog() / 2);
                let share = Demand::of_amount(quota, amount);
                let tolerance = share.free + (demand.tolerance - demand.free);
                Some(Demand { tolerance, ..share })
            }
            (_, demand) => Some(demand),
        }
    }

    fn place(&self) -> Place<'_> {
        Place { table: &self.meter.table, tier: &self.tier, digest: self.digest }
    }
}

pub(crate) type Charges = SmallVec<[Charge; 1]>;

/// Charges that are withdrawn if dropped before their request's turn comes.
#[derive(Debug, Default)]
pub(crate) struct Pending(pub(crate) Charges);

impl Pending {
    /// Makes the charges that are yet to be made. If one is refused, dropping withdraws the rest.
    ///
    /// # Errors
    ///
    /// If Redis is away and a limit refuses then. Charges in memory are then made only `regardless`.
    pub(crate) async fn make(&mut self, regardless: bool) -> Result<(), StoreError> {
        #[cfg(feature = "redis")]
        let result = remote::charge_remote(&mut self.0).await;
        #[cfg(not(feature = "redis"))]
        let result = Ok(());
        // Places in a queue cannot always be given back, so they wait for Redis's verdict.
        let is_due = |charge: &Charge| charge.found.is_none() && !charge.meter.is_shared();
        if self.0.iter().any(is_due) && (result.is_ok() || regardless) && !self.is_refused() {
            reserve_in_memory(self.0.iter_mut().filter(|charge| is_due(charge)).collect());
        }
        result
    }

    pub(crate) fn is_refused(&self) -> bool {
        self.0.iter().any(Charge::is_refused)
    }

    /// Waits until every bucket lets the request go.
    pub(crate) async fn turn(&self) {
        if let (Some(delay), Some(charge)) = (self.delay(), self.0.first()) {
            for charge in &self.0 {
                charge
                    .decision()
                    .and_then(|d| d.delay())
                    .inspect(|own| charge.meter.waits.record(*own));
            }
            charge.meter.clock.timer(charge.meter.clock.now() + delay).await;
        }
    }

    /// The wait until every bucket lets the request go.
    pub(crate) fn delay(&self) -> Option<Duration> {
        self.0.iter().filter_map(|charge| charge.decision()?.delay()).max()
    }

    pub(crate) fn keep(mut self) -> Charges {
        std::mem::take(&mut self.0)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(Charge::withdraw);
    }
}

/// A limit that is shared is charged to this replica's share.
fn reserve_in_memory(mut charges: SmallVec<[&mut Charge; 4]>) {
    let Some(now) = charges.first().map(|charge| charge.meter.clock.now()) else { return };
    charges.sort_by_cached_key(|charge| charge.meter.name.to_ascii_lowercase());
    let weight = |charge: &Charge| charge.meter.replicas().unwrap_or(1);
    let homes: SmallVec<[_; 4]> =
        charges.iter().map(|c| Home::Memory { weight: weight(c) }).collect();
    let requests =
        charges.iter().zip(&homes).map(|(c, home)| Request::new(c.place(), c.demand_in(*home)));
    let mut requests: SmallVec<[_; 4]> = requests.collect();
    let taken = reserve_all(&mut requests, now);
    let readings: SmallVec<[_; 4]> = requests.into_iter().map(|request| request.found).collect();
    for (charge, found) in charges.iter_mut().zip(homes.into_iter().zip(readings)) {
        (charge.found, charge.taken) = (Some(found), taken);
    }
}
