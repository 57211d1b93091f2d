//! What four replicas let pass together while Redis is unavailable.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use limiter_core::{OnOutage, Quota, Redis, RedisLimiter, StoreConfig};
use limiter_testkit::{Fault, FaultProxy, RedisServer, eventually_async};

use crate::support::shared::*;
use crate::support::{HOUR, SECOND, ms, token};

struct Fleet {
    replicas: [RedisLimiter; 4],
    proxy: FaultProxy,
    _server: RedisServer,
}

impl Fleet {
    /// Returns once they have counted each other; none is told the fleet's size.
    async fn start(quota: Quota) -> Self {
        let (server, proxy) = behind_proxy(Fault::None);
        let store = strict(proxy.url()).on_outage(OnOutage::Local);
        let replicas = [(); 4].map(|()| replica(store.clone(), quota));
        let counted = async || replicas.iter().all(|replica| replica.replicas() == 4);
        eventually_async("each has counted four", PATIENCE, counted).await;
        Self { replicas, proxy, _server: server }
    }

    /// Returns once each has noticed.
    async fn cut_off(&self) {
        self.proxy.set(Fault::Refuse);
        let noticed = async || self.replicas.iter().all(skips_redis);
        eventually_async("each has noticed the outage", PATIENCE, noticed).await;
    }

    async fn reconnect(&self) {
        self.proxy.set(Fault::None);
        join_all(self.replicas.iter().map(until_reachable)).await;
    }

    /// How many pass of `tries` checks on each replica.
    async fn passes(&self, key: &str, tries: usize) -> usize {
        join_all(self.replicas.iter().map(|r| passes(r, key, tries))).await.into_iter().sum()
    }

    /// How many pass of `rounds` checks on each replica, in turn.
    async fn passes_in_turn(&self, key: &str, rounds: usize) -> usize {
        let mut passed = 0;
        for replica in self.replicas.iter().cycle().take(4 * rounds) {
            passed += passes(replica, key, 1).await;
        }
        passed
    }

    /// Asks every replica for far more than its share for `span`.
    async fn flood(&self, span: Duration, tally: &mut Tally) {
        let end = tally.offered + span;
        while tally.offered < end {
            let round = Instant::now();
            tally.passed += self.passes("ann", 2).await;
            tokio::time::sleep(ms(5)).await;
            tally.offered += round.elapsed().min(ms(50));
        }
    }
}

struct Tally {
    start: Instant,
    /// The time under load, without the stalls of a busy machine.
    offered: Duration,
    passed: usize,
}

impl Tally {
    fn new() -> Self {
        Self { start: Instant::now(), offered: Duration::ZERO, passed: 0 }
    }

    #[track_caller]
    fn assert_near(&self, per_second: f64, burst: f64) {
        let (passed, elapsed) = (self.passed as f64, self.start.elapsed());
        let least = 0.75 * per_second * self.offered.as_secs_f64();
        let most = 1.25 * per_second * elapsed.as_secs_f64() + burst;
        println!("{passed} passed in {elapsed:.2?} at {per_second}/s, burst {burst}");
        assert!((least..=most).contains(&passed), "expected {least:.0} to {most:.0}");
    }
}

#[tokio::test]
async fn replicas_count_those_with_their_prefix_as_they_come_and_go() {
    let server = RedisServer::start();
    let join = async |prefix| {
        let store = StoreConfig::url(server.url(), prefix).timeout(PATIENCE).replicas(9);
        let redis = Redis::new(store).unwrap();
        redis.ready().await.unwrap();
        ["api", "mail"].map(|name| RedisLimiter::new(&redis, name, token(1, HOUR, 5)).unwrap())
    };
    let ([first, _], [stranger, _]) = (join("shop").await, join("blog").await);
    let others = join_all(["shop"; 3].map(join)).await;
    eventually_async("four are counted", PATIENCE, async || first.replicas() == 4).await;
    eventually_async("one is counted", PATIENCE, async || stranger.replicas() == 1).await;
    drop(others);
    eventually_async("three have left", PATIENCE, async || first.replicas() == 1).await;
}

