//! One request's charge to one limit, in whichever store counts that limit.

use std::iter::once;
use std::sync::Arc;
use std::time::Duration;

use super::holds::Hold;
use super::local::LocalCharge;
use super::part::Part;
use super::shared::{RemoteOptions, SharedLimit};
use super::state::LimitState;
use crate::algorithms::ban::{self, BanRule};
use crate::algorithms::bucket;
use crate::algorithms::demand::Demand;
use crate::store::memory::{Digest, KeyRef, Reservation, Tier};
use crate::store::redis::OnOutage;
use crate::values::decision::{Decision, Verdict};
use crate::values::key::Key;
use crate::values::quota::Quota;
use crate::values::store_error::StoreError;

/// The keys of a limit, or of its bans: in memory and, if they are shared, in Redis.
#[derive(Debug, Clone)]
pub(crate) struct Keys {
    pub(crate) state: Arc<LimitState>,
    /// `None` if they are in memory.
    pub(crate) shared: Option<Arc<SharedLimit>>,
}

/// The bans of one limit.
#[derive(Debug, Clone)]
pub(crate) struct Bans {
    pub(crate) keys: Keys,
    pub(crate) rule: BanRule,
    /// The holds of all replicas, if the limit is in Redis and its costs are provisional. Without them, a
    /// good login on one replica would be reason enough for a ban on another.
    pub(crate) holds: Option<Keys>,
}

/// Where one limit is counted.
#[derive(Debug, Clone)]
pub(crate) struct LimitStore {
    pub(crate) keys: Keys,
    pub(crate) bans: Option<Bans>,
    /// `None` to follow the store's setting.
    pub(crate) on_outage: Option<OnOutage>,
    /// Whether busy keys in Redis may be leased.
    pub(crate) may_lease: bool,
}

/// What a request pays a limit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) tier: Tier,
    pub(crate) cost: u64,
    /// Whether the cost may change, so that other requests for the key may wait for its settlement.
    pub(crate) is_provisional: bool,
    /// Whether the key's quota can change from one request to the next, and not only with a reload.
    pub(crate) quota_varies: bool,
    /// How long the caller waits for a bucket's turn. Without it, only a leaky bucket makes it wait.
    pub(crate) patience: Option<Duration>,
}

impl Terms {
    /// A final cost under a quota that only a reload changes.
    pub(crate) fn new(tier: Tier, cost: u64) -> Self {
        Self { tier, cost, is_provisional: false, quota_varies: false, patience: None }
    }
}

impl LimitStore {
    /// What stands for `key` in memory.
    #[inline(always)]
    pub(crate) fn digest(&self, key: impl Key) -> Digest {
        self.keys.state.digester.digest(key)
    }

    /// An attempt to take `cost` from memory without a wait, which cannot be changed afterwards. It does
    /// not look at bans.
    #[inline(always)]
    pub(crate) fn reservation<'a>(
        &'a self,
        tier: &'a Tier,
        digest: Digest,
        cost: u64,
    ) -> Reservation<'a> {
        let demand =
            Demand::new(&tier.quota, cost).map(|own| Demand { tolerance: own.free, ..own });
        Reservation::new(KeyRef { table: &self.keys.state.table, tier, digest }, demand)
    }

    /// Whether some key has a lease on this replica.
    #[inline(always)]
    pub(crate) fn has_leases(&self) -> bool {
        self.may_lease && self.keys.shared.as_ref().is_some_and(|shared| shared.leases() > 0)
    }

    /// Takes `cost` from the key's lease, if it has one with that much. This cannot be changed afterwards.
    #[inline(always)]
    pub(crate) fn take_leased(&self, digest: Digest, quota: &Quota, cost: u64) -> Option<Decision> {
        let found = self.keys.shared.as_ref()?.take_leased(digest, quota, cost)?;
        Some(bucket::decide(quota, Demand::new(quota, cost).as_ref(), found.backlog, true))
    }

    /// A charge that is yet to be made.
    #[inline(always)]
    pub(crate) fn charge(&self, key: impl Key, terms: Terms) -> Charge {
        let (quota, digest) = (&terms.tier.quota, self.digest(&key));
        let waiting =
            |own: Demand| terms.patience.map_or(own, |patience| own.waiting(quota, patience));
        let part = |keys: &Keys, tier, demand, has_bans| {
            let state = keys.state.clone();
            let local = LocalCharge { state, tier, digest, demand, found: None, taken: false };
            let Some(shared) = &keys.shared else { return Part::Memory(local) };
            let options = RemoteOptions {
                on_outage: self.on_outage,
                quota_varies: terms.quota_varies,
                may_lease: self.may_lease,
                has_bans,
            };
            #[allow(
                unreachable_code,
                reason = "without the cargo feature `redis`, no limit is shared"
            )]
            Part::Redis(Box::new(shared.charge(local, &key, options)))
        };
        let held = match quota.is_concurrency() {
            // A place may be waited for only from when it is freed until Redis has heard of that.
            true => self.keys.shared.is_some().then_some(0),
            // A leaky bucket's places seldom come back, so nobody waits for those.
            false => (terms.is_provisional && !quota.is_leaky()).then_some(terms.cost),
        };
        Charge {
            own: part(
                &self.keys,
                terms.tier,
                Demand::new(quota, terms.cost).map(waiting),
                self.bans.is_some(),
            ),
            bans: self.bans.as_ref().map(|Bans { keys, rule, holds }| {
                let beside = |keys, quota, cost| {
                    part(keys, Tier::unnumbered(quota), Demand::new(&quota, cost), false)
                };
                let cost = if terms.is_provisional { terms.cost.min(quota.burst()) } else { 0 };
                let holds = holds.as_ref().map(|keys| beside(keys, Quota::HOLDS, cost));
                Box::new(BanCheck {
                    part: beside(keys, Quota::BAN, 0),
                    holds,
                    rule: *rule,
                    started: None,
                })
            }),
            hold: held.map(|tokens| Hold::new(self.keys.state.holds.clone(), digest, tokens)),
            is_final: false,
        }
    }
}

