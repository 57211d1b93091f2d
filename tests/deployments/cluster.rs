//! Redis Cluster, at rest and with a sick node.

use std::ptr;

use futures_util::FutureExt;
use futures_util::future::join_all;
use limiter_testkit::{Cluster, RedisServer, eventually_async};
use limiter_tower::{RedisLimiter, StoreConfig, StoreErrorKind};

use crate::support::*;

pub(crate) fn config(cluster: &Cluster) -> StoreConfig {
    StoreConfig::cluster(cluster.urls(), PREFIX)
}

pub(crate) fn site(cluster: &Cluster, rules: &str) -> Site {
    Site::new(&format!("cluster = {:?}", cluster.urls()), rules)
}

fn buckets_on(node: &RedisServer) -> usize {
    node.query::<Vec<String>>("KEYS *:bucket:*").len()
}

/// A client with a full bucket on `node`.
async fn client_on(node: &RedisServer, limiter: &RedisLimiter) -> String {
    for client in (0..100).map(|number| format!("client {number}")) {
        let before = buckets_on(node);
        assert_eq!(passes(limiter, &client, 1).await, 1);
        let is_there = buckets_on(node) > before;
        limiter.reset(&client).await.unwrap();
        if is_there {
            return client;
        }
    }
    panic!("no client's bucket is on {}", node.addr());
}

#[tokio::test]
async fn keys_are_leased_on_every_master() {
    let cluster = Cluster::start();
    let limiter = limiter(&store(config(&cluster)), 500_000).lease(true);
    for node in cluster.masters() {
        let client = client_on(node, &limiter).await;
        let is_leased = async || {
            assert_eq!(passes(&limiter, &client, 20).await, 20);
            limiter.check(&client).now_or_never().is_some_and(|own| own.unwrap().is_allowed())
        };
        eventually_async("a check does not wait", PATIENCE, is_leased).await;
    }
}

#[tokio::test]
async fn counts_are_exact_on_every_master() {
    let cluster = Cluster::start();
    // One node is enough to find the others.
    let one_seed = |url| limiter(&store(StoreConfig::cluster([url], PREFIX)), 7);
    let fleet: Vec<_> = cluster.urls().into_iter().map(one_seed).collect();
    let passed = join_all((0..60).map(async |client: u32| {
        let client = client.to_string();
        join_all(fleet.iter().map(|one| passes(one, &client, 5))).await.into_iter().sum::<usize>()
    }));
    assert_eq!(passed.await, [7; 60]);
    let buckets: Vec<_> = cluster.masters().iter().map(buckets_on).collect();
    assert!(!buckets.contains(&0) && buckets.iter().sum::<usize>() == 60, "{buckets:?}");
}

#[tokio::test]
async fn braces_in_a_key_neither_split_its_limits_nor_choose_its_slot() {
    let cluster = Cluster::start();
    let rules = "limits.tight = { rate = '3/day', key = 'query:k' }
                 limits.loose = { rate = '9/day', key = 'query:k' }
                 routes.'*'.limits = ['tight', 'loose']";
    let site = site(&cluster, rules);
    let keys = ["{x}", "{x}a", "b{x}", "{}", "{", "}", "}{", "{}{x}", "{{x}}", "x"];
    for key in keys {
        let target = format!("/?k={}", key.replace('{', "%7B").replace('}', "%7D"));
        assert_eq!(site.passes(&target, 6).await, 3, "{key}");
    }
    let slots = |pattern| {
        let mut slots: Vec<_> = cluster.keys(pattern).iter().map(|k| cluster.slot_of(k)).collect();
        slots.sort_unstable();
        slots.dedup();
        slots
    };
    assert_eq!(slots("*:bucket:tight:*").len(), keys.len());
    assert_eq!(slots("*:bucket:tight:*"), slots("*:bucket:loose:*"));
}

const DIFFERENT_KEYS: &str = "limits.each = { rate = '4/day', key = 'query:user' }
                              limits.all = { rate = '50/day', key = 'global' }
                              routes.'/both'.limits = ['each', 'all']
                              routes.'/each'.limits = ['each']
                              routes.'/all'.limits = ['all']";

#[tokio::test]
async fn limits_with_different_keys_never_over_admit() {
    let cluster = Cluster::start();
    let fleet = [(); 3].map(|()| site(&cluster, DIFFERENT_KEYS));
    let passed = join_all((0..20).map(async |user| {
        let target = format!("/both?user={user}");
        join_all(fleet.iter().map(|site| site.passes(&target, 2))).await.into_iter().sum::<usize>()
    }))
    .await;
    let total: usize = passed.iter().sum();
    assert!(passed.iter().all(|&passed| passed <= 4) && (1..=50).contains(&total), "{passed:?}");

    // Whatever was overcharged comes back, and no more than that.
    let left =
        passed.iter().enumerate().map(|(user, used)| (format!("/each?user={user}"), 4 - used));
    for (target, left) in left.chain([("/all".to_owned(), 50 - total)]) {
        assert_left(&fleet[0], &target, left).await;
    }
}

