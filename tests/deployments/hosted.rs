//! What hosted services and proxies do differently, played by real servers and stand-ins.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use futures_util::future::join_all;
use limiter_testkit::redis::{self, Value};
use limiter_testkit::{
    Cluster, Command, Fault, FaultProxy, RedisServer, StandIn, eventually_async,
};
use limiter_tower::{Filter, Lock, Quota, Redis, RedisLimiter, StoreConfig, StoreErrorKind};
use mlua::IntoLua;

use crate::support::*;

fn at(url: String) -> StoreConfig {
    StoreConfig::url(url, PREFIX)
}

/// One address for all slots, which refuses a call with keys of several.
async fn sharded_endpoint() -> RedisServer {
    let server = RedisServer::start_with(&["--cluster-enabled", "yes"]);
    let slots = Vec::from_iter((0..16_384).map(|slot| slot.to_string()));
    server.run(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
    let serves = async || server.query::<String>("CLUSTER INFO").contains("state:ok");
    eventually_async("the node serves", PATIENCE, serves).await;
    server
}

/// From a store's first call, 20 keys with a burst of 5 pass exactly that.
async fn assert_many_keys_are_exact(config: StoreConfig) {
    let limiter = limiter(&store(config), 5);
    let keys = Vec::from_iter((0..20).map(|key| key.to_string()));
    for expected in [3, 2, 0] {
        assert_eq!(join_all(keys.iter().map(|key| passes(&limiter, key, 3))).await, [expected; 20]);
    }
}

#[tokio::test]
async fn limits_are_exact_on_one_endpoint_with_slots() {
    let server = sharded_endpoint().await;
    assert_many_keys_are_exact(at(server.url())).await;
    assert_shares(at(server.url())).await;

    let rules = "limits.each = { rate = '3/day', key = 'query:id' }
                 limits.all = { rate = '5/day', key = 'global' }
                 routes.'*'.limits = ['each', 'all']";
    let site = Site::new(&format!("url = '{}'", server.url()), rules);
    assert_eq!((site.drain("/?id=1").await, site.passes("/?id=2", 2).await), (3, 2));
    assert_eq!(site.status("/?id=3").await, 429);
}

#[tokio::test]
async fn all_else_works_on_one_endpoint_with_slots_from_the_first_call() {
    let server = sharded_endpoint().await;
    // Each timeout makes another store, which has yet to learn of the slots.
    let new = |number| {
        let config = strict(at(server.url())).timeout(PATIENCE + Duration::from_secs(number));
        Redis::new(config).unwrap()
    };
    let writer = cache(&new(1));
    for set in join_all((0..20).map(|key| writer.set(key, key + 1))).await {
        set.unwrap();
    }
    let reader = cache(&new(2));
    assert_eq!(
        join_all((0..20).map(|key| cached(&reader, key))).await,
        Vec::from_iter((1..21).map(Some))
    );

    let lock = Lock::new(&new(3), "jobs").unwrap();
    let guards = join_all((0..40).map(|key| lock.try_acquire(key % 20))).await;
    assert_eq!(guards.iter().filter(|guard| guard.as_ref().unwrap().is_some()).count(), 20);

    let redis = new(4);
    let filters = ["a", "b"].map(|name| Filter::shared_cuckoo(&redis, name, 100, 0.01).unwrap());
    for rebuilt in join_all(filters.iter().map(|filter| filter.rebuild([1]))).await {
        rebuilt.unwrap();
    }
    let answers = filters.iter().flat_map(|filter| [1, 2].map(|id| filter.might_contain(id)));
    assert_eq!(join_all(answers).await, [true, false, true, false]);

    let places = RedisLimiter::new(&new(5), "places", Quota::concurrency(1).unwrap()).unwrap();
    let permits = join_all((0..40).map(|key| places.acquire(key % 20))).await;
    assert_eq!(permits.iter().flatten().count(), 20);
}

/// Like Envoy: `SCRIPT` goes to every shard, and a script's call to the shard of its first key.
fn sharding_proxy(shards: &[RedisServer], honours_tags: bool) -> StandIn {
    let clients = Vec::from_iter(shards.iter().map(|own| redis::Client::open(own.url()).unwrap()));
    StandIn::start(move || {
        let mut shards = Vec::from_iter(clients.iter().flat_map(redis::Client::get_connection));
        move |command: Command| {
            let Some(([key, ..], _)) = command.script_inputs() else {
                return shards.iter_mut().map(|shard| command.send(shard)).reduce(Option::and)?;
            };
            let tag = key.split(|byte| b"{}".contains(byte)).nth(1).filter(|_| honours_tags);
            let mut hasher = DefaultHasher::new();
            tag.unwrap_or(key).hash(&mut hasher);
            let shard = (hasher.finish() as usize).checked_rem(shards.len())?;
            command.send(&mut shards[shard])
        }
    })
}

#[tokio::test]
async fn a_proxy_that_routes_by_the_first_key_is_refused_before_any_charge() {
    let shards = [(); 2].map(|()| RedisServer::start());
    for honours_tags in [false, true] {
        let proxy = sharding_proxy(&shards, honours_tags);
        let error = limiter(&store(at(proxy.url())), 5).check("ann").await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Unsupported, "{error}");
        assert_eq!(refusal(at(proxy.url()), "shards by key").await, error);
    }
    assert!(shards.iter().all(|shard| shard.query::<Vec<String>>("KEYS *:bucket:*").is_empty()));
}

