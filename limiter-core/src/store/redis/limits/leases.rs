//! Many renewals as one call of `leases.lua`.

use std::time::Duration;

use redis::{Cmd, Value};

use super::action::{HolderId, bucket_numbers, bucket_reading, numbers};
use crate::algorithms::lease::{self, Renewal, Renewed};
use crate::store::redis::client::{Batchable, Script};
use crate::store::redis::key::StoredKey;
use crate::values::quota::Quota;

pub(super) const SOURCE: &str =
    concat!(include_str!("start.lua"), include_str!("buckets.lua"), include_str!("leases.lua"));
static SCRIPT: Script = Script::new(SOURCE);

/// The renewals in one call at most, which keeps it near 0.3 ms.
const MAX_RENEWALS: usize = 48;

/// One renewal of one lease.
#[derive(Debug, Clone)]
pub(crate) struct LeaseCall {
    pub(crate) bucket: StoredKey,
    /// The list of the bucket's leases.
    pub(crate) list: StoredKey,
    pub(crate) id: HolderId,
    pub(crate) quota: Quota,
    pub(crate) renewal: Renewal,
}

impl Batchable for LeaseCall {
    type Batch = Vec<Self>;
    type Reply = Renewed;

    const SHARES_CALLS: bool = true;
    const ERRORS_ARE_OUTAGES: bool = true;

    fn keys(&self) -> impl Iterator<Item = &[u8]> {
        [self.bucket.as_bytes(), self.list.as_bytes()].into_iter()
    }

    /// Without a lease, each request asks Redis until the move has ended.
    fn fails_while_moving(&self) -> bool {
        true
    }

    /// The script reads all keys first, so two replicas in one process must not share a call for one key.
    fn join(&self, batch: &mut Vec<Self>) -> bool {
        let has_room =
            batch.len() < MAX_RENEWALS && batch.iter().all(|other| other.bucket != self.bucket);
        has_room.then(|| batch.push(self.clone())).is_some()
    }

    fn command(&self, batch: &Vec<Self>, with_source: bool) -> Cmd {
        command(batch, SCRIPT.eval(with_source))
    }

    fn replies(batch: &Vec<Self>, value: Value) -> Option<impl Iterator<Item = Renewed>> {
        let mut numbers = numbers(&value)?;
        let mut next = || numbers.next()?;
        let now = next()?;
        let answer = |call: &Self| {
            let (tokens, held_by_others) = (next()?, next()?);
            let bucket = bucket_reading(&call.quota, now, [next()?, next()?]);
            // The reply to another call must never grant a lease.
            (tokens <= call.renewal.wanted).then_some(Renewed { tokens, held_by_others, bucket })
        };
        Some(batch.iter().map(answer).collect::<Option<Vec<_>>>()?.into_iter())
    }
}

/// `eval` is the first two words of the call.
pub(super) fn command(batch: &[LeaseCall], eval: (&str, &str)) -> Cmd {
    let (mut command, mut renewals) = (Cmd::new(), Vec::with_capacity(64 * batch.len()));
    command.arg(eval).arg(2 * batch.len());
    for LeaseCall { bucket, list, id, quota, renewal } in batch {
        command.arg(bucket.as_bytes()).arg(list.as_bytes());
        let lifetime = lease::lifetime(quota).unwrap_or(Duration::ZERO).as_micros() as u64;
        let own =
            [id.0, lifetime, renewal.kept, renewal.returned, renewal.wanted].map(|n| n as f64);
        renewals.extend(bucket_numbers(quota).into_iter().chain(own).flat_map(f64::to_le_bytes));
    }
    command.arg(renewals).take()
}
