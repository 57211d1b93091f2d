//! What takes the place of `shared/` without the cargo feature `redis`: the same calls, on types
//! that have no values.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::holds::Hold;
use super::local::LocalCharge;
use super::state::LimitState;
use crate::algorithms::demand::{Ban, Reading};
use crate::store::memory::Digest;
use crate::store::redis::{OnOutage, Redis};
use crate::values::decision::Decision;
use crate::values::key::Key;
use crate::values::quota::Quota;
use crate::values::store_error::StoreError;
use crate::values::time::Moment;

#[derive(Debug)]
pub(crate) enum SharedLimit {}

#[rustfmt::skip]
impl SharedLimit {
    pub(crate) fn new(redis: &Redis, _: &Arc<LimitState>) -> Arc<Self> { match *redis {} }
    pub(crate) fn move_to(&self, _: &Redis) { match *self {} }
    pub(crate) fn leases(&self) -> usize { match *self {} }
    pub(crate) fn replicas(&self) -> u64 { match *self {} }
    pub(super) fn take_leased(&self, _: Digest, _: &Quota, _: u64) -> Option<Reading> { match *self {} }
    pub(super) fn charge(&self, _: LocalCharge, _: impl Key, _: RemoteOptions) -> RemoteCharge { match *self {} }
}

pub(crate) struct RemoteOptions {
    pub(super) on_outage: Option<OnOutage>,
    pub(super) quota_varies: bool,
    pub(super) has_bans: bool,
    pub(super) may_lease: bool,
}

#[derive(Debug)]
pub(crate) enum RemoteCharge {}

#[rustfmt::skip]
impl RemoteCharge {
    pub(super) fn share(&self) -> &LocalCharge { match *self {} }
    pub(super) fn decision(&self) -> Option<Decision> { match *self {} }
    pub(super) fn found(&self) -> Option<Reading> { match *self {} }
    pub(super) fn ban(&self, _: Ban) { match *self {} }
    pub(super) fn shortfall(&self) -> u64 { match *self {} }
    pub(super) fn runtime(&self) -> Handle { match *self {} }
    pub(super) fn forget_verdict(&mut self) { match *self {} }
    pub(super) fn cache_refusal(&self) { match *self {} }
    pub(super) fn settle(&mut self, _: u64, _: Option<Hold>) { match *self {} }
    pub(super) async fn predict_verdict(&mut self) { match *self {} }
    pub(super) async fn peek(&mut self) -> Result<(), StoreError> { match *self {} }
    pub(super) async fn reset(&self) -> Result<(), StoreError> { match *self {} }
}

pub(super) fn screen(_: &mut [&mut RemoteCharge]) -> Option<Moment> {
    None
}

pub(super) async fn reserve(_: &mut [&mut RemoteCharge], _: Moment) -> Result<(), StoreError> {
    Ok(())
}
