//! A console's calls to Redis.

use super::exchange::{Exchange, ExchangeReply};
use crate::store::redis::{Redis, Script};
use crate::values::store_error::StoreError;

static EXCHANGE: Script = Script::new(include_str!("exchange.lua"));
static READ: Script = Script::new("return redis.call('MGET', unpack(KEYS))");

fn key(redis: &Redis, name: &str) -> String {
    redis.stem("console", name) + "{console}"
}

fn report_key(redis: &Redis, id: &str) -> String {
    key(redis, &format!("report:{id}"))
}

pub(super) async fn exchange(
    redis: &Redis,
    sent: Exchange<'_>,
) -> Result<ExchangeReply, StoreError> {
    let keys = [
        key(redis, "changes"),
        key(redis, "looking"),
        key(redis, "reporters"),
        report_key(redis, sent.replica_id),
    ];
    let call = EXCHANGE
        .call(&keys)
        .arg(sent.known_version)
        .arg(sent.changes.unwrap_or_default())
        .arg(sent.is_looking)
        .arg(sent.replica_id)
        .arg(sent.report.unwrap_or_default());
    let (changes, is_watched, reporters) = redis.call(call).await?;
    Ok(ExchangeReply { changes, is_watched, reporters })
}

/// The reports of those of `ids` that still have one.
pub(super) async fn reports(redis: &Redis, ids: &[String]) -> Result<Vec<Vec<u8>>, StoreError> {
    let mut reports = Vec::new();
    // Each call stays small, as a report can have 100 KiB.
    for some in ids.chunks(16) {
        let keys = Vec::from_iter(some.iter().map(|id| report_key(redis, id)));
        reports.extend(
            redis.call::<Vec<Option<Vec<u8>>>>(READ.call(&keys)).await?.into_iter().flatten(),
        );
    }
    Ok(reports)
}
