//! Finds out by experiment whether a server is fit for shared state. Proxies and other implementations of
//! Redis may accept every script, and yet lose count without any error.
//!
//! A trial's keys are deleted at its end, or expire within seconds.

use futures_util::future::try_join;
use redis::{Pipeline, Value, pipe};

use super::connection::Connection;
use super::endpoint::Endpoint;
use super::error::{StoreError, classify, is_cross_slot};
use crate::store::redis::random::random_hex;

/// With two equal shards, this many keys are all on one with a chance of 1 in 2 billion.
const SPREAD_KEYS: usize = 32;
/// A script that starts with a deletion may write to a full server.
const WRITE_ALL: &str = "redis.call('DEL', KEYS[1])
for _, key in ipairs(KEYS) do redis.call('SETEX', key, 5, 1) end";
const DELETE: &str = "return redis.call('DEL', KEYS[1])";

/// Each of two connections makes this many calls of [`HOLD`], which take about 0.1 ms each.
const HOLD_CALLS: usize = 12;
/// Replies with 1 unless another script changes its key while it runs.
const HOLD: &str = "redis.call('SETEX', KEYS[1], 5, ARGV[1])
for _ = 1, 100 do if redis.call('MGET', KEYS[1])[1] ~= ARGV[1] then return 0 end end
return redis.call('DEL', KEYS[1])";

pub(super) const SHARDING_PROXY: &str = "seems to be a proxy that shards by key, such as twemproxy or Envoy, and would \
    put buckets on the wrong shards; connect to Redis itself";
const NOT_ATOMIC: &str = "lets scripts run into each other, so limits would pass too much; on Garnet, set \
    LuaTransactionMode";
const NO_CLOCK: &str =
    "forbids TIME in scripts, which need the server's clock; use a server that allows it";

/// Which keys one call may have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    AnyKeys,
    OneSlot,
}

/// Writes many keys in one call, and then asks for each in a call of its own, as a later request would.
/// The keys start with `stem`. `None` if the server is too full to tell.
pub(super) async fn reach(
    endpoint: &Endpoint,
    connection: &mut Connection,
    stem: &str,
) -> Result<Option<Reach>, StoreError> {
    let (nonce, mut calls) = (random_hex(), pipe());
    let keys = Vec::from_iter((0..SPREAD_KEYS).map(|tag| format!("{stem}{nonce}:{{{tag}}}")));
    calls.cmd("EVAL").arg(WRITE_ALL).arg(keys.len()).arg(&keys);
    keys.iter().for_each(|key| _ = calls.cmd("EVAL").arg(DELETE).arg(1).arg(key));
    let mut replies = connection.query_all(&calls).await?.into_iter().map(Value::extract_error);
    let written = replies.next().ok_or_else(StoreError::misshapen)?;
    // One node of several redirects some of these.
    let found = replies.collect::<Result<Vec<_>, _>>().map_err(classify);
    match written {
        Err(error) if is_cross_slot(&error) => found.map(|_| Some(Reach::OneSlot)),
        Err(error) => Some(classify(error)).filter(|own| !own.is_full()).map_or(Ok(None), Err),
        Ok(_) => {
            all_one(&found?, || endpoint.unsupported(SHARDING_PROXY)).map(|()| Some(Reach::AnyKeys))
        }
    }
}

/// Has two connections run scripts on one key at the same time. That key is in the slot of `neighbour`.
pub(super) async fn atomicity(
    endpoint: &Endpoint,
    [one, other]: [&mut Connection; 2],
    neighbour: &[u8],
) -> Result<(), StoreError> {
    let key = [neighbour, b":", random_hex().as_bytes()].concat();
    let calls = |mark: &str| {
        let mut calls = Pipeline::new();
        (0..HOLD_CALLS).for_each(|_| _ = calls.cmd("EVAL").arg(HOLD).arg(1).arg(&key).arg(mark));
        calls
    };
    let (first, second) =
        try_join(one.query_all(&calls("a")), other.query_all(&calls("b"))).await?;
    let replies = first.into_iter().chain(second).map(Value::extract_error);
    all_one(&replies.collect::<Result<Vec<_>, _>>().map_err(classify)?, || {
        endpoint.unsupported(NOT_ATOMIC)
    })
}

/// Tells whether a script on `key` that has failed without a known cause lacks the server's clock.
pub(super) async fn clock(
    endpoint: &Endpoint,
    connection: &mut Connection,
    key: &[u8],
) -> Result<(), StoreError> {
    let mut calls = pipe();
    for script in ["return 1", "return redis.call('TIME') and 1"] {
        calls.cmd("EVAL").arg(script).arg(1).arg(key);
    }
    match &connection.query_all(&calls).await?[..] {
        [Value::Int(1), Value::ServerError(_)] => Err(endpoint.unsupported(NO_CLOCK)),
        _ => Ok(()),
    }
}

/// Fails with `unfit` if one of `replies` is 0.
fn all_one(replies: &[Value], unfit: impl Fn() -> StoreError) -> Result<(), StoreError> {
    replies.iter().try_for_each(|reply| match reply {
        Value::Int(1) => Ok(()),
        Value::Int(0) => Err(unfit()),
        _ => Err(StoreError::misshapen()),
    })
}
