//! Requests to `lock.lua`.

use std::iter::once;
use std::num::NonZeroU64;
use std::time::Duration;

use futures_util::FutureExt;
use redis::{Value, from_redis_value};

use crate::store::redis::{Redis, Script, SharesScript, StoredKey};
use crate::values::store_error::{StoreError, StoreErrorKind};
use crate::values::time::millis;

static SCRIPT: Script = Script::new(include_str!("lock.lua"));

/// Takes a lock, or without `counter` sets the lease of one that `token` holds.
pub(super) struct LockCall {
    pub(super) key: StoredKey,
    /// Exactly 32 bytes, as the script reads it.
    pub(super) token: String,
    /// At most a day, as is the counter's lifetime.
    pub(super) lease: Duration,
    pub(super) counter: Option<Counter>,
}

/// A key's fencing counter.
pub(super) struct Counter {
    pub(super) key: Vec<u8>,
    pub(super) lifetime: Duration,
}

impl SharesScript for LockCall {
    /// `None` unless the token holds the lock. For an acquisition it is the fencing number.
    type Reply = Result<Option<NonZeroU64>, StoreError>;

    fn script() -> &'static Script {
        &SCRIPT
    }

    fn own_keys(&self) -> impl Iterator<Item = &[u8]> {
        once(self.key.as_bytes()).chain(self.counter.as_ref().map(|counter| &*counter.key))
    }

    fn write_args(&self, out: &mut Vec<u8>) {
        let lifetime = self.counter.as_ref().map_or(Duration::ZERO, |counter| counter.lifetime);
        out.extend(self.token.as_bytes());
        out.extend(
            [self.lease, lifetime].into_iter().flat_map(|span| (millis(span) as u32).to_le_bytes()),
        );
    }

    fn reply(items: &mut impl Iterator<Item = Value>) -> Option<Self::Reply> {
        let full = |_| StoreError::new(StoreErrorKind::OutOfMemory, "no lock can be taken");
        from_redis_value::<i64>(items.next()?)
            .ok()
            .map(|number| number.try_into().map(NonZeroU64::new).map_err(full))
    }
}

/// The random value by which Redis knows one holder of one lock.
#[derive(Clone)]
pub(super) struct Token {
    pub(super) redis: Redis,
    pub(super) key: StoredKey,
    pub(super) value: String,
}

impl Token {
    /// Renews the lease, or with zero releases it, and says whether this token held the lock.
    pub(super) fn set_lease(
        &self,
        lease: Duration,
    ) -> impl Future<Output = Result<bool, StoreError>> + use<> {
        self.redis.send(self.call(lease, None)).map(|reply| Ok(reply??.is_some()))
    }

    pub(super) fn call(&self, lease: Duration, counter: Option<Counter>) -> LockCall {
        LockCall { key: self.key.clone(), token: self.value.clone(), lease, counter }
    }
}
