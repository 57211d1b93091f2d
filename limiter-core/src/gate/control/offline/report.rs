//! Who a replay has refused.

use std::cmp::Reverse;

use ahash::AHashMap;
use serde::Serialize;

use crate::limit::Digest;

/// Past this many refused clients of one limit, the lighter half is forgotten.
const MAX_CLIENTS: usize = 65_536;
const REPORTED_CLIENTS: usize = 10;

/// What a [`Replay`](super::Replay) has found.
#[derive(Debug, Serialize)]
pub struct ReplayReport {
    /// The requests that were replayed.
    pub requests: u64,
    /// Those of them that the gate refused.
    pub refused: u64,
    /// Those of the refused that no limit refused, such as the clients in `deny`.
    pub denied: u64,
    /// By name.
    pub limits: Vec<LimitReport>,
}

/// One limit in a [`ReplayReport`].
#[derive(Debug, Serialize)]
pub struct LimitReport {
    /// The limit.
    pub name: String,
    /// Its base quota, in words.
    pub quota: String,
    /// Whether it only counts. Its `refused` are then those that it would have refused.
    pub shadow: bool,
    /// The requests that it refused.
    pub refused: u64,
    /// The keys on its base quota. Above 16,384 it is an estimate, as is the advice.
    pub keys: Option<u64>,
    /// The clients that it refused most.
    pub clients: Vec<ClientReport>,
    /// The smallest rate that would have refused under 0.1% of the keys, with the default burst.
    pub smallest_quota: Option<String>,
    /// Why a live gate may decide otherwise.
    pub note: Option<String>,
}

/// One client in a [`LimitReport`].
#[derive(Debug, Serialize)]
pub struct ClientReport {
    /// An address or network, or `user:ID`.
    pub client: String,
    /// Its requests that the limit refused.
    pub refused: u64,
}

/// One limit's refusals.
#[derive(Default)]
pub(super) struct Refusals {
    pub(super) total: u64,
    clients: AHashMap<Digest, ClientReport>,
}

impl Refusals {
    pub(super) fn count(&mut self, client: Digest, name: impl FnOnce() -> String) {
        self.total += 1;
        if self.clients.len() == MAX_CLIENTS {
            let mut ranked = Vec::from_iter(self.clients.drain());
            ranked.select_nth_unstable_by_key(MAX_CLIENTS / 2, |(_, own)| Reverse(own.refused));
            self.clients.extend(ranked.into_iter().take(MAX_CLIENTS / 2));
        }
        self.clients
            .entry(client)
            .or_insert_with(|| ClientReport { client: name(), refused: 0 })
            .refused += 1;
    }

    pub(super) fn heaviest(self) -> Vec<ClientReport> {
        let mut clients = Vec::from_iter(self.clients.into_values());
        clients.sort_unstable_by(|a, b| {
            b.refused.cmp(&a.refused).then_with(|| a.client.cmp(&b.client))
        });
        clients.truncate(REPORTED_CLIENTS);
        clients
    }
}