#[tokio::test]
async fn a_sharding_proxy_is_exact_with_one_shard_and_leaves_no_trace_of_its_trial() {
    let shards = [RedisServer::start()];
    let proxy = sharding_proxy(&shards, false);
    assert_many_keys_are_exact(at(proxy.url())).await;
    let is_clean = async || shards[0].query::<Vec<String>>("KEYS *:probe:reach:*").is_empty();
    eventually_async("the trial's keys are deleted", Duration::from_secs(4), is_clean).await;
}

#[tokio::test]
async fn a_server_that_forbids_the_clock_in_scripts_is_named() {
    let server = RedisServer::start();
    let stand_in = StandIn::forbidding_in_scripts("TIME", &server);
    assert_eq!(
        refusal(at(stand_in.url()), "forbids time").await.kind(),
        StoreErrorKind::Unsupported
    );
}

/// Runs the script `call` here, and sends each of its commands by itself, as Garnet does by default.
fn run_piecemeal(call: &Command, server: &mut redis::Connection) -> mlua::Result<i64> {
    let (lua, (keys, args)) = (mlua::Lua::new(), call.script_inputs().unwrap());
    let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
    lua.globals().set("KEYS", Vec::from_iter(keys.iter().map(text)))?;
    lua.globals().set("ARGV", Vec::from_iter(args.iter().map(text)))?;
    lua.scope(|scope| {
        let call_redis = scope.create_function_mut(|lua, words: mlua::Variadic<String>| {
            match Command(words.into_iter().map(String::into_bytes).collect()).send(server) {
                Some(Value::Int(number)) => number.into_lua(lua),
                Some(list @ Value::Array(_)) => {
                    redis::from_redis_value::<Vec<Option<String>>>(list).unwrap().into_lua(lua)
                }
                _ => true.into_lua(lua),
            }
        })?;
        lua.globals().set("redis", lua.create_table_from([("call", call_redis)])?)?;
        Ok(lua.load(&call.0[1]).eval::<Option<i64>>()?.unwrap_or_default())
    })
}

#[tokio::test]
async fn a_server_whose_scripts_are_not_atomic_is_named() {
    let server = RedisServer::start();
    let client = redis::Client::open(server.url()).unwrap();
    let stand_in = StandIn::start(move || {
        let mut server = client.get_connection().ok();
        // The long scripts need libraries that only Redis has, so it runs those itself.
        move |command: Command| match command.is("EVAL") && command.0[1].len() < 1_000 {
            true => run_piecemeal(&command, server.as_mut()?).ok().map(Value::Int),
            false => command.send(server.as_mut()?),
        }
    });
    let redis = store(at(stand_in.url()));
    let error = refusal(at(stand_in.url()), "run into each other").await;
    assert_eq!(error.kind(), StoreErrorKind::Unsupported);
    assert_eq!(limiter(&redis, 5).check("ann").await.unwrap_err(), error);
}

