//! The cache, its filters and the lock.

mod filters;
mod hits;
mod shared;

use std::time::Duration;

use limiter_testkit::RedisServer;

use super::Load;
use super::redis::drive::{self, Contender, Work};
use crate::keys;
use crate::row::{Row, Score, Target, Unit};

const KEYS: u32 = 10_000;
/// Nothing expires while a row is measured.
const FRESH_FOR: Duration = Duration::from_secs(3600);

type Contenders = fn(&RedisServer, Work) -> Vec<Contender>;

pub(super) fn rows() -> Vec<Row> {
    let (integers, texts) = (|| keys::integers(KEYS), || keys::texts(KEYS, 32));
    let mut rows = vec![
        row("memory hit, 10,000 integers", Target::Ratio(2.0), move || {
            hits::measure(&integers(), 1)
        }),
        row("memory hit, 10,000 texts", Target::None, move || hits::measure(&texts(), 1)),
        row("memory hit, 10,000 integers, 2 threads", Target::None, move || {
            hits::measure(&integers(), 2)
        }),
        row("memory hit, 10,000 texts, 2 threads", Target::None, move || {
            hits::measure(&texts(), 2)
        }),
        row("memory Bloom filter", Target::None, filters::bloom),
        row("memory cuckoo filter", Target::None, filters::cuckoo),
    ];
    let on_redis: [(_, Contenders, _); 4] = [
        ("hit", shared::hits::<100>, 1.5),
        ("Bloom filter", filters::shared_bloom::<KEYS>, 1.0),
        ("cuckoo filter", filters::shared_cuckoo::<KEYS>, 1.0),
        ("lock and release", shared::locks, 1.0),
    ];
    for (name, contenders, ratio) in on_redis {
        rows.push(redis_row(name, 1, Target::None, contenders));
        rows.push(redis_row(name, 256, Target::Ratio(ratio), contenders));
    }
    let large: [(_, Contenders); 3] = [
        ("hit of 10 KB", shared::hits::<10_000>),
        ("Bloom filter of 1,000,000", filters::shared_bloom::<1_000_000>),
        ("cuckoo filter of 1,000,000", filters::shared_cuckoo::<1_000_000>),
    ];
    rows.extend(large.map(|(name, contenders)| redis_row(name, 256, Target::None, contenders)));
    rows
}

fn redis_row(name: &str, in_flight: usize, target: Target, contenders: Contenders) -> Row {
    let work = Work { in_flight, keys: KEYS, is_zipf: false, load: Load::ADMIT, threads: 1 };
    row(&format!("Redis {name}, {in_flight} in flight"), target, move || {
        let server = RedisServer::start();
        drive::measure(&server, contenders(&server, work))
    })
}

fn row(name: &str, target: Target, measure: impl Fn() -> Vec<Score> + 'static) -> Row {
    Row::new(format!("cache: {name}"), Unit::Nanoseconds, target, measure)
}
