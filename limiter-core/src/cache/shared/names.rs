//! The names that one key of a cache has in Redis.

use std::sync::Arc;

use crate::store::redis::{EncodedKey, Redis, StoredKey};
use crate::values::store_error::StoreError;

/// The starts of a cache's keys.
pub(super) struct Stems {
    entry: String,
    lock: String,
    changed: String,
}

impl Stems {
    pub(super) fn new(redis: &Redis, name: &str) -> Arc<Self> {
        let [entry, lock, changed] =
            ["cache", "cache-lock", "cache-changed"].map(|kind| redis.stem(kind, name));
        Arc::new(Self { entry, lock, changed })
    }
}

/// A hit needs only `entry`, so the other names are made when they are used.
#[derive(Clone)]
pub(super) struct KeyNames {
    pub(super) entry: StoredKey,
    pub(super) stripe: u16,
    stems: Arc<Stems>,
}

impl KeyNames {
    pub(super) fn new(stems: &Arc<Stems>, key: &EncodedKey) -> Self {
        let entry = StoredKey::new(&stems.entry, key);
        let stripe = crc16::State::<crc16::XMODEM>::calculate(entry.as_bytes());
        Self { entry, stripe, stems: stems.clone() }
    }

    pub(super) fn lock(&self) -> StoredKey {
        self.entry.under(&self.stems.lock)
    }

    /// Makes `call` with the names of the two markers of a recent change. The first is the key's own, and outlives
    /// its entry, so that a replica can tell an entry that changed and expired from one that Redis lost. A full
    /// server sets the second instead, which all keys of the slot share, so that changes cannot grow it.
    ///
    /// The second name depends on whether the server has slots. If the call fails and reveals that it has, it is
    /// made again with the right name.
    pub(super) async fn with_markers<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        redis: &Redis,
        call: impl Fn([StoredKey; 2]) -> F,
    ) -> Result<T, StoreError> {
        let (stem, slot) = (&self.stems.changed, || redis.slot(self.entry.as_bytes()));
        let (first, call) =
            (slot(), |slot| call([self.entry.under(stem), StoredKey::in_slot(stem, slot)]));
        match call(first).await {
            Err(error) if !error.may_have_run() && slot() != first => Box::pin(call(slot())).await,
            reply => reply,
        }
    }
}
