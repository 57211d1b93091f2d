//! Which server holds which keys: one server, Sentinel's master, or the masters of a cluster.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{ConnectionAddr, Value, cmd, from_redis_value_ref};
use tokio::sync::{Notify, watch};

use super::dialer::ClientSettings;
use super::endpoint::Endpoint;
use super::error::{StoreError, StoreErrorKind};
use super::node::Node;
use super::slot::Slot;

/// What a cluster gives as the host of a node that lacks the kind of name that it prefers to announce.
pub(super) const UNKNOWN_HOST: &str = "?";

/// The servers that a configuration names.
#[derive(Clone, PartialEq)]
pub(crate) enum Deployment {
    Single(Endpoint),
    /// `login` is how to log in to the master; its address is a placeholder.
    Sentinel {
        master: String,
        sentinels: Vec<Endpoint>,
        login: Endpoint,
    },
    Cluster {
        seeds: Vec<Endpoint>,
        login: Endpoint,
    },
}

impl Deployment {
    /// How to reach a master. Under Sentinel or in a cluster, its address is a placeholder.
    pub(crate) fn master(&self) -> &Endpoint {
        let (Self::Single(login) | Self::Sentinel { login, .. } | Self::Cluster { login, .. }) =
            self;
        login
    }
}

/// One master and the slots that it serves.
#[derive(Clone)]
pub(crate) struct SlotRange {
    pub(crate) slots: RangeInclusive<Slot>,
    pub(crate) node: Arc<Node>,
}

/// `None` until the first attempt to find out has ended. Ranges are sorted by slot.
type Map = Option<Result<Vec<SlotRange>, StoreError>>;

pub(crate) struct Topology {
    /// Set if there is only one server, which then needs no look-up.
    single: Option<Arc<Node>>,
    /// Set under Sentinel.
    master_name: Option<String>,
    login: Endpoint,
    /// The configured sentinels or cluster nodes.
    seeds: Vec<Arc<Node>>,
    /// Where the next discovery starts: with whoever answered last, so that servers which disagree
    /// for a moment do not make the map flap.
    first_seed: AtomicUsize,
    /// By address.
    nodes: Mutex<HashMap<String, Arc<Node>>>,
    map: watch::Sender<Map>,
    /// Whether a request has gone by the map since [`Self::take_used`].
    used: AtomicBool,
    /// Asks for the map to be refreshed early.
    pub(crate) outdated: Arc<Notify>,
    pub(crate) settings: Arc<ClientSettings>,
}

impl Topology {
    pub(crate) fn new(deployment: Deployment, settings: ClientSettings) -> Self {
        let (login, seeds, master_name) = match deployment {
            Deployment::Single(endpoint) => (endpoint, Vec::new(), None),
            Deployment::Sentinel { master, sentinels, login } => (login, sentinels, Some(master)),
            Deployment::Cluster { seeds, login } => (login, seeds, None),
        };
        let settings = Arc::new(settings);
        let node = |endpoint| Node::new(endpoint, &settings);
        let single = seeds.is_empty().then(|| node(login.clone()));
        let map = single.clone().map(|node| Ok(vec![SlotRange { slots: Slot::ALL, node }]));
        Self {
            single,
            master_name,
            login,
            seeds: seeds.into_iter().map(node).collect(),
            first_seed: 0.into(),
            nodes: Mutex::default(),
            map: watch::Sender::new(map),
            used: false.into(),
            outdated: Arc::default(),
            settings,
        }
    }

    /// Starts from what `old` knows of the same servers: who the masters are, and which are down.
    pub(crate) fn inherit(&self, old: &Self) {
        let addresses = |topology: &Self| {
            let seeds = topology.seeds.iter();
            seeds.map(|node| node.health.endpoint.address.clone()).collect::<Vec<_>>()
        };
        if self.may_move()
            && self.master_name == old.master_name
            && addresses(self) == addresses(old)
        {
            let own = |SlotRange { slots, node }| SlotRange {
                slots,
                node: self.node_at(node.health.endpoint.address.clone()),
            };
            let map = old.map.borrow().clone().and_then(Result::ok);
            self.map.send_replace(map.map(|ranges| Ok(ranges.into_iter().map(own).collect())));
        }
        let old = old.masters();
        for new in self.masters() {
            old.iter().for_each(|old| new.node.health.inherit(&old.node.health));
        }
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.login.in_cluster()
    }

