//! Damaged replies from Redis, and damaged values in it.

use limiter_core::{Redis, RedisLimiter};
use limiter_testkit::redis::{Commands, Connection};
use limiter_testkit::{Fault, RedisServer};

use super::mutator::Fuzzer;
use crate::support::shared::*;
use crate::support::{HOUR, ms, token};

const BURST: u64 = 10;

fn limiter(redis: &Redis) -> RedisLimiter {
    RedisLimiter::new(redis, "api", token(1, HOUR, BURST)).unwrap()
}

/// Overwrites one of the eight-byte windows of `sample` with an awkward number.
fn with_odd_double(fuzzer: &mut Fuzzer, sample: &[u8], offsets: &[usize]) -> Vec<u8> {
    let odd = [0.0, -1.0, 5e-324, 0.999_999_999, 9e15, f64::MAX, f64::INFINITY, f64::NAN];
    let mut bytes = sample.to_vec();
    for at in offsets {
        if fuzzer.rng.bool() {
            bytes[*at..][..8].copy_from_slice(&fuzzer.rng.choice(odd).unwrap().to_le_bytes());
        }
    }
    bytes
}

/// Puts `junk` at `key`, now and then as another type of value.
fn plant(fuzzer: &mut Fuzzer, raw: &mut Connection, key: &str, junk: &[u8]) {
    let () = raw.del(key).unwrap();
    let () =
        if fuzzer.rng.u8(..8) == 0 { raw.rpush(key, junk) } else { raw.set(key, junk) }.unwrap();
}

