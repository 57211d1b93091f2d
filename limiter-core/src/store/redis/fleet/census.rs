//! Replicas count each other through Redis, to know their share of a quota during an outage.
//!
//! One heartbeat serves all the replicas of a store. A replica signs in to the group of those that
//! enforce the same limits, and a limit's fleet is the sum of the groups that have the limit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::heartbeat::{self, GroupId, GroupRequest, Reply, Request};
use super::replica::{Count, Replica};
use crate::store::redis::client::{Node, Topology};
use crate::values::store_error::{StoreError, StoreErrorKind};

/// One heartbeat makes at most this many calls. It needs more than one only to learn of a change.
const MAX_CALLS: usize = 3;
/// The groups of other replicas that one call counts at most.
const MAX_GROUPS: usize = 1_024;

/// The membership of a replica in a store's census. It ends when it is dropped.
pub(crate) struct Member {
    pub(crate) replica: Arc<Replica>,
    /// Shared by the replica's memberships, oldest first. Only the newest one sends heartbeats, so
    /// that two stores never sign one replica in differently.
    siblings: Arc<Mutex<Vec<Weak<Member>>>>,
}

impl Member {
    fn is_newest(self: &Arc<Self>) -> bool {
        let siblings = self.siblings.lock();
        let newest = siblings.iter().rfind(|member| member.strong_count() > 0);
        newest.is_some_and(|newest| newest.as_ptr() == Arc::as_ptr(self))
    }
}

pub(crate) struct Census {
    prefix: String,
    members: Mutex<Vec<Weak<Member>>>,
    /// Replicas that the next heartbeat signs out.
    departed: Mutex<Vec<Arc<Replica>>>,
    /// Held during a heartbeat, so that a sign-out cannot overtake a sign-in.
    view: tokio::sync::Mutex<View>,
    /// Whether Redis is expected to answer a heartbeat.
    pub(crate) responsive: AtomicBool,
    /// Asks for an early heartbeat.
    pub(crate) changed: Arc<Notify>,
}

/// What earlier heartbeats have learned.
#[derive(Default)]
struct View {
    /// Every group in Redis, with its limits if Redis is known to have stored them.
    groups: BTreeMap<GroupId, Option<Vec<String>>>,
    per_limit: PerLimitSets,
}

/// A replica as one heartbeat sees it. It has no limits if it has departed.
struct Entry {
    replica: Arc<Replica>,
    limits: Vec<String>,
    group: Option<GroupId>,
    previous_group: Option<GroupId>,
}

impl Entry {
    /// `None` if the replica has nothing to tell Redis.
    fn new(replica: Arc<Replica>, limits: Vec<String>) -> Option<Self> {
        let group = (!limits.is_empty()).then(|| GroupId::of(&limits));
        let previous_group = replica.move_to(group.clone());
        let needed = group.is_some() || previous_group.is_some();
        needed.then_some(Self { replica, limits, group, previous_group })
    }
}

impl Census {
    pub(crate) fn new(prefix: String) -> Self {
        Self {
            prefix,
            members: Mutex::default(),
            departed: Mutex::default(),
            view: tokio::sync::Mutex::default(),
            responsive: true.into(),
            changed: Arc::default(),
        }
    }

    /// Adds the same replica as `sibling`, or else a new one.
    pub(crate) fn add(&self, sibling: Option<&Member>) -> Arc<Member> {
        let member = Arc::new(Member {
            replica: sibling.map_or_else(|| Replica::new().into(), |s| s.replica.clone()),
            siblings: sibling.map(|sibling| sibling.siblings.clone()).unwrap_or_default(),
        });
        for list in [&self.members, &member.siblings] {
            let mut list = list.lock();
            list.retain(|member| member.strong_count() > 0);
            list.push(Arc::downgrade(&member));
        }
        member
    }

