//! The configuration names one kind of deployment and finds another.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use limiter_testkit::{Cluster, Nutcracker, RedisServer};
use limiter_tower::{StoreConfig, StoreErrorKind};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

#[tokio::test]
async fn nutcracker_is_refused_as_a_proxy() {
    let server = RedisServer::start();
    let proxy = Nutcracker::in_front_of(&server);
    let config = StoreConfig::url(proxy.url(), PREFIX);
    assert_eq!(refusal(config.clone(), "proxy").await.kind(), StoreErrorKind::Unsupported);
    let error = limiter(&store(config), 5).check("ann").await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unsupported, "{error}");
    assert_eq!(server.query::<usize>("DBSIZE"), 0);
}

#[tokio::test]
async fn one_connection_that_is_lost_while_it_is_set_up_does_not_make_a_proxy() {
    let server = RedisServer::start();
    let (listener, upstream) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.addr());
    let url = format!("redis://{}", listener.local_addr().unwrap());
    static CUT_NEXT: AtomicBool = AtomicBool::new(false);
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            if !CUT_NEXT.swap(false, SeqCst) {
                let mut server = TcpStream::connect(upstream).await.unwrap();
                tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
            }
        }
    });
    let redis = store(StoreConfig::url(url, PREFIX));
    redis.ready().await.unwrap();
    CUT_NEXT.store(true, SeqCst);
    // A new runtime makes a connection of its own.
    let check = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(limiter(&redis, 5).check("ann"))
    };
    assert_eq!(tokio::task::spawn_blocking(check).await.unwrap().unwrap().remaining(), 4);
    assert!(!CUT_NEXT.load(SeqCst));
}

#[tokio::test]
async fn a_url_of_a_cluster_node_is_refused_whichever_slots_it_has() {
    let cluster = Cluster::start();
    for url in cluster.urls() {
        refusal(StoreConfig::url(url, PREFIX), "cluster").await;
    }
}

#[tokio::test]
async fn a_url_of_a_sentinel_is_refused() {
    let sentinel = RedisServer::sentinel(None);
    refusal(StoreConfig::url(sentinel.url(), PREFIX), "unknown command").await;
}

#[tokio::test]
async fn a_plain_server_is_no_cluster_and_no_sentinel() {
    let server = RedisServer::start();
    refusal(StoreConfig::cluster([server.url()], PREFIX), "cluster").await;
    refusal(StoreConfig::sentinel("main", [server.url()], PREFIX), "sentinel").await;
}
