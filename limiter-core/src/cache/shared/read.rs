//! Requests to `read.lua`.

use std::time::{Duration, Instant};

use redis::Value;

use super::writer::KeyNames;
use crate::cache::entry::Lifetimes;
use crate::store::redis::{Redis, Script, SharesScript, StoredKey};
use crate::values::store_error::StoreError;

static SCRIPT: Script = Script::new(include_str!("read.lua"));

/// What Redis has under a key, not yet decoded.
pub(super) enum Found {
    Entry {
        kind: u8,
        life: Lifetimes,
        value: Vec<u8>,
    },
    /// There is no entry, but the marker of a recent change.
    Marked,
    Missing,
}

/// The keys are in the order of the script's `KEYS`.
struct Read([StoredKey; 3]);

pub(super) async fn read(redis: &Redis, names: &KeyNames) -> Result<Found, StoreError> {
    names.with_slot_marker(redis, |marker| read_with(redis, names, marker)).await
}

async fn read_with(
    redis: &Redis,
    names: &KeyNames,
    marker: StoredKey,
) -> Result<Found, StoreError> {
    let (keys, began) = ([&names.entry, &names.changed, &marker], Instant::now());
    if let Some(found) = redis.send(Read(keys.map(StoredKey::clone))).await? {
        return Ok(found);
    }
    // Large values have filled the shared call, so this read gets one of its own.
    let alone = redis.call(SCRIPT.call(&keys.map(StoredKey::as_bytes)).arg(&[keys.len() as u8]));
    let (item,) = Box::pin(redis.by_deadline(began, alone)).await?;
    Read::reply(item).flatten().ok_or_else(StoreError::misshapen)
}

impl SharesScript for Read {
    /// `None` if the call had no room for the entry.
    type Reply = Option<Found>;

    fn script() -> &'static Script {
        &SCRIPT
    }

    fn own_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(StoredKey::as_bytes)
    }

    fn write_args(&self, _: &mut Vec<u8>) {}

    fn reply(item: Value) -> Option<Self::Reply> {
        let mut bytes = match item {
            Value::Int(0) => return Some(Some(Found::Missing)),
            Value::Int(1) => return Some(Some(Found::Marked)),
            Value::Int(2) => return Some(None),
            Value::BulkString(bytes) => bytes,
            _ => return None,
        };
        let &[now, kept, header] = bytes.as_chunks().0.first_chunk()?;
        let [now, kept] = [now, kept].map(|double| f64::from_le_bytes(double) as u64);
        let fresh = (u64::from_le_bytes(header) >> 8).saturating_sub(now).min(kept);
        let life =
            Lifetimes { fresh: Duration::from_millis(fresh), kept: Duration::from_millis(kept) };
        bytes.drain(..3 * header.len());
        Some(Some(Found::Entry { kind: header[0], life, value: bytes }))
    }
}
