//! How much reaches the database: the budget, the backend, the filter and warm-up.

use std::io;

use limiter_core::{
    Backend, BackendConfig, CacheError, Clock, Filter, Gate, Quota, Reason, RedisLimiter,
};
use limiter_testkit::{RedisServer, eventually_async};
use tokio::time::{Instant, sleep};

use crate::deployment::{Deployment, shared};
use crate::support::*;

on_server_and_cluster!(the_budget_is_fleet_wide, the_budget_holds_while_redis_is_dead);

#[tokio::test(start_paused = true)]
async fn a_load_past_the_budget_is_refused_with_a_503() {
    let (db, cache) = (Db::new(), in_memory(HOUR).budget(only(10)).build().unwrap());
    assert_eq!((db.count(&cache, 0..100, 1).await, db.loads()), (10, 10));
    let Err(CacheError::Refused(refusal)) = db.try_get(&cache, 100).await else {
        panic!("it was not refused")
    };
    let (status, headers, _) = Gate::per_ip("1/s").unwrap().reply(&refusal).into_parts();
    assert_eq!(status, 503);
    assert!(headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("retry-after")));
}

#[tokio::test(start_paused = true)]
async fn keys_that_expire_together_are_served_stale_and_refreshed_within_the_budget() {
    let budget = Quota::token_bucket(100, SECOND).unwrap();
    let (db, cache) = (Db::new(), in_memory(HOUR).stale_for(HOUR).budget(budget).build().unwrap());
    for id in 0..1_000 {
        cache.set(id, 1).await.unwrap();
    }
    sleep(HOUR).await;
    for second in 1..=12 {
        assert_eq!(db.count(&cache, 0..1_000, 1).await, 1_000);
        sleep(SECOND).await;
        assert!(db.loads() <= 100 * second, "{} loads in {second} s", db.loads());
    }
    assert_eq!(db.loads(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn under_a_leaky_budget_loads_wait_their_turn() {
    let budget = Quota::leaky_bucket(10, SECOND, 100).unwrap();
    let (db, cache) = (Db::new(), in_memory(HOUR).budget(budget).build().unwrap());
    let began = Instant::now();
    assert_eq!(db.count(&cache, 0..51, 1).await, 51);
    assert!((ms(5_000)..ms(5_200)).contains(&began.elapsed()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_stops_loads_and_stale_values_are_served() {
    let backend = Backend::with_clock("db", BackendConfig::new(), Clock::tokio()).unwrap();
    let cache = in_memory(SECOND).stale_for(HOUR).backend(backend.clone()).build().unwrap();
    let db = Db::new();
    db.get(&cache, 7).await;
    backend.force_open();
    sleep(2 * SECOND).await;
    assert_eq!(db.get(&cache, 7).await, Some(1));
    assert!(matches!(db.try_get(&cache, 8).await, Err(CacheError::Refused(_))));
    assert_eq!(db.loads(), 1);
}

#[tokio::test(start_paused = true)]
async fn ids_that_the_filter_rules_out_cost_no_load() {
    let filter = Filter::bloom(1_000, 0.01).unwrap();
    let _ = filter.rebuild(0..1_000_u64).await;
    let (db, cache) = (Db::new(), in_memory(HOUR).filter(filter).build().unwrap());
    db.count(&cache, 1_000..11_000, 1).await;
    assert!(db.loads() <= 200, "{} loads", db.loads());
    assert_eq!(db.count(&cache, 0..1_000, 1).await, 1_000);
}

#[tokio::test(start_paused = true)]
async fn warm_up_keeps_its_pace_and_reports_each_key() {
    let (db, cache) = (Db::new(), in_memory(HOUR).build().unwrap());
    let pace = Quota::token_bucket(10, SECOND).unwrap().with_burst(1).unwrap();
    let load =
        |id| async move { if id == 13 { Err(io::Error::other("bad row")) } else { Ok(Some(5)) } };
    let (began, mut reports) = (Instant::now(), Vec::new());
    let done =
        cache.warm(0..101, pace, load, |so_far| reports.push(so_far.loaded + so_far.failed)).await;
    assert_eq!((done.loaded, done.failed), (100, 1));
    assert_eq!(reports, Vec::from_iter(1..=101));
    assert!((ms(10_000)..ms(10_500)).contains(&began.elapsed()), "{:?}", began.elapsed());
    assert_eq!((db.count(&cache, 0..101, 5).await, db.loads()), (100, 1));
}

#[tokio::test(start_paused = true)]
async fn warm_up_waits_for_a_budget_slower_than_its_pace() {
    let [budget, pace] = [10, 1_000].map(|count| Quota::token_bucket(count, SECOND).unwrap());
    let (cache, began) = (in_memory(HOUR).budget(budget).build().unwrap(), Instant::now());
    let done = cache.warm(0..510, pace, |_| Db::new().load(), |_| ()).await;
    assert_eq!((done.loaded, done.failed), (510, 0));
    assert!(began.elapsed() >= 50 * SECOND, "{:?}", began.elapsed());
}

async fn the_budget_is_fleet_wide(redis: Deployment) {
    let (db, fleet) = (Db::new(), redis.replicas::<4>(HOUR, |cache| cache.budget(only(20))).await);
    let answers = db.get_all(&fleet, 0..200).await;
    assert_eq!((count(&answers, 1), db.loads()), (20, 20));
    assert_eq!(answers.iter().filter(|got| is_refused(got, Reason::Overloaded)).count(), 180);
}

async fn the_budget_holds_while_redis_is_dead(redis: Deployment) {
    let (db, mut fleet, mut witnesses) = (Db::new(), Vec::new(), Vec::new());
    for _ in 0..4 {
        let store = redis.connect().await;
        let cache = shared(&store, ms(1)).stale_for(HOUR).recheck_after(ms(1));
        fleet.push(cache.budget(only(40)).build().unwrap());
        // A store counts the replicas of all its limits at once, and this one shows the count.
        witnesses.push(RedisLimiter::new(&store, "witness", only(1)).unwrap());
    }
    let counted = async || witnesses.iter().all(|witness| witness.replicas() == 4);
    eventually_async("each has counted four", PATIENCE, counted).await;
    // Each replica has a copy of one key.
    assert_eq!(count(&db.get_all(&fleet, 0..4).await, 1), 4);
    redis.masters().iter().for_each(RedisServer::kill);

    let answers = db.get_all(&fleet, 4..404).await;
    assert!((5..=44).contains(&db.loads()), "{} loads", db.loads());
    assert!(answers.iter().all(|got| got.is_ok() || is_refused(got, Reason::Overloaded)));
    assert_eq!(count(&db.get_all(&fleet, 0..4).await, 1), 4, "stale values are still served");
}
