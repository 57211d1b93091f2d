//! One call of `heartbeat.lua`, and its reply.

use std::time::Duration;

use redis::{Cmd, Value, cmd, from_redis_value};
use sha2::{Digest, Sha256};

use crate::store::redis::client::Slot;
use crate::store::redis::key;
use crate::values::store_error::StoreError;

/// The time between heartbeats. It is over a second because some hosts bill per call.
pub(crate) const INTERVAL: Duration = Duration::from_millis(1_100);
/// The silence after which a replica is no longer counted. Another replica learns of it up to one
/// [`INTERVAL`] later, which makes less than 3 s in all.
const MAX_SILENCE: Duration = Duration::from_millis(1_800);
/// The hash tag of every key, so that one call reaches them all.
const TAG: &str = "{fleet}";

/// The cluster slot of every key that a heartbeat touches.
pub(super) fn slot() -> Slot {
    Slot::of(TAG.as_bytes())
}

/// Identifies the replicas that enforce exactly the same limits.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct GroupId(String);

impl GroupId {
    /// `limits` must be sorted.
    pub(super) fn of(limits: &[String]) -> Self {
        Self(Sha256::digest(limits.join(" "))[..16].iter().map(|b| format!("{b:02x}")).collect())
    }
}

/// What a heartbeat does to a group, besides counting it.
#[derive(Debug, Default)]
pub(super) struct GroupRequest<'a> {
    pub(super) sign_in: Vec<&'a str>,
    pub(super) sign_out: Vec<&'a str>,
    /// Empty unless Redis may lack the names of the group's limits.
    pub(super) store_limits: &'a [String],
    pub(super) read_limits: bool,
}

#[derive(Debug)]
pub(super) struct GroupReply {
    pub(super) size: u64,
    /// Empty unless they were asked for and Redis has them.
    pub(super) limits: Vec<String>,
    pub(super) limits_lost: bool,
}

/// A heartbeat for all the replicas of one store.
#[derive(Debug)]
pub(super) struct Request<'a> {
    pub(super) groups: Vec<(GroupId, GroupRequest<'a>)>,
    /// The limits whose per-limit sets are counted, and joined by `replicas` if they exist.
    pub(super) per_limit: Vec<&'a str>,
    pub(super) replicas: Vec<&'a str>,
}

/// `groups` and `per_limit` are in the order of the request's.
#[derive(Debug)]
pub(super) struct Reply {
    pub(super) directory: Vec<GroupId>,
    /// The replicas of the request that Redis knew already.
    pub(super) found: Vec<String>,
    pub(super) groups: Vec<GroupReply>,
    pub(super) per_limit: Vec<u64>,
}

impl Request<'_> {
    pub(super) fn command(&self, prefix: &str) -> Cmd {
        let key = |kind, name: &str| format!("{prefix}:{}:{kind}:{name}:{TAG}", key::FORMAT);
        let mut keys = vec![key("groups", "all")];
        for (GroupId(id), _) in &self.groups {
            keys.extend([key("group-replicas", id), key("group-limits", id)]);
        }
        keys.extend(self.per_limit.iter().map(|limit| key("fleet", limit)));
        let mut call = cmd("EVAL");
        call.arg(include_str!("heartbeat.lua")).arg(keys.len()).arg(keys);
        call.arg(MAX_SILENCE.as_millis() as u64).arg(self.groups.len());
        call.arg(self.replicas.join(" "));
        for (GroupId(id), group) in &self.groups {
            call.arg(id).arg(group.sign_in.join(" ")).arg(group.sign_out.join(" "));
            call.arg(group.store_limits.join(" ")).arg(group.read_limits);
        }
        call
    }

    pub(super) fn reply(&self, value: Value) -> Result<Reply, StoreError> {
        type Raw = (Vec<String>, Vec<String>, Vec<(u64, String, bool)>, Vec<u64>);
        let (directory, found, groups, per_limit) = from_redis_value::<Raw>(value)
            .ok()
            .filter(|raw| (raw.2.len(), raw.3.len()) == (self.groups.len(), self.per_limit.len()))
            .ok_or_else(StoreError::misshapen)?;
        let group = |(size, limits, limits_lost): (u64, String, bool)| {
            let limits = limits.split_whitespace().map(str::to_owned).collect();
            GroupReply { size, limits, limits_lost }
        };
        let directory = directory.into_iter().map(GroupId).collect();
        Ok(Reply { directory, found, groups: groups.into_iter().map(group).collect(), per_limit })
    }
}
