//! Filters of the ids that exist.

mod memory;
#[cfg(feature = "redis")]
mod shared;

use std::convert::Infallible;
use std::error::Error;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};

use self::memory::Memory;
#[cfg(feature = "redis")]
use self::shared::Shared;
#[cfg(feature = "redis")]
use crate::store::redis::Redis;
use crate::values::error::{ConfigError, require};
use crate::values::key::Key;
use crate::values::store_error::StoreError;

const DEFAULT_COMMIT_WINDOW: Duration = Duration::from_secs(60);
const LONGEST_COMMIT_WINDOW: Duration = Duration::from_secs(86_400);
const LARGEST_CAPACITY: u64 = 1_000_000_000;
const LOWEST_ERROR_RATE: f64 = 1e-9;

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
    store: Store,
    commit_window: Duration,
}

#[derive(Clone)]
enum Store {
    Memory(Arc<Memory>),
    #[cfg(feature = "redis")]
    Shared(Arc<Shared>),
}

/// Why a [`Filter`] was not changed as asked. None of these leads to a false "absent".
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum FilterError {
    /// Redis failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A rebuild was given more ids than a cuckoo filter holds.
    #[error("the ids do not fit in the filter; raise its capacity")]
    Full,
    /// A later rebuild took over.
    #[error("a later rebuild of the filter took over")]
    Superseded,
    /// The rebuild may have missed an add, or took more than an hour.
    #[error("the filter's rebuild may have missed an id; run it again")]
    Interrupted,
    /// The stream of ids failed.
    #[error("cannot read the ids for the filter: {0}")]
    Source(#[source] Arc<dyn Error + Send + Sync>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Bloom,
    Cuckoo,
}

/// What the user asked for, in range.
#[derive(Debug, Clone, Copy)]
struct Plan {
    kind: Kind,
    capacity: u64,
    error_rate: f64,
}

impl Plan {
    fn new(kind: Kind, capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        let in_range = (1..=LARGEST_CAPACITY).contains(&capacity);
        require(in_range, "capacity", format_args!("must be from 1 to {LARGEST_CAPACITY}"))?;
        let in_range = (LOWEST_ERROR_RATE..1.0).contains(&error_rate);
        require(in_range, "error_rate", "must be at least 1e-9 and below 1, such as 0.01")?;
        Ok(Self { kind, capacity, error_rate })
    }
}

impl Filter {
    /// A Bloom filter in this process. While it holds at most `capacity` ids, about `error_rate` of
    /// the unknown ones get "maybe".
    ///
    /// # Errors
    ///
    /// Unless `capacity` is from 1 to a billion, and `error_rate` at least 1e-9 and below 1.
    pub fn bloom(capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        Plan::new(Kind::Bloom, capacity, error_rate).map(Self::in_memory)
    }

    /// A cuckoo filter in this process, which can [`remove`](Self::remove). To make that safe its
    /// fingerprints have 48 bits, so it errs far less often than any `error_rate` allows.
    ///
    /// # Errors
    ///
    /// As for [`bloom`](Self::bloom).
    pub fn cuckoo(capacity: u64, error_rate: f64) -> Result<Self, ConfigError> {
        Plan::new(Kind::Cuckoo, capacity, error_rate).map(Self::in_memory)
    }

    /// A [`bloom`](Self::bloom) filter in Redis, shared by all who use `name`.
    ///
    /// # Errors
    ///
    /// If the name is invalid, a number is out of range, or the table would exceed 256 MiB.
    #[cfg(feature = "redis")]
    pub fn shared_bloom(
        redis: &Redis,
        name: &str,
        capacity: u64,
        error_rate: f64,
    ) -> Result<Self, ConfigError> {
        Self::in_redis(redis, name, Plan::new(Kind::Bloom, capacity, error_rate)?)
    }

    /// A [`cuckoo`](Self::cuckoo) filter in Redis, shared by all who use `name`.
    ///
    /// # Errors
    ///
    /// As for [`shared_bloom`](Self::shared_bloom).
    #[cfg(feature = "redis")]
    pub fn shared_cuckoo(
        redis: &Redis,
        name: &str,
        capacity: u64,
        error_rate: f64,
    ) -> Result<Self, ConfigError> {
        Self::in_redis(redis, name, Plan::new(Kind::Cuckoo, capacity, error_rate)?)
    }

    fn in_memory(plan: Plan) -> Self {
        Self {
            store: Store::Memory(Arc::new(Memory::new(plan))),
            commit_window: DEFAULT_COMMIT_WINDOW,
        }
    }

    #[cfg(feature = "redis")]
    fn in_redis(redis: &Redis, name: &str, plan: Plan) -> Result<Self, ConfigError> {
        let store = Store::Shared(Arc::new(Shared::new(redis, name, plan)?));
        Ok(Self { store, commit_window: DEFAULT_COMMIT_WINDOW })
    }

    /// How long an id added through this handle is kept by rebuilds that do not list it. It must
    /// cover the time from an add to its commit, plus the age of the list that a rebuild is given.
    /// Default 60 s.
    ///
    /// # Errors
    ///
    /// If it is zero or longer than a day.
    pub fn commit_window(self, commit_window: Duration) -> Result<Self, ConfigError> {
        let in_range = !commit_window.is_zero() && commit_window <= LONGEST_COMMIT_WINDOW;
        require(in_range, "commit_window", "must be above zero and at most a day")?;
        Ok(Self { commit_window, ..self })
    }

    /// Whether it is in Redis, where it sees the adds of every replica.
    pub fn is_shared(&self) -> bool {
        !matches!(self.store, Store::Memory(_))
    }

    /// False only if `key` does not exist.
    pub async fn might_contain(&self, key: impl Key) -> bool {
        match &self.store {
            Store::Memory(memory) => memory.might_contain(key),
            #[cfg(feature = "redis")]
            Store::Shared(shared) => shared.might_contain(shared::id(key)).await,
        }
    }

    /// Records `key`. Call it before committing the row. Adding twice is the same as adding once.
    ///
    /// # Errors
    ///
    /// If Redis failed. The filter then says "maybe" until it is rebuilt: here at once, and on
    /// other replicas as soon as Redis can be told.
    pub async fn add(&self, key: impl Key) -> Result<(), FilterError> {
        match &self.store {
            Store::Memory(memory) => memory.add(key, self.commit_window),
            #[cfg(feature = "redis")]
            Store::Shared(shared) => shared.add(shared::id(key), self.commit_window).await?,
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
        match &self.store {
            Store::Memory(memory) => Ok(memory.remove(key)),
            #[cfg(feature = "redis")]
            Store::Shared(shared) => Ok(shared.remove(shared::id(key)).await?),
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

    /// [`rebuild`](Self::rebuild) from a stream, such as the rows of a query.
    ///
    /// # Errors
    ///
    /// Also [`FilterError::Source`], at the stream's first error.
    pub async fn rebuild_from<K, E>(
        &self,
        keys: impl Stream<Item = Result<K, E>>,
    ) -> Result<(), FilterError>
    where
        K: Key,
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        match &self.store {
            Store::Memory(memory) => {
                let mut rebuild = memory.begin();
                drain(keys, |key| rebuild.insert(key)).await?;
                rebuild.publish()
            }
            #[cfg(feature = "redis")]
            Store::Shared(shared) => {
                let mut rebuild = shared.begin().await?;
                drain(keys, |key| rebuild.insert(shared::id(key))).await?;
                rebuild.publish().await
            }
        }
    }
}

/// Hands every key to `insert`, which says whether it fitted.
async fn drain<K, E: Into<Box<dyn Error + Send + Sync>>>(
    keys: impl Stream<Item = Result<K, E>>,
    mut insert: impl FnMut(K) -> bool,
) -> Result<(), FilterError> {
    /// A list in memory is always ready, and would keep the thread from other tasks.
    const KEYS_PER_TURN: usize = 1024;
    let mut keys = pin!(keys);
    loop {
        for _ in 0..KEYS_PER_TURN {
            let Some(key) = keys.next().await else { return Ok(()) };
            if !insert(key.map_err(|error| FilterError::Source(error.into().into()))?) {
                return Err(FilterError::Full);
            }
        }
        tokio::task::yield_now().await;
    }
}

fn warn_full() {
    tracing::warn!("a cuckoo filter is full, and says \"maybe\" until it is rebuilt");
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").field("shared", &self.is_shared()).finish_non_exhaustive()
    }
}
