//! Requests to `read.lua`.

use std::iter::once;
use std::time::{Duration, Instant};

use redis::Value;

use super::names::KeyNames;
use crate::cache::entry::Lifetimes;
use crate::store::redis::{Redis, Script, SharesScript, StoredKey};
use crate::values::store_error::StoreError;

static SCRIPT: Script = Script::new(include_str!("read.lua"));

// The script's replies in place of an entry.
const MISSING: i64 = 0;
const MARKED: i64 = 1;
const TOO_MUCH: i64 = 2;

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

/// The keys of one request, in the order of the script's `KEYS`.
#[derive(Clone)]
struct Read {
    entry: StoredKey,
    markers: Option<Box<[StoredKey; 2]>>,
}

/// Without `tells_changes` nothing is [`Found::Marked`], which halves Redis's work.
pub(super) async fn read(
    redis: &Redis,
    names: &KeyNames,
    tells_changes: bool,
) -> Result<Found, StoreError> {
    let ask = |markers| send(redis, Read { entry: names.entry.clone(), markers });
    match tells_changes {
        true => Box::pin(names.with_markers(redis, |markers| ask(Some(Box::new(markers))))).await,
        false => ask(None).await,
    }
}

async fn send(redis: &Redis, read: Read) -> Result<Found, StoreError> {
    let began = Instant::now();
    if let Some(found) = redis.send(read.clone()).await? {
        return Ok(found);
    }
    // Large values have filled the shared call, so this read gets one of its own.
    let keys = Vec::from_iter(read.own_keys());
    let alone = redis.call(SCRIPT.call(&keys).arg(&[keys.len() as u8]));
    let items: Vec<Value> = Box::pin(redis.by_deadline(began, alone)).await?;
    Read::reply(&mut items.into_iter()).flatten().ok_or_else(StoreError::misshapen)
}

impl SharesScript for Read {
    /// `None` if the call had no room for the entry.
    type Reply = Option<Found>;

    fn script() -> &'static Script {
        &SCRIPT
    }

    fn own_keys(&self) -> impl Iterator<Item = &[u8]> {
        once(&self.entry)
            .chain(self.markers.iter().flat_map(|both| &**both))
            .map(StoredKey::as_bytes)
    }

    fn write_args(&self, _: &mut Vec<u8>) {}

    fn reply(items: &mut impl Iterator<Item = Value>) -> Option<Self::Reply> {
        let mut bytes = match items.next()? {
            Value::Int(MISSING) => return Some(Some(Found::Missing)),
            Value::Int(MARKED) => return Some(Some(Found::Marked)),
            Value::Int(TOO_MUCH) => return Some(None),
            Value::BulkString(bytes) => bytes,
            _ => return None,
        };
        let header = *bytes.first_chunk()?;
        let (Value::Int(now), Value::Int(kept)) = (items.next()?, items.next()?) else {
            return None;
        };
        // An entry without an expiry is damaged, and is not kept.
        let [now, kept] = [now, kept].map(|millis| u64::try_from(millis).unwrap_or(0));
        let fresh = (u64::from_le_bytes(header) >> 8).saturating_sub(now).min(kept);
        let life =
            Lifetimes { fresh: Duration::from_millis(fresh), kept: Duration::from_millis(kept) };
        bytes.drain(..header.len());
        Some(Some(Found::Entry { kind: header[0], life, value: bytes }))
    }
}