#[tokio::test]
async fn nodes_that_are_announced_without_a_host_are_found() {
    let cluster = Cluster::on_separate_hosts();
    for node in cluster.nodes() {
        // Redis 6.2 lacks this setting, and always announces addresses.
        let mut prefer = redis::cmd("CONFIG");
        let prefers = prefer
            .arg(("SET", "cluster-preferred-endpoint-type", "hostname"))
            .exec(&mut node.connection());
        let slots = format!("{:?}", node.query::<Value>("CLUSTER SLOTS"));
        assert_eq!(slots.contains('?'), prefers.is_ok(), "{slots}");
    }
    let config = StoreConfig::cluster([cluster.masters()[0].url()], PREFIX);
    assert_many_keys_are_exact(config.clone()).await;

    cluster.masters().iter().for_each(|node| node.run("FLUSHALL"));
    let limiter = limiter(&store(config), 10);
    assert_eq!(passes(&limiter, "ann", 2).await, 2);
    let slot = cluster.slot_of(&cluster.keys("*:bucket:*")[0]);
    let moving = cluster.begin_move(slot);
    while moving.move_one_key() {}
    assert_eq!(passes(&limiter, "ann", 2).await, 2);
    moving.finish();
    cluster.move_slot(slot);
    assert_eq!(passes(&limiter, "ann", 10).await, 6);
}

#[tokio::test]
async fn a_caches_connections_leave_a_demoted_master_that_the_probes_have_left() {
    let [old, new] = [(); 2].map(|()| RedisServer::start());
    let name = FaultProxy::start(old.addr());
    let redis = store(at(name.url()));
    redis.ready().await.unwrap();
    let upkeep: String = old.query("CLIENT LIST");
    let rows = cache(&redis);
    rows.set(1, 1).await.unwrap();
    assert_eq!(cached(&rows, 2).await, None);

    // Only the first connection, which sends the probes, finds the new master by itself.
    name.point_at(new.addr());
    old.run(&format!("CLIENT KILL ID {}", upkeep.lines().filter_map(client_id).min().unwrap()));
    eventually_async("the new master is probed", PATIENCE, async || {
        redis.ready().await.is_ok() && calls_to(&new) > 0
    })
    .await;
    // The old master gets nothing from the new one, so a read from it would show.
    let nobody = FaultProxy::start(new.addr());
    nobody.set(Fault::Silent);
    old.run(&format!("REPLICAOF {} {}", nobody.addr().ip(), nobody.addr().port()));

    eventually_async("a write arrives", PATIENCE, async || rows.set(1, 2).await.is_ok()).await;
    cache(&store(at(new.url()))).set(3, 4).await.unwrap();
    assert_eq!(cached(&rows, 3).await, Some(4));
}

/// The id in a line of `CLIENT LIST`, if that client's last command was a script.
fn client_id(line: &str) -> Option<u64> {
    line.strip_prefix("id=")?.split(' ').next()?.parse().ok().filter(|_| line.contains("cmd=eval"))
}

#[tokio::test]
async fn a_full_server_releases_a_lock_beside_one_that_it_refuses() {
    let server = RedisServer::start();
    let lock = Lock::new(&store(at(server.url())), "jobs").unwrap();
    let guard = lock.try_acquire("held").await.unwrap().unwrap();
    server.run("CONFIG SET maxmemory 1");
    let (refused, released) = tokio::join!(lock.try_acquire("other"), guard.release());
    assert_eq!((refused.unwrap_err().kind(), released), (StoreErrorKind::OutOfMemory, Ok(true)));
}
