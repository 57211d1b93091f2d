//! A Redis Cluster, and slots on their way between its nodes.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ptr;

use redis::Value;

use crate::wait::{PATIENCE, eventually};
use crate::{Certificates, RedisServer};

const SLOTS: usize = 16_384;
const MASTERS: usize = 3;

/// Three real masters, each with a third of the slots, and perhaps replicas. The others go on
/// serving their slots when one is lost.
///
/// The methods ask the nodes, so call them before killing or freezing one.
#[derive(Debug)]
pub struct Cluster {
    nodes: Vec<RedisServer>,
}

impl Cluster {
    /// Starts the masters and waits until they serve. They take a minute to call a node failed.
    pub fn start() -> Self {
        Self::form(MASTERS, "60000", |_, args| RedisServer::start_with(args))
    }

    /// Like [`start`](Self::start), with nodes that speak TLS and are announced by address.
    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::form(MASTERS, "60000", |_, args| {
            RedisServer::start_on(Ipv4Addr::LOCALHOST, Some(certificates), args)
        })
    }

    /// Like [`start`](Self::start), with each node on a loopback address of its own.
    pub fn on_separate_hosts() -> Self {
        Self::form(MASTERS, "60000", |index, args| {
            let ip = Ipv4Addr::new(127, 0, 0, 1 + index as u8);
            let announced = ip.to_string();
            RedisServer::start_on(
                ip,
                None,
                &[args, &["--cluster-announce-ip", &announced]].concat(),
            )
        })
    }

    /// Like [`start`](Self::start), with a replica for each master, which takes over a few seconds
    /// after that is killed or frozen.
    pub fn with_replicas() -> Self {
        let cluster = Self::form(2 * MASTERS, "2000", |_, args| RedisServer::start_with(args));
        let pairs = || cluster.masters().iter().zip(&cluster.nodes[MASTERS..]);
        pairs().for_each(|(master, replica)| {
            replica.run(&format!("CLUSTER REPLICATE {}", id(master)));
        });
        pairs().for_each(|(master, replica)| replica.catch_up_with(master));
        cluster.settle();
        cluster
    }

    fn form(
        size: usize,
        node_timeout_ms: &str,
        start: impl Fn(usize, &[&str]) -> RedisServer,
    ) -> Self {
        let args = [
            ["--cluster-enabled", "yes"],
            ["--cluster-node-timeout", node_timeout_ms],
            ["--cluster-require-full-coverage", "no"],
            ["--repl-diskless-sync-delay", "0"],
        ];
        let nodes: Vec<_> = (0..size).map(|index| start(index, args.as_flattened())).collect();
        for (index, node) in nodes.iter().enumerate() {
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
            if index < MASTERS {
                let slots = index * SLOTS / MASTERS..(index + 1) * SLOTS / MASTERS;
                let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
                node.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            }
            // Every pair meets, which is quicker than gossip.
            for other in nodes[..index].iter().map(RedisServer::peer_addr) {
                node.run(&format!("CLUSTER MEET {} {}", other.ip(), other.port()));
            }
        }
        let cluster = Self { nodes };
        cluster.settle();
        cluster
    }

    /// Every node, the masters first.
    pub fn nodes(&self) -> &[RedisServer] {
        &self.nodes
    }

    /// The nodes that were masters at the start.
    pub fn masters(&self) -> &[RedisServer] {
        &self.nodes[..MASTERS]
    }

    /// The node that was the replica of `master` at the start.
    pub fn replica_of(&self, master: &RedisServer) -> &RedisServer {
        self.nodes.get(MASTERS + self.index_of(master)).expect("a cluster with replicas")
    }

    /// The URLs of the [`masters`](Self::masters).
    pub fn urls(&self) -> Vec<String> {
        self.masters().iter().map(RedisServer::url).collect()
    }

    /// The keys on all masters that match a glob pattern.
    pub fn keys(&self, pattern: &str) -> Vec<String> {
        let command = format!("KEYS {pattern}");
        self.masters().iter().flat_map(|node| node.query::<Vec<String>>(&command)).collect()
    }

    /// The slot of a Redis key.
    pub fn slot_of(&self, key: &str) -> u16 {
        self.nodes[0].query(&format!("CLUSTER KEYSLOT {key}"))
    }

    /// The master that serves a Redis key.
    pub fn node_of(&self, key: &str) -> &RedisServer {
        self.owner(self.slot_of(key))
    }

    /// Marks `slot` as on its way to the next master. No key has moved yet.
    pub fn begin_move(&self, slot: u16) -> SlotMove<'_> {
        let from = self.owner(slot);
        let to = &self.nodes[(self.index_of(from) + 1) % MASTERS];
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        SlotMove { cluster: self, slot, from, to }
    }

    /// Moves `slot` and its keys to the next master.
    pub fn move_slot(&self, slot: u16) {
        self.begin_move(slot).finish();
    }

    fn index_of(&self, node: &RedisServer) -> usize {
        self.nodes.iter().position(|ours| ptr::eq(ours, node)).expect("a node of this cluster")
    }

    fn owner(&self, slot: u16) -> &RedisServer {
        let ranges: Vec<Value> = self.nodes[0].query("CLUSTER SLOTS");
        let port = ranges.iter().find_map(|range| {
            let [Value::Int(first), Value::Int(last), master, ..] = range.as_sequence()? else {
                return None;
            };
            master.as_sequence()?.get(1).filter(|_| (*first..=*last).contains(&slot.into()))
        });
        let is_it = |node: &&RedisServer| port == Some(&Value::Int(node.addr().port().into()));
        self.nodes.iter().find(is_it).expect("every slot is served")
    }

    /// Waits until all nodes serve and have the same picture of the cluster.
    fn settle(&self) {
        let serves = |node: &RedisServer| node.query::<String>("CLUSTER INFO").contains("state:ok");
        eventually("the cluster's nodes agree", PATIENCE, || {
            let first = picture(&self.nodes[0]);
            first.len() == self.nodes.len()
                && self.nodes.iter().all(|node| serves(node) && picture(node) == first)
        });
    }
}

