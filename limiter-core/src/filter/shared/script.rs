//! Calls of `filter.lua`.

use std::sync::Arc;

use redis::{FromRedisValue, ToRedisArgs};

use crate::store::redis::{EncodedKey, Redis, Script, StoredKey};
use crate::values::store_error::StoreError;

static SCRIPT: Script = Script::new(concat!(include_str!("table.lua"), include_str!("filter.lua")));

/// The script, bound to one filter's keys.
#[derive(Clone)]
pub(super) struct FilterScript {
    pub(super) redis: Redis,
    /// The keys are in the order of the script's `KEYS`.
    pub(super) keys: Arc<[Vec<u8>; 4]>,
}

impl FilterScript {
    pub(super) fn new(redis: &Redis, name: &str) -> Self {
        let tag = EncodedKey::of(name.to_ascii_lowercase());
        let base = StoredKey::new(&redis.stem("filter", name), &tag);
        let parts = [":state", ":table", ":next", ":journal"];
        let keys = parts.map(|part| [base.as_bytes(), part.as_bytes()].concat());
        Self { redis: redis.clone(), keys: Arc::new(keys) }
    }

    /// Queues the call at once, unless the server is down. That includes a full one: it would refuse
    /// each add and then have to journal it as lost, which would grow it past its cap.
    pub(super) fn call<T: FromRedisValue + Send + 'static, A: ToRedisArgs>(
        &self,
        operation: &str,
        args: A,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, A> {
        let sent = match self.redis.check(&self.keys[0]) {
            Some(Err(outage)) => Err(outage),
            _ => Ok(self.redis.call(SCRIPT.call(&*self.keys).arg(operation).arg(args))),
        };
        async { sent?.await }
    }
}