    /// Whether all keys of a call must be in one slot: in a cluster, also one that is behind a single address.
    pub(super) fn needs_slots(&self) -> bool {
        self.single.as_ref().map_or(self.is_cluster(), |node| node.dialer.needs_slots())
    }

    /// Whether a call may be redirected, or refused for having keys of several slots.
    pub(super) fn may_redirect(&self) -> bool {
        self.single.as_ref().is_none_or(|node| !node.dialer.knows_reach())
    }

    /// Whether the masters can change, as under Sentinel or in a cluster.
    pub(crate) fn may_move(&self) -> bool {
        self.single.is_none()
    }

    pub(super) fn note_use(&self) {
        // Requests on all cores read the flag, and only the first after each refresh writes it.
        if !self.used.load(Relaxed) {
            self.used.store(true, Relaxed);
        }
    }

    /// Whether a request was sent since this was last asked.
    pub(crate) fn take_used(&self) -> bool {
        self.used.swap(false, Relaxed)
    }

    /// `None` while the first discovery is still running.
    pub(crate) fn owner(&self, slot: Slot) -> Option<Result<Arc<Node>, StoreError>> {
        if let Some(node) = &self.single {
            return Some(Ok(node.clone()));
        }
        let find = |ranges: &Vec<SlotRange>| {
            let range = ranges.get(ranges.partition_point(|range| *range.slots.end() < slot));
            let unserved =
                || StoreError::new(StoreErrorKind::Busy, "no node serves the key's slot");
            range.filter(|s| s.slots.contains(&slot)).map(|s| s.node.clone()).ok_or_else(unserved)
        };
        Some(self.map.borrow().as_ref()?.as_ref().map_err(Clone::clone).and_then(find))
    }

    pub(crate) async fn first_discovery(&self) {
        // This cannot fail, as `self` keeps the sender alive.
        drop(self.map.subscribe().wait_for(Option::is_some).await);
    }

    /// The first range of each master.
    pub(crate) fn masters(&self) -> Vec<SlotRange> {
        let mut ranges = self.map.borrow().clone().and_then(Result::ok).unwrap_or_default();
        ranges.sort_by_key(|range| Arc::as_ptr(&range.node));
        ranges.dedup_by_key(|range| Arc::as_ptr(&range.node));
        ranges
    }

    /// The node at `host` and `port`, as told by `source`, which leaves out a host that is its own.
    pub(super) fn node(&self, host: &str, port: u16, source: &Node) -> Arc<Node> {
        let host = match (host, &source.health.endpoint.address) {
            ("" | UNKNOWN_HOST, ConnectionAddr::Tcp(own, _)) => own,
            _ => host,
        };
        self.node_at(ConnectionAddr::Tcp(host.trim_matches(['[', ']']).to_owned(), port))
    }

    /// A master that a redirection from `source` to an unknown host may mean. A wrong one only redirects again.
    pub(super) fn guess_node(&self, port: u16, source: &Arc<Node>) -> Option<Arc<Node>> {
        let mut masters = Vec::from_iter(self.masters().into_iter().map(|range| range.node));
        masters.retain(|node| {
            matches!(node.health.endpoint.address, ConnectionAddr::Tcp(_, own) if own == port)
                && !Arc::ptr_eq(node, source)
        });
        fastrand::choice(masters)
    }

    fn node_at(&self, address: ConnectionAddr) -> Arc<Node> {
        let endpoint = || Endpoint { address: address.clone(), ..self.login.clone() };
        let mut nodes = self.nodes.lock();
        let node = nodes.entry(address.to_string());
        node.or_insert_with(|| Node::new(endpoint(), &self.settings)).clone()
    }

