//! The public filter: its operations in either store, its state, and its source.

use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::error::FilterError;
use super::memory::MemoryFilter;
use super::pacer::Pacer;
use super::shared::SharedFilter;
use super::spec::{FilterSpec, Kind, Novelty, Start};
use super::state::{FilterState, Lookup};
use crate::metrics::{self, Gauge, Labels};
use crate::values::error::{ConfigError, require, require_name};
use crate::values::key::Key;
use crate::values::store_error::StoreError;

const DEFAULT_COMMIT_WINDOW: Duration = Duration::from_secs(60);
const MAX_COMMIT_WINDOW: Duration = Duration::from_secs(86_400);
/// A source that hangs would keep every replica from rebuilding.
const MAX_SCAN: Duration = Duration::from_secs(3_600);

/// Knows which ids cannot exist, so that requests for them need not reach the database.
///
/// It answers "absent" or "maybe", and "maybe" whenever it is unsure, as it is until the first
/// [`rebuild`](Self::rebuild). Clones share the ids.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let ids = limiter_core::Filter::bloom(1_000_000, 0.01)?;
/// ids.rebuild([1, 2, 3]).await?;
/// ids.add(4).await?; // and only then commit row 4
/// assert!(ids.might_contain(4).await);
/// assert!(!ids.might_contain(5).await);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Filter {
    inner: Arc<Inner>,
    commit_window: Duration,
}

struct Inner {
    store: FilterStore,
    source: Mutex<Option<RebuildFn>>,
    pacer: Arc<Pacer>,
    gauge: ArcSwap<Gauge>,
    /// Whether the state last seen was [`FilterState::Ready`].
    was_ready: AtomicBool,
}

/// Rebuilds the filter that it is given from the user's ids, if that is still needed.
type RebuildFn = Arc<dyn Fn(Filter) -> BoxFuture<'static, Result<(), FilterError>> + Send + Sync>;

/// The seam between a filter in one process and a filter that a fleet shares.
pub(super) enum FilterStore {
    Memory(MemoryFilter),
    Shared(SharedFilter),
}

impl Filter {
    /// A Bloom filter in this process. While it holds at most `capacity` ids, about `error_rate` of
    /// the unknown ones get "maybe".
    ///
    /// # Errors
    ///
    /// Unless `capacity` is from 1 to a billion, and `error_rate` at least 1e-9 and below 1.
    pub fn bloom(capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        FilterSpec::new(Kind::Bloom, capacity, error_rate).map(Self::in_memory)
    }

    /// A cuckoo filter in this process, which can [`remove`](Self::remove). To make that safe its
    /// fingerprints have 48 bits, so it errs far less often than any `error_rate` allows.
    ///
    /// # Errors
    ///
    /// As for [`bloom`](Self::bloom).
    pub fn cuckoo(capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        FilterSpec::new(Kind::Cuckoo, capacity, error_rate).map(Self::in_memory)
    }

    fn in_memory(spec: FilterSpec) -> Self {
        Self::new(FilterStore::Memory(MemoryFilter::new(spec)), "unnamed")
    }

    pub(super) fn new(store: FilterStore, name: &str) -> Self {
        let inner = Inner {
            store,
            source: Mutex::default(),
            pacer: Arc::default(),
            gauge: ArcSwap::new(gauge(name)),
            was_ready: AtomicBool::new(false),
        };
        Self { inner: Arc::new(inner), commit_window: DEFAULT_COMMIT_WINDOW }
    }

    /// Names the filter in its metric. Default: a shared filter's name, or `unnamed`.
    ///
    /// # Errors
    ///
    /// Unless `name` is 1 to 64 ASCII letters, digits, `_`, `-` or `.`.
    pub fn label(self, name: &str) -> Result<Self, ConfigError> {
        require_name(name).map_err(|error| error.within("label"))?;
        self.inner.gauge.store(gauge(name));
        Ok(self)
    }

