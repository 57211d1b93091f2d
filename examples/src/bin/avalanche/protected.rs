//! The protected cache: its settings are the whole defence.

use std::sync::Arc;
use std::time::Duration;

use limiter_tower::{
    Backend, BackendConfig, Cache, Concurrency, Filter, Quota, Redis, StoreConfig,
};
use parking_lot::Mutex;

use crate::database::{POOL, Product};
use crate::scenario::{Plan, Scenario};
use crate::{FRESH_FOR, Result};

/// The share of unknown ids that the filter lets through.
const FALSE_POSITIVES: f64 = 0.005;
/// The timeout of queries and of Redis. It is long, because here the traffic, the replicas and Redis all compete for the same cores.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Protected {
    pub(crate) cache: Cache<u32, Product>,
    pub(crate) filter: Filter,
    /// Caps the lifetime of what is stored, so that a run need not wait for midnight.
    pub(crate) time_left: Arc<Mutex<Duration>>,
}

impl Protected {
    pub(crate) async fn new(plan: Plan, redis_url: Option<&str>, replicas: usize) -> Result<Self> {
        // With no stale value to serve, all the callers of the one key have to wait for its load.
        let stale_for =
            if plan.scenario == Scenario::Breakdown { Duration::ZERO } else { FRESH_FOR };
        let time_left = Arc::new(Mutex::new(Duration::MAX));
        let until = time_left.clone();
        let mut builder = Cache::builder("products", FRESH_FOR)
            .stale_for(stale_for)
            .expire_in(move || *until.lock(), Duration::ZERO)
            .capacity(2 * plan.products as usize);
        if let Some(rate) = plan.budget() {
            let quota = Quota::token_bucket(rate.into(), Duration::from_secs(1))?
                .with_burst(POOL as u64)?;
            // Together the replicas never ask for more connections than there are.
            let slots =
                BackendConfig::new().concurrency(Concurrency::Fixed((POOL / replicas).try_into()?));
            builder =
                builder.budget(quota).backend(Backend::new("database", slots.timeout(PATIENCE))?);
        }
        let filter = match redis_url {
            None => Filter::bloom(plan.products.into(), FALSE_POSITIVES)?,
            Some(url) => {
                let redis = Redis::new(
                    StoreConfig::url(url, "shop").replicas(replicas as u64).timeout(PATIENCE),
                )?;
                redis.ready().await?;
                builder = builder.redis(&redis);
                Filter::shared_bloom(&redis, "products", plan.products.into(), FALSE_POSITIVES)?
            }
        };
        Ok(Self { cache: builder.filter(filter.clone()).build()?, filter, time_left })
    }
}
