//! What a named limit keeps in this process. It outlasts reloads, and moves between stores.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::holds::Holds;
use crate::metrics::{self, Histogram, Labels};
use crate::store::memory::{Digester, LimitTable, Tier};

use crate::values::quota::Quota;
use crate::values::time::Clock;

#[derive(Debug)]
pub(crate) struct LimitState {
    pub(crate) name: Arc<str>,
    /// The labels of its metrics, its name included.
    pub(crate) labels: Labels,
    /// See [`Quota::state_kind`].
    pub(crate) kind: &'static str,
    /// False for the bans or the holds beside a limit, which have no metrics.
    pub(super) is_own: bool,
    /// Its keys or, if those are in Redis, this replica's shares of them.
    pub(super) table: LimitTable,
    pub(super) digester: Digester,
    pub(super) clock: Clock,
    pub(super) holds: Arc<Holds>,
    pub(super) waits: Histogram,
    refusals: AtomicU64,
    /// The quotas in force.
    plans: Mutex<Plans>,
}

/// A limit's quotas.
#[derive(Debug, Clone)]
pub(crate) struct Plans {
    pub(crate) base: Tier,
    /// By name; `None` for a plan that is unlimited or blocked.
    pub(crate) named: Vec<(String, Option<Tier>)>,
}

impl Plans {
    fn tier_of(&self, plan: &str) -> Option<Tier> {
        let known = self.named.iter().find(|(name, _)| name.eq_ignore_ascii_case(plan));
        known.map_or(Some(self.base), |(_, tier)| *tier)
    }
}

impl LimitState {
    /// A limit with no keys yet, and the tier of `quota`.
    pub(crate) fn new(
        name: &str,
        labels: &Labels,
        quota: Quota,
        max_keys: u64,
        clock: Clock,
    ) -> (Arc<Self>, Tier) {
        let name = Arc::<str>::from(name);
        let labels = labels.and("limit", name.clone());
        let is_own = ![Quota::BAN, Quota::HOLDS].contains(&quota);
        let named = is_own.then_some((&name, &labels));
        let (table, base) = LimitTable::new(named, max_keys, quota, &clock);
        let state = Self {
            waits: metrics::WAIT.with(&labels),
            name,
            labels,
            kind: quota.state_kind(),
            is_own,
            table,
            digester: Digester::new(),
            clock,
            holds: Arc::default(),
            refusals: 0.into(),
            plans: Mutex::new(Plans { base, named: Vec::new() }),
        };
        (Arc::new(state), base)
    }

    /// The tier for a quota that many of this limit's keys have.
    pub(crate) fn tier(&self, quota: Quota) -> Tier {
        self.table.tier(quota)
    }

    /// The keys in memory.
    pub(crate) fn keys(&self) -> usize {
        self.table.keys()
    }

    /// The charges for which there was no room under `max_keys`.
    pub(crate) fn overflowed(&self) -> u64 {
        self.table.overflowed()
    }

    pub(crate) fn set_max_keys(&self, max_keys: u64) {
        self.table.set_max_keys(max_keys);
    }

    /// Puts `plans` in force. A bucket whose quota is gone moves to the one that its plan has now.
    pub(crate) fn configure(&self, plans: Plans, max_keys: u64) {
        let mut old = self.plans.lock();
        let named = plans.named.iter().filter_map(|(_, tier)| *tier);
        let in_force: Vec<_> = named.chain([plans.base]).collect();
        let named = old.named.iter().filter_map(|(name, tier)| tier.zip(plans.tier_of(name)));
        let moves = [(old.base, plans.base)].into_iter().chain(named);
        let moves: Vec<_> = moves.filter(|(from, _)| !in_force.contains(from)).collect();
        self.set_max_keys(max_keys);
        self.table.change_tiers(&in_force, &moves, self.clock.now());
        if plans.base.quota.is_leaky() {
            self.waits.announce();
        }
        *old = plans;
    }

    #[inline]
    pub(crate) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    pub(crate) fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }
}
