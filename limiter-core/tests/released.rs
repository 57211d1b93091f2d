//! What version 0.1.0 has stored in Redis is read whole, and the same calls still store the same.
//!
//! The fixture lists, as commands, what that version stored when it ran [`Parts::write`] and took the lock `job`
//! with its counter at [`FENCE`]. A word that starts with `0x` is bytes.
#![cfg(all(feature = "redis", feature = "cache"))]

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use limiter_core::{Cache, Filter, FilterState, Lock, Quota, Redis, RedisLimiter, StoreConfig};
use limiter_testkit::RedisServer;
use limiter_testkit::redis::{Cmd, Commands, InfoDict};

const FIXTURE: &str = include_str!("fixtures/redis-0.1.0.txt");
/// When the fixture was written, in milliseconds since 1970.
const WRITTEN: u64 = 1_799_081_950_679;
/// The fencing counter in the fixture. It is ahead of the clock, so only the counter can explain the next number.
const FENCE: u64 = 8_000_000_000_000_000;
const DAY: Duration = Duration::from_secs(86_400);

type Row = (String, u32);

struct Parts {
    limiter: RedisLimiter,
    cache: Cache<u64, Row>,
    filters: [Filter; 2],
    lock: Lock,
}

impl Parts {
    fn on(server: &RedisServer) -> Self {
        let redis =
            Redis::new(StoreConfig::url(server.url(), "shop").timeout(Duration::from_secs(30)))
                .unwrap();
        let quota = Quota::token_bucket(1, 3_650 * DAY).unwrap().with_burst(5).unwrap();
        Self {
            limiter: RedisLimiter::new(&redis, "api", quota).unwrap(),
            cache: Cache::builder("rows", 29 * DAY).redis(&redis).build().unwrap(),
            filters: [
                Filter::shared_bloom(&redis, "bloom", 40, 0.01).unwrap(),
                Filter::shared_cuckoo(&redis, "cuckoo", 20, 0.01).unwrap(),
            ],
            lock: Lock::new(&redis, "jobs").unwrap(),
        }
    }

    async fn write(&self) {
        for _ in 0..3 {
            assert!(self.limiter.check("ann").await.unwrap().is_allowed());
        }
        assert!(self.limiter.check_cost(pair(), 4).await.unwrap().is_allowed());
        self.cache.set(1, ("Ann".into(), 42)).await.unwrap();
        self.cache.get_or_load(2, async |_| std::io::Result::Ok(None)).await.unwrap();
        self.cache.invalidate(&3).await.unwrap();
        for filter in &self.filters {
            filter.rebuild(0..10_u64).await.unwrap();
            filter.add(10_u64).await.unwrap();
        }
    }
}

fn pair() -> (u64, IpAddr) {
    (7, IpAddr::from([192, 0, 2, 1]))
}

/// Each line's command, key and further words.
fn lines() -> impl Iterator<Item = (&'static str, &'static str, Vec<Vec<u8>>)> {
    let bytes = |word: &str| match word.strip_prefix("0x") {
        Some(hex) => (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
            .collect(),
        None => word.as_bytes().to_vec(),
    };
    FIXTURE.lines().map(move |line| {
        let mut words = line.split(' ');
        (words.next().unwrap(), words.next().unwrap(), words.map(bytes).collect())
    })
}

/// Adds `by` to a time of seven little-endian bytes.
fn shift(time: &mut [u8], by: u64) {
    let mut whole = [0; 8];
    whole[..7].copy_from_slice(time);
    time.copy_from_slice(&u64::from_le_bytes(whole).wrapping_add(by).to_le_bytes()[..7]);
}

/// Loads the fixture as if it had been written to this server just now.
fn restore(server: &RedisServer) {
    let age = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64).wrapping_sub(WRITTEN);
    let id: String = server.query::<InfoDict>("INFO replication").get("master_replid").unwrap();
    for (command, key, mut words) in lines() {
        match key.split(':').nth(2).unwrap() {
            "bucket" => shift(&mut words[0][..7], age.wrapping_mul(1_000)),
            "cache" => shift(&mut words[0][1..8], age),
            "filter" if command == "HSET" => {
                words.extend([b"built_on".to_vec(), id.clone().into_bytes()])
            }
            _ => {}
        }
        Cmd::new().arg(command).arg(key).arg(words).exec(&mut server.connection()).unwrap();
        server.run(&format!("EXPIRE {key} 3600"));
    }
}

#[tokio::test]
async fn released_values_are_read_whole() {
    let server = RedisServer::start();
    restore(&server);
    let Parts { limiter, cache, filters, lock } = Parts::on(&server);
    assert_eq!(limiter.check("ann").await.unwrap().remaining(), 1);
    assert_eq!(limiter.check(pair()).await.unwrap().remaining(), 0);

    let loaded = || ("loaded".to_owned(), 0);
    for (key, expected) in [(1, Some(("Ann".into(), 42))), (2, None), (3, Some(loaded()))] {
        let found = cache.get_or_load(key, async move |_| std::io::Result::Ok(Some(loaded())));
        assert_eq!(found.await.unwrap(), expected, "key {key}");
    }
    for filter in &filters {
        assert_eq!(filter.state().await, FilterState::Ready);
        for id in 0..30_u64 {
            assert_eq!(filter.might_contain(id).await, id <= 10, "id {id}");
        }
    }
    assert_eq!(lock.try_acquire("job").await.unwrap().unwrap().fence(), FENCE + 2);
}

/// Equal values mean that a released replica reads what a newer one writes.
#[tokio::test]
async fn the_same_calls_store_the_same_values_but_for_their_times() {
    let server = RedisServer::start();
    let parts = Parts::on(&server);
    parts.write().await;
    let fence = parts.lock.try_acquire("job").await.unwrap().unwrap().fence();
    let mut redis = server.connection();
    for (command, key, words) in lines() {
        let mut value = || redis.get::<_, Vec<u8>>(key).unwrap();
        match (key.split(':').nth(2).unwrap(), command) {
            // The backlog differs by the microseconds between the checks, which its last three bytes do not show.
            ("bucket", _) => assert_eq!(value()[11..], words[0][11..], "{key}"),
            ("cache", _) => {
                assert_eq!((value()[0], &value()[8..]), (words[0][0], &words[0][8..]), "{key}")
            }
            ("filter", "SET") => assert_eq!(value(), words[0], "{key}"),
            ("filter", "HSET") => {
                let label = words.chunks(2).find(|field| field[0] == b"table").unwrap();
                assert_eq!(redis.hget::<_, _, Vec<u8>>(key, "table").unwrap(), label[1]);
            }
            ("filter", _) => {
                assert_eq!(redis.zrange::<_, Vec<Vec<u8>>>(key, 0, -1).unwrap(), words[1..])
            }
            ("lock", _) => assert_eq!(value(), fence.to_string().as_bytes()),
            // A load's counter has the lifetime of a lease, and is of the same form as a lock's.
            (kind, _) => assert_eq!(kind, "cache-lock"),
        }
    }
}
