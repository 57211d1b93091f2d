//! What every sort of filter does.

use std::cell::Cell;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use limiter_core::{Filter, FilterError};

use crate::support::{Every, UNKNOWN, absent, add_all, rules_out_strangers};

#[tokio::test]
async fn a_filter_says_maybe_until_its_first_rebuild() {
    for filter in Every::of(1_000).all() {
        filter.add(1_000).await.unwrap();
        assert_eq!(absent(filter, UNKNOWN).await, 0);
        let filter = filter.clone();
        let filter = tokio::spawn(async move { filter.rebuild(0..1_000).await.map(|()| filter) });
        let filter = filter.await.unwrap().unwrap();
        assert_eq!(absent(&filter, 0..=1_000).await, 0);
        assert!(rules_out_strangers(&filter).await);
    }
}

#[tokio::test]
async fn rebuilds_disturb_no_reader_and_lose_no_add() {
    for filter in Every::of(30_000).all() {
        filter.rebuild(0..10_000).await.unwrap();
        let (next, done) = (Cell::new(10_000), Cell::new(false));
        let rebuild = async {
            for _ in 0..5 {
                filter.rebuild(0..10_000).await.unwrap();
            }
            done.set(true);
        };
        let traffic = async {
            while !done.get() && next.get() < 29_000 {
                let first = next.replace(next.get() + 20);
                add_all(filter, first..next.get()).await;
                assert_eq!(absent(filter, (first..next.get()).chain(0..20)).await, 0);
                assert!(absent(filter, UNKNOWN.take(20)).await > 0);
                tokio::task::yield_now().await;
            }
        };
        tokio::join!(rebuild, traffic);
        assert!(next.get() > 10_000);
        assert_eq!(absent(filter, 0..next.get()).await, 0);
    }
}

#[tokio::test]
async fn rows_that_commit_after_the_scan_are_kept() {
    for filter in Every::of(2_000).all() {
        add_all(filter, 1_000..2_000).await;
        filter.rebuild(0..1_000).await.unwrap();
        assert_eq!(absent(filter, 0..2_000).await, 0);
    }
}

#[tokio::test]
async fn an_add_outlives_its_window_while_a_rebuild_runs_and_no_longer() {
    const WINDOW: Duration = Duration::from_millis(1);
    for filter in Every::of(10_000).all() {
        let filter = filter.clone().commit_window(WINDOW).unwrap();
        let slow_scan = stream::iter(0..3).then(|round| {
            let filter = &filter;
            async move {
                add_all(filter, round * 100..(round + 1) * 100).await;
                tokio::time::sleep(5 * WINDOW).await;
                Ok::<_, FilterError>(round)
            }
        });
        filter.rebuild_from(slow_scan).await.unwrap();
        assert_eq!(absent(&filter, 0..300).await, 0);
        filter.rebuild([0]).await.unwrap();
        assert!(absent(&filter, 0..300).await > 290);
    }
}

#[tokio::test]
async fn a_failed_scan_leaves_the_old_contents() {
    for filter in Every::of(1_000).all() {
        filter.rebuild(0..1_000).await.unwrap();
        let failed = filter.rebuild_from(stream::iter([Ok(1), Err("connection reset")])).await;
        assert!(matches!(failed, Err(FilterError::Source(_))), "{failed:?}");
        assert_eq!(absent(filter, 0..1_000).await, 0);
        assert!(rules_out_strangers(filter).await);
    }
}

#[tokio::test]
async fn the_later_of_two_rebuilds_wins() {
    for filter in Every::of(1_000).all() {
        let overtaken = stream::once(async { filter.rebuild(0..1_000).await.map(|()| 1) });
        let earlier = filter.rebuild_from(overtaken).await;
        assert!(matches!(earlier, Err(FilterError::Superseded)), "{earlier:?}");
        assert_eq!(absent(filter, 0..1_000).await, 0);
    }
}

#[tokio::test]
async fn removals_harm_no_other_id_even_if_repeated_or_never_added() {
    for filter in &Every::of(2_000).cuckoos {
        filter.rebuild(0..1_000).await.unwrap();
        add_all(filter, 500..2_000).await;
        for expected in [true, false] {
            for id in 750..1_250 {
                assert_eq!(filter.remove(id).await.unwrap(), expected);
            }
        }
        let strangers = stream::iter(10_000..20_000);
        strangers
            .for_each_concurrent(64, async |id| assert!(!filter.remove(id).await.unwrap()))
            .await;
        assert_eq!(absent(filter, 750..1_250).await, 500);
        assert_eq!(absent(filter, (0..750).chain(1_250..2_000)).await, 0);
    }
}

#[tokio::test]
async fn a_bloom_filter_cannot_forget() {
    for filter in &Every::of(10).blooms {
        filter.rebuild(["ann"]).await.unwrap();
        assert!(!filter.remove("ann").await.unwrap());
        assert!(filter.might_contain("ann").await);
    }
}

#[tokio::test]
async fn an_overfull_filter_says_maybe() {
    let every = Every::of(100);
    for filter in every.all() {
        filter.rebuild(0..100).await.unwrap();
        add_all(filter, 100..2_000).await;
        assert_eq!(absent(filter, 0..2_000).await, 0);
    }
    for filter in &every.cuckoos {
        for listed in [0..2_000, 0..1] {
            let rebuilt = filter.rebuild(listed).await;
            assert!(matches!(rebuilt, Err(FilterError::Full)), "{rebuilt:?}");
        }
        assert_eq!(absent(filter, UNKNOWN).await, 0);
    }
}

#[test]
fn bad_settings_are_named() {
    for make in [Filter::bloom, Filter::cuckoo] {
        for capacity in [0, u64::MAX] {
            assert_eq!(make(capacity, 0.01).unwrap_err().field(), "capacity");
        }
        for rate in [0.0, -1.0, 1.0, f64::NAN] {
            assert_eq!(make(10, rate).unwrap_err().field(), "error_rate");
        }
        for window in [Duration::ZERO, Duration::MAX] {
            assert_eq!(
                make(1, 0.99).unwrap().commit_window(window).unwrap_err().field(),
                "commit_window"
            );
        }
    }
}
