//! What takes the place of `redis/` without the cargo feature `redis`: the same calls, on types that
//! have no values.

use std::sync::Arc;

use crate::values::error::ConfigError;
use crate::values::store_error::StoreError;

#[derive(Debug, Clone, Copy)]
pub(crate) enum OnOutage {}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum StoreConfig {}

#[derive(Debug, Clone)]
pub(crate) enum Redis {}

pub(crate) enum ExitTasks {}

#[rustfmt::skip]
impl Redis {
    pub(crate) fn new(config: StoreConfig) -> Result<Self, ConfigError> { match config {} }
    pub(crate) fn dormant(config: StoreConfig) -> Result<Self, ConfigError> { match config {} }
    pub(crate) fn reconfigured(&self, _: StoreConfig) -> Result<Self, ConfigError> { match *self {} }
    pub(crate) fn config(&self) -> &StoreConfig { match *self {} }
    pub(crate) fn exit_tasks(&self) -> Arc<ExitTasks> { match *self {} }
    pub(crate) fn outage(&self) -> Option<StoreError> { match *self {} }
    pub(crate) async fn ready(&self) -> Result<(), StoreError> { match *self {} }
}
