//! A cluster's slot moves while its buckets are in use.

use std::thread;

use futures_util::future::join_all;
use limiter_testkit::{Cluster, eventually_async};

use crate::cluster::site;
use crate::support::*;

/// `/` has the first `limits` of two limits on one key; `/first` and `/second` have one each.
fn rules(limits: usize, burst: usize) -> String {
    format!(
        "limits.first = {{ rate = '1/h', burst = {burst}, lease = false }}
         limits.second = {{ rate = '1/h', burst = {burst}, lease = false }}
         routes.'/'.limits = {:?}
         routes.'/first'.limits = ['first']
         routes.'/second'.limits = ['second']",
        &["first", "second"][..limits],
    )
}

fn slot_in_use(cluster: &Cluster) -> u16 {
    cluster.slot_of(&cluster.keys("*:bucket:*")[0])
}

/// The move rests at each of its stages, as it does when a slot holds many keys.
async fn each_stage_is_exact(limits: usize) {
    let cluster = Cluster::start();
    let site = site(&cluster, &rules(limits, 100));
    let mut passed = 0;
    let mut spend = async || {
        assert_eq!(site.passes("/", 5).await, 5);
        passed += 5;
    };
    spend().await;
    let moving = cluster.begin_move(slot_in_use(&cluster));
    spend().await;
    while moving.move_one_key() {
        spend().await;
    }
    moving.finish();
    spend().await;
    for target in &["/first", "/second"][..limits] {
        assert_eq!(site.drain(target).await, 100 - passed, "{target}");
    }
}

#[tokio::test]
async fn one_limit_is_exact_at_each_stage_of_a_move() {
    each_stage_is_exact(1).await;
}

#[tokio::test]
async fn two_limits_on_one_key_are_exact_at_each_stage_of_a_move() {
    each_stage_is_exact(2).await;
}

#[tokio::test]
async fn buckets_that_are_new_during_a_move_are_exact() {
    let cluster = Cluster::start();
    let site = site(&cluster, &rules(2, 10));
    assert_eq!(site.status("/").await, 200);
    let slot = slot_in_use(&cluster);
    for key in cluster.keys("*:bucket:*") {
        cluster.node_of(&key).run(&format!("DEL {key}"));
    }
    let moving = cluster.begin_move(slot);
    assert_eq!(site.passes("/", 6).await, 6);
    moving.finish();
    assert_eq!((site.drain("/first").await, site.drain("/second").await), (4, 4));
}

async fn moves_under_load_are_exact(limits: usize) {
    const BURST: usize = 500_000;
    let cluster = Cluster::start();
    let fleet = [(); 3].map(|()| site(&cluster, &rules(limits, BURST)));
    let mut passed = fleet[0].passes("/", 1).await;
    let slot = slot_in_use(&cluster);
    let mover = thread::spawn(move || {
        (0..6).for_each(|_| cluster.move_slot(slot));
        cluster
    });
    eventually_async("the slot has gone round twice", 2 * PATIENCE, async || {
        assert_eq!(join_all(fleet.iter().map(|site| site.passes("/", 8))).await, [8; 3]);
        passed += 24;
        mover.is_finished()
    })
    .await;
    let _cluster = mover.join().unwrap();
    for target in &["/first", "/second"][..limits] {
        assert_eq!(fleet[0].remaining(target).await, BURST - passed - 1, "{target}");
    }
}

#[tokio::test]
async fn one_limit_is_exact_while_its_slot_moves_under_load() {
    moves_under_load_are_exact(1).await;
}

#[tokio::test]
async fn two_limits_on_one_key_are_exact_while_their_slot_moves_under_load() {
    moves_under_load_are_exact(2).await;
}
