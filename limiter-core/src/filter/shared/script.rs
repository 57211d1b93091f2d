//! Calls of `filter.lua` and `check.lua`.

use std::sync::Arc;

use redis::{FromRedisValue, ToRedisArgs, Value, from_redis_value};

use crate::algorithms::filter::Id;
use crate::filter::state::{FilterState, Lookup};
use crate::store::redis::{EncodedKey, Redis, Script, SharesScript, StoredKey};
use crate::values::store_error::StoreError;

static SCRIPT: Script = Script::new(concat!(include_str!("table.lua"), include_str!("filter.lua")));
static CHECK: Script = Script::new(concat!(include_str!("table.lua"), include_str!("check.lua")));

// The replies of `check.lua`. Any other says that the filter is unbuilt.
const ABSENT: u8 = 0;
const MAYBE: u8 = 1;
const REBUILDING: u8 = 2;

/// The script, bound to one filter's keys.
#[derive(Clone)]
pub(super) struct FilterScript {
    pub(super) redis: Redis,
    /// The keys are in the order of the script's `KEYS`.
    keys: Arc<[Vec<u8>; 4]>,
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

    /// Looks `id` up. With `verify`, the filter's state is established even if its table has the id.
    pub(super) async fn check(&self, id: Id, verify: bool) -> Result<Lookup, StoreError> {
        self.redis.check(&self.keys[0]).transpose()?;
        Ok(self.redis.send(Check { keys: self.keys.clone(), id, verify }).await?)
    }
}

struct Check {
    keys: Arc<[Vec<u8>; 4]>,
    id: Id,
    verify: bool,
}

impl SharesScript for Check {
    type Reply = Lookup;

    fn script() -> &'static Script {
        &CHECK
    }

    fn own_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys[..2].iter().map(Vec::as_slice)
    }

    fn write_args(&self, out: &mut Vec<u8>) {
        out.extend(self.id.as_bytes());
        out.push(self.verify.into());
    }

    fn reply(item: Value) -> Option<Lookup> {
        Some(match from_redis_value::<u8>(item).ok()? {
            ABSENT => Lookup::ready(false),
            MAYBE => Lookup::ready(true),
            REBUILDING => Lookup::unsure(FilterState::Rebuilding),
            _ => Lookup::unsure(FilterState::Unbuilt),
        })
    }
}
