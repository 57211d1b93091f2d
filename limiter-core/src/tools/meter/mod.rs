//! A named limit's buckets, wherever they are kept, and charges that can be taken back.

#[cfg(feature = "redis")]
mod notes;
#[cfg(feature = "redis")]
mod remote;
#[cfg(feature = "redis")]
mod shared;

use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "redis")]
pub(crate) use self::{
    remote::{charge_queues, charge_remote},
    shared::{Remote, Shared},
};
use crate::decisions::bucket::{Correction, Demand};
use crate::decisions::decision::Decision;
use crate::stores::memory::{Digest, Place, Reading, Request, Table, Tier};
use crate::values::error::{ConfigError, require};
use crate::values::quota::Ticks;
use crate::values::time::Clock;

/// Fails unless `name` can go unescaped into a Redis key, a header, JSON and a metric label.
pub(crate) fn require_name(name: &str) -> Result<(), ConfigError> {
    let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b));
    let message = "a name must be 1 to 64 ASCII letters, digits or any of _-.";
    require(plain && (1..=64).contains(&name.len()), "", message)
}

/// The state of one named limit.
#[derive(Debug)]
pub(crate) struct Meter {
    pub(crate) name: Arc<str>,
    /// Its buckets or, if those are in Redis, this replica's shares of them.
    pub(crate) table: Table,
    pub(crate) clock: Clock,
    #[cfg(feature = "redis")]
    pub(crate) shared: Option<Shared>,
}

impl Meter {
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

    /// Takes the charge back, as far as that lets nobody through too early.
    pub(crate) fn withdraw(&mut self) {
        if let (true, Some((home, found)), Some(decision)) =
            (self.taken, self.found, self.decision())
            && let Some(demand) = self.demand_in(home)
        {
            self.taken = false;
            #[cfg(feature = "redis")]
            self.change_debt(|owed| {
                owed.saturating_sub(self.demand.map_or(0, |d| self.tier.quota.tokens_in(d.amount)))
            });
            self.correct(home, decision.withdrawal(demand.amount, found.now));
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

pub(crate) type Charges = smallvec::SmallVec<[Charge; 1]>;

/// Charges that are withdrawn if dropped before their request's turn comes.
#[derive(Debug, Default)]
pub(crate) struct Pending(pub(crate) Charges);

impl Pending {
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
