//! Shared filters while Redis loses keys, writes and masters.

use futures_util::{FutureExt, stream};
use limiter_core::{Filter, FilterError, Redis, StoreConfig};
use limiter_testkit::{
    Cluster, Fault, FaultProxy, RedisServer, Sentinel, StandIn, eventually, eventually_async,
};

use crate::support::{PATIENCE, UNKNOWN, absent, add_all, connect, rules_out_strangers, shared};

fn evict(server: &RedisServer, part: &str) {
    let keys: Vec<String> = server.query(&format!("KEYS *:filter:*:{part}"));
    assert!(!keys.is_empty());
    server.run(&format!("DEL {}", keys.join(" ")));
}

async fn until_ready(redis: &Redis) {
    eventually_async("Redis is in use", PATIENCE, async || redis.ready().await.is_ok()).await;
}

async fn until_withdrawn(filter: &Filter) {
    eventually_async("all is maybe", PATIENCE, async || absent(filter, UNKNOWN).await == 0).await;
}

async fn assert_unsure_until_rebuilt(filter: &Filter) {
    assert_eq!(absent(filter, (0..1_000).chain(UNKNOWN)).await, 0);
    filter.rebuild(0..1_000).await.unwrap();
    assert_eq!(absent(filter, 0..1_000).await, 0);
    assert!(rules_out_strangers(filter).await);
}

#[tokio::test]
async fn an_add_does_not_revive_an_evicted_filter() {
    let server = RedisServer::start();
    for filter in shared(&connect(server.url()), 2_000) {
        for part in ["table", "state", "*"] {
            filter.rebuild(0..1_000).await.unwrap();
            evict(&server, part);
            filter.add(1_000).await.unwrap();
            assert_unsure_until_rebuilt(&filter).await;
        }
    }
}

#[tokio::test]
async fn a_rebuild_that_loses_a_key_is_not_published() {
    let server = RedisServer::start();
    for filter in shared(&connect(server.url()), 2_000) {
        for part in ["journal", "state"] {
            let scan = stream::once(async {
                filter.add(7).await?;
                evict(&server, part);
                Ok::<_, FilterError>(1)
            });
            let rebuilt = filter.rebuild_from(scan).await;
            assert!(matches!(rebuilt, Err(FilterError::Interrupted)), "{rebuilt:?}");
            assert!(filter.might_contain(7).await);
        }
    }
}

#[tokio::test]
async fn a_failed_add_withdraws_the_filter_from_every_replica() {
    let server = RedisServer::start();
    let proxy = FaultProxy::start(server.addr());
    let redis = connect(proxy.url());
    for (cut_off, other) in
        shared(&redis, 2_000).into_iter().zip(shared(&connect(server.url()), 2_000))
    {
        until_ready(&redis).await;
        cut_off.rebuild(0..1_000).await.unwrap();
        proxy.set(Fault::HangUp);
        assert!(matches!(cut_off.add(1_000).await, Err(FilterError::Store(_))));
        assert_eq!(absent(&cut_off, UNKNOWN).await, 0);
        drop(cut_off);
        proxy.set(Fault::None);
        until_withdrawn(&other).await;
        assert_unsure_until_rebuilt(&other).await;
        assert!(other.might_contain(1_000).await, "its row may commit after the scan");
    }
}

#[tokio::test]
async fn a_cancelled_add_counts_as_failed() {
    let server = RedisServer::start();
    let [filter, _] = shared(&connect(server.url()), 2_000);
    filter.rebuild(0..1_000).await.unwrap();
    server.freeze();
    assert!(filter.add(1_000).now_or_never().is_none());
    server.thaw();
    assert_unsure_until_rebuilt(&filter).await;
}

#[tokio::test]
async fn a_full_server_still_hears_of_the_add_that_it_refused() {
    let server = RedisServer::start();
    let [writer, _] = shared(&connect(server.url()), 2_000);
    let [reader, _] = shared(&connect(server.url()), 2_000);
    writer.rebuild(0..1_000).await.unwrap();
    server.run("CONFIG SET maxmemory 1");
    assert!(writer.add(1_000).await.is_err());
    assert!(writer.might_contain(1_000).await);
    server.run("CONFIG SET maxmemory 0");
    until_withdrawn(&reader).await;
}

#[tokio::test]
async fn a_restart_from_an_old_snapshot_is_noticed() {
    restart_from_a_snapshot(|_| None).await;
}

#[tokio::test]
async fn filters_work_and_notice_a_restart_where_scripts_get_no_info() {
    restart_from_a_snapshot(|server| Some(StandIn::forbidding_in_scripts("INFO", server))).await;
}

