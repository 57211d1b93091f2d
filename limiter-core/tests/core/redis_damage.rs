//! Damaged replies from Redis, and damaged values in it. `scripts/fuzz` searches for more of the latter.

use limiter_core::{CalendarUnit, Limiter, OnOutage, Quota, Redis, RedisLimiter};
use limiter_testkit::redis::Commands;
use limiter_testkit::{Fault, RedisServer, avoid_period_end, eventually_async};

use crate::support::shared::*;
use crate::support::{HOUR, ms, token};

const BURST: u64 = 10;
const ODD_NUMBERS: [f64; 8] =
    [0.0, -1.0, 5e-324, 0.999_999_999, 9e15, f64::MAX, f64::INFINITY, f64::NAN];

fn limiter(redis: &Redis) -> RedisLimiter {
    RedisLimiter::new(redis, "api", token(1, HOUR, BURST)).unwrap()
}

/// `sample`, with each odd number at each of `offsets` in turn.
fn with_odd_numbers(sample: &[u8], offsets: &[usize]) -> Vec<Vec<u8>> {
    let with =
        |at: usize, odd: f64| [&sample[..at], &odd.to_le_bytes(), &sample[at + 8..]].concat();
    offsets.iter().flat_map(|at| ODD_NUMBERS.map(|odd| with(*at, odd))).collect()
}

#[tokio::test]
async fn a_damaged_reply_ends_in_a_decision_within_the_quota() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let readings = with_odd_numbers(&[0; 24], &[0, 8, 16]).into_iter();
    let readings = readings.map(|numbers| [b"$24\r\n", &numbers[..], b"\r\n"].concat());
    let others: [&[u8]; 9] = [
        b"*4\r\n:1\r\n:1000\r\n:2000\r\n$1\r\n\x07\r\n",
        b":1\r\n",
        b"$-1\r\n",
        b"$3\r\nabc\r\n",
        b"$99999999999999999999\r\n",
        b"*4294967296\r\n",
        b"-NOSCRIPT No\r\n",
        b"%1\r\n+a\r\n,1\r\n",
        b"\xff\0",
    ];
    for reply in readings.chain(others.map(Vec::from)) {
        proxy.set(Fault::None);
        let redis =
            Redis::new(strict(proxy.url()).timeout(ms(50)).on_outage(OnOutage::Local)).unwrap();
        let limiter = limiter(&redis);
        eventually_async("Redis is in use", PATIENCE, async || redis.ready().await.is_ok()).await;
        proxy.set(Fault::Answer(reply));

        let calls = async {
            #[cfg(feature = "cache")]
            let rows = limiter_core::Cache::builder("rows", HOUR)
                .redis(&redis)
                .deadline(ms(200))
                .build()
                .unwrap();
            let decision = limiter.check("ann").await.unwrap();
            #[cfg(feature = "cache")]
            drop(rows.get_or_load(7, async |id: u64| std::io::Result::Ok(Some(id))).await);
            decision
        };
        let decision = tokio::time::timeout(PATIENCE, calls).await.unwrap();
        assert!(decision.remaining() < BURST);
        assert_eq!(decision.is_allowed(), decision.retry_after().is_none());
    }
}

#[tokio::test]
async fn a_damaged_bucket_is_full_or_in_a_debt_that_a_reset_ends() {
    let server = RedisServer::start();
    let (limiter, mut raw) =
        (limiter(&Redis::new(strict(server.url())).unwrap()), server.connection());
    limiter.check("ann").await.unwrap();
    let key = bucket_keys(&server).remove(0);
    let good: Vec<u8> = raw.get(&key).unwrap();
    let paced = [&good[..], &1_f64.to_le_bytes()].concat();
    for junk in [&b""[..], b"junk", &good[1..], &paced[1..]] {
        let () = raw.set(&key, junk).unwrap();
        assert_eq!(limiter.check("ann").await.unwrap().remaining(), BURST - 1);
        assert!(raw.ttl::<_, i64>(&key).unwrap() > 0, "the junk was replaced");
    }
    for junk in
        [with_odd_numbers(&good, &[14, 22, 30]), with_odd_numbers(&paced, &[14, 22, 30, 38])]
            .concat()
    {
        let () = raw.set(&key, junk).unwrap();
        let decision = limiter.check("ann").await.unwrap();
        assert_eq!(decision.is_allowed(), decision.retry_after().is_none());
        limiter.reset("ann").await.unwrap();
        assert!(limiter.check("ann").await.unwrap().is_allowed());
    }
}

#[cfg(feature = "filters")]
#[tokio::test]
async fn foreign_data_in_a_filters_keys_counts_as_eviction() {
    let server = RedisServer::start();
    let redis = Redis::new(strict(server.url())).unwrap();
    let filter = limiter_core::Filter::shared_bloom(&redis, "ids", 10, 0.01).unwrap();
    filter.rebuild(0..5_u64).await.unwrap();
    let stem = server.query::<Vec<String>>("KEYS *:state").remove(0).replace(":state", "");
    for damage in [
        "RPUSH @:state x",
        "RPUSH @:table x",
        "RPUSH @:journal x",
        "HSET @:state began soon",
        "HSET @:state table bloom:16:0",
        "HSET @:state table bloom:16:100000",
        "HSET @:state table cuckoo:16:2",
    ] {
        let damage = damage.replace('@', &stem);
        if let Some(rest) = damage.strip_prefix("RPUSH") {
            server.run(&format!("DEL{}", rest.trim_end_matches(" x")));
        }
        server.run(&damage);
        filter.add(7_u64).await.expect(&damage);
        for id in [0, 1, 2, 3, 4, 7_u64] {
            assert!(filter.might_contain(id).await, "{damage}");
        }
        filter.rebuild(0..5_u64).await.expect(&damage);
        assert!(!filter.might_contain(1_000_u64).await, "{damage}");
    }
}

#[tokio::test]
async fn a_damaged_tally_fails_no_call_and_a_reset_mends_it() {
    let server = RedisServer::start();
    let (redis, mut raw) = (Redis::new(strict(server.url())).unwrap(), server.connection());
    for quota in
        [Quota::sliding_window(9, HOUR), Quota::calendar(9, CalendarUnit::Year)].map(Result::unwrap)
    {
        avoid_period_end(Limiter::new(quota).check(()).reset_after()).await;
        let limiter = RedisLimiter::new(&redis, "api", quota).unwrap();
        limiter.check("ann").await.unwrap();
        let key = server
            .query::<Vec<String>>("KEYS *:api:*")
            .into_iter()
            .find(|key| key.contains(":window:") || key.contains(":calendar:"))
            .unwrap();
        let good: Vec<u8> = raw.get(&key).unwrap();
        let twice = [&good[..16], &good].concat();
        for junk in [
            with_odd_numbers(&good, &[0, 8, 16, 24, 32]),
            with_odd_numbers(&twice, &[0, 8, 16, 24, 32]),
        ]
        .concat()
        {
            let () = raw.set(&key, &junk).unwrap();
            limiter.check("ann").await.unwrap_or_else(|error| panic!("{error}: {junk:?}"));
            limiter.reset("ann").await.unwrap();
            assert_eq!(limiter.peek("ann").await.unwrap().remaining(), 9);
        }
    }
}
