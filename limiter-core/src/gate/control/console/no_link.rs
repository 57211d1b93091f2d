//! What takes the place of `link.rs` without the cargo feature `redis`.

use crate::store::redis::Redis;
use crate::values::store_error::StoreError;

pub(super) async fn exchange(
    redis: &Redis,
    _: [&str; 2],
    _: bool,
    _: [&str; 2],
) -> Result<(Option<Vec<u8>>, bool, Vec<String>), StoreError> {
    match *redis {}
}

pub(super) async fn reports(redis: &Redis, _: &[String]) -> Result<Vec<Vec<u8>>, StoreError> {
    match *redis {}
}
