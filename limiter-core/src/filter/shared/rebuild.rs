//! One rebuild of a shared filter. The table is built here and uploaded, which spares Redis a
//! command for each id.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use redis::ToRedisArgs;

use super::script::FilterScript;
use crate::algorithms::filter::Image;
use crate::filter::error::FilterError;
use crate::filter::spec::Start;
use crate::store::redis::random_hex;
use crate::values::store_error::StoreError;
use crate::values::time::millis;

/// The table is uploaded in pieces, so that no call stalls Redis.
const CHUNK_BYTES: usize = 64 << 10;
/// How long other replicas wait for a rebuild whose replica has died. It is renewed after each
/// third of this.
const LEASE: Duration = Duration::from_secs(15);

/// The right to publish the next table.
pub(super) struct Rebuild<'a> {
    script: &'a FilterScript,
    token: String,
}

impl<'a> Rebuild<'a> {
    /// Returns `None` if the rebuild was to start only if needed, and was not.
    pub(super) async fn begin(
        script: &'a FilterScript,
        start: Start,
    ) -> Result<Option<Self>, StoreError> {
        let rebuild = Self { script, token: random_hex() };
        let args = (&rebuild.token, millis(LEASE), start == Start::IfNeeded);
        Ok(script.call::<bool, _>("begin", args).await?.then_some(rebuild))
    }

    /// Runs `work`, and fails as soon as a renewal shows that the rebuild cannot be published.
    pub(super) async fn holding_lease<T>(
        &self,
        is_scanning: bool,
        work: impl Future<Output = T>,
    ) -> Result<T, FilterError> {
        let renew = async {
            loop {
                tokio::time::sleep(LEASE / 3).await;
                match self.step("renew", (millis(LEASE), is_scanning)).await {
                    Ok(_) | Err(FilterError::Store(_)) => {}
                    Err(error) => return error,
                }
            }
        };
        match select(pin!(work), pin!(renew)).await {
            Either::Left((done, _)) => Ok(done),
            Either::Right((error, _)) => Err(error),
        }
    }

    /// Uploads `image`, and has Redis merge the journal into it and put it to use.
    pub(super) async fn publish(&self, image: &Image) -> Result<(), FilterError> {
        for (index, chunk) in image.as_bytes().chunks(CHUNK_BYTES).enumerate() {
            self.step("upload", (index * CHUNK_BYTES, chunk)).await?;
        }
        let label = image.shape().label();
        let mut cursor = 0;
        loop {
            cursor = self.step("merge", (&label, cursor)).await?;
            if cursor == 0 {
                return Ok(());
            }
        }
    }

    async fn step(&self, operation: &str, args: impl ToRedisArgs) -> Result<u64, FilterError> {
        let (verdict, cursor): (String, u64) =
            self.script.call(operation, (&self.token, args)).await?;
        match verdict.as_str() {
            "ok" => Ok(cursor),
            "full" => Err(FilterError::Full),
            "superseded" => Err(FilterError::Superseded),
            _ => Err(FilterError::Interrupted),
        }
    }
}

impl Drop for Rebuild<'_> {
    /// Frees what an unfinished rebuild holds in Redis. If this call is lost, the lease runs out.
    fn drop(&mut self) {
        let abandon = self.script.call::<(), _>("abandon", self.token.clone());
        self.script.redis.background().spawn(abandon);
    }
}