/// The part of a charge that finds out whether its key is banned.
#[derive(Debug)]
pub(super) struct BanCheck {
    part: Part,
    /// Counts the charge among the holds of the fleet, until it is final.
    holds: Option<Part>,
    rule: BanRule,
    /// The length of the ban that this request has started, in nanoseconds.
    started: Option<u64>,
}

impl BanCheck {
    fn time_left(&self) -> Option<u64> {
        self.started.or_else(|| ban::time_left(&self.part.found()?))
    }
}

/// One request's charge to one key. Dropping it gives it back, unless it has been kept or settled.
#[derive(Debug)]
pub(crate) struct Charge {
    pub(super) own: Part,
    pub(super) bans: Option<Box<BanCheck>>,
    /// Tells other requests for the key that these tokens may come back. `None` if the cost is final.
    pub(super) hold: Option<Hold>,
    is_final: bool,
}

impl Charge {
    /// See [`Part::local`].
    #[inline]
    pub(super) fn local(&self) -> &LocalCharge {
        self.own.local()
    }

    #[inline]
    pub(super) fn parts(&mut self) -> impl Iterator<Item = &mut Part> {
        let bans =
            self.bans.iter_mut().flat_map(|bans| once(&mut bans.part).chain(&mut bans.holds));
        once(&mut self.own).chain(bans)
    }

    /// `None` if no store has answered.
    #[inline]
    pub(crate) fn decision(&self) -> Option<Decision> {
        let own = self.own.decision();
        let Some(left) = self.bans.as_ref().and_then(|bans| bans.time_left()) else { return own };
        Some(own.unwrap_or_else(|| self.untouched()).into_ban(left))
    }

    /// The decision where no store has answered, and the request passes.
    pub(super) fn untouched(&self) -> Decision {
        Decision::untouched(self.local().tier.quota.burst())
    }

    /// How long a bucket delays the request, if it does.
    #[inline]
    pub(crate) fn delay(&self) -> Option<Duration> {
        match &self.own {
            // A demand that tolerates no wait needs no decision, which takes several divisions.
            Part::Memory(local) if local.demand?.tolerance == local.demand?.free => None,
            own => own.decision()?.delay(),
        }
    }

    #[inline]
    pub(crate) fn is_refused(&self) -> bool {
        self.shortfall() > 0
    }

    #[inline]
    pub(super) fn is_banned(&self) -> bool {
        self.bans.as_ref().is_some_and(|bans| bans.time_left().is_some())
    }

    /// The tokens that the key lacked for this charge; zero unless it was refused.
    #[inline]
    pub(super) fn shortfall(&self) -> u64 {
        if self.is_banned() { u64::MAX } else { self.own.shortfall() }
    }

    /// Whether the holds of the whole fleet would make up for `shortfall`, as far as that is known.
    pub(super) fn is_held_in_fleet(&self, shortfall: u64) -> bool {
        let found = self.bans.as_ref().and_then(|bans| bans.holds.as_ref()?.found());
        found.is_some_and(|found| found.backlog >= shortfall.into())
    }

    /// Bans the key if the limit has bans and has refused this charge for its rate. Tokens that other
    /// requests only hold are no reason for that.
    pub(super) fn start_ban(&mut self) {
        let shortfall = self.shortfall();
        let is_held = self.is_held_in_fleet(shortfall)
            || self.hold.as_ref().is_some_and(|hold| hold.may_be_kept_out_by_others(shortfall));
        if let Some(bans) = self.bans.as_mut().filter(|bans| !is_held && bans.time_left().is_none())
            && self.own.decision().is_some_and(|own| own.verdict == Verdict::Later)
        {
            bans.started = bans.part.start_ban(&bans.rule);
        }
    }

    /// Reads the key without charging it.
    pub(crate) async fn peek(mut self) -> Result<Decision, StoreError> {
        for part in self.parts() {
            part.peek().await?;
        }
        Ok(self.decision().unwrap_or_else(|| self.untouched()))
    }

    /// Forgives all that the key has spent, and lifts its ban.
    pub(crate) async fn reset(mut self) -> Result<(), StoreError> {
        for part in self.parts() {
            part.reset().await?;
        }
        Ok(())
    }

    /// Makes the charge final as it stands. A place in flight stays open, to be freed on drop.
    #[inline]
    pub(crate) fn keep(&mut self) {
        if !self.local().tier.quota.is_concurrency() {
            (self.is_final, self.hold) = (true, None);
            self.end_hold_in_fleet();
        }
    }

    /// Makes the charge final at `cost`, or frees its place in flight. It does not wait for Redis.
    #[inline]
    pub(crate) fn settle(&mut self, cost: u64) {
        let hold = self.hold.take();
        if !std::mem::replace(&mut self.is_final, true) {
            let cost = if self.local().tier.quota.is_concurrency() { 0 } else { cost };
            self.correct(cost, hold);
        }
    }

    /// Changes what was taken to `cost`, and drops `hold` once the store has done so.
    #[inline]
    pub(super) fn correct(&mut self, cost: u64, hold: Option<Hold>) {
        self.own.settle(cost, hold);
        // This comes second, so that nobody sees the tokens neither held nor given back.
        self.end_hold_in_fleet();
    }

    #[inline]
    fn end_hold_in_fleet(&mut self) {
        self.bans
            .iter_mut()
            .flat_map(|bans| &mut bans.holds)
            .for_each(|holds| holds.settle(0, None));
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.settle(0);
    }
}
