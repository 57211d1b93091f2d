//! One load per key in a process, whatever its callers do.

use std::io;

use futures_util::future::join_all;
use limiter_core::{CacheError, Reason};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn aborting_the_only_caller_harms_no_later_one() {
    let (db, cache) = (Db::taking(SECOND), in_memory(HOUR).build().unwrap());
    let caller = db.ask(&cache, 7);
    sleep(ms(500)).await;
    caller.abort();
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn a_panicking_loader_fails_only_its_own_caller() {
    let (db, cache) = (Db::new(), in_memory(HOUR).build().unwrap());
    let panicking = cache.get_or_load(7, async |_| -> io::Result<_> {
        sleep(SECOND).await;
        panic!("a bug in the loader")
    });
    let (first, waiter) = tokio::join!(biased; panicking, db.get(&cache, 7));
    assert!(matches!(first, Err(CacheError::Panicked)), "{first:?}");
    assert_eq!((waiter, db.get(&cache, 7).await, db.loads()), (Some(1), Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn the_first_callers_leaving_fails_none_of_the_others() {
    let (db, cache) = (Db::taking(ms(200)), in_memory(HOUR).build().unwrap());
    let mut callers = Vec::from_iter((0..100).map(|_| db.ask(&cache, 7)));
    sleep(ms(50)).await;
    callers.remove(0).abort();
    let answers = Vec::from_iter(join_all(callers).await.into_iter().map(Result::unwrap));
    assert_eq!((count(&answers, 1), db.loads()), (99, 1));
}

#[tokio::test(start_paused = true)]
async fn a_waiters_leaving_starts_no_second_load() {
    let (db, cache) = (Db::taking(ms(200)), in_memory(HOUR).build().unwrap());
    let [_first, waiter] = [(); 2].map(|()| db.ask(&cache, 7));
    sleep(ms(50)).await;
    waiter.abort();
    sleep(ms(10)).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_shared_by_its_waiters_and_not_cached() {
    let (db, cache) = (Db::taking(ms(200)), in_memory(HOUR).build().unwrap());
    db.fail();
    for got in db.get_all(std::slice::from_ref(&cache), [7; 50].into_iter()).await {
        assert!(got.unwrap_err().to_string().contains("the database is down"));
    }
    assert_eq!(db.loads(), 1);
    assert_eq!(Db::new().get(&cache, 7).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn a_caller_gives_up_at_the_deadline_and_the_load_goes_on() {
    let (db, cache) = (Db::taking(3 * SECOND), in_memory(HOUR).deadline(SECOND).build().unwrap());
    let began = Instant::now();
    assert!(is_refused(&db.try_get(&cache, 7).await, Reason::Timeout));
    assert_eq!(began.elapsed(), SECOND);
    sleep(3 * SECOND).await;
    assert_eq!((db.get(&cache, 7).await, db.loads()), (Some(1), 1));
}

#[tokio::test(start_paused = true)]
async fn a_loader_that_asks_for_its_own_key_fails_by_the_deadline() {
    let (db, cache) = (Db::new(), in_memory(HOUR).deadline(SECOND).build().unwrap());
    let (inner, began) = ((db.clone(), cache.clone()), Instant::now());
    let got = cache.get_or_load(7, async move |id| inner.0.try_get(&inner.1, id).await).await;
    assert!(got.is_err() && began.elapsed() <= SECOND, "{got:?} after {:?}", began.elapsed());
    sleep(SECOND).await;
    assert_eq!(db.get(&cache, 7).await, Some(1));
}
