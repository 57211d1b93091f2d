//! The operations of a filter in Redis.

use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;

use super::check::Checker;
use super::lost::{LostAdd, LostAdds};
use super::rebuild::Rebuild;
use super::script::FilterScript;
use crate::algorithms::filter::{Id, Image, Shape};
use crate::filter::error::{FilterError, warn_full};
use crate::filter::scan::scan;
use crate::filter::spec::{FilterSpec, Kind, Novelty, Start};
use crate::filter::state::{FilterState, Lookup};
use crate::store::redis::{EncodedKey, Redis};
use crate::values::error::{ConfigError, require, require_name};
use crate::values::key::Key;
use crate::values::on_cancel::OnCancel;
use crate::values::store_error::StoreError;
use crate::values::time::millis;

/// A table may take half of what a Redis string holds.
const MAX_TABLE_BYTES: u64 = 256 << 20;

pub(in crate::filter) struct SharedFilter {
    script: FilterScript,
    checker: Checker,
    /// The shape that rebuilds give the table. All else follows the shape that is stored with it.
    shape: Shape,
    lost: Arc<LostAdds>,
}

impl SharedFilter {
    pub(super) fn new(redis: &Redis, name: &str, spec: FilterSpec) -> Result<Self, ConfigError> {
        require_name(name).map_err(|error| error.within("name"))?;
        let shape = match spec.kind {
            Kind::Bloom => Shape::bloom(spec.capacity, spec.error_rate),
            Kind::Cuckoo => Shape::cuckoo(spec.capacity),
        };
        let too_large = "needs a table of more than 256 MiB; split the ids among several filters";
        require(shape.bytes() <= MAX_TABLE_BYTES, "capacity", too_large)?;
        let script = FilterScript::new(redis, name);
        let checker = Checker::new(script.clone(), shape);
        Ok(Self { lost: Arc::new(LostAdds::new(script.clone())), script, checker, shape })
    }

    /// Unless `verify` is set, an id in the table is taken as a sign that the filter is ready,
    /// which spares Redis the check of its own identity.
    pub(in crate::filter) async fn look_up(&self, key: impl Key, verify: bool) -> Lookup {
        if self.lost.is_pending() {
            return Lookup::unsure(FilterState::Unreachable);
        }
        let lookup = self.checker.check(id_of(key), verify).await;
        lookup.unwrap_or(Lookup::unsure(FilterState::Unreachable))
    }

    pub(in crate::filter) async fn add(
        &self,
        key: impl Key,
        commit_window: Duration,
        novelty: Novelty,
    ) -> Result<(), StoreError> {
        let id = id_of(key);
        // The guard covers an error as well as a caller who stops waiting.
        let unconfirmed = OnCancel::new(|| self.lost.push(LostAdd { id, commit_window, novelty }));
        let fitted: bool = self.script.call("add", (id.as_bytes(), millis(commit_window))).await?;
        unconfirmed.disarm();
        if !fitted {
            warn_full();
        }
        Ok(())
    }

    pub(in crate::filter) async fn remove(&self, key: impl Key) -> Result<bool, StoreError> {
        self.script.call("remove", id_of(key).as_bytes()).await
    }

    /// Builds a new table from `keys` and the journal, and publishes it. Returns false if the
    /// rebuild was to start only if needed, and was not.
    pub(in crate::filter) async fn rebuild(
        &self,
        start: Start,
        commit_window: Duration,
        keys: impl Stream<Item = Result<impl Key, FilterError>>,
    ) -> Result<bool, FilterError> {
        // Lost adds that were reported later would void this rebuild.
        self.lost.report().await?;
        let Some(rebuild) = Rebuild::begin(&self.script, start).await? else { return Ok(false) };
        if start == Start::IfNeeded {
            // The fault that cost the table may have cost the journal too. After one commit window
            // the rows of the adds that it held are committed, and the scan sees them.
            rebuild.holding_lease(false, tokio::time::sleep(commit_window)).await?;
        }
        let work = async {
            let mut image = Image::new(self.shape);
            scan(keys, |key| image.insert(id_of(key))).await?;
            rebuild.publish(&image).await
        };
        rebuild.holding_lease(true, work).await?.map(|()| true)
    }
}

fn id_of(key: impl Key) -> Id {
    Id::of(EncodedKey::of(key).as_bytes())
}
