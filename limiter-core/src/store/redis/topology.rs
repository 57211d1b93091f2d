//! Which server holds which keys: one server, Sentinel's master, or the masters of a cluster.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use redis::{ConnectionAddr, Value, cmd, from_redis_value_ref};
use tokio::sync::{Notify, watch};

use super::connection::Endpoint;
use super::deployment::Deployment;
use super::error::{StoreError, StoreErrorKind};
use super::key::Slot;
use super::node::Node;

/// One master and the slots that it serves.
#[derive(Clone)]
pub(super) struct Shard {
    pub(super) slots: RangeInclusive<Slot>,
    pub(super) node: Arc<Node>,
}

/// `None` until the first attempt to find out has ended. Shards are sorted by slot.
type Map = Option<Result<Vec<Shard>, StoreError>>;

pub(super) struct Topology {
    /// Set if there is only one server, which then needs no look-up.
    single: Option<Arc<Node>>,
    /// Set under Sentinel.
    master_name: Option<String>,
    login: Endpoint,
    timeout: Duration,
    /// The configured sentinels or cluster nodes.
    informants: Vec<Arc<Node>>,
    /// Where the next inquiry starts: with whoever answered last, so that servers which disagree
    /// for a moment do not make the map flap.
    first_informant: AtomicUsize,
    /// By address.
    nodes: Mutex<HashMap<String, Arc<Node>>>,
    map: watch::Sender<Map>,
    /// Asks for the map to be refreshed early.
    pub(super) outdated: Arc<Notify>,
    /// Asks for the masters that need a probe to get it early.
    pub(super) probe_wanted: Arc<Notify>,
}

impl Topology {
    pub(super) fn new(deployment: Deployment, timeout: Duration) -> Self {
        let (login, informants, master_name) = match deployment {
            Deployment::Single(endpoint) => (endpoint, Vec::new(), None),
            Deployment::Sentinel { master, sentinels, login } => (login, sentinels, Some(master)),
            Deployment::Cluster { seeds, login } => (login, seeds, None),
        };
        let probe_wanted = Arc::<Notify>::default();
        let node = |endpoint| Node::new(endpoint, timeout, probe_wanted.clone());
        let single = informants.is_empty().then(|| node(login.clone()));
        let map = single.clone().map(|node| Ok(vec![Shard { slots: Slot::ALL, node }]));
        Self {
            single,
            master_name,
            login,
            timeout,
            informants: informants.into_iter().map(node).collect(),
            first_informant: 0.into(),
            nodes: Mutex::default(),
            map: watch::Sender::new(map),
            outdated: Arc::default(),
            probe_wanted,
        }
    }

