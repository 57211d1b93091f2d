//! One filter of each sort, and counts of their answers.

use std::ops::Range;
#[cfg(feature = "redis")]
use std::time::Duration;

use futures_util::{StreamExt, stream};
use limiter_core::Filter;
#[cfg(feature = "redis")]
use limiter_core::{Redis, StoreConfig};

/// Long enough that only a broken test waits it out.
#[cfg(feature = "redis")]
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// Ids that no test adds.
pub(crate) const UNKNOWN: Range<u64> = 5_000_000..5_000_200;

/// Connections of its own, like those of another process.
#[cfg(feature = "redis")]
pub(crate) fn connect(url: String) -> Redis {
    Redis::new(StoreConfig::url(url, "shop").timeout(PATIENCE)).unwrap()
}

/// A Bloom filter named `b` and a cuckoo filter named `c`.
#[cfg(feature = "redis")]
pub(crate) fn shared(redis: &Redis, capacity: u64) -> [Filter; 2] {
    [
        Filter::shared_bloom(redis, "b", capacity, 0.01).unwrap(),
        Filter::shared_cuckoo(redis, "c", capacity, 0.01).unwrap(),
    ]
}

/// Filters at an error rate of 1%, in memory and then on Redis.
pub(crate) struct Every {
    pub(crate) blooms: Vec<Filter>,
    pub(crate) cuckoos: Vec<Filter>,
    #[cfg(feature = "redis")]
    _server: limiter_testkit::RedisServer,
}

impl Every {
    pub(crate) fn of(capacity: u64) -> Self {
        let (bloom, cuckoo) =
            (Filter::bloom(capacity, 0.01).unwrap(), Filter::cuckoo(capacity, 0.01).unwrap());
        #[cfg(feature = "redis")]
        {
            let server = limiter_testkit::RedisServer::start();
            let [shared_bloom, shared_cuckoo] = shared(&connect(server.url()), capacity);
            Self {
                blooms: vec![bloom, shared_bloom],
                cuckoos: vec![cuckoo, shared_cuckoo],
                _server: server,
            }
        }
        #[cfg(not(feature = "redis"))]
        Self { blooms: vec![bloom], cuckoos: vec![cuckoo] }
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Filter> {
        self.blooms.iter().chain(&self.cuckoos)
    }
}

/// How many of `ids` the filter calls absent.
pub(crate) async fn absent(filter: &Filter, ids: impl IntoIterator<Item = u64>) -> usize {
    let answers = stream::iter(ids).map(|id| filter.might_contain(id)).buffer_unordered(256);
    answers.fold(0, async |count, maybe| count + usize::from(!maybe)).await
}

pub(crate) async fn rules_out_strangers(filter: &Filter) -> bool {
    absent(filter, UNKNOWN).await >= 180
}

pub(crate) async fn add_all(filter: &Filter, ids: Range<u64>) {
    stream::iter(ids).for_each_concurrent(64, async |id| filter.add(id).await.unwrap()).await;
}