#[tokio::test]
async fn a_damaged_reply_ends_in_a_decision_within_the_quota() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let mut fuzzer = Fuzzer::new(40);
    while fuzzer.goes_on() {
        proxy.set(Fault::None);
        let config = strict(proxy.url()).timeout(ms(50)).on_outage(limiter_core::OnOutage::Local);
        let redis = Redis::new(config).unwrap();
        let limiter = limiter(&redis);
        let ready = async || redis.ready().await.is_ok();
        limiter_testkit::eventually_async("Redis is in use", PATIENCE, ready).await;

        let doubles = with_odd_double(&mut fuzzer, &[0; 24], &[0, 8, 16]);
        let reading = [b"$24\r\n", &doubles[..], b"\r\n"].concat();
        let entry = b"*4\r\n:1\r\n:1000\r\n:2000\r\n$1\r\n\x07\r\n";
        // No redirections: a damaged address must never be dialled.
        let others: [&[u8]; 5] =
            [entry, b":1\r\n", b"$-1\r\n", b"-NOSCRIPT No\r\n", b"%1\r\n+a\r\n,1\r\n"];
        let reply =
            if fuzzer.rng.bool() { fuzzer.bytes(&[reading]) } else { fuzzer.bytes(&others) };
        proxy.set(Fault::Answer(reply));

        let calls = async {
            #[cfg(feature = "cache")]
            if fuzzer.rng.u8(..3) == 0 {
                let rows = stored::cache(&redis).deadline(ms(200)).build().unwrap();
                drop(rows.get_or_load(7, stored::load).await);
            }
            limiter.check("ann").await.unwrap()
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
    let mut fuzzer = Fuzzer::new(300);
    while fuzzer.goes_on() {
        let odd = with_odd_double(&mut fuzzer, &paced, &[14, 22, 30, 38]);
        let junk = fuzzer.bytes(&[&good[..], &odd[..good.len()], &odd]);
        plant(&mut fuzzer, &mut raw, &key, &junk);
        let decision = limiter.check("ann").await.unwrap();
        if ![good.len(), paced.len()].contains(&junk.len()) {
            assert_eq!(decision.remaining(), BURST - 1);
            assert!(raw.ttl::<_, i64>(&key).unwrap() > 0, "the junk was replaced");
        }
        if !decision.is_allowed() {
            assert!(decision.retry_after().is_some());
            limiter.reset("ann").await.unwrap();
            assert!(limiter.check("ann").await.unwrap().is_allowed());
        }
    }
}

#[cfg(feature = "cache")]
mod stored {
    use limiter_core::{Cache, CacheBuilder, Filter, FilterError};

    use super::*;

    type Row = Vec<(String, Option<u64>)>;

    pub(super) fn cache(redis: &Redis) -> CacheBuilder<u64, Row> {
        Cache::builder("rows", HOUR).redis(redis)
    }

    pub(super) async fn load(id: u64) -> std::io::Result<Option<Row>> {
        Ok(Some(vec![("ann".into(), Some(id)), ("bob".into(), None)]))
    }

    #[tokio::test]
    async fn a_damaged_cache_entry_is_a_value_or_a_miss() {
        let server = RedisServer::start();
        let (redis, mut raw) = (Redis::new(strict(server.url())).unwrap(), server.connection());
        let replica = || cache(&redis).deadline(PATIENCE).build().unwrap();
        let row = replica().get_or_load(7, load).await.unwrap();
        let key = server.query::<Vec<String>>("KEYS *:cache:*").remove(0);
        let good: Vec<u8> = raw.get(&key).unwrap();
        let endless = [&good[..8], b"\xdd\xff\xff\xff\xff"].concat();
        let mut fuzzer = Fuzzer::new(100);
        while fuzzer.goes_on() {
            let junk = fuzzer.bytes(&[&good, &good, &endless]);
            let () = raw.flushdb().unwrap();
            plant(&mut fuzzer, &mut raw, &key, &junk);
            let _: bool = raw.expire(&key, 3_600).unwrap();
            let cache = replica();
            cache.get_or_load(7, load).await.unwrap();
            cache.invalidate(&7).await.unwrap();
            assert_eq!(cache.get_or_load(7, load).await.unwrap(), row);
        }
    }

    #[tokio::test]
    async fn foreign_data_in_a_filters_keys_counts_as_eviction() {
        let server = RedisServer::start();
        let redis = Redis::new(strict(server.url())).unwrap();
        let filter = Filter::shared_bloom(&redis, "ids", 10, 0.01).unwrap();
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
    async fn a_damaged_filter_begins_no_outage_and_a_rebuild_mends_it() {
        let server = RedisServer::start();
        let (redis, mut raw) = (Redis::new(strict(server.url())).unwrap(), server.connection());
        let limiter = limiter(&redis);
        let mut fuzzer = Fuzzer::new(150);
        while fuzzer.goes_on() {
            let () = raw.flushdb().unwrap();
            let new = if fuzzer.rng.bool() { Filter::shared_bloom } else { Filter::shared_cuckoo };
            let filter = new(&redis, "ids", 10, 0.01).unwrap();
            filter.rebuild(0..5_u64).await.unwrap();
            let state = server.query::<Vec<String>>("KEYS *:state").remove(0);
            let label: String = raw.hget(&state, "table").unwrap();
            let part = fuzzer.rng.choice(["table", "next", "journal", "state"]).unwrap();
            let junk = fuzzer.bytes(&[&label[..], &label, "bloom:0:1", "cuckoo:0:2", "1700000000"]);
            if fuzzer.rng.u8(..3) == 0 {
                plant(&mut fuzzer, &mut raw, &state.replace("state", part), &junk);
            } else {
                let field = fuzzer.rng.choice(["table", "table", "next", "began", "built_on"]);
                let () = raw.hset(&state, field.unwrap(), junk).unwrap();
            }
            filter.might_contain(7_u64).await;
            // A damaged cuckoo table may be full.
            assert!(!matches!(filter.add(7_u64).await, Err(FilterError::Store(_))));
            assert!(!matches!(filter.remove(8_u64).await, Err(FilterError::Store(_))));
            limiter.peek("ann").await.unwrap();
            filter.rebuild(0..5_u64).await.unwrap();
            assert!(filter.might_contain(3_u64).await);
        }
    }
}
