//! A master and its replica, watched by sentinels.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use crate::wait::{PATIENCE, eventually};
use crate::{Certificates, RedisServer};

const SENTINELS: usize = 3;
const QUORUM: usize = 2;

/// Five real processes. The sentinels promote the replica a few seconds after the master is killed
/// or frozen.
#[derive(Debug)]
pub struct Sentinel {
    master: RedisServer,
    replica: RedisServer,
    sentinels: [RedisServer; SENTINELS],
}

impl Sentinel {
    /// What the sentinels call the master.
    pub const NAME: &str = "main";

    /// Starts them all and waits until a failover is possible.
    pub fn start() -> Self {
        Self::form(None)
    }

    /// Like [`start`](Self::start), with servers that speak TLS and are announced by address.
    pub fn with_tls(certificates: &Certificates) -> Self {
        Self::form(Some(certificates))
    }

    fn form(tls: Option<&Certificates>) -> Self {
        let start = |args: &[&str]| RedisServer::start_on(Ipv4Addr::LOCALHOST, tls, args);
        let [master, replica] = [(); 2].map(|()| start(&["--repl-diskless-sync-delay", "0"]));
        let (name, ip, port) = (Self::NAME, master.addr().ip(), master.peer_addr().port());
        replica.run(&format!("REPLICAOF {ip} {port}"));
        // First, because a sentinel looks for new replicas only every ten seconds.
        replica.catch_up_with(&master);
        let sentinels = [(); SENTINELS].map(|()| RedisServer::sentinel(tls));
        for sentinel in &sentinels {
            sentinel.run(&format!("SENTINEL MONITOR {name} {ip} {port} {QUORUM}"));
            sentinel.run(&format!("SENTINEL SET {name} down-after-milliseconds 2000"));
            // A split vote is repeated after twice this.
            sentinel.run(&format!("SENTINEL SET {name} failover-timeout 3000"));
        }
        for sentinel in &sentinels {
            let list = |kind| -> Vec<HashMap<String, String>> {
                sentinel.query(&format!("SENTINEL {kind} {name}"))
            };
            eventually("the sentinel knows the others and the replica", PATIENCE, || {
                list("SENTINELS").len() == SENTINELS - 1
                    && list("REPLICAS").iter().any(|replica| replica["master-link-status"] == "ok")
            });
        }
        Self { master, replica, sentinels }
    }

    /// The server that was the master at the start.
    pub fn master(&self) -> &RedisServer {
        &self.master
    }

    /// The server that was the replica at the start.
    pub fn replica(&self) -> &RedisServer {
        &self.replica
    }

    /// The sentinel processes.
    pub fn sentinels(&self) -> &[RedisServer] {
        &self.sentinels
    }

    /// The sentinels' URLs.
    pub fn urls(&self) -> Vec<String> {
        self.sentinels.iter().map(RedisServer::url).collect()
    }

    /// Begins a failover although the master is healthy. It goes on accepting writes for some seconds.
    pub fn order_failover(&self) {
        self.sentinels[0].run(&format!("SENTINEL FAILOVER {}", Self::NAME));
    }

    /// Whether every sentinel names the replica as the master.
    pub fn has_failed_over(&self) -> bool {
        let command = format!("SENTINEL GET-MASTER-ADDR-BY-NAME {}", Self::NAME);
        let port = self.replica.peer_addr().port();
        self.sentinels.iter().all(|sentinel| sentinel.query::<(String, u16)>(&command).1 == port)
    }
}
