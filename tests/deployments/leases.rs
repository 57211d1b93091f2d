//! Leases while their keys change servers.

use std::thread;
use std::time::Duration;

use futures_util::future::join_all;
use limiter_testkit::{Cluster, RedisServer, Sentinel, eventually_async};
use limiter_tower::{RedisLimiter, StoreConfig};

use crate::support::*;

const BURST: usize = 60_000;

/// Replicas that take leases on one key, and what they have passed.
struct Fleet {
    replicas: [RedisLimiter; 3],
    passed: usize,
}

impl Fleet {
    fn new(config: &StoreConfig) -> Self {
        let replicas = [(); 3].map(|()| limiter(&store(config.clone()), BURST as u64).lease(true));
        Self { replicas, passed: 0 }
    }

    /// Each replica asks `tries` times. Returns how many requests Redis or a lease has refused.
    async fn ask(&mut self, tries: usize) -> usize {
        let checks = self.replicas.iter().flat_map(|own| (0..tries).map(|_| own.check("ann")));
        let decided = Vec::from_iter(join_all(checks).await.into_iter().flatten());
        let passed = decided.iter().filter(|decision| decision.is_allowed()).count();
        self.passed += passed;
        assert!(self.passed <= BURST, "{}", self.passed);
        decided.len() - passed
    }

    /// Keeps the key busy at under 600 requests a second until `holds`.
    async fn trickle_until(&mut self, what: &str, holds: impl Fn() -> bool) {
        let step = async || {
            self.ask(4).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
            holds()
        };
        eventually_async(what, 2 * PATIENCE, step).await;
    }

    /// Spends the rest. Each fault may have cost the leases of its moment.
    async fn assert_burst_is_usable(mut self) {
        eventually_async("the bucket is empty", PATIENCE, async || self.ask(500).await > 0).await;
        assert!(self.passed > BURST * 95 / 100, "{}", self.passed);
    }
}

fn has_leases(server: &RedisServer) -> bool {
    !server.query::<Vec<String>>("KEYS *:leases:*").is_empty()
}

#[tokio::test]
async fn leases_keep_to_the_burst_while_their_slot_moves() {
    let cluster = Cluster::start();
    let mut fleet = Fleet::new(&StoreConfig::cluster(cluster.urls(), PREFIX));
    fleet.trickle_until("the key is leased", || cluster.masters().iter().any(has_leases)).await;
    let slot = cluster.slot_of(&cluster.keys("*:bucket:*")[0]);
    let mover = thread::spawn(move || {
        (0..3).for_each(|_| cluster.move_slot(slot));
        cluster
    });
    fleet.trickle_until("the slot has gone round", || mover.is_finished()).await;
    let cluster = mover.join().unwrap();
    fleet.trickle_until("it is leased again", || cluster.masters().iter().any(has_leases)).await;
    fleet.assert_burst_is_usable().await;
}

#[tokio::test]
async fn leases_keep_to_the_burst_through_a_failover_that_loses_no_write() {
    let sentinel = Sentinel::start();
    let mut fleet = Fleet::new(&StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), PREFIX));
    fleet.trickle_until("the key is leased", || has_leases(sentinel.replica())).await;
    sentinel.master().run("CLIENT PAUSE 60000 WRITE");
    sentinel.replica().catch_up_with(sentinel.master());
    sentinel.master().kill();
    fleet.trickle_until("the failover ends", || sentinel.has_failed_over()).await;
    fleet.trickle_until("it is leased again", || has_leases(sentinel.replica())).await;
    fleet.assert_burst_is_usable().await;
}