    /// Asks which master serves which slots. If nobody answers, the last map stays in force.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        if self.single.is_some() {
            return Ok(());
        }
        let answer = self.discover().await;
        let verdict = answer.as_ref().map(drop).map_err(Clone::clone);
        if let Ok(ranges) = &answer {
            let in_use = |node: &Arc<Node>| ranges.iter().any(|s| Arc::ptr_eq(&s.node, node));
            self.nodes.lock().retain(|_, node| in_use(node));
        }
        self.map.send_modify(|map| {
            if answer.is_ok() || !matches!(map, Some(Ok(_))) {
                *map = Some(answer);
            }
        });
        verdict
    }

    /// Asks one seed after another, without waiting more than `timeout` for a silent one.
    async fn discover(&self) -> Result<Vec<SlotRange>, StoreError> {
        let masters = self.masters().into_iter().map(|range| range.node);
        let mut seeds = self.seeds.clone();
        // A seed that is cut off goes on naming a master that is gone, so another is asked first while one is down.
        let doubt = masters.clone().any(|node| node.health.check().is_err());
        seeds.extend(masters.filter(|node| self.is_cluster() && node.health.check().is_ok()));
        let first = self.first_seed.load(Relaxed) + usize::from(doubt);
        let mut order = (first..first + seeds.len()).map(|index| index % seeds.len());

        let (mut asked, mut failure) = (FuturesUnordered::new(), None::<StoreError>);
        loop {
            if let Some(index) = order.next() {
                let seed = &seeds[index];
                asked.push(async move { (index, self.ask(seed).await) });
            }
            match tokio::time::timeout(self.settings.timeout, asked.next()).await {
                Ok(Some((index, Ok(ranges)))) => {
                    self.first_seed.store(index, Relaxed);
                    return Ok(ranges);
                }
                // A server that answered has more to say than one that did not.
                Ok(Some((_, Err(error)))) => {
                    failure = failure
                        .filter(|known| known.kind() != StoreErrorKind::Unreachable)
                        .or(Some(error));
                }
                Ok(None) => return Err(failure.unwrap_or_else(|| self.login.timed_out())),
                Err(_silent) => {}
            }
        }
    }

    async fn ask(&self, seed: &Node) -> Result<Vec<SlotRange>, StoreError> {
        let Some(name) = &self.master_name else {
            let reply = seed.control(cmd("CLUSTER").arg("SLOTS").take()).await?.value;
            let ranges = reply.as_sequence().unwrap_or_default().iter();
            let ranges: Option<Vec<_>> = ranges.map(|range| self.range(range, seed)).collect();
            let mut ranges = ranges.filter(|ranges| !ranges.is_empty()).ok_or_else(|| {
                StoreError::new(StoreErrorKind::Busy, "the cluster has named no slots")
            })?;
            ranges.sort_by_key(|range| *range.slots.start());
            return Ok(ranges);
        };
        let question = cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).take();
        let reply = seed.control(question).await?.value;
        let (host, port): (String, u16) = from_redis_value_ref(&reply).map_err(|_| {
            let problem = format_args!("Sentinel knows no master named {name:?}");
            StoreError::new(StoreErrorKind::Unreachable, problem)
        })?;
        Ok(vec![SlotRange { slots: Slot::ALL, node: self.node(&host, port, seed) }])
    }

    /// One entry of `CLUSTER SLOTS`.
    fn range(&self, entry: &Value, source: &Node) -> Option<SlotRange> {
        let [first, last, master, ..] = entry.as_sequence()? else { return None };
        let [host, port, rest @ ..] = master.as_sequence()? else { return None };
        let number = |value| from_redis_value_ref::<u16>(value).ok();
        let host = from_redis_value_ref::<Option<String>>(host).ok()?.unwrap_or_default();
        // After the node's id, Redis 7 lists its other names.
        let other_name = || {
            let mut names: HashMap<String, String> = from_redis_value_ref(rest.get(1)?).ok()?;
            names.remove("ip").or_else(|| names.remove("hostname"))
        };
        let host = (host == UNKNOWN_HOST).then(other_name).flatten().unwrap_or(host);
        let slots = Slot(number(first)?)..=Slot(number(last)?);
        Some(SlotRange { slots, node: self.node(&host, number(port)?, source) })
    }
}
