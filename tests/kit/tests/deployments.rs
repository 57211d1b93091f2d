//! The deployments behave as real ones do, seen by a plain client.

use std::time::Duration;

use limiter_testkit::redis::{Client, Commands};
use limiter_testkit::{Cluster, Nutcracker, RedisServer, Sentinel, eventually};

const PATIENCE: Duration = Duration::from_secs(60);

fn redirect(node: &RedisServer, key: &str) -> Option<String> {
    let reply = node.connection().get::<_, String>(key);
    reply.err().and_then(|error| error.code().map(str::to_owned))
}

#[test]
fn a_moving_slot_redirects_at_each_step() {
    let cluster = Cluster::start();
    let old = cluster.node_of("key");
    old.run("SET key value");
    let moving = cluster.begin_move(cluster.slot_of("key"));
    assert_eq!(redirect(old, "key"), None);
    assert!(moving.move_one_key());
    assert_eq!(redirect(old, "key").as_deref(), Some("ASK"));
    moving.finish();
    assert_eq!(redirect(old, "key").as_deref(), Some("MOVED"));
    assert_eq!(cluster.node_of("key").query::<String>("GET key"), "value");
}

#[test]
fn a_cluster_replaces_a_dead_master() {
    let cluster = Cluster::with_replicas();
    let master = cluster.node_of("key");
    let replica = cluster.replica_of(master);
    master.run("SET key value");
    replica.catch_up_with(master);
    master.kill();
    eventually("the replica serves", PATIENCE, || redirect(replica, "key").is_none());
    assert_eq!(replica.query::<String>("GET key"), "value");
}

#[test]
fn sentinels_replace_a_dead_master() {
    let sentinel = Sentinel::start();
    assert!(!sentinel.has_failed_over() && !sentinel.replica().is_master());
    sentinel.master().kill();
    eventually("the sentinels name the replica", PATIENCE, || sentinel.has_failed_over());
    assert!(sentinel.replica().is_master());
}

#[test]
fn nutcracker_passes_commands_on() {
    let server = RedisServer::start();
    let proxy = Nutcracker::in_front_of(&server);
    // The client's greeting is a command that the proxy does not know.
    let info = Client::open(proxy.url()).unwrap().get_connection_info().clone();
    let quiet = info.redis_settings().clone().set_skip_set_lib_name();
    let mut client = Client::open(info.set_redis_settings(quiet)).unwrap();
    client.set::<_, _, ()>("key", "value").unwrap();
    assert_eq!(server.query::<String>("GET key"), "value");
}
