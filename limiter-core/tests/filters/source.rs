//! A filter's state, and the rebuilds that it starts by itself.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use limiter_core::{Filter, FilterState};
use limiter_testkit::Gauges;
use tokio::time::sleep;

use crate::support::{Every, absent, add_all, rules_out_strangers};

/// A table of the ids from 0 to `rows`, which counts its scans.
#[derive(Default)]
struct Table {
    rows: AtomicU64,
    scans: AtomicU64,
    is_down: AtomicBool,
}

impl Table {
    fn of(rows: u64) -> Arc<Self> {
        Arc::new(Self { rows: rows.into(), ..Self::default() })
    }

    fn feed(self: &Arc<Self>, filter: Filter) -> Filter {
        let table = self.clone();
        filter.source(move || {
            table.scans.fetch_add(1, SeqCst);
            let is_down = table.is_down.load(SeqCst);
            let row = move |id| if is_down { Err("the database is down") } else { Ok(id) };
            stream::iter(0..table.rows.load(SeqCst)).map(row)
        })
    }
}

/// Looks an id up ten times a second.
async fn use_for(filter: &Filter, seconds: u32) {
    for _ in 0..10 * seconds {
        assert!(filter.might_contain(0).await);
        sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_filter_in_memory_builds_itself_and_again_after_it_overflows() {
    let (table, filter) = (Table::of(10), Filter::cuckoo(100, 0.01).unwrap());
    let filter = table.feed(filter).commit_window(Duration::from_secs(1)).unwrap();
    use_for(&filter, 5).await;
    assert_eq!((filter.state().await, table.scans.load(SeqCst)), (FilterState::Ready, 1));
    assert!(rules_out_strangers(&filter).await);

    add_all(&filter, 1_000..2_000).await;
    assert_eq!(filter.state().await, FilterState::Unbuilt);
    use_for(&filter, 5).await;
    assert_eq!(absent(&filter, 0..10).await, 0);
    assert!(rules_out_strangers(&filter).await);
}

#[tokio::test(start_paused = true)]
async fn a_failing_source_is_scanned_ever_more_rarely_until_it_works() {
    let table = Table::of(10);
    let filter = table.feed(Filter::bloom(100, 0.01).unwrap());
    table.is_down.store(true, SeqCst);
    use_for(&filter, 60).await;
    assert_eq!(table.scans.load(SeqCst), 5);
    table.is_down.store(false, SeqCst);
    use_for(&filter, 5).await;
    assert_eq!(filter.state().await, FilterState::Ready);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_hangs_is_given_up_after_an_hour() {
    let filter = Filter::bloom(100, 0.01).unwrap().source(stream::pending::<Result<u64, &str>>);
    use_for(&filter, 1).await;
    assert_eq!(filter.state().await, FilterState::Rebuilding);
    sleep(Duration::from_secs(3_700)).await;
    assert_eq!(filter.state().await, FilterState::Unbuilt);
}

#[tokio::test]
async fn the_state_is_a_method_and_a_metric() {
    let recorder = Gauges::named("limiter_filter_state");
    let _installed = metrics::set_default_local_recorder(&recorder);
    let gauge = || recorder.values()["ids"];
    for filter in Every::of(100).all() {
        let filter = filter.clone().label("ids").unwrap();
        assert_eq!((filter.state().await, gauge()), (FilterState::Unbuilt, 2.0));
        let scan = filter.state().map(|state| {
            assert_eq!((state, gauge()), (FilterState::Rebuilding, 1.0));
            Ok::<_, &str>(1)
        });
        filter.rebuild_from(stream::once(scan)).await.unwrap();
        assert_eq!((gauge(), filter.state().await), (0.0, FilterState::Ready));
    }
}

#[tokio::test]
async fn a_recorder_that_comes_late_or_forgets_learns_that_a_filter_is_ready() {
    for filter in Every::of(100).all() {
        let filter = filter.clone().label("ids").unwrap();
        filter.rebuild([1]).await.unwrap();
        let recorder = Gauges::named("limiter_filter_state");
        let _installed = metrics::set_default_local_recorder(&recorder);
        for id in [1, 2] {
            recorder.fill(f64::NAN);
            filter.might_contain(id).await;
            assert_eq!(recorder.values()["ids"], 0.0);
        }
    }
}

#[cfg(feature = "redis")]
mod on_redis {
    use limiter_testkit::{RedisServer, eventually_async};

    use super::*;
    use crate::support::{PATIENCE, connect, shared};

    fn replica(server: &RedisServer, table: &Arc<Table>, commit_window: Duration) -> Filter {
        let [filter, _] = shared(&connect(server.url()), 2_000);
        table.feed(filter).commit_window(commit_window).unwrap()
    }

    async fn until_all(fleet: &[Filter], state: FilterState) {
        let reached = async || {
            let states = futures_util::future::join_all(fleet.iter().map(Filter::state)).await;
            states.iter().all(|own| *own == state)
        };
        eventually_async(&format!("all are {state:?}"), PATIENCE, reached).await;
    }

    #[tokio::test]
    async fn after_a_restart_one_replica_rebuilds_for_the_fleet() {
        let (server, table) = (RedisServer::start(), Table::of(1_000));
        let fleet = [(); 4].map(|()| replica(&server, &table, Duration::from_millis(1)));
        for scans in 1..=2 {
            until_all(&fleet, FilterState::Ready).await;
            assert_eq!((absent(&fleet[0], 0..1_000).await, table.scans.load(SeqCst)), (0, scans));
            assert!(rules_out_strangers(&fleet[1]).await);
            server.kill();
            until_all(&fleet, FilterState::Unreachable).await;
            server.restart();
        }
    }

    #[tokio::test]
    async fn the_scan_waits_for_rows_whose_adds_redis_lost() {
        let (server, table) = (RedisServer::start(), Table::of(10));
        // The wait outlasts one renewal of the rebuild's lease.
        let fleet = [replica(&server, &table, Duration::from_secs(6))];
        fleet[0].add(10).await.unwrap();
        server.run("FLUSHALL");
        until_all(&fleet, FilterState::Rebuilding).await;
        table.rows.store(11, SeqCst);
        until_all(&fleet, FilterState::Ready).await;
        assert_eq!((absent(&fleet[0], 0..11).await, table.scans.load(SeqCst)), (0, 1));
    }

    #[tokio::test]
    async fn a_rebuild_is_left_alone_until_its_lease_ends() {
        let (server, table) = (RedisServer::start(), Table::of(10));
        let [stuck, _] = shared(&connect(server.url()), 2_000);
        let fleet = [replica(&server, &table, Duration::from_millis(1))];
        let never = stream::pending::<Result<u64, &str>>();
        let mut rebuild = Box::pin(stuck.rebuild_from(never));
        tokio::select! {
            ended = &mut rebuild => panic!("{ended:?}"),
            () = until_all(std::slice::from_ref(&stuck), FilterState::Rebuilding) => {}
        }
        assert_eq!(
            (fleet[0].state().await, table.scans.load(SeqCst)),
            (FilterState::Rebuilding, 0)
        );
        let state: Vec<String> = server.query("KEYS *:state");
        server.run(&format!("HINCRBY {} lease -15000", state[0]));
        until_all(&fleet, FilterState::Ready).await;
    }
}