    /// Ends a membership, and says whether that leaves a replica to be signed out.
    pub(crate) fn remove(&self, member: &Arc<Member>) -> bool {
        let is_other = |other: &Weak<Member>| other.as_ptr() != Arc::as_ptr(member);
        self.members.lock().retain(is_other);
        let mut siblings = member.siblings.lock();
        siblings.retain(is_other);
        let departs = siblings.is_empty() && member.replica.is_signed_in();
        drop(siblings);
        if departs {
            self.departed.lock().push(member.replica.clone());
        }
        departs
    }

    /// Signs this store's replicas in or out, and updates their fleets.
    pub(crate) async fn heartbeat(&self, topology: &Topology) -> Result<(), StoreError> {
        topology.first_discovery().await;
        let mut view = self.view.lock().await;
        let entries = self.entries();
        let Some(node) = topology.owner(heartbeat::slot()).filter(|_| !entries.is_empty()) else {
            return Ok(());
        };
        let node = node?;
        // A server that is too slow for requests is still fast enough to count replicas.
        node.health.check().or_else(|error| match error.kind() {
            StoreErrorKind::Timeout => Ok(()),
            _ => Err(error),
        })?;
        let result = view.count(&self.prefix, &entries, &node).await;
        self.responsive.store(result.is_ok(), Relaxed);
        result
    }

    fn entries(&self) -> Vec<Entry> {
        let members: Vec<_> = self.members.lock().iter().filter_map(Weak::upgrade).collect();
        let present = members.into_iter().filter(Member::is_newest).filter_map(|member| {
            Entry::new(member.replica.clone(), member.replica.sizes().into_keys().collect())
        });
        let departed = std::mem::take(&mut *self.departed.lock()).into_iter();
        present.chain(departed.filter_map(|replica| Entry::new(replica, Vec::new()))).collect()
    }
}

impl View {
    async fn count(
        &mut self,
        prefix: &str,
        entries: &[Entry],
        node: &Node,
    ) -> Result<(), StoreError> {
        let limits = entries.iter().flat_map(|entry| &entry.limits).map(String::as_str).collect();
        let mut found = None;
        for call in 1..=MAX_CALLS {
            let was_mixed = self.per_limit.is_mixed();
            let request = self.request(entries, &limits);
            let answer = node.write(request.command(prefix)).await?;
            let mut reply = request.reply(answer.value)?;
            // Later calls find what the first one wrote.
            let found = found.get_or_insert_with(|| std::mem::take(&mut reply.found));
            self.learn(&request, &mut reply);
            let complete = self.groups.values().all(Option::is_some);
            let settled = complete && was_mixed == self.per_limit.is_mixed();
            if settled || limits.is_empty() || call == MAX_CALLS {
                let sizes = self.sizes(&request, &reply);
                let count = Count { sizes, complete, found, connected: answer.connected };
                entries.iter().for_each(|entry| entry.replica.counted(&entry.limits, &count));
                break;
            }
        }
        Ok(())
    }

    /// Asks about the groups of `entries`, those that share one of their `limits`, and unknown ones.
    fn request<'a>(&mut self, entries: &'a [Entry], limits: &BTreeSet<&'a str>) -> Request<'a> {
        let shares = |theirs: &Vec<String>| theirs.iter().any(|l| limits.contains(l.as_str()));
        let others = self.groups.iter().filter(|(_, theirs)| theirs.as_ref().is_none_or(shares));
        let mut groups: BTreeMap<_, _> = others
            .take(MAX_GROUPS)
            .map(|(id, theirs)| {
                (id.clone(), GroupRequest { read_limits: theirs.is_none(), ..Default::default() })
            })
            .collect();
        let mut replicas = Vec::new();
        for Entry { replica, limits, group, previous_group } in entries {
            if let Some(id) = previous_group.as_ref().filter(|_| previous_group != group) {
                groups.entry(id.clone()).or_default().sign_out.push(&replica.id);
            }
            if let Some(id) = group {
                let request = groups.entry(id.clone()).or_default();
                request.sign_in.push(&replica.id);
                replicas.push(replica.id.as_str());
                if self.groups.get(id).is_none_or(Option::is_none) {
                    (request.store_limits, request.read_limits) = (limits, false);
                }
            }
        }
        let changed = entries.iter().any(|entry| entry.group != entry.previous_group);
        let per_limit = self.per_limit.next(limits, changed);
        Request { groups: groups.into_iter().collect(), per_limit, replicas }
    }

