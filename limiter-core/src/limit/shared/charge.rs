//! One charge to a key in Redis, or to this replica's share of it.
//!
//! This file has its state. `attempt.rs` makes the charge, `settle.rs` changes it afterwards, and `query.rs` has
//! the calls that charge nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;

use super::leases::LeaseCharge;
use super::ledger_key::LedgerKey;
use super::limit::{Binding, SharedLimit};
use super::places::Place;
use crate::algorithms::counting;
use crate::algorithms::demand::{Demand, Reading};
use crate::limit::local::LocalCharge;
use crate::store::redis::{Action, Detail, EncodedKey, HolderId, OnOutage, Op, Step, StoredKey};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::quota::{Algorithm, Quota, Ticks};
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
    pub(super) key: EncodedKey,
    pub(super) on_outage: OnOutage,
    /// See [`Detail::Backdate`].
    backdate: bool,
    /// Whether a refusal by this charge starts a ban.
    pub(super) has_bans: bool,
    pub(super) may_lease: bool,
    /// The id of the place in flight that the latest attempt asked for.
    pub(super) place: HolderId,
    /// Whether Redis has given that place, or may yet. A request that is dropped while it waits for
    /// Redis must free it too.
    pub(super) may_hold_place: bool,
    pub(super) source: Source,
}

/// Who decided the latest attempt.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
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
    /// The charge to this replica's share of the quota, which stands in during an outage.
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

    /// Forgets who decided the last attempt, before the next one. Nothing may be taken at this point.
    pub(in crate::limit) fn forget_verdict(&mut self) {
        self.source = Source::None;
    }

    pub(super) fn is_leased(&self) -> bool {
        matches!(self.source, Source::Lease { .. })
    }

    /// Whether what the charge takes outlasts its request, so that Redis must learn what a share has granted.
    pub(super) fn is_lasting(&self) -> bool {
        !matches!(self.quota().algorithm, Algorithm::Concurrency | Algorithm::Ban)
    }

    pub(super) fn quota(&self) -> &Quota {
        &self.share.tier.quota
    }

    pub(super) fn now(&self) -> Moment {
        self.limit.outbox.clock.now()
    }

    pub(super) fn stored_key(&self) -> StoredKey {
        StoredKey::new(&self.binding.stem, &self.key)
    }

    pub(super) fn step(&self, op: Op) -> Step {
        let action = Action { quota: *self.quota(), op, detail: self.detail() };
        Step { key: self.stored_key(), action }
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

    /// Lets the share follow the key in Redis, so that an outage starts from what is left.
    pub(super) fn mirror(&self, change: impl FnOnce(Ticks) -> Ticks) {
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

    /// The demand on the share of one of `weight` replicas: `weight` times as large, with the same longest wait.
    pub(super) fn share_demand(&self, weight: u64) -> Option<Demand> {
        let quota = *self.quota();
        self.demand.map(|demand| {
            let amount = (demand.amount * Ticks::from(weight)).min(quota.max_backlog() / 2);
            let share = Demand::of_amount(&quota, amount);
            Demand { tolerance: share.free + (demand.tolerance - demand.free), ..share }
        })
    }

    /// This request's place in flight, if its quota has places.
    pub(super) fn place(&self) -> Option<Place> {
        let (quota, amount) = (*self.quota(), self.demand?.amount);
        quota.is_concurrency().then(|| Place {
            id: self.place,
            key: self.key.clone(),
            digest: self.share.digest,
            quota,
            amount,
        })
    }

    /// What is needed to correct a charge that is made now.
    pub(super) fn ledger_key(&self) -> LedgerKey {
        self.ledger_key_at(self.now())
    }

    /// What is needed to correct a charge that was made at `charged`.
    pub(super) fn ledger_key_at(&self, charged: Moment) -> LedgerKey {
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
            key: StoredKey::without_stem(&self.key),
            quota,
            detail: self.detail(),
            weight: self.binding.fleet.size(),
            tokens_expire: charged + Duration::from_nanos(lifetime),
        }
    }
}
