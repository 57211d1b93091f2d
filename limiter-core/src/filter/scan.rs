//! Reads the ids for a rebuild.

use std::pin::pin;

use futures_util::{Stream, StreamExt};

use super::error::FilterError;

/// A list in memory is always ready, and would keep the thread from other tasks.
const KEYS_PER_YIELD: usize = 1024;

/// Hands every key to `insert`, which says whether it fitted.
pub(super) async fn scan<K>(
    keys: impl Stream<Item = Result<K, FilterError>>,
    mut insert: impl FnMut(K) -> bool,
) -> Result<(), FilterError> {
    let mut keys = pin!(keys);
    loop {
        for _ in 0..KEYS_PER_YIELD {
            let Some(key) = keys.next().await else { return Ok(()) };
            if !insert(key?) {
                return Err(FilterError::Full);
            }
        }
        tokio::task::yield_now().await;
    }
}
