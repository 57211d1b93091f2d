//! Takes the place of `shared/` without the `redis` feature, when no shared filter can exist.

use std::time::Duration;

use super::error::FilterError;
use super::spec::{Novelty, Start};
use super::state::Lookup;
use crate::values::key::Key;
use crate::values::store_error::StoreError;

pub(super) enum SharedFilter {}

impl SharedFilter {
    pub(super) async fn look_up(&self, _: impl Key, _: bool) -> Lookup {
        match *self {}
    }

    pub(super) async fn add(&self, _: impl Key, _: Duration, _: Novelty) -> Result<(), StoreError> {
        match *self {}
    }

    pub(super) async fn remove(&self, _: impl Key) -> Result<bool, StoreError> {
        match *self {}
    }

    pub(super) async fn rebuild(
        &self,
        _: Start,
        _: Duration,
        _: impl Sized,
    ) -> Result<bool, FilterError> {
        match *self {}
    }
}
