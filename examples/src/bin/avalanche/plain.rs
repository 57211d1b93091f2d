//! The unprotected cache: get, and on a miss query and set.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;

use crate::database::{Database, Product};
use crate::{FRESH_FOR, Result};

pub(crate) enum Plain {
    /// Each product, and when it expires.
    Memory(Mutex<HashMap<u32, (Product, Instant)>>),
    Redis(MultiplexedConnection),
}

impl Plain {
    pub(crate) async fn new(redis_url: Option<&str>) -> Result<Self> {
        Ok(match redis_url {
            None => Self::Memory(Mutex::default()),
            Some(url) => {
                Self::Redis(redis::Client::open(url)?.get_multiplexed_async_connection().await?)
            }
        })
    }

    pub(crate) async fn product(
        &self,
        id: u32,
        database: Arc<Database>,
    ) -> Result<Option<Product>> {
        if let Some(product) = self.get(id).await {
            return Ok(Some(product));
        }
        let product = database.product(id).await?;
        if let Some(product) = &product {
            // The answer is good even if Redis is unreachable.
            let _ = self.set(id, product.clone(), FRESH_FOR).await;
        }
        Ok(product)
    }

    /// An error is a miss.
    async fn get(&self, id: u32) -> Option<Product> {
        match self {
            Self::Memory(map) => map
                .lock()
                .get(&id)
                .filter(|(_, end)| Instant::now() < *end)
                .map(|(it, _)| it.clone()),
            Self::Redis(redis) => {
                serde_json::from_slice(&redis.clone().get::<_, Vec<u8>>(id).await.ok()?).ok()
            }
        }
    }

    pub(crate) async fn set(&self, id: u32, product: Product, lifetime: Duration) -> Result<()> {
        match self {
            Self::Memory(map) => drop(map.lock().insert(id, (product, Instant::now() + lifetime))),
            Self::Redis(redis) => {
                let (value, millis) =
                    (serde_json::to_vec(&product)?, lifetime.as_millis().try_into()?);
                redis.clone().pset_ex::<_, _, ()>(id, value, millis).await?;
            }
        }
        Ok(())
    }
}
