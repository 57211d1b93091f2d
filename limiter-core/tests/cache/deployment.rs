//! A server or a Cluster, and replicas of a service on it, in this process or another.

use std::env;
use std::process::Stdio;
use std::time::Duration;

use limiter_core::{Cache, CacheBuilder, Redis, StoreConfig};
use limiter_testkit::redis::Commands;
use limiter_testkit::{Cluster, KillOnDrop, RedisServer, eventually_async, rerun_this_test};

use crate::support::{PATIENCE, Rows};

const VICTIM_URLS: &str = "LIMITER_TEST_VICTIM_URLS";

pub(crate) enum Deployment {
    Server(RedisServer),
    Cluster(Cluster),
    /// The parent's deployment, as the child of [`Self::start_victim`] sees it.
    Inherited(Vec<String>),
}

impl Deployment {
    pub(crate) fn server() -> Self {
        Self::inherited().unwrap_or_else(|| Self::Server(RedisServer::start()))
    }

    pub(crate) fn cluster() -> Self {
        Self::inherited().unwrap_or_else(|| Self::Cluster(Cluster::start()))
    }

    fn inherited() -> Option<Self> {
        Some(Self::Inherited(env::var(VICTIM_URLS).ok()?.split(' ').map(Into::into).collect()))
    }

    pub(crate) fn is_in_victim(&self) -> bool {
        matches!(self, Self::Inherited(_))
    }

    pub(crate) fn masters(&self) -> &[RedisServer] {
        match self {
            Self::Server(server) => std::slice::from_ref(server),
            Self::Cluster(cluster) => cluster.masters(),
            Self::Inherited(_) => &[],
        }
    }

    fn urls(&self) -> Vec<String> {
        match self {
            Self::Inherited(urls) => urls.clone(),
            _ => self.masters().iter().map(RedisServer::url).collect(),
        }
    }

    pub(crate) fn config(&self) -> StoreConfig {
        match &self.urls()[..] {
            [url] => store(url.clone()),
            urls => StoreConfig::cluster(urls.to_vec(), "shop").timeout(PATIENCE),
        }
    }

    /// With connections of its own, like those of another process.
    pub(crate) async fn connect(&self) -> Redis {
        connect(self.config()).await
    }

    pub(crate) async fn replicas<const N: usize>(
        &self,
        fresh_for: Duration,
        settings: impl Fn(CacheBuilder<u64, u64>) -> CacheBuilder<u64, u64>,
    ) -> [Rows; N] {
        let mut replicas = Vec::new();
        for _ in 0..N {
            replicas.push(settings(shared(&self.connect().await, fresh_for)).build().unwrap());
        }
        replicas.try_into().unwrap()
    }

    /// The keys that match, each with the master that has it.
    pub(crate) fn keys(&self, pattern: &str) -> Vec<(&RedisServer, String)> {
        let of = |node: &RedisServer| node.connection().keys::<_, Vec<String>>(pattern).unwrap();
        self.masters()
            .iter()
            .flat_map(|node| of(node).into_iter().map(move |k| (node, k)))
            .collect()
    }

    pub(crate) async fn until_keys(&self, pattern: &str, count: usize) {
        let what = format!("{count} keys match {pattern}");
        eventually_async(&what, PATIENCE, async || self.keys(pattern).len() == count).await;
    }

    /// Runs the current test again in a child process, where [`Self::is_in_victim`] is true.
    pub(crate) fn start_victim(&self) -> KillOnDrop {
        let mut command = rerun_this_test();
        command.env(VICTIM_URLS, self.urls().join(" ")).stdout(Stdio::null());
        KillOnDrop(command.spawn().unwrap())
    }
}

/// A store that a loaded machine does not time out.
pub(crate) fn store(url: String) -> StoreConfig {
    StoreConfig::url(url, "shop").timeout(PATIENCE)
}

pub(crate) async fn connect(config: StoreConfig) -> Redis {
    let redis = Redis::new(config).unwrap();
    eventually_async("Redis answers", PATIENCE, async || redis.ready().await.is_ok()).await;
    redis
}

/// A cache on Redis whose lease and deadline a loaded machine does not use up.
pub(crate) fn shared(redis: &Redis, fresh_for: Duration) -> CacheBuilder<u64, u64> {
    Cache::builder("rows", fresh_for).redis(redis).lease(2 * PATIENCE).deadline(PATIENCE)
}
