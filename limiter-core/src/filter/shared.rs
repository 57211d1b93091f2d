//! A filter in Redis. `filter.lua` is the other half.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use redis::{FromRedisValue, ToRedisArgs};

use super::{FilterError, Kind, Plan, warn_full};
use crate::algorithms::filter::{Id, Image, Shape};
use crate::store::redis::{EncodedKey, Redis, Script, StoredKey, random};
use crate::values::error::{ConfigError, require, require_name};
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::store_error::StoreError;
use crate::values::time::millis;

static SCRIPT: Script = Script::new(include_str!("filter.lua"));

/// Half of what a Redis string holds.
const LARGEST_TABLE: u64 = 256 << 20;
/// Bytes uploaded per call, so that none stalls Redis.
const CHUNK: usize = 64 << 10;
/// The failed adds that are remembered during an outage, and how many are reported per call.
const MOST_LOST: usize = 100_000;
const LOST_PER_CALL: usize = 200;
const REPORT_RETRY: Duration = Duration::from_millis(50);

pub(super) fn id(key: impl Key) -> Id {
    Id::of(EncodedKey::of(key).as_bytes())
}

/// An add that Redis may not have.
struct Lost {
    id: Id,
    commit_window: Duration,
}

pub(super) struct Shared {
    redis: Redis,
    /// In the order of the script's `KEYS`.
    keys: [Vec<u8>; 4],
    /// For rebuilds. Everything else follows the shape that is stored with the table.
    shape: Shape,
    /// Oldest first. Only the holder of `reporting` takes any out.
    lost: Mutex<Vec<Lost>>,
    /// Whether `lost` has any, and so a task is reporting them. Changed under its lock.
    in_doubt: AtomicBool,
    reporting: tokio::sync::Mutex<()>,
}

impl Shared {
    pub(super) fn new(redis: &Redis, name: &str, plan: Plan) -> Result<Self, ConfigError> {
        require_name(name).map_err(|error| error.within("name"))?;
        let shape = match plan.kind {
            Kind::Bloom => Shape::bloom(plan.capacity, plan.error_rate),
            Kind::Cuckoo => Shape::cuckoo(plan.capacity),
        };
        let too_large = "needs a table of more than 256 MiB; split the ids among several filters";
        require(shape.bytes() <= LARGEST_TABLE, "capacity", too_large)?;
        let tag = EncodedKey::of(name.to_ascii_lowercase());
        let base = StoredKey::new(&redis.stem("filter", name), &tag);
        let keys = [":state", ":table", ":next", ":journal"];
        Ok(Self {
            redis: redis.clone(),
            keys: keys.map(|part| [base.as_bytes(), part.as_bytes()].concat()),
            shape,
            lost: Mutex::default(),
            in_doubt: AtomicBool::new(false),
            reporting: tokio::sync::Mutex::default(),
        })
    }

    fn call<T: FromRedisValue + Send + 'static, A: ToRedisArgs>(
        &self,
        operation: &str,
        args: A,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T, A> {
        let call = self.keys.iter().fold(SCRIPT.call(), |call, key| call.key(key));
        self.redis.call(call.arg(operation).arg(args))
    }

    pub(super) async fn might_contain(&self, id: Id) -> bool {
        self.in_doubt.load(Ordering::Acquire)
            || self.call("check", id.as_bytes()).await.unwrap_or(true)
    }

    pub(super) async fn add(
        self: &Arc<Self>,
        id: Id,
        commit_window: Duration,
    ) -> Result<(), StoreError> {
        // Covers an error, and a caller who stops waiting.
        let unconfirmed = OnCancel::new(|| self.doubt(Lost { id, commit_window }));
        let fitted: bool = self.call("add", (id.as_bytes(), millis(commit_window))).await?;
        unconfirmed.disarm();
        if !fitted {
            warn_full();
        }
        Ok(())
    }

    pub(super) async fn remove(&self, id: Id) -> Result<bool, StoreError> {
        self.call("remove", id.as_bytes()).await
    }

    fn doubt(self: &Arc<Self>, add: Lost) {
        let mut lost = self.lost.lock();
        if lost.len() < MOST_LOST {
            lost.push(add);
        }
        if self.in_doubt.swap(true, Ordering::AcqRel) {
            return;
        }
        drop(lost);
        tracing::warn!("a filter may have lost an add, and says \"maybe\" until it is rebuilt");
        // The task outlives the last handle: other replicas must still be told.
        let filter = self.clone();
        self.redis.background().spawn(async move {
            while filter.report_lost().await.is_err() {
                tokio::time::sleep(REPORT_RETRY).await;
            }
        });
    }

    /// Withdraws the table from every replica, and journals the ids, whose rows may commit only
    /// after the next rebuild's scan.
    async fn report_lost(&self) -> Result<(), StoreError> {
        let _turn = self.reporting.lock().await;
        loop {
            let (count, report) = {
                let lost = self.lost.lock();
                if lost.is_empty() {
                    self.in_doubt.store(false, Ordering::Release);
                    return Ok(());
                }
                let batch = lost.iter().take(LOST_PER_CALL);
                let batch: Vec<_> = batch
                    .map(|add| (add.id.as_bytes().to_vec(), millis(add.commit_window)))
                    .collect();
                (batch.len(), self.call::<(), _>("lost", batch))
            };
            report.await?;
            self.lost.lock().drain(..count);
        }
    }

    pub(super) async fn begin(&self) -> Result<Rebuild<'_>, StoreError> {
        // Reported later, they would void this rebuild.
        self.report_lost().await?;
        let token = format!("{:032x}", random());
        let rebuild = Rebuild { filter: self, token, image: Image::new(self.shape) };
        self.call::<(), _>("begin", &rebuild.token).await?;
        Ok(rebuild)
    }
}

/// The next table. It is built here, which spares Redis a command for each id.
pub(super) struct Rebuild<'a> {
    filter: &'a Shared,
    token: String,
    image: Image,
}

impl Rebuild<'_> {
    pub(super) fn insert(&mut self, id: Id) -> bool {
        self.image.insert(id)
    }

    pub(super) async fn publish(&self) -> Result<(), FilterError> {
        for (index, chunk) in self.image.as_bytes().chunks(CHUNK).enumerate() {
            self.step("upload", (index * CHUNK, chunk)).await?;
        }
        let label = self.filter.shape.label();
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
            self.filter.call(operation, (&self.token, args)).await?;
        match verdict.as_str() {
            "ok" => Ok(cursor),
            "full" => Err(FilterError::Full),
            "superseded" => Err(FilterError::Superseded),
            _ => Err(FilterError::Interrupted),
        }
    }
}

impl Drop for Rebuild<'_> {
    /// Frees what an unfinished rebuild holds in Redis. If this is lost, its lease runs out.
    fn drop(&mut self) {
        let abandon = self.filter.call::<(), _>("abandon", self.token.clone());
        self.filter.redis.background().spawn(abandon);
    }
}