/// A slot between two masters. Commands for keys that the old one lacks are answered with `ASK`.
#[derive(Debug)]
#[must_use]
pub struct SlotMove<'a> {
    cluster: &'a Cluster,
    slot: u16,
    from: &'a RedisServer,
    to: &'a RedisServer,
}

impl SlotMove<'_> {
    /// Moves one key, and tells whether there was one left.
    pub fn move_one_key(&self) -> bool {
        let keys: Vec<String> = self.from.query(&format!("CLUSTER GETKEYSINSLOT {} 1", self.slot));
        let Some(key) = keys.first() else { return false };
        let (to, timeout) = (self.to.addr(), PATIENCE.as_millis());
        self.from.run(&format!("MIGRATE {} {} {key} 0 {timeout}", to.ip(), to.port()));
        true
    }

    /// Moves the remaining keys and hands the slot over.
    pub fn finish(self) {
        while self.move_one_key() {}
        let command = format!("CLUSTER SETSLOT {} NODE {}", self.slot, id(self.to));
        // The new owner first, so that the slot always has one.
        for node in [self.to, self.from].into_iter().chain(self.cluster.masters()) {
            node.run(&command);
        }
        self.cluster.settle();
    }
}

fn id(node: &RedisServer) -> String {
    node.query("CLUSTER MYID")
}

/// What `node` believes of each node: its ID, its master, and for a master its epoch and slots.
fn picture(node: &RedisServer) -> BTreeSet<String> {
    let describe = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [id, _, _, "-", _, _, epoch, _, ref slots @ ..] => format!("{id} {epoch} {slots:?}"),
        [id, _, _, master, ..] => format!("{id} follows {master}"),
        _ => panic!("CLUSTER NODES printed {line}"),
    };
    node.query::<String>("CLUSTER NODES").lines().map(describe).collect()
}
