//! How replicas count each other, and what that costs Redis.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use limiter_core::{Redis, RedisLimiter, StoreConfig};
use limiter_testkit::redis::{self, InfoDict};
use limiter_testkit::{Fault, Logs, RedisServer, eventually_async, rerun_this_test};
use tokio::time::sleep;

use crate::support::shared::*;
use crate::support::{HOUR, SECOND, ms, token};

/// A replica that enforces `limits`.
struct Service {
    redis: Redis,
    limiters: Vec<RedisLimiter>,
}

impl Service {
    fn new(config: StoreConfig, limits: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut service = Self { redis: Redis::new(config).unwrap(), limiters: Vec::new() };
        limits.into_iter().for_each(|name| service.add(name.as_ref()));
        service
    }

    fn add(&mut self, name: &str) {
        self.limiters.push(RedisLimiter::new(&self.redis, name, token(1, HOUR, 40)).unwrap());
    }

    fn sizes(&self) -> Vec<u64> {
        self.limiters.iter().map(RedisLimiter::replicas).collect()
    }

    async fn until_sizes(&self, sizes: &[u64]) {
        let what = format!("the fleets have {sizes:?} replicas");
        eventually_async(&what, PATIENCE, async || self.sizes() == sizes).await;
    }
}

/// Settings that differ for each `process`, so that the replicas share nothing but Redis.
fn apart(url: String, process: u64) -> StoreConfig {
    strict(url).timeout(PATIENCE + ms(process))
}

fn many_limits() -> impl Iterator<Item = String> {
    (0..1_000).map(|n| format!("limit-{n}"))
}

/// A replica in a process of its own, which exits cleanly when its input ends.
struct Process(Child);

impl Process {
    const URL: &str = "LIMITER_TEST_REPLICA_URL";

    /// Runs the calling test again in a child, which must begin with [`Self::serve_if_child`].
    fn start(server: &RedisServer) -> Self {
        let mut command = rerun_this_test();
        command.env(Self::URL, server.url());
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }

    fn serve_if_child() {
        if let Ok(url) = env::var(Self::URL) {
            let service = Service::new(strict(url), ["api", "child"]);
            io::read_to_string(io::stdin()).unwrap();
            drop(service);
            std::process::exit(0);
        }
    }
}

#[tokio::test]
async fn a_replica_stops_counting_at_once_on_a_clean_exit_and_within_3_s_of_a_crash() {
    Process::serve_if_child();
    let server = RedisServer::start();
    let service = Service::new(strict(server.url()), ["api"]);
    let [mut exits, mut crashes] = [(); 2].map(|()| Process::start(&server));
    service.until_sizes(&[3]).await;

    assert!(exits.0.wait().unwrap().success());
    service.redis.ready().await.unwrap();
    assert_eq!(service.sizes(), [2]);

    crashes.0.kill().unwrap();
    crashes.0.wait().unwrap();
    let crashed = Instant::now();
    service.until_sizes(&[1]).await;
    println!("a crash was noticed after {:?}", crashed.elapsed());
    assert!(crashed.elapsed() < 4 * SECOND, "3 s, and one more for a loaded machine");
}

#[tokio::test]
async fn an_outage_just_after_a_rolling_restart_divides_the_quota_by_four() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let start = |process| Service::new(apart(proxy.url(), process), ["api"]);
    let mut fleet = [0, 1, 2, 3].map(start);
    for (process, service) in (4..).zip(&mut fleet) {
        let successor = start(process);
        successor.redis.ready().await.unwrap();
        *service = successor;
    }
    for service in &fleet {
        service.redis.ready().await.unwrap();
    }
    proxy.set(Fault::Refuse);
    assert_eq!(fleet.each_ref().map(Service::sizes), [[4]; 4]);
}

#[tokio::test]
async fn replicas_count_each_other_through_a_redis_that_is_too_slow_for_requests() {
    let ((_server, proxy), logs) = (behind_proxy(Fault::Delay(ms(150))), Logs::all_threads());
    let start = |process: u64| {
        Service::new(StoreConfig::url(proxy.url(), "shop").timeout(ms(100 + process)), ["api"])
    };
    let first = start(0);
    let is_named = |line: &str| {
        [&proxy.addr().to_string(), "unavailable", "store.timeout"].iter().all(|p| line.contains(p))
    };
    let logged = async || logs.text().lines().any(is_named);
    eventually_async("the log names the setting", PATIENCE, logged).await;

    let fleet = [first, start(1), start(2), start(3)];
    let mut passed = 0;
    for service in &fleet {
        service.until_sizes(&[4]).await;
        let limiter = &service.limiters[0];
        eventually_async("Redis is skipped", PATIENCE, async || skips_redis(limiter)).await;
        passed += passes(limiter, "ann", 50).await;
    }
    assert_eq!(passed, 40);
}

