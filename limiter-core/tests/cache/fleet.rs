//! One load per key in a whole fleet.

use std::{io, iter};

use limiter_core::{CacheError, Reason};
use tokio::time::timeout;

use crate::deployment::Deployment;
use crate::support::*;

const ENTRIES: &str = "shop:v1:cache:rows:*";
const LOCKS: &str = "shop:v1:cache-lock:rows:*}";

on_server_and_cluster!(
    ten_thousand_requests_for_an_expired_key_cost_one_load,
    a_stale_key_is_served_at_once_while_one_replica_refreshes_it,
    another_replica_takes_over_from_one_killed_while_loading,
    a_failed_or_panicking_load_frees_the_key_for_other_replicas,
    waiting_for_another_replica_ends_at_the_deadline,
);

async fn ten_thousand_requests_for_an_expired_key_cost_one_load(redis: Deployment) {
    // Only the first value is short-lived, so the second outlasts the test on any machine.
    let [brief] = redis.replicas(ms(200), |cache| cache).await;
    let (db, fleet) = (Db::taking(ms(100)), redis.replicas::<4>(HOUR, |cache| cache).await);
    Db::new().get(&brief, 7).await;
    redis.until_keys(ENTRIES, 0).await;
    db.write(2);
    let answers = db.get_all(&fleet, iter::repeat_n(7, 10_000)).await;
    assert_eq!((count(&answers, 2), db.loads()), (10_000, 1));
    redis.until_keys(LOCKS, 0).await;
    for (node, key) in redis.keys("*:cache*") {
        assert_ne!(node.query::<i64>(&format!("PTTL {key}")), -1, "{key} never expires");
    }
}

async fn a_stale_key_is_served_at_once_while_one_replica_refreshes_it(redis: Deployment) {
    let [brief] = redis.replicas(ms(1), |cache| cache.stale_for(HOUR)).await;
    let (db, fleet) = (Db::new(), redis.replicas::<4>(HOUR, |cache| cache.stale_for(HOUR)).await);
    Db::new().get(&brief, 7).await;
    db.write(2);
    let stall = db.stall().await;
    let refreshing = async || {
        assert_eq!(count(&db.get_all(&fleet, iter::repeat_n(7, 400)).await, 1), 400);
        db.loads() > 0
    };
    limiter_testkit::eventually_async("a refresh begins", PATIENCE, &refreshing).await;
    refreshing().await;
    drop(stall);
    for cache in &fleet {
        db.until_served(cache, 7, 2).await;
    }
    assert_eq!(db.loads(), 1);
}

async fn another_replica_takes_over_from_one_killed_while_loading(redis: Deployment) {
    let [cache] = redis.replicas(HOUR, |cache| cache.lease(2 * SECOND)).await;
    if redis.is_in_victim() {
        return drop(Db::taking(PATIENCE).try_get(&cache, 7).await);
    }
    let (db, victim) = (Db::new(), redis.start_victim());
    redis.until_keys(LOCKS, 1).await;
    let mut waiter = db.ask(&cache, 7);
    assert!(timeout(ms(200), &mut waiter).await.is_err(), "it waits for the other's load");
    drop(victim);
    assert_eq!((waiter.await.unwrap().unwrap(), db.loads()), (Some(1), 1));
}

async fn a_failed_or_panicking_load_frees_the_key_for_other_replicas(redis: Deployment) {
    let ([a, b], broken) = (redis.replicas(HOUR, |cache| cache).await, Db::new());
    broken.fail();
    assert!(matches!(broken.try_get(&a, 7).await, Err(CacheError::Load(_))));
    let got = a.get_or_load(8, async |_| -> io::Result<_> { panic!("a bug in the loader") }).await;
    assert!(matches!(got, Err(CacheError::Panicked)), "{got:?}");
    // The lease is longer than the deadline, so it is not what frees them.
    assert_eq!(Db::new().count(&b, 7..9, 1).await, 2);
}

async fn waiting_for_another_replica_ends_at_the_deadline(redis: Deployment) {
    let (db, [a, b]) = (Db::new(), redis.replicas(HOUR, |cache| cache.deadline(ms(200))).await);
    let _stall = db.stall().await;
    let _loading = db.ask(&a, 7);
    db.until_loads(1).await;
    assert!(is_refused(&db.try_get(&b, 7).await, Reason::Timeout));
    assert_eq!(db.loads(), 1);
}
