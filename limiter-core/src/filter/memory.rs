//! A filter in this process.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use fastbloom::AtomicBloomFilter;
use futures_util::Stream;
use parking_lot::{Mutex, RwLock};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use scalable_cuckoo_filter::{DefaultHasher, ScalableCuckooFilter, ScalableCuckooFilterBuilder};
use tokio::time::Instant;

use super::error::{FilterError, warn_full};
use super::scan::scan;
use super::spec::{FilterSpec, Kind, Start};
use super::state::{FilterState, Lookup};
use crate::store::memory::{Digest, Digester};
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;

/// The error rate asked of the cuckoo crate, which gives fingerprints of 48 bits. With short ones, removing an
/// id that is not there would now and then take out another's.
const CUCKOO_ERROR_RATE: f64 = 1.0 / (1u64 << 44) as f64;
/// Below this many ids the journal is not worth sweeping, and a cuckoo table fills unevenly.
const FEW: usize = 64;

type Cuckoo = ScalableCuckooFilter<Digest, DefaultHasher, SmallRng>;

/// The ids, as digests that are keyed with a secret of the process.
enum IdTable {
    Bloom(AtomicBloomFilter<ahash::RandomState>),
    Cuckoo { ids: RwLock<Cuckoo>, max_len: usize },
}

impl IdTable {
    fn new(spec: FilterSpec) -> Self {
        let capacity = spec.capacity as usize;
        match spec.kind {
            Kind::Bloom => Self::Bloom(
                AtomicBloomFilter::with_false_pos(spec.error_rate)
                    .hasher(ahash::RandomState::new())
                    .expected_items(capacity),
            ),
            Kind::Cuckoo => {
                let ids = ScalableCuckooFilterBuilder::new()
                    .initial_capacity(capacity.max(FEW))
                    .false_positive_probability(CUCKOO_ERROR_RATE)
                    .rng(SmallRng::seed_from_u64(fastrand::u64(..)))
                    .finish();
                Self::Cuckoo { ids: RwLock::new(ids), max_len: 2 * capacity }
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

    /// Returns false if the table is now too full to keep.
    fn insert(&self, id: Digest) -> bool {
        match self {
            Self::Bloom(ids) => {
                ids.insert(&id);
                true
            }
            Self::Cuckoo { ids, max_len } => {
                let mut ids = ids.write();
                ids.insert_if_not_contained(&id);
                ids.len() <= *max_len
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
    /// When the latest rebuild began, while it runs.
    began: Option<Instant>,
}

impl Journal {
    /// Drops the adds that neither the running rebuild nor a later one needs.
    fn sweep(&mut self) {
        let horizon = self.began.unwrap_or_else(Instant::now);
        self.kept_until.retain(|_, until| *until >= horizon);
        self.sweep_at_len = FEW.max(2 * self.kept_until.len());
        self.kept_until.shrink_to(self.sweep_at_len);
    }
}

pub(super) struct MemoryFilter {
    spec: FilterSpec,
    digester: Digester,
    /// The table that lookups use. Without one they say "maybe".
    live: ArcSwapOption<IdTable>,
    /// This lock is held for every change to `live`, so that none falls between two tables.
    journal: Mutex<Journal>,
}

impl MemoryFilter {
    pub(super) fn new(spec: FilterSpec) -> Self {
        Self {
            spec,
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
        if self.spec.kind == Kind::Cuckoo {
            journal.kept_until.remove(&id);
        }
        self.live.load().as_ref().is_some_and(|table| table.remove(id))
    }

    /// Builds a new table from `keys` and the journal, and publishes it. Returns false if the
    /// rebuild was to start only if needed, and was not.
    pub(super) async fn rebuild(
        &self,
        start: Start,
        keys: impl Stream<Item = Result<impl Key, FilterError>>,
    ) -> Result<bool, FilterError> {
        let Some(number) = self.begin(start) else { return Ok(false) };
        let _end = OnCancel::new(|| {
            let mut journal = self.journal.lock();
            if journal.latest == number {
                journal.began = None;
            }
        });
        let table = IdTable::new(self.spec);
        scan(keys, |key| table.insert(self.digester.digest(key))).await?;
        self.publish(number, table).map(|()| true)
    }

    /// Returns the new rebuild's number, or `None` if no rebuild is needed.
    fn begin(&self, start: Start) -> Option<u64> {
        let mut journal = self.journal.lock();
        if start == Start::IfNeeded && (journal.began.is_some() || self.live.load().is_some()) {
            return None;
        }
        journal.latest += 1;
        journal.began = Some(Instant::now());
        Some(journal.latest)
    }

    fn publish(&self, number: u64, table: IdTable) -> Result<(), FilterError> {
        let mut journal = self.journal.lock();
        if journal.latest != number {
            return Err(FilterError::Superseded);
        }
        journal.sweep();
        if !journal.kept_until.keys().all(|id| table.insert(*id)) {
            return Err(FilterError::Full);
        }
        self.live.store(Some(Arc::new(table)));
        Ok(())
    }
}
