//! A filter in Redis. `filter.lua` is the other half.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use redis::{FromRedisValue, ToRedisArgs};

use super::state::{FilterState, Lookup};
use super::{FilterError, Kind, Novelty, Plan, Start, warn_full};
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
/// How long other replicas wait for a rebuild whose replica has died. It is renewed after each
/// third of this.
const LEASE: Duration = Duration::from_secs(15);

pub(super) fn id(key: impl Key) -> Id {
    Id::of(EncodedKey::of(key).as_bytes())
}

/// An add that Redis may not have.
struct Lost {
    id: Id,
    commit_window: Duration,
    novelty: Novelty,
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

    /// Unless `verify` is set, an id in the table is taken as a sign that the filter is ready, which
    /// spares Redis the check of its own identity.
    pub(super) async fn look_up(&self, id: Id, verify: bool) -> Lookup {
        if self.in_doubt.load(Ordering::Acquire) {
            return Lookup::unsure(FilterState::Unreachable);
        }
        match self.call::<u8, _>("check", (id.as_bytes(), verify)).await {
            Ok(found @ (0 | 1)) => Lookup::ready(found == 1),
            Ok(2) => Lookup::unsure(FilterState::Rebuilding),
            Ok(_) => Lookup::unsure(FilterState::Unbuilt),
            Err(_) => Lookup::unsure(FilterState::Unreachable),
        }
    }

    pub(super) async fn add(
        self: &Arc<Self>,
        id: Id,
        commit_window: Duration,
        novelty: Novelty,
    ) -> Result<(), StoreError> {
        // Covers an error, and a caller who stops waiting.
        let unconfirmed = OnCancel::new(|| self.doubt(Lost { id, commit_window, novelty }));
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
        } else if let Some(last) = lost.last_mut() {
            // The table may lack the id that is dropped here, so it has to be withdrawn.
            last.novelty = Novelty::New;
        }
        if self.in_doubt.swap(true, Ordering::AcqRel) {
            return;
        }
        drop(lost);
        tracing::warn!(
            "a filter may have lost an add, and may need a rebuild to rule ids out again"
        );
        // The task outlives the last handle: other replicas must still be told.
        let filter = self.clone();
        self.redis.background().spawn(async move {
            while filter.report_lost().await.is_err() {
                tokio::time::sleep(REPORT_RETRY).await;
            }
        });
    }

    /// Withdraws the table from every replica, unless the ids were repeats that it has. Journals the
    /// ids, whose rows may commit only after the next rebuild's scan.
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
                    .map(|add| {
                        (
                            add.id.as_bytes().to_vec(),
                            millis(add.commit_window),
                            add.novelty == Novelty::New,
                        )
                    })
                    .collect();
                (batch.len(), self.call::<(), _>("lost", batch))
            };
            report.await?;
            self.lost.lock().drain(..count);
        }
    }

    /// `None` if the rebuild is to start only if needed, and is not.
    pub(super) async fn begin(&self, start: Start) -> Result<Option<Rebuild<'_>>, StoreError> {
        // Reported later, they would void this rebuild.
        self.report_lost().await?;
        let token = format!("{:032x}", random());
        let rebuild = Rebuild { filter: self, token };
        let args = (&rebuild.token, millis(LEASE), start == Start::IfNeeded);
        Ok(self.call::<bool, _>("begin", args).await?.then_some(rebuild))
    }
}

/// The right to publish the next table.
pub(super) struct Rebuild<'a> {
    filter: &'a Shared,
    token: String,
}

impl Rebuild<'_> {
    /// Waits for `delay`, then publishes the table that `fill` makes of an empty one. It is built
    /// here, which spares Redis a command for each id.
    pub(super) async fn run<F: Future<Output = Result<Image, FilterError>>>(
        &self,
        delay: Duration,
        fill: impl FnOnce(Image) -> F,
    ) -> Result<(), FilterError> {
        self.holding_lease(false, tokio::time::sleep(delay)).await?;
        let work = async { self.publish(&fill(Image::new(self.filter.shape)).await?).await };
        self.holding_lease(true, work).await?
    }

    /// Runs `work`, and fails as soon as a renewal shows that the rebuild cannot be published.
    async fn holding_lease<T>(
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

    async fn publish(&self, image: &Image) -> Result<(), FilterError> {
        for (index, chunk) in image.as_bytes().chunks(CHUNK).enumerate() {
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
