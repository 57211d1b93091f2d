//! A database that counts its loads, and short spellings.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::future::join_all;
use limiter_core::{Cache, CacheBuilder, CacheError, Clock, Quota, Reason};
use limiter_testkit::eventually_async;
use tokio::sync::{RwLock, RwLockWriteGuard};
use tokio::task::JoinHandle;
use tokio::time::sleep;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const HOUR: Duration = Duration::from_secs(3_600);
/// Long enough that only a broken test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) type Rows = Cache<u64, u64>;
pub(crate) type Got = Result<Option<u64>, CacheError>;

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Allows `count` loads and, for as long as a test runs, no more.
pub(crate) fn only(count: u64) -> Quota {
    Quota::token_bucket(1, HOUR).unwrap().with_burst(count).unwrap()
}

/// On tokio's time, without jitter.
pub(crate) fn in_memory(fresh_for: Duration) -> CacheBuilder<u64, u64> {
    Cache::builder("rows", fresh_for).jitter(0.0).clock(Clock::tokio())
}

pub(crate) fn is_refused(got: &Got, reason: Reason) -> bool {
    matches!(got, Err(CacheError::Refused(refusal)) if refusal.reason() == reason)
}

/// Every id has the same row, which is 1 at first. A load reads it as it begins.
#[derive(Clone)]
pub(crate) struct Db(Arc<State>);

#[derive(Default)]
struct State {
    /// 0 for none.
    row: AtomicU64,
    failing: AtomicBool,
    loads: AtomicU64,
    latency: Duration,
    stall: RwLock<()>,
}

impl Db {
    pub(crate) fn new() -> Self {
        Self::taking(Duration::ZERO)
    }

    pub(crate) fn taking(latency: Duration) -> Self {
        Self(Arc::new(State { row: 1.into(), latency, ..State::default() }))
    }

    pub(crate) fn write(&self, row: impl Into<Option<u64>>) {
        self.0.row.store(row.into().unwrap_or(0), SeqCst);
    }

    pub(crate) fn fail(&self) {
        self.0.failing.store(true, SeqCst);
    }

    /// No load ends while the guard lives.
    pub(crate) async fn stall(&self) -> RwLockWriteGuard<'_, ()> {
        self.0.stall.write().await
    }

    /// How many have begun.
    pub(crate) fn loads(&self) -> u64 {
        self.0.loads.load(SeqCst)
    }

    pub(crate) async fn until_loads(&self, count: u64) {
        eventually_async("the load begins", PATIENCE, async || self.loads() >= count).await;
    }

    pub(crate) async fn load(self) -> io::Result<Option<u64>> {
        let row = self.0.row.load(SeqCst);
        self.0.loads.fetch_add(1, SeqCst);
        drop(self.0.stall.read().await);
        if !self.0.latency.is_zero() {
            sleep(self.0.latency).await;
        }
        if self.0.failing.load(SeqCst) {
            return Err(io::Error::other("the database is down"));
        }
        Ok((row != 0).then_some(row))
    }

    /// A caller in a task of its own.
    pub(crate) fn ask(&self, cache: &Rows, id: u64) -> JoinHandle<Got> {
        let (db, cache) = (self.clone(), cache.clone());
        tokio::spawn(async move { cache.get_or_load(id, |_| db.load()).await })
    }

    pub(crate) async fn try_get(&self, cache: &Rows, id: u64) -> Got {
        self.ask(cache, id).await.unwrap()
    }

    pub(crate) async fn get(&self, cache: &Rows, id: u64) -> Option<u64> {
        self.try_get(cache, id).await.unwrap()
    }

    /// Asks for all of `ids` at once, of `caches` in turn.
    pub(crate) async fn get_all(
        &self,
        caches: &[Rows],
        ids: impl Iterator<Item = u64>,
    ) -> Vec<Got> {
        let callers = ids.zip(caches.iter().cycle()).map(|(id, cache)| self.ask(cache, id));
        join_all(callers).await.into_iter().map(Result::unwrap).collect()
    }

    /// How many of `ids`, asked for at once, are answered with `row`.
    pub(crate) async fn count(&self, cache: &Rows, ids: Range<u64>, row: u64) -> usize {
        count(&self.get_all(std::slice::from_ref(cache), ids).await, row)
    }

    pub(crate) async fn until_served(&self, cache: &Rows, id: u64, row: u64) {
        let served = async || self.get(cache, id).await == Some(row);
        eventually_async("the new row is served", PATIENCE, served).await;
    }
}

pub(crate) fn count(answers: &[Got], row: u64) -> usize {
    answers.iter().filter(|got| matches!(got, Ok(Some(found)) if *found == row)).count()
}