    fn learn(&mut self, request: &Request<'_>, reply: &mut Reply) {
        let mut before = std::mem::take(&mut self.groups);
        for ((id, asked), told) in request.groups.iter().zip(&mut reply.groups) {
            let limits = [asked.store_limits.to_vec(), std::mem::take(&mut told.limits)];
            if told.limits_lost {
                before.remove(id);
            } else if let Some(limits) = limits.into_iter().find(|limits| !limits.is_empty()) {
                before.insert(id.clone(), Some(limits));
            }
        }
        let known = |id: &GroupId| (id.clone(), before.remove(id).flatten());
        self.groups = reply.directory.iter().map(known).collect();
        self.per_limit.learn(&request.per_limit, &reply.per_limit);
    }

    fn sizes(&self, request: &Request<'_>, reply: &Reply) -> HashMap<&str, u64> {
        let mut sizes = HashMap::<&str, u64>::new();
        for ((id, _), group) in request.groups.iter().zip(&reply.groups) {
            for limit in self.groups.get(id).into_iter().flatten().flatten() {
                let size = sizes.entry(limit).or_default();
                *size = size.saturating_add(group.size);
            }
        }
        for (limit, &both_versions) in &self.per_limit.sizes {
            sizes.entry(limit).and_modify(|size| *size = both_versions.max(*size));
        }
        sizes
    }
}

/// Replicas of the first release count each other in one set per limit. While such sets exist,
/// this store's replicas sign in there too, so that both versions count the whole fleet.
#[derive(Default)]
struct PerLimitSets {
    /// By limit, for the sets that exist.
    sizes: HashMap<String, u64>,
    last_seen: Option<Instant>,
    /// Where the next visit starts among the limits.
    position: usize,
}

impl PerLimitSets {
    /// The sets that one call visits while any exist. A set forgets a replica after 5 s, which is
    /// four heartbeats, so 1,024 limits can be kept up.
    const WHILE_MIXED: usize = 256;
    /// The sets that one call visits when the limits have changed. Otherwise it visits one.
    const ON_CHANGE: usize = 32;
    /// How long the sets are expected to come back, as they do after Redis restarts.
    const MEMORY: Duration = Duration::from_secs(10);

    fn is_mixed(&self) -> bool {
        self.last_seen.is_some_and(|seen| seen.elapsed() < Self::MEMORY)
    }

    /// The next of `limits` in rotation.
    fn next<'a>(&mut self, limits: &BTreeSet<&'a str>, changed: bool) -> Vec<&'a str> {
        let mixed = self.is_mixed();
        self.sizes.retain(|limit, _| mixed && limits.contains(limit.as_str()));
        let count = match (mixed, changed) {
            (true, _) => Self::WHILE_MIXED,
            (false, true) => Self::ON_CHANGE,
            (false, false) => 1,
        };
        let rotation = limits.iter().copied().cycle().skip(self.position);
        self.position = (self.position + count) % limits.len().max(1);
        rotation.take(count.min(limits.len())).collect()
    }

    fn learn(&mut self, limits: &[&str], sizes: &[u64]) {
        for (&limit, &size) in limits.iter().zip(sizes) {
            if size == 0 {
                self.sizes.remove(limit);
            } else {
                self.sizes.insert(limit.to_owned(), size);
                self.last_seen = Some(Instant::now());
            }
        }
    }
}
