//! A hit in Redis, and a lock taken and released, beside the plain commands.

use std::io;

use limiter_core::{Cache, Lock};
use limiter_testkit::RedisServer;
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, Script};
use serde::{Deserialize, Serialize};

use super::FRESH_FOR;
use crate::groups::redis::clients::{multiplexed, store};
use crate::groups::redis::drive::{Client, Contender, Work};
use crate::row::OURS;

/// So few that next to no key is still in memory when its turn comes again.
const IN_MEMORY: usize = 16;
/// Our default.
const LEASE_MS: u64 = 10_000;
const RELEASE: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";

#[derive(Clone, Serialize, Deserialize)]
struct Product {
    id: String,
    description: String,
    cents: u64,
}

impl Product {
    fn new(id: &str, size: usize) -> Self {
        Self { id: id.to_owned(), description: "d".repeat(size), cents: 1999 }
    }
}

/// `SIZE` is the bytes of a product's description.
pub(super) fn hits<const SIZE: usize>(server: &RedisServer, work: Work) -> Vec<Contender> {
    let ours = async {
        let builder = Cache::builder("products", FRESH_FOR).capacity(IN_MEMORY);
        let cache = builder.redis(&store(server)).build().expect("a valid cache");
        for key in work.keys().iter() {
            cache.set(key.clone(), Product::new(key, SIZE)).await.expect("Redis answers");
        }
        cache
    };
    let plain = async {
        let mut fill = redis::pipe();
        for key in work.keys().iter() {
            let bytes = rmp_serde::to_vec_named(&Product::new(key, SIZE)).expect("a plain struct");
            fill.set_ex(key, bytes, FRESH_FOR.as_secs());
        }
        fill.exec(&mut server.connection()).expect("Redis answers");
        Get(multiplexed(server).await)
    };
    vec![Contender::new(OURS, work, ours), Contender::new("GET and decode", work, plain)]
}

impl Client for Cache<String, Product> {
    async fn admits(&self, key: &str) -> bool {
        let found = self.get_or_load(key.to_owned(), async |_| io::Result::Ok(None)).await;
        found.expect("Redis answers").is_some_and(|product| product.id == key)
    }
}

struct Get(MultiplexedConnection);

impl Client for Get {
    async fn admits(&self, key: &str) -> bool {
        let bytes: Vec<u8> = self.0.clone().get(key).await.expect("Redis answers");
        rmp_serde::from_slice::<Product>(&bytes).is_ok_and(|product| product.id == key)
    }
}

pub(super) fn locks(server: &RedisServer, work: Work) -> Vec<Contender> {
    let ours = async { Lock::new(&store(server), "jobs").expect("a valid name") };
    let plain =
        async { SetNx { connection: multiplexed(server).await, release: Script::new(RELEASE) } };
    vec![Contender::new(OURS, work, ours), Contender::new("SET NX and a script", work, plain)]
}

impl Client for Lock {
    async fn admits(&self, key: &str) -> bool {
        match self.try_acquire(key).await.expect("Redis answers") {
            Some(guard) => guard.release().await.expect("Redis answers"),
            None => false,
        }
    }
}

struct SetNx {
    connection: MultiplexedConnection,
    release: Script,
}

impl Client for SetNx {
    async fn admits(&self, key: &str) -> bool {
        let (mut connection, token) = (self.connection.clone(), fastrand::u64(..));
        let (mut set, mut release) = (redis::cmd("SET"), self.release.key(key));
        set.arg(key).arg(token).arg("NX").arg("PX").arg(LEASE_MS);
        set.query_async(&mut connection).await.expect("Redis answers")
            && release.arg(token).invoke_async(&mut connection).await.expect("Redis answers")
    }
}