    /// Starts from what `old` knows of the same servers: who the masters are, and which are down.
    pub(super) fn inherit(&self, old: &Self) {
        let addresses = |topology: &Self| {
            let informants = topology.informants.iter();
            informants.map(|node| node.health.endpoint.address.clone()).collect::<Vec<_>>()
        };
        if self.may_move()
            && self.master_name == old.master_name
            && addresses(self) == addresses(old)
        {
            let own = |Shard { slots, node }| Shard {
                slots,
                node: self.node_at(node.health.endpoint.address.clone()),
            };
            let map = old.map.borrow().clone().and_then(Result::ok);
            self.map.send_replace(map.map(|shards| Ok(shards.into_iter().map(own).collect())));
        }
        let old = old.masters();
        for new in self.masters() {
            old.iter().for_each(|old| new.node.health.inherit(&old.node.health));
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.login.in_cluster
    }

    pub(super) fn may_move(&self) -> bool {
        self.single.is_none()
    }

    /// `None` while the first inquiry is still running.
    pub(super) fn owner(&self, slot: Slot) -> Option<Result<Arc<Node>, StoreError>> {
        if let Some(node) = &self.single {
            return Some(Ok(node.clone()));
        }
        let find = |shards: &Vec<Shard>| {
            let shard = shards.get(shards.partition_point(|shard| *shard.slots.end() < slot));
            let unserved =
                || StoreError::new(StoreErrorKind::Busy, "no node serves the key's slot");
            shard.filter(|s| s.slots.contains(&slot)).map(|s| s.node.clone()).ok_or_else(unserved)
        };
        Some(self.map.borrow().as_ref()?.as_ref().map_err(Clone::clone).and_then(find))
    }

    pub(super) async fn first_inquiry(&self) {
        // Cannot fail: `self` keeps the sender alive.
        drop(self.map.subscribe().wait_for(Option::is_some).await);
    }

    /// The first shard of each master.
    pub(super) fn masters(&self) -> Vec<Shard> {
        let mut shards = self.map.borrow().clone().and_then(Result::ok).unwrap_or_default();
        shards.sort_by_key(|shard| Arc::as_ptr(&shard.node));
        shards.dedup_by_key(|shard| Arc::as_ptr(&shard.node));
        shards
    }

    /// The node at `host` and `port`, as told by `teller`, which leaves out a host that is its own.
    pub(super) fn node(&self, host: &str, port: u16, teller: &Node) -> Arc<Node> {
        let host = match (host, &teller.health.endpoint.address) {
            ("" | "?", ConnectionAddr::Tcp(own, _)) => own,
            _ => host,
        };
        self.node_at(ConnectionAddr::Tcp(host.trim_matches(['[', ']']).to_owned(), port))
    }

    fn node_at(&self, address: ConnectionAddr) -> Arc<Node> {
        let endpoint = || Endpoint { address: address.clone(), ..self.login.clone() };
        let mut nodes = self.nodes.lock();
        let node = nodes.entry(address.to_string());
        node.or_insert_with(|| Node::new(endpoint(), self.timeout, self.probe_wanted.clone()))
            .clone()
    }

    /// Asks who serves what. If nobody answers, the last map stays in force.
    pub(super) async fn refresh(&self) -> Result<(), StoreError> {
        if self.single.is_some() {
            return Ok(());
        }
        let answer = self.inquire().await;
        let verdict = answer.as_ref().map(drop).map_err(Clone::clone);
        if let Ok(shards) = &answer {
            let in_use = |node: &Arc<Node>| shards.iter().any(|s| Arc::ptr_eq(&s.node, node));
            self.nodes.lock().retain(|_, node| in_use(node));
        }
        self.map.send_modify(|map| {
            if answer.is_ok() || !matches!(map, Some(Ok(_))) {
                *map = Some(answer);
            }
        });
        verdict
    }

    /// Asks one informant after another, without waiting more than `timeout` for a silent one.
    async fn inquire(&self) -> Result<Vec<Shard>, StoreError> {
        let masters = self.masters().into_iter().map(|shard| shard.node);
        let mut informants = self.informants.clone();
        // An informant that is cut off goes on naming a master that is gone.
        let doubt = masters.clone().any(|node| node.health.check().is_err());
        informants.extend(masters.filter(|node| self.is_cluster() && node.health.check().is_ok()));
        let first = self.first_informant.load(Relaxed) + usize::from(doubt);
        let mut order = (first..first + informants.len()).map(|index| index % informants.len());

        let (mut asked, mut failure) = (FuturesUnordered::new(), None::<StoreError>);
        loop {
            if let Some(index) = order.next() {
                let informant = &informants[index];
                asked.push(async move { (index, self.ask(informant).await) });
            }
            match tokio::time::timeout(self.timeout, asked.next()).await {
                Ok(Some((index, Ok(shards)))) => {
                    self.first_informant.store(index, Relaxed);
                    return Ok(shards);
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

    async fn ask(&self, informant: &Node) -> Result<Vec<Shard>, StoreError> {
        let Some(name) = &self.master_name else {
            let reply = informant.control(cmd("CLUSTER").arg("SLOTS").take()).await?.value;
            let shards = reply.as_sequence().unwrap_or_default().iter();
            let shards: Option<Vec<_>> = shards.map(|shard| self.shard(shard, informant)).collect();
            let mut shards = shards.filter(|shards| !shards.is_empty()).ok_or_else(|| {
                StoreError::new(StoreErrorKind::Busy, "the cluster has named no slots")
            })?;
            shards.sort_by_key(|shard| *shard.slots.start());
            return Ok(shards);
        };
        let question = cmd("SENTINEL").arg("get-master-addr-by-name").arg(name).take();
        let reply = informant.control(question).await?.value;
        let (host, port): (String, u16) = from_redis_value_ref(&reply).map_err(|_| {
            let problem = format_args!("Sentinel knows no master named {name:?}");
            StoreError::new(StoreErrorKind::Unreachable, problem)
        })?;
        Ok(vec![Shard { slots: Slot::ALL, node: self.node(&host, port, informant) }])
    }

    /// One entry of `CLUSTER SLOTS`.
    fn shard(&self, entry: &Value, teller: &Node) -> Option<Shard> {
        let [first, last, master, ..] = entry.as_sequence()? else { return None };
        let [host, port, ..] = master.as_sequence()? else { return None };
        let number = |value| from_redis_value_ref::<u16>(value).ok();
        let host = from_redis_value_ref::<Option<String>>(host).ok()?.unwrap_or_default();
        let slots = Slot(number(first)?)..=Slot(number(last)?);
        Some(Shard { slots, node: self.node(&host, number(port)?, teller) })
    }
}
