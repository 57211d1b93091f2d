//! Fresh, stale, not found, and how expiry is spread.

use std::time::Duration;

use limiter_core::{Cache, CacheError, Clock};
use tokio::time::{Instant, sleep, sleep_until};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_value_is_fresh_then_stale_then_gone() {
    let (db, cache) = (Db::taking(SECOND), in_memory(10 * SECOND).stale_for(20 * SECOND));
    let cache = cache.build().unwrap();
    db.get(&cache, 7).await;
    db.write(2);
    sleep(ms(9_999)).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(1), 1));

    sleep(ms(1)).await;
    let began = Instant::now();
    assert_eq!((db.get(&cache, 7).await, began.elapsed()), (Some(1), Duration::ZERO));
    sleep(ms(1_001)).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(2), 2));

    db.write(3);
    sleep(30 * SECOND).await;
    assert_eq!(db.get(&cache, 7).await, Some(3));
}

#[tokio::test(start_paused = true)]
async fn a_refresh_slower_than_the_fresh_time_runs_alone_and_lands() {
    let db = Db::taking(5 * SECOND);
    let cache = in_memory(SECOND).stale_for(30 * SECOND).build().unwrap();
    db.get(&cache, 7).await;
    db.write(2);
    let stored = Instant::now();
    while db.get(&cache, 7).await == Some(1) {
        sleep(ms(10)).await;
    }
    assert!((ms(6_000)..ms(6_050)).contains(&stored.elapsed()), "{:?}", stored.elapsed());
    assert_eq!(db.loads(), 2);
}

#[tokio::test(start_paused = true)]
async fn failed_refreshes_back_off_and_the_stale_value_covers_until_its_end() {
    let (db, cache) = (Db::new(), in_memory(SECOND).stale_for(30 * SECOND).build().unwrap());
    db.get(&cache, 7).await;
    db.fail();
    sleep(SECOND).await;
    for _ in 0..10_000 {
        assert_eq!(db.get(&cache, 7).await, Some(1));
        sleep(ms(1)).await;
    }
    assert!((9..=11).contains(&(db.loads() - 1)), "{} loads", db.loads());
    sleep(20 * SECOND).await;
    assert!(matches!(db.try_get(&cache, 7).await, Err(CacheError::Load(_))));
}

#[tokio::test(start_paused = true)]
async fn an_unlimited_stale_time_covers_for_ever() {
    let cache = in_memory(SECOND).stale_for(Duration::MAX).jitter(0.1).build().unwrap();
    let db = Db::new();
    db.get(&cache, 7).await;
    db.fail();
    for _ in 0..3 {
        sleep(10_000 * HOUR).await;
        assert_eq!(db.get(&cache, 7).await, Some(1));
    }
}

#[tokio::test(start_paused = true)]
async fn not_found_is_remembered_briefly_and_never_stale() {
    let (db, cache) = (Db::new(), in_memory(HOUR).stale_for(HOUR).build().unwrap());
    db.write(None);
    assert_eq!(db.get(&cache, 7).await, None);
    db.write(1);
    sleep(ms(4_999)).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (None, 1));
    sleep(ms(1)).await;
    assert_eq!(db.get(&cache, 7).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn by_default_lifetimes_end_throughout_their_last_tenth() {
    let cache = Cache::builder("rows", 100 * SECOND).clock(Clock::tokio()).build().unwrap();
    let (db, began) = (Db::new(), Instant::now());
    db.count(&cache, 0..1_000, 1).await;
    db.write(2);
    for (at, reloaded) in [(89, 0..=0), (95, 400..=600), (100, 1_000..=1_000)] {
        sleep_until(began + at * SECOND).await;
        let new = db.count(&cache, 0..1_000, 2).await;
        assert!(reloaded.contains(&new), "{new} at {at} s");
    }
}

/// The loads in each of the ten seconds after 1,000 keys expire, and how many answers were old.
async fn after_midnight(stale_for: Duration) -> (Vec<u64>, usize) {
    let midnight = Instant::now() + 60 * SECOND;
    let until = move || if Instant::now() < midnight { midnight - Instant::now() } else { HOUR };
    let cache = in_memory(HOUR).stale_for(stale_for).deadline(20 * SECOND);
    let (db, cache) = (Db::new(), cache.expire_in(until, 10 * SECOND).build().unwrap());
    db.count(&cache, 0..1_000, 1).await;
    db.write(2);
    sleep_until(midnight).await;
    let (mut loads, mut callers) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let before = db.loads();
        for _ in 0..5 {
            sleep(ms(199)).await;
            callers.extend((0..1_000).map(|id| db.ask(&cache, id)));
            sleep(ms(1)).await;
        }
        loads.push(db.loads() - before);
    }
    let mut old = 0;
    for caller in callers {
        old += usize::from(caller.await.unwrap().unwrap() == Some(1));
    }
    db.count(&cache, 0..1_000, 2).await;
    sleep(ms(1)).await;
    assert_eq!((db.count(&cache, 0..1_000, 2).await, db.loads()), (1_000, 2_000));
    (loads, old)
}

#[tokio::test(start_paused = true)]
async fn reloads_after_a_fixed_time_are_spread_while_stale_values_are_served() {
    let (loads, old) = after_midnight(HOUR).await;
    assert!(loads.iter().all(|loads| (45..170).contains(loads)) && old > 0, "{loads:?}, {old} old");
}

#[tokio::test(start_paused = true)]
async fn without_a_stale_time_callers_wait_for_the_spread_reloads() {
    let (loads, old) = after_midnight(Duration::ZERO).await;
    assert!(loads.iter().all(|loads| (45..170).contains(loads)), "{loads:?}");
    assert_eq!(old, 0);
}