#[tokio::test]
async fn the_total_holds_through_an_outage() {
    let fleet = Fleet::start(token(100, SECOND, 100)).await;
    let mut tally = Tally::new();
    fleet.proxy.set(Fault::Refuse);
    fleet.flood(3 * SECOND, &mut tally).await;
    tally.assert_near(100.0, 100.0);
}

#[tokio::test]
async fn the_total_holds_while_redis_flaps_each_second() {
    let fleet = Fleet::start(token(100, SECOND, 100)).await;
    let mut tally = Tally::new();
    for fault in [Fault::None, Fault::Refuse, Fault::None, Fault::Refuse, Fault::None] {
        fleet.proxy.set(fault);
        fleet.flood(SECOND, &mut tally).await;
    }
    tally.assert_near(100.0, 100.0);
}

#[tokio::test]
async fn flapping_refills_nothing() {
    let fleet = Fleet::start(token(1, HOUR, 40)).await;
    fleet.cut_off().await;
    assert_eq!(fleet.passes_in_turn("ann", 50).await, 40);
    // Each replica but the last may grant one before the others have told Redis of their debts.
    fleet.reconnect().await;
    let early = fleet.passes_in_turn("ann", 50).await;
    assert!(early <= 3, "{early} more passed");
    for _ in 0..2 {
        fleet.cut_off().await;
        assert_eq!(fleet.passes_in_turn("ann", 50).await, 0, "from the shares");
        fleet.reconnect().await;
        assert_eq!(fleet.passes_in_turn("ann", 50).await, 0, "from Redis");
    }
}

#[tokio::test]
async fn brief_returns_of_redis_refill_no_share() {
    let fleet = Fleet::start(token(1, HOUR, 40)).await;
    let mut passed = Vec::new();
    for _ in 0..3 {
        fleet.cut_off().await;
        passed.push(fleet.passes_in_turn("ann", 50).await);
        fleet.reconnect().await;
        passed.push(fleet.passes_in_turn("ann", 1).await);
    }
    assert!(passed.iter().sum::<usize>() <= 40 + 3, "by outage and return: {passed:?}");
}

#[tokio::test]
async fn a_client_that_was_empty_in_redis_gets_no_fresh_burst() {
    let fleet = Fleet::start(token(1, HOUR, 40)).await;
    assert_eq!(fleet.passes("ann", 50).await, 40);
    fleet.cut_off().await;
    // Past the second for which a refusal is remembered.
    let mut tally = Tally::new();
    fleet.flood(ms(1_200), &mut tally).await;
    assert_eq!((tally.passed, fleet.passes("bob", 50).await), (0, 40));
}

#[tokio::test]
async fn what_passed_locally_is_charged_to_redis_once() {
    let fleet = Fleet::start(token(1, HOUR, 100)).await;
    let mut left = 100;
    for _ in 0..2 {
        fleet.cut_off().await;
        assert_eq!(fleet.passes("ann", 3).await, 12);
        fleet.reconnect().await;
        assert_eq!(fleet.passes_in_turn("ann", 2).await, 8);
        left -= 12 + 8;
        assert_eq!(fleet.replicas[0].peek("ann").await.unwrap().remaining(), left);
    }
}

#[tokio::test]
async fn a_share_holds_one_request_however_small_the_quota() {
    for (burst, cost) in [(1, 1), (2, 1), (10, 8)] {
        let fleet = Fleet::start(token(1, HOUR, burst)).await;
        fleet.cut_off().await;
        for replica in &fleet.replicas {
            assert!(replica.check_cost("ann", cost).await.unwrap().is_allowed());
            assert!(!replica.check_cost("ann", cost).await.unwrap().is_allowed());
        }
    }
}