/// A charge is given back a moment after the refusal.
async fn assert_left(site: &Site, target: &str, left: usize) {
    let mut passed = 0;
    eventually_async(&format!("{left} are left for {target}"), PATIENCE, async || {
        passed += site.drain(target).await;
        passed >= left
    })
    .await;
    assert_eq!(passed, left, "{target}");
}

#[tokio::test]
async fn a_refusal_by_one_key_gives_back_the_charge_on_another() {
    let cluster = Cluster::start();
    let (spender, asker) = (site(&cluster, DIFFERENT_KEYS), site(&cluster, DIFFERENT_KEYS));
    for user in 0..10 {
        assert_eq!(spender.passes(&format!("/each?user={user}"), 4).await, 4);
        assert_eq!(asker.status(&format!("/both?user={user}")).await, 429);
    }
    assert_left(&spender, "/all", 50).await;
}

#[tokio::test]
async fn a_frozen_node_leaves_the_others_on_redis() {
    let cluster = Cluster::start();
    // The first is also the first that the store asks for the slots.
    let [sick, healthy @ ..] = cluster.masters() else { unreachable!() };
    let finder = limiter(&store(config(&cluster)), 1_000);
    let stranded = client_on(sick, &finder).await;
    let served = [client_on(&healthy[0], &finder).await, client_on(&healthy[1], &finder).await];
    let redis = impatient_store(config(&cluster));
    let old = limiter(&redis, 1_000);
    until_answered(&old, &stranded).await;

    sick.freeze();
    for _ in 0..6 {
        let others = join_all(served.iter().map(|client| passes(&old, client, 10)));
        let (lost, passed) = tokio::join!(old.check(&stranded), others);
        assert_eq!(lost.unwrap_err().kind(), StoreErrorKind::Timeout);
        assert_eq!(passed, [10, 10]);
    }
    let error = redis.ready().await.unwrap_err();
    assert!(error.to_string().contains(&sick.addr().to_string()), "{error}");

    let new = limiter(&impatient_store(config(&cluster)), 1_000);
    for client in &served {
        until_answered(&new, client).await;
        assert_eq!(new.check(client).await.unwrap().remaining(), 1_000 - 61);
    }

    sick.thaw();
    recovers(&old, &stranded).await;
}

async fn fails_over(lose: fn(&RedisServer)) {
    let cluster = Cluster::with_replicas();
    let master = &cluster.masters()[0];
    let replica = cluster.replica_of(master);
    let patient = limiter(&store(config(&cluster)), 10);
    let client = client_on(master, &patient).await;
    assert_eq!(passes(&patient, &client, 4).await, 4);
    assert!(ptr::eq(cluster.node_of(&cluster.keys("*:bucket:*")[0]), master));
    // The only node that it was told of is the one that goes.
    let limiter = limiter(&impatient_store(StoreConfig::cluster([master.url()], PREFIX)), 10);
    until_answered(&limiter, &client).await;
    replica.catch_up_with(master);

    lose(master);
    eventually_async("the replica is promoted", PATIENCE, async || replica.is_master()).await;
    recovers(&limiter, &client).await;
    assert_eq!(passes(&limiter, &client, 10).await, 6);
}

#[tokio::test]
async fn a_killed_masters_buckets_live_on_in_its_replica() {
    fails_over(RedisServer::kill).await;
}

#[tokio::test]
async fn a_frozen_masters_buckets_live_on_in_its_replica() {
    fails_over(RedisServer::freeze).await;
}

#[tokio::test]
async fn a_planned_failover_under_load_loses_no_charge_and_causes_no_fallback() {
    let cluster = Cluster::with_replicas();
    let master = &cluster.masters()[0];
    let replica = cluster.replica_of(master);
    let limiter = limiter(&store(config(&cluster)), 500_000);
    let client = client_on(master, &limiter).await;
    let mut passed = passes(&limiter, &client, 5).await;
    replica.run("CLUSTER FAILOVER");
    eventually_async("the two have changed places", PATIENCE, async || {
        passed += passes(&limiter, &client, 5).await;
        replica.is_master() && !master.is_master()
    })
    .await;
    assert_eq!(limiter.check(&client).await.unwrap().remaining(), 500_000 - 1 - passed as u64);
}

#[tokio::test]
async fn an_idle_store_calls_each_node_less_than_once_a_second() {
    let cluster = Cluster::start();
    // The node that gets the heartbeats is also the one that is asked for the slots.
    let config = StoreConfig::cluster([cluster.node_of("{fleet}").url()], PREFIX);
    assert_quiet_when_idle(config, || cluster.masters().iter().map(calls_to).collect()).await;
}

#[tokio::test]
async fn an_idle_store_follows_its_heartbeats_to_another_node() {
    let cluster = Cluster::start();
    let redis = store(config(&cluster));
    let limiter = limiter(&redis, 1);
    redis.ready().await.unwrap();
    cluster.move_slot(cluster.slot_of("{fleet}"));
    let _other = crate::support::limiter(&store(config(&cluster)), 1);
    // That is half the time after which an idle store would ask for the slots anyway.
    let deadline = std::time::Duration::from_secs(15);
    eventually_async("both are counted", deadline, async || limiter.replicas() == 2).await;
}
