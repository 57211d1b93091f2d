//! A lock with a lease, on Redis.

mod call;
mod watchdog;

use std::fmt;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use self::call::{Counter, Token};
use self::watchdog::{SafeUntil, Watchdog};
use crate::store::redis::{EncodedKey, Redis, StoredKey, random_hex};
use crate::values::error::{ConfigError, require, require_name};
use crate::values::key::Key;
use crate::values::store_error::StoreError;

const DAY: Duration = Duration::from_secs(86_400);

/// Locks by key, across a fleet.
///
/// A lease can run out under a holder that is paused or cut off, and a failover can lose a lock, so
/// two holders are rare but possible. Use it to avoid doing work twice; where twice would be wrong,
/// have the resource check the [fencing number](LockGuard::fence).
#[derive(Debug, Clone)]
pub struct Lock {
    redis: Redis,
    stem: String,
    lease: Duration,
    /// How long a key's fencing counter outlives its last use.
    fence_lifetime: Duration,
    watchdog: Watchdog,
}

impl Lock {
    /// Locks stored under `name`, with a lease of 10 s.
    ///
    /// # Errors
    ///
    /// Unless `name` is 1 to 64 ASCII letters, digits, `_`, `-` or `.`.
    pub fn new(redis: &Redis, name: &str) -> Result<Self, ConfigError> {
        require_name(name).map_err(|error| error.within("name"))?;
        let (stem, lease) = (redis.stem("lock", name), Duration::from_secs(10));
        Ok(Self {
            redis: redis.clone(),
            stem,
            lease,
            fence_lifetime: DAY,
            watchdog: Watchdog::default(),
        })
    }

    /// Locks for the loads of a cache, which names their keys itself. A cache has many keys and no use for
    /// fencing numbers, so their counters expire with the lease.
    pub(crate) fn for_cache(
        redis: &Redis,
        name: &str,
        lease: Duration,
    ) -> Result<Self, ConfigError> {
        Self { fence_lifetime: lease, ..Self::new(redis, name)? }.lease(lease)
    }

    /// How long a lock outlives a holder that dies. It is renewed after each third of this.
    ///
    /// # Errors
    ///
    /// Unless `lease` is from 100 ms to a day.
    pub fn lease(self, lease: Duration) -> Result<Self, ConfigError> {
        let in_range = (Duration::from_millis(100)..=DAY).contains(&lease);
        require(in_range, "lease", "must be from 100ms to a day")?;
        Ok(Self { lease, ..self })
    }

    /// Takes the lock if it is free.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable.
    pub async fn try_acquire(&self, key: impl Key) -> Result<Option<LockGuard>, StoreError> {
        self.acquire(key, Duration::ZERO).await
    }

    /// Waits up to `deadline` for the lock. Waiters are served in no particular order.
    ///
    /// # Errors
    ///
    /// If Redis was unreachable at the last try.
    pub async fn acquire(
        &self,
        key: impl Key,
        deadline: Duration,
    ) -> Result<Option<LockGuard>, StoreError> {
        self.acquire_stored(StoredKey::new(&self.stem, &EncodedKey::of(key)), deadline).await
    }

    pub(crate) async fn acquire_stored(
        &self,
        key: StoredKey,
        deadline: Duration,
    ) -> Result<Option<LockGuard>, StoreError> {
        let token = Token { redis: self.redis.clone(), key, value: random_hex() };
        // From here on, dropping this future releases what Redis may have granted.
        let mut acquisition = Acquisition { token, may_hold: false };
        let (began, mut pause) = (Instant::now(), backoff());
        loop {
            let key = [acquisition.token.key.as_bytes(), b":fence"].concat();
            let call = acquisition
                .token
                .call(self.lease, Some(Counter { key, lifetime: self.fence_lifetime }));
            let (asked, might_hold) =
                (Instant::now(), std::mem::replace(&mut acquisition.may_hold, true));
            let failure = match self.redis.send(call).await.map_err(StoreError::from).flatten() {
                Ok(Some(fence)) => return Ok(Some(self.guard(acquisition, fence.get(), asked))),
                Ok(None) => None,
                Err(error) => Some(error),
            };
            acquisition.may_hold =
                failure.as_ref().is_some_and(|error| might_hold || error.may_have_run());
            match deadline.checked_sub(began.elapsed()).filter(|left| !left.is_zero()) {
                Some(left) => sleep(pause().min(left)).await,
                None => return failure.map_or(Ok(None), Err),
            }
        }
    }

    fn guard(&self, acquisition: Acquisition, fence: u64, asked: Instant) -> LockGuard {
        let safe_until = self.watchdog.watch(&acquisition.token, self.lease, asked);
        LockGuard { acquisition, fence, safe_until }
    }
}

/// Gives the growing, jittered pauses between tries for something that another replica holds.
pub(crate) fn backoff() -> impl FnMut() -> Duration {
    let mut longest = Duration::from_millis(2);
    move || {
        longest = (longest * 2).min(Duration::from_millis(50));
        longest.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

/// Releases the lock when it is dropped, if Redis may have granted it.
struct Acquisition {
    token: Token,
    may_hold: bool,
}

impl Drop for Acquisition {
    fn drop(&mut self) {
        if self.may_hold {
            self.token.redis.runtime().spawn(self.token.set_lease(Duration::ZERO));
        }
    }
}

/// A held lock, which is renewed while this lives and released when it is dropped.
pub struct LockGuard {
    acquisition: Acquisition,
    fence: u64,
    safe_until: SafeUntil,
}

impl LockGuard {
    /// A number higher than that of any earlier holder. A resource that remembers the highest that
    /// it has seen can refuse a holder whose lease has run out.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Whether the lease has run out or been taken away, or may have.
    pub fn is_lost(&self) -> bool {
        self.safe_until.borrow().is_none_or(|until| Instant::now() >= until)
    }

    /// Resolves when the lease is lost. Race the guarded work against it.
    pub async fn lost(&self) {
        // The watchdog's end is a loss too.
        drop(self.safe_until.clone().wait_for(Option::is_none).await);
    }

    /// Releases the lock now, and says whether it was still held. Another's lock is never touched.
    ///
    /// # Errors
    ///
    /// If Redis is unreachable. The lock is then free when its lease ends.
    pub async fn release(mut self) -> Result<bool, StoreError> {
        let held = self.acquisition.token.set_lease(Duration::ZERO).await;
        self.acquisition.may_hold = held.is_err();
        held
    }

    /// The token, for a script that acts only if this guard still holds the lock.
    pub(crate) fn token(&self) -> &str {
        &self.acquisition.token.value
    }

    /// Drops the guard without a call to Redis, because a script has released the lock.
    pub(crate) fn released_elsewhere(mut self) {
        self.acquisition.may_hold = false;
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard").field("fence", &self.fence).finish_non_exhaustive()
    }
}
