//! Adds that Redis has not confirmed, which it must hear of before the filter rules ids out again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::script::FilterScript;
use crate::algorithms::filter::Id;
use crate::filter::spec::Novelty;
use crate::values::store_error::StoreError;
use crate::values::time::millis;

const MAX_LOST: usize = 100_000;
const LOST_PER_CALL: usize = 200;
const REPORT_RETRY: Duration = Duration::from_millis(50);

pub(super) struct LostAdd {
    pub(super) id: Id,
    pub(super) commit_window: Duration,
    pub(super) novelty: Novelty,
}

impl LostAdd {
    fn args(&self) -> (Vec<u8>, u64, bool) {
        (self.id.as_bytes().to_vec(), millis(self.commit_window), self.novelty == Novelty::New)
    }
}

pub(super) struct LostAdds {
    script: FilterScript,
    /// The oldest add comes first. Only the holder of `reporting` takes any out.
    adds: Mutex<Vec<LostAdd>>,
    /// Whether `adds` has any, and so a task is reporting them. It changes under that lock.
    is_pending: AtomicBool,
    reporting: tokio::sync::Mutex<()>,
}

impl LostAdds {
    pub(super) fn new(script: FilterScript) -> Self {
        Self { script, adds: Mutex::default(), is_pending: false.into(), reporting: ().into() }
    }

    pub(super) fn is_pending(&self) -> bool {
        self.is_pending.load(Ordering::Acquire)
    }

    /// Notes a failed add, and starts a task that reports it.
    pub(super) fn push(self: &Arc<Self>, add: LostAdd) {
        let mut lost = self.adds.lock();
        if lost.len() < MAX_LOST {
            lost.push(add);
        } else if let Some(last) = lost.last_mut() {
            // The table may lack the id that is dropped here, so it has to be withdrawn.
            last.novelty = Novelty::New;
        }
        if self.is_pending.swap(true, Ordering::AcqRel) {
            return;
        }
        drop(lost);
        tracing::warn!(
            "a filter may have lost an add, and may need a rebuild to rule ids out again"
        );
        // The task outlives the filter, because other replicas must still be told.
        let lost = self.clone();
        self.script.redis.background().spawn(async move {
            while lost.report().await.is_err() {
                tokio::time::sleep(REPORT_RETRY).await;
            }
        });
    }

    /// Withdraws the table from every replica, unless the ids were repeats that it has. Journals
    /// the ids, whose rows may commit only after the next rebuild's scan.
    pub(super) async fn report(&self) -> Result<(), StoreError> {
        let _turn = self.reporting.lock().await;
        loop {
            let (count, report) = {
                let lost = self.adds.lock();
                if lost.is_empty() {
                    self.is_pending.store(false, Ordering::Release);
                    return Ok(());
                }
                let batch = Vec::from_iter(lost.iter().take(LOST_PER_CALL).map(LostAdd::args));
                (batch.len(), self.script.call::<(), _>("lost", batch))
            };
            report.await?;
            self.adds.lock().drain(..count);
        }
    }
}
