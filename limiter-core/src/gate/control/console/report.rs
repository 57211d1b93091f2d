//! What one replica tells the others while an operator looks.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::keys::LimitKeys;
use crate::gate::rules::Rules;
use crate::gate::rules::steering::{Counts, Handle, Totals, Who};

/// Each limit reports this many of its heaviest keys, and fewer where there are many limits.
const KEYS_PER_LIMIT: usize = 50;
const MAX_KEYS: usize = 2_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) replica: Replica,
    /// By the second since 1970.
    pub(super) traffic: Vec<(u64, Totals)>,
    /// The seconds that `top` covers, which is a minute unless the replica is younger.
    pub(super) counted_for: u64,
    /// By the name of the limit, in lower case.
    pub(super) top: BTreeMap<String, Vec<TopKey>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Replica {
    pub(super) name: String,
    /// Equal on replicas with the same limits, backends and routes, before any change.
    pub(super) rules: String,
    /// The number of changes in force.
    pub(super) changes: usize,
    pub(super) lag_seconds: f64,
    pub(super) shedding: bool,
    /// The backends whose breakers are not closed.
    pub(super) tripped: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct TopKey {
    pub(super) handle: Handle,
    pub(super) label: String,
    pub(super) who: Option<Who>,
    #[serde(flatten)]
    pub(super) counts: Counts,
}

pub(super) fn top_keys(rules: &Rules) -> BTreeMap<String, Vec<TopKey>> {
    let most = (MAX_KEYS / rules.limits.len().max(1)).clamp(10, KEYS_PER_LIMIT);
    let of_limit = |keys: LimitKeys<'_>| {
        let heaviest = keys.limit.steering.as_ref()?.top.heaviest().into_iter().take(most);
        let top = heaviest.map(|(key, counts)| TopKey {
            handle: key.handle(),
            label: keys.label(&key),
            who: keys.who(&key),
            counts,
        });
        Some((keys.limit.name().to_ascii_lowercase(), top.collect()))
    };
    rules.limits.iter().filter_map(|limit| of_limit(LimitKeys::of(rules, limit))).collect()
}

/// The keys of one limit in all of `reports`, heaviest first.
pub(super) fn merged_top(reports: &[Report], limit: &str) -> Vec<TopKey> {
    let (name, mut keys) = (limit.to_ascii_lowercase(), BTreeMap::<Handle, TopKey>::new());
    for key in reports.iter().filter_map(|report| report.top.get(&name)).flatten() {
        keys.entry(key.handle)
            .and_modify(|known| known.counts += key.counts)
            .or_insert_with(|| key.clone());
    }
    let mut keys = Vec::from_iter(keys.into_values());
    keys.sort_by_key(|key| Reverse(key.counts.total()));
    keys
}
