//! What [`Redis::reconfigured`] keeps, against real servers.

use std::time::Duration;

use limiter_testkit::{RedisServer, Sentinel, eventually_async};

use super::config::StoreConfig;
use super::handle::Redis;

const PATIENCE: Duration = Duration::from_secs(30);

fn config(server: &RedisServer) -> StoreConfig {
    StoreConfig::url(server.url(), "shop").timeout(PATIENCE)
}

#[tokio::test]
async fn a_reconfigured_handle_is_the_same_replica() {
    let server = RedisServer::start();
    let [observer, old] = [(); 2].map(|()| Redis::new(config(&server)).unwrap());
    let (seen, old_fleet) = (observer.join_fleet("api"), old.join_fleet("api"));
    let count = async |handles: &[&Redis]| {
        for handle in handles {
            handle.ready().await.unwrap();
        }
        observer.ready().await.unwrap();
        seen.size()
    };
    assert_eq!(count(&[&old]).await, 2);
    let new = old.reconfigured(config(&server).timeout(2 * PATIENCE)).unwrap();
    let fleets = ["api", "mail"].map(|name| new.join_fleet(name));
    assert_eq!(count(&[&new, &old]).await, 2);
    drop((old, old_fleet));
    assert_eq!(count(&[&new]).await, 2);
    drop((new, fleets));
    eventually_async("it has signed out", PATIENCE, async || count(&[]).await == 1).await;
}

#[tokio::test]
async fn sizes_and_the_outage_are_kept_while_redis_is_down() {
    let server = RedisServer::start();
    let handles = [(); 4].map(|()| Redis::new(config(&server)).unwrap());
    let fleets = handles.each_ref().map(|handle| handle.join_fleet("api"));
    handles[0].ready().await.unwrap();
    server.kill();
    eventually_async("Redis is down", PATIENCE, async || handles[0].outage().is_some()).await;

    let new = handles[0].reconfigured(config(&server).timeout(2 * PATIENCE)).unwrap();
    assert!(new.outage().is_some());
    let elsewhere = handles[0].reconfigured(StoreConfig::url(server.url(), "blog")).unwrap();
    drop((handles, fleets));
    assert_eq!([&new, &elsewhere].map(|handle| handle.join_fleet("api").size()), [4, 1]);
    server.restart();
    eventually_async("Redis is back", PATIENCE, async || new.outage().is_none()).await;
}

#[tokio::test]
async fn the_master_is_kept_while_no_sentinel_answers() {
    let sentinel = Sentinel::start();
    let config = StoreConfig::sentinel(Sentinel::NAME, sentinel.urls(), "shop").timeout(PATIENCE);
    let old = Redis::new(config.clone()).unwrap();
    old.ready().await.unwrap();
    sentinel.sentinels().iter().for_each(RedisServer::kill);
    assert!(old.reconfigured(config.timeout(2 * PATIENCE)).unwrap().is_up(b"any"));
}