async fn restart_from_a_snapshot(stand_in: fn(&RedisServer) -> Option<StandIn>) {
    let directory = tempfile::tempdir().unwrap();
    let server = RedisServer::start_with(&["--dir", directory.path().to_str().unwrap()]);
    // A stand-in does not notice the restart until it is used, so each side has its own.
    let stand_ins = [(); 2].map(|()| stand_in(&server));
    let [first, second] =
        stand_ins.each_ref().map(|own| own.as_ref().map_or(server.url(), StandIn::url));
    let [before, _] = shared(&connect(first), 2_000);
    before.rebuild(0..500).await.unwrap();
    assert!(rules_out_strangers(&before).await);
    server.run("SAVE");
    add_all(&before, 500..1_000).await;
    server.restart();
    let redis = connect(second);
    until_ready(&redis).await;
    assert_eq!(server.query::<Vec<String>>("KEYS *:table").len(), 1);
    assert_unsure_until_rebuilt(&shared(&redis, 2_000)[0]).await;
}

#[tokio::test]
async fn a_failover_that_loses_adds_is_noticed() {
    let sentinel = Sentinel::start();
    let config = StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), "shop").timeout(PATIENCE);
    let redis = Redis::new(config).unwrap();
    let filters = shared(&redis, 2_000);
    for filter in &filters {
        filter.rebuild(0..500).await.unwrap();
    }
    sentinel.replica().catch_up_with(sentinel.master());
    // The replica cannot come back, so it misses the adds.
    sentinel.replica().run("CONFIG SET masterauth wrong");
    sentinel.master().run("CLIENT KILL TYPE replica");
    for filter in &filters {
        add_all(filter, 500..1_000).await;
    }
    sentinel.master().kill();
    eventually("the replica is promoted", PATIENCE, || sentinel.has_failed_over());
    until_ready(&redis).await;
    assert_eq!(sentinel.replica().query::<Vec<String>>("KEYS *:table").len(), 2);
    assert_eq!(sentinel.replica().query::<Vec<String>>("KEYS *:journal").len(), 0);
    for filter in &filters {
        assert_unsure_until_rebuilt(filter).await;
    }
}

#[tokio::test]
async fn filters_work_on_a_cluster_and_distrust_a_moved_slot() {
    let cluster = Cluster::start();
    let redis = Redis::new(StoreConfig::cluster(cluster.urls(), "shop").timeout(PATIENCE)).unwrap();
    for (filter, name) in shared(&redis, 2_000).iter().zip(["b", "c"]) {
        filter.rebuild(0..500).await.unwrap();
        add_all(filter, 500..1_000).await;
        assert_eq!(absent(filter, 0..1_000).await, 0);
        assert!(rules_out_strangers(filter).await);
        cluster.move_slot(cluster.slot_of(&cluster.keys(&format!("*:filter:{name}:*"))[0]));
        assert_unsure_until_rebuilt(filter).await;
    }
}

#[tokio::test]
async fn the_documented_acl_is_enough() {
    let rules = |page: &'static str, start| {
        let text = page.split_once(start).unwrap().1.split_once('`').unwrap().0;
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let base = rules(include_str!("../../../docs/redis.md"), "~PREFIX:*");
    let extra = rules(include_str!("../../../docs/filters.md"), "ACL SETUSER shop");
    let server = RedisServer::start();
    server.set_user("shop", "secret", &format!("~shop:* {base} {extra}"));
    for filter in shared(&connect(format!("redis://shop:secret@{}", server.addr())), 2_000) {
        filter.add(1_000).await.unwrap();
        assert_unsure_until_rebuilt(&filter).await;
        filter.add(1_001).await.unwrap();
        filter.remove(1_001).await.unwrap();
    }
}

#[tokio::test]
async fn filters_that_share_a_call_each_keep_their_own_state() {
    let server = RedisServer::start();
    let redis = connect(server.url());
    let [bloom, cuckoo] = shared(&redis, 2_000);
    let unbuilt = Filter::shared_bloom(&redis, "unbuilt", 2_000, 0.01).unwrap();
    bloom.rebuild(0..100).await.unwrap();
    cuckoo.rebuild(100..200).await.unwrap();
    let ask = |id| {
        futures_util::future::join_all(
            [&bloom, &unbuilt, &cuckoo].map(|filter| filter.might_contain(id)),
        )
    };
    for (id, answers) in (0..).zip(futures_util::future::join_all((0..200).map(ask)).await) {
        assert_eq!(answers, [id < 100, true, id >= 100], "id {id}");
    }
}