#[tokio::test]
async fn no_fleet_shrinks_while_replicas_sign_in_again() {
    let (server, proxy) = behind_proxy(Fault::None);
    let near = Service::new(strict(server.url()), ["api"]);
    let _far = [["api", "a"], ["api", "b"]].map(|names| Service::new(strict(proxy.url()), names));
    let faults: [&dyn Fn(); 2] = [&|| server.restart(), &|| server.run("FLUSHALL")];
    for forget in faults {
        let all_are_in = async || server.query::<Vec<String>>("KEYS *group-replicas*").len() == 3;
        eventually_async("all have signed in", PATIENCE, all_are_in).await;
        near.until_sizes(&[3]).await;
        proxy.set(Fault::Refuse);
        forget();
        eventually_async("one is back", PATIENCE, async || near.redis.ready().await.is_ok()).await;
        near.redis.ready().await.unwrap();
        assert_eq!(near.sizes(), [3]);
        proxy.set(Fault::None);
    }
}

#[tokio::test]
async fn each_limit_has_the_replicas_that_enforce_it() {
    let server = RedisServer::start();
    let shop = Service::new(apart(server.url(), 0), ["api", "cart"]);
    let mut second_gate = Service::new(apart(server.url(), 0), ["login"]);
    let _shop = Service::new(apart(server.url(), 1), ["cart", "API"]);
    let mut blog = Service::new(apart(server.url(), 2), ["api", "comments"]);
    shop.until_sizes(&[3, 2]).await;
    blog.until_sizes(&[3, 1]).await;
    second_gate.until_sizes(&[1]).await;

    second_gate.add("cart");
    blog.limiters.remove(0);
    shop.until_sizes(&[2, 3]).await;
    second_gate.until_sizes(&[1, 3]).await;
    for key in server.query::<Vec<String>>("KEYS *{fleet}") {
        assert_ne!(server.query::<i64>(&format!("TTL {key}")), -1, "{key} never expires");
    }
}

#[tokio::test]
async fn a_limit_that_is_added_during_an_outage_starts_from_the_known_fleet() {
    let (_server, proxy) = behind_proxy(Fault::None);
    let [mut service, _other] = [0, 1].map(|n| Service::new(apart(proxy.url(), n), ["api"]));
    service.until_sizes(&[2]).await;
    proxy.set(Fault::Refuse);
    service.add("new");
    assert_eq!(service.sizes(), [2, 2]);
    proxy.set(Fault::None);
    service.until_sizes(&[2, 1]).await;
}

#[tokio::test]
async fn idle_upkeep_is_under_one_call_a_second_whatever_the_number_of_limits() {
    let server = RedisServer::start();
    let gates = [(); 2].map(|()| Service::new(strict(server.url()), many_limits()));
    gates[0].until_sizes(&[2; 1_000]).await;
    gates[0].redis.ready().await.unwrap();
    // The early heartbeat that the last limit asked for is not part of being idle.
    sleep(SECOND).await;

    let began = Instant::now();
    server.run("CONFIG RESETSTAT");
    sleep(11 * SECOND).await;
    let (stats, seconds) = (server.query::<InfoDict>("INFO all"), began.elapsed().as_secs_f64());
    let calls = |command| {
        let line = stats.get::<String>(&format!("cmdstat_{command}"))?;
        line.split(['=', ',']).nth(1)?.parse::<f64>().ok()
    };
    let calls = calls("eval").unwrap_or(0.0) + calls("evalsha").unwrap_or(0.0);
    let commands: f64 = stats.get("total_commands_processed").unwrap();
    println!("{calls} calls and {commands} commands in {seconds:.1} s");
    assert!(calls > 0.0 && calls < seconds && commands < 12.0 * seconds);
    assert_eq!(gates[1].sizes(), [2; 1_000]);
}

#[tokio::test]
async fn replicas_that_count_in_per_limit_sets_and_newer_ones_count_each_other() {
    let server = RedisServer::start();
    let service = Service::new(strict(server.url()), many_limits());
    service.redis.ready().await.unwrap();
    assert_eq!(server.query::<Vec<String>>("KEYS *:fleet:*"), [""; 0]);

    let keys = Vec::from_iter(many_limits().map(|name| format!("shop:v1:fleet:{name}:{{fleet}}")));
    let older_heartbeat = "local sizes = {}
        for index, key in ipairs(KEYS) do
          redis.call('ZADD', key, redis.call('TIME')[1], 'older')
          redis.call('EXPIRE', key, 6)
          redis.call('ZREMRANGEBYSCORE', key, '-inf', '(' .. redis.call('TIME')[1] - 5)
          redis.call('ZREMRANGEBYSCORE', key, '(' .. redis.call('TIME')[1], '+inf')
          sizes[index] = redis.call('ZCARD', key)
        end
        return sizes";
    let both_count_two = async || {
        sleep(ms(500)).await;
        let call = redis::cmd("EVAL").arg((older_heartbeat, keys.len(), &keys)).clone();
        let older: Vec<u64> = call.query(&mut server.connection()).unwrap();
        older == [2; 1_000] && service.sizes() == older
    };
    eventually_async("both count two", PATIENCE, both_count_two).await;
    service.until_sizes(&[1; 1_000]).await;
    assert_eq!(server.query::<Vec<String>>("KEYS *:fleet:*"), [""; 0]);
}

#[tokio::test]
async fn dropping_handles_waits_for_a_frozen_redis_briefly_and_once() {
    let server = RedisServer::start();
    let services = [(); 20].map(|()| Service::new(strict(server.url()), ["api"]));
    services[0].until_sizes(&[20]).await;
    server.freeze();
    let began = Instant::now();
    drop(services);
    assert!(began.elapsed() < Duration::from_secs(2), "{:?}", began.elapsed());
}