    /// Has the filter and its clones rebuild from `ids` whenever a lookup finds them
    /// [`Unbuilt`](FilterState::Unbuilt). The scan runs in a task on the lookup's Tokio runtime.
    ///
    /// One replica rebuilds a shared filter for all. It first waits for one
    /// [`commit_window`](Self::commit_window), so that the scan sees the rows whose adds Redis
    /// lost.
    #[must_use]
    pub fn source<S, K, E>(self, ids: impl Fn() -> S + Send + Sync + 'static) -> Self
    where
        S: Stream<Item = Result<K, E>> + Send + 'static,
        K: Key + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + Send + 'static,
    {
        let ids = Arc::new(ids);
        *self.inner.source.lock() = Some(Arc::new(move |filter| {
            let ids = ids.clone();
            // The source is called only when the scan begins.
            let keys = stream::once(async move { ids() }).flatten();
            Box::pin(async move { filter.rebuild_with(Start::IfNeeded, keys).await })
        }));
        self
    }

    /// How long an id added through this handle is kept by rebuilds that do not list it. It must
    /// cover the time from an add to its commit, plus the age of the list that a rebuild is given.
    /// Default 60 s.
    ///
    /// # Errors
    ///
    /// If `commit_window` is zero or longer than a day.
    pub fn commit_window(self, commit_window: Duration) -> Result<Self, ConfigError> {
        let in_range = !commit_window.is_zero() && commit_window <= MAX_COMMIT_WINDOW;
        require(in_range, "commit_window", "must be above zero and at most a day")?;
        Ok(Self { commit_window, ..self })
    }

    /// Whether the filter is in Redis, where it sees the adds of every replica.
    pub fn is_shared(&self) -> bool {
        !matches!(self.inner.store, FilterStore::Memory(_))
    }

    /// Whether the filter can rule ids out. Like a lookup, this calls Redis for a shared filter,
    /// and starts a rebuild from the [`source`](Self::source) if one is needed.
    pub async fn state(&self) -> FilterState {
        self.look_up(0, true).await.state
    }

    /// Whether `key` may exist. The answer is false only if it does not.
    pub async fn might_contain(&self, key: impl Key) -> bool {
        self.look_up(key, !self.inner.was_ready.load(Relaxed)).await.might_contain
    }

    /// With `verify`, the state is established and reported even if `key` is found.
    #[inline]
    async fn look_up(&self, key: impl Key, verify: bool) -> Lookup {
        let lookup = match &self.inner.store {
            FilterStore::Memory(memory) => memory.look_up(key),
            FilterStore::Shared(shared) => shared.look_up(key, verify).await,
        };
        if verify || lookup.state != FilterState::Ready {
            self.report(lookup.state);
        } else if metrics::is_recorded() {
            // The exporter may have been installed late, or drop series that are not updated.
            self.publish(lookup.state);
        }
        if lookup.state == FilterState::Unbuilt {
            self.rebuild_from_source();
        }
        lookup
    }

    fn publish(&self, state: FilterState) {
        self.inner.gauge.load().set(f64::from(state as u8));
    }

    fn report(&self, state: FilterState) {
        self.publish(state);
        let is_ready = state == FilterState::Ready;
        if self.inner.was_ready.swap(is_ready, Relaxed) && state == FilterState::Unbuilt {
            tracing::warn!(
                "a filter has lost its contents, and says \"maybe\" until it is rebuilt"
            );
        }
    }

    fn rebuild_from_source(&self) {
        let Some(source) = self.inner.source.lock().clone() else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        let Some(attempt) = self.inner.pacer.try_begin() else { return };
        let (rebuild, limit) = (source(self.clone()), self.commit_window + MAX_SCAN);
        runtime.spawn(async move {
            match timeout(limit, rebuild).await.unwrap_or(Err(FilterError::Interrupted)) {
                Ok(()) | Err(FilterError::Superseded) => attempt.succeed(),
                Err(error) => tracing::warn!(%error, "cannot rebuild a filter from its source"),
            }
        });
    }

    /// Records `key`. Call it before committing the row. Adding twice is the same as adding once.
    ///
    /// # Errors
    ///
    /// If Redis failed. The filter then says "maybe" until it is rebuilt: here at once, and on
    /// other replicas as soon as Redis can be told.
    pub async fn add(&self, key: impl Key) -> Result<(), FilterError> {
        Ok(self.record(key, Novelty::New).await?)
    }

    /// Adds a key that the filter probably has. A failure withdraws only a table that lacks it.
    pub(crate) async fn add_again(&self, key: impl Key) -> Result<(), StoreError> {
        self.record(key, Novelty::Repeated).await
    }

    async fn record(&self, key: impl Key, novelty: Novelty) -> Result<(), StoreError> {
        match &self.inner.store {
            FilterStore::Memory(memory) => memory.add(key, self.commit_window),
            FilterStore::Shared(shared) => shared.add(key, self.commit_window, novelty).await?,
        }
        Ok(())
    }

    /// Forgets `key`, and says whether it was there. Call it after the row's deletion is committed,
    /// and not while the same id is being created again. A Bloom filter cannot forget, and says
    /// false.
    ///
    /// # Errors
    ///
    /// If Redis failed. The id may then stay "maybe".
    pub async fn remove(&self, key: impl Key) -> Result<bool, FilterError> {
        match &self.inner.store {
            FilterStore::Memory(memory) => Ok(memory.remove(key)),
            FilterStore::Shared(shared) => Ok(shared.remove(key).await?),
        }
    }

    /// Replaces the contents with `keys`, plus what is added meanwhile or was added within the
    /// [`commit_window`](Self::commit_window). Readers use the old contents until it is done.
    ///
    /// # Errors
    ///
    /// See [`FilterError`]. A rebuild that fails or is dropped never leaves a partial filter.
    pub async fn rebuild(
        &self,
        keys: impl IntoIterator<Item = impl Key>,
    ) -> Result<(), FilterError> {
        self.rebuild_from(stream::iter(keys.into_iter().map(Ok::<_, Infallible>))).await
    }

    /// Like [`rebuild`](Self::rebuild), from a stream, such as the rows of a query.
    ///
    /// # Errors
    ///
    /// As for `rebuild`, and [`FilterError::Source`] at the stream's first error.
    pub async fn rebuild_from<K, E>(
        &self,
        keys: impl Stream<Item = Result<K, E>>,
    ) -> Result<(), FilterError>
    where
        K: Key,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        self.rebuild_with(Start::Now, keys).await
    }

    async fn rebuild_with<K: Key, E: Into<Box<dyn Error + Send + Sync>>>(
        &self,
        start: Start,
        keys: impl Stream<Item = Result<K, E>>,
    ) -> Result<(), FilterError> {
        let keys = keys.map_err(|error| FilterError::Source(error.into().into()));
        let is_rebuilt = match &self.inner.store {
            FilterStore::Memory(memory) => memory.rebuild(start, keys).await?,
            FilterStore::Shared(shared) => shared.rebuild(start, self.commit_window, keys).await?,
        };
        if is_rebuilt {
            self.report(FilterState::Ready);
        }
        Ok(())
    }
}

fn gauge(name: &str) -> Arc<Gauge> {
    Arc::new(metrics::FILTER_STATE.with(&Labels::NONE.and("filter", name)))
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").field("shared", &self.is_shared()).finish_non_exhaustive()
    }
}
