//! Changes and reports between replicas.

use limiter_testkit::{Cluster, Fault, FaultProxy, RedisServer, eventually};
use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "limits.site.rate = '100000/s'\nroutes.'*'.limits = ['site']";

fn pair(store: &str) -> [Replica; 2] {
    BOTH.map(|framework| Replica::start(framework, &format!("{store}\n{RULES}")))
}

#[test]
fn a_change_and_its_undo_reach_20_replicas_and_each_reports() {
    let redis = RedisServer::start();
    let fleet = Vec::from_iter((0..10).flat_map(|_| pair(&store(&redis.url()))));
    let block = fleet[0].block(ANN);
    assert_eq!(block["scope"], "fleet");
    fleet.iter().for_each(|replica| replica.until_status(ANN, 403));
    fleet[19].undo(&block);
    fleet.iter().for_each(|replica| replica.until_status(ANN, 200));

    fleet
        .iter()
        .for_each(|replica| assert_eq!(replica.passes(10, &[("x-forwarded-for", BOB)]), 10));
    eventually("all have reported", PATIENCE, || {
        fleet[3].top().iter().any(|key| key["label"] == BOB && key["admitted"] == 200)
    });
}

#[test]
fn changes_that_are_made_at_once_on_two_replicas_all_hold() {
    let redis = RedisServer::start();
    let fleet = pair(&store(&redis.url()));
    std::thread::scope(|scope| {
        for (number, replica) in fleet.iter().enumerate() {
            scope.spawn(move || {
                (0..20).for_each(|user| drop(replica.block(&format!("user:{number}-{user}"))))
            });
        }
    });
    eventually("both have all", PATIENCE, || {
        fleet.iter().all(|replica| replica.changes().len() == 40)
    });
}

#[test]
fn a_replica_that_is_cut_off_keeps_its_changes_says_so_and_catches_up() {
    let redis = RedisServer::start();
    let proxy = FaultProxy::start(redis.addr());
    let [cut_off, other] = [proxy.url(), redis.url()]
        .map(|url| Replica::start(Framework::Axum, &(store(&url) + RULES)));
    let first = other.block(ANN);
    cut_off.until_status(ANN, 403);
    proxy.set(Fault::Refuse);
    let second = cut_off.block(BOB);
    assert!(
        second["scope"] == "replica" && second["note"].as_str().unwrap().contains("Redis"),
        "{second}"
    );
    other.undo(&first);
    assert_eq!(
        [ANN, BOB].map(|own| [cut_off.status_of(own), other.status_of(own)]),
        [[403, 200], [403, 200]]
    );

    // The undo outlasts an empty Redis, so the replica that missed it cannot bring its change back.
    redis.run("FLUSHALL");
    proxy.set(Fault::None);
    other.until_status(BOB, 403);
    cut_off.until_status(ANN, 200);
    assert_eq!(other.status_of(ANN), 200);
}

#[test]
fn without_a_store_a_change_says_that_it_is_local() {
    let block = Replica::start(Framework::Actix, RULES).block(ANN);
    assert!(
        block["scope"] == "replica" && block["note"].as_str().unwrap().contains("no store"),
        "{block}"
    );
}

#[test]
fn labels_are_in_redis_only_while_someone_looks() {
    let redis = RedisServer::start();
    let [busy, asked] = pair(&store(&redis.url()));
    busy.passes(3, &[("x-forwarded-for", BOB)]);
    asked.block(ANN);
    busy.until_status(ANN, 403);
    assert!(!stored(&redis).contains(BOB));
    eventually("the key is reported", PATIENCE, || !asked.top().is_empty());
    eventually("the reports have gone", PATIENCE, || !stored(&redis).contains(BOB));
}

#[test]
fn replicas_with_other_rules_are_told_apart() {
    let redis = RedisServer::start();
    let [one, other] = pair(&store(&redis.url()));
    let versions = |are_equal| {
        let replicas = one.call("status", Value::Null)["replicas"].take();
        replicas[1].is_object() && (replicas[0]["rules"] == replicas[1]["rules"]) == are_equal
    };
    one.block(ANN);
    eventually("both have the same rules", PATIENCE, || versions(true));
    other.gate.reload(config(&(store(&redis.url()) + &RULES.replace("100000", "7")))).unwrap();
    eventually("they differ", PATIENCE, || versions(false));
}

#[test]
fn it_works_on_a_cluster_with_the_usual_acl_and_on_a_full_server() {
    let cluster = Cluster::start();
    let page = include_str!("../../docs/redis.md");
    let acl = page.split_once("~PREFIX:*").unwrap().1.split_once('`').unwrap().0;
    cluster
        .nodes()
        .iter()
        .for_each(|node| node.set_user("app", "k3y", &format!("~shop:* {acl} +cluster|slots")));
    let url = cluster.urls()[0].replace("://", "://app:k3y@");
    let [one, other] =
        pair(&format!("store = {{ cluster = ['{url}'], prefix = 'shop', timeout = '10s' }}"));
    eventually("both report", PATIENCE, || one.call("top", Value::Null)["replicas"] == 2);
    cluster.nodes().iter().for_each(|node| node.run("CONFIG SET maxmemory 1"));
    assert_eq!(one.change(json!({ "action": "block", "who": ANN }))["scope"], "fleet");
    other.until_status(ANN, 403);
}
