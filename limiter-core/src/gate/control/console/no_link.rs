//! What takes the place of `link.rs` without the cargo feature `redis`.

use super::exchange::{Exchange, ExchangeReply};
use crate::store::redis::Redis;
use crate::values::store_error::StoreError;

pub(super) async fn exchange(redis: &Redis, _: Exchange<'_>) -> Result<ExchangeReply, StoreError> {
    match *redis {}
}

pub(super) async fn reports(redis: &Redis, _: &[String]) -> Result<Vec<Vec<u8>>, StoreError> {
    match *redis {}
}
