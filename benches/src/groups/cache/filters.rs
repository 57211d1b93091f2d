//! A look-up of an unknown key. A filter that is not working says "maybe", so only a "no" shows that
//! the work was done.

use std::collections::HashSet;
use std::iter;

use fastbloom::BloomFilter;
use limiter_core::Filter;
use limiter_testkit::RedisServer;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use scalable_cuckoo_filter::ScalableCuckooFilterBuilder;

use super::KEYS;
use crate::groups::redis::clients::{multiplexed, store};
use crate::groups::redis::drive::{self, Client, Work};
use crate::keys::{self, Cursor, Keys};
use crate::row::{OURS, Score};
use crate::timing::{self, Contender};

const ERROR_RATE: f64 = 0.01;

/// Longer than the keys that are looked up, so none is among them.
fn members() -> Keys<String> {
    keys::texts(KEYS, 17)
}

/// Checks that every member is found, and returns the few `unknown` keys that are found too.
async fn false_positives(
    unknown: &[String],
    contains: impl AsyncFn(&str) -> bool,
) -> HashSet<String> {
    for key in members().iter() {
        assert!(contains(key).await, "a member was not found");
    }
    let mut found = HashSet::new();
    for key in unknown {
        if contains(key).await {
            found.insert(key.clone());
        }
    }
    assert!(
        found.len() as f64 <= 2.0 * ERROR_RATE * unknown.len() as f64,
        "{} false positives",
        found.len()
    );
    found
}

pub(super) fn bloom() -> Vec<Score> {
    let mut bare = BloomFilter::with_false_pos(ERROR_RATE)
        .hasher(ahash::RandomState::new())
        .expected_items(KEYS as usize);
    for key in members().iter() {
        bare.insert(key.as_str());
    }
    timing::whole(vec![
        ours(Filter::bloom(KEYS.into(), ERROR_RATE).expect("a valid size")),
        contender("fastbloom with ahash", async move |key: &str| bare.contains(key)),
    ])
}

pub(super) fn cuckoo() -> Vec<Score> {
    let mut bare = ScalableCuckooFilterBuilder::new()
        .initial_capacity(KEYS as usize)
        .false_positive_probability(ERROR_RATE)
        .finish::<str>();
    for key in members().iter() {
        bare.insert(key);
    }
    let mut unknown = rejected(&async |key: &str| bare.contains(key));
    let batch = move || (0..timing::BATCH).filter(|_| !bare.contains(unknown.advance())).count();
    timing::whole(vec![
        ours(Filter::cuckoo(KEYS.into(), ERROR_RATE).expect("a valid size")),
        Contender::new("scalable_cuckoo_filter", batch),
    ])
}

fn ours(filter: Filter) -> Contender {
    timing::runtime().block_on(filter.rebuild(members().iter())).expect("there is room");
    contender(OURS, async move |key: &str| filter.might_contain(key).await)
}

/// The unknown keys, less this filter's false positives.
fn rejected(contains: &impl AsyncFn(&str) -> bool) -> Cursor<String> {
    let unknown = keys::texts(KEYS, 16);
    let found = timing::runtime().block_on(false_positives(&unknown, contains));
    Cursor::new(unknown.iter().filter(|key| !found.contains(*key)).cloned().collect(), 0)
}

fn contender(
    name: &'static str,
    contains: impl AsyncFn(&str) -> bool + Send + 'static,
) -> Contender {
    let mut unknown = rejected(&contains);
    Contender::awaiting(name, iter::once(async move || !contains(unknown.advance()).await))
}

pub(super) fn shared_bloom<const IDS: u32>(
    server: &RedisServer,
    work: Work,
) -> Vec<drive::Contender> {
    shared(server, work, IDS, || {
        Filter::shared_bloom(&store(server), "ids", IDS.into(), ERROR_RATE).expect("a valid size")
    })
}

pub(super) fn shared_cuckoo<const IDS: u32>(
    server: &RedisServer,
    work: Work,
) -> Vec<drive::Contender> {
    shared(server, work, IDS, || {
        Filter::shared_cuckoo(&store(server), "ids", IDS.into(), ERROR_RATE).expect("a valid size")
    })
}

fn shared(
    server: &RedisServer,
    work: Work,
    count: u32,
    filter: impl FnOnce() -> Filter,
) -> Vec<drive::Contender> {
    let ids = [&*members(), &*keys::texts(count - KEYS, 18)].concat();
    let ours = async {
        let filter = filter();
        filter.rebuild(&ids).await.expect("Redis answers");
        let contains = async |key: &str| filter.might_contain(key).await;
        Shared { false_positives: false_positives(&work.keys(), contains).await, filter }
    };
    let plain = async {
        let mut connection = multiplexed(server).await;
        for some in ids.chunks(10_000) {
            let added: usize = connection.sadd(Set::NAME, some).await.expect("Redis answers");
            assert_eq!(added, some.len());
        }
        Set(connection)
    };
    vec![drive::Contender::new(OURS, work, ours), drive::Contender::new("SISMEMBER", work, plain)]
}

struct Shared {
    filter: Filter,
    false_positives: HashSet<String>,
}

impl Client for Shared {
    async fn admits(&self, key: &str) -> bool {
        !self.filter.might_contain(key).await || self.false_positives.contains(key)
    }
}

struct Set(MultiplexedConnection);

impl Set {
    const NAME: &str = "ids";
}

impl Client for Set {
    async fn admits(&self, key: &str) -> bool {
        let found: bool = self.0.clone().sismember(Self::NAME, key).await.expect("Redis answers");
        !found
    }
}
