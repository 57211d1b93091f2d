//! A filter in this process.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use fastbloom::AtomicBloomFilter;
use parking_lot::{Mutex, RwLock};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use scalable_cuckoo_filter::{DefaultHasher, ScalableCuckooFilter, ScalableCuckooFilterBuilder};
use tokio::time::Instant;

use super::state::{FilterState, Lookup};
use super::{FilterError, Kind, Plan, Start, warn_full};
use crate::store::memory::{Digest, Digester};
use crate::values::key::Key;

/// Gives fingerprints of 48 bits. With short ones, removing an id that is not there would now and
/// then take out another's.
const CUCKOO_ERROR_RATE: f64 = 1.0 / (1u64 << 44) as f64;
/// Below this the journal is not worth sweeping, and a cuckoo table fills unevenly.
const FEW: usize = 64;

type Cuckoo = ScalableCuckooFilter<Digest, DefaultHasher, SmallRng>;

/// Holds digests, which are keyed with a secret of the process.
enum Table {
    Bloom(AtomicBloomFilter<ahash::RandomState>),
    Cuckoo { ids: RwLock<Cuckoo>, most: usize },
}

impl Table {
    fn new(plan: Plan) -> Self {
        let capacity = plan.capacity as usize;
        match plan.kind {
            Kind::Bloom => Self::Bloom(
                AtomicBloomFilter::with_false_pos(plan.error_rate)
                    .hasher(ahash::RandomState::new())
                    .expected_items(capacity),
            ),
            Kind::Cuckoo => {
                let ids = ScalableCuckooFilterBuilder::new()
                    .initial_capacity(capacity.max(FEW))
                    .false_positive_probability(CUCKOO_ERROR_RATE)
                    .rng(SmallRng::seed_from_u64(fastrand::u64(..)))
                    .finish();
                Self::Cuckoo { ids: RwLock::new(ids), most: 2 * capacity }
            }
        }
    }

    #[inline]
    fn contains(&self, id: Digest) -> bool {
        match self {
            Self::Bloom(ids) => ids.contains(&id),
            Self::Cuckoo { ids, .. } => ids.read().contains(&id),
        }
    }

    /// False if the table is now too full to keep.
    fn insert(&self, id: Digest) -> bool {
        match self {
            Self::Bloom(ids) => {
                ids.insert(&id);
                true
            }
            Self::Cuckoo { ids, most } => {
                let mut ids = ids.write();
                ids.insert_if_not_contained(&id);
                ids.len() <= *most
            }
        }
    }

    fn remove(&self, id: Digest) -> bool {
        match self {
            Self::Bloom(_) => false,
            Self::Cuckoo { ids, .. } => ids.write().remove(&id),
        }
    }
}

/// The adds whose rows a rebuild's scan may not see.
#[derive(Default)]
struct Journal {
    kept_until: HashMap<Digest, Instant, ahash::RandomState>,
    sweep_at_len: usize,
    /// The number of the latest rebuild.
    latest: u64,
    /// When it began, while it runs.
    began: Option<Instant>,
}

impl Journal {
    fn sweep(&mut self) {
        let horizon = self.began.unwrap_or_else(Instant::now);
        self.kept_until.retain(|_, until| *until >= horizon);
        self.sweep_at_len = FEW.max(2 * self.kept_until.len());
        self.kept_until.shrink_to(self.sweep_at_len);
    }
}

pub(super) struct Memory {
    plan: Plan,
    digester: Digester,
    /// `None` says "maybe".
    live: ArcSwapOption<Table>,
    /// Held for every change to `live`, so that none falls between two tables.
    journal: Mutex<Journal>,
}

impl Memory {
    pub(super) fn new(plan: Plan) -> Self {
        Self {
            plan,
            digester: Digester::new(),
            live: ArcSwapOption::empty(),
            journal: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn look_up(&self, key: impl Key) -> Lookup {
        match &*self.live.load() {
            Some(table) => Lookup::ready(table.contains(self.digester.digest(key))),
            None if self.journal.lock().began.is_some() => Lookup::unsure(FilterState::Rebuilding),
            None => Lookup::unsure(FilterState::Unbuilt),
        }
    }

    pub(super) fn add(&self, key: impl Key, commit_window: Duration) {
        let (id, until) = (self.digester.digest(key), Instant::now() + commit_window);
        let mut journal = self.journal.lock();
        if journal.kept_until.len() >= journal.sweep_at_len {
            journal.sweep();
        }
        let kept_until = journal.kept_until.entry(id).or_insert(until);
        *kept_until = until.max(*kept_until);
        if self.live.load().as_ref().is_some_and(|table| !table.insert(id)) {
            self.live.store(None);
            warn_full();
        }
    }

    pub(super) fn remove(&self, key: impl Key) -> bool {
        let id = self.digester.digest(key);
        let mut journal = self.journal.lock();
        if self.plan.kind == Kind::Cuckoo {
            journal.kept_until.remove(&id);
        }
        self.live.load().as_ref().is_some_and(|table| table.remove(id))
    }

    /// `None` if the rebuild is to start only if needed, and is not.
    pub(super) fn begin(&self, start: Start) -> Option<Rebuild<'_>> {
        let mut journal = self.journal.lock();
        if start == Start::IfNeeded && (journal.began.is_some() || self.live.load().is_some()) {
            return None;
        }
        journal.latest += 1;
        journal.began = Some(Instant::now());
        let number = journal.latest;
        drop(journal);
        Some(Rebuild { filter: self, number, table: Arc::new(Table::new(self.plan)) })
    }
}

/// The next table, which no reader sees yet.
pub(super) struct Rebuild<'a> {
    filter: &'a Memory,
    number: u64,
    table: Arc<Table>,
}

impl Rebuild<'_> {
    pub(super) fn insert(&mut self, key: impl Key) -> bool {
        self.table.insert(self.filter.digester.digest(key))
    }

    pub(super) fn publish(&self) -> Result<(), FilterError> {
        let mut journal = self.filter.journal.lock();
        if journal.latest != self.number {
            return Err(FilterError::Superseded);
        }
        journal.sweep();
        if !journal.kept_until.keys().all(|id| self.table.insert(*id)) {
            return Err(FilterError::Full);
        }
        self.filter.live.store(Some(self.table.clone()));
        Ok(())
    }
}

impl Drop for Rebuild<'_> {
    fn drop(&mut self) {
        let mut journal = self.filter.journal.lock();
        if journal.latest == self.number {
            journal.began = None;
        }
    }
}
