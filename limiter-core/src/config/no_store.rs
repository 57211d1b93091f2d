//! What takes the place of `store.rs` without the cargo feature `redis`.

pub(super) use self::{needs_redis as on_outage, needs_redis as store};
use super::fields::Write;
use super::reader::{Item, Result};
use super::tree::Value;
use crate::store::redis::{OnOutage, StoreConfig};

pub(super) fn needs_redis<T>(item: &Item<'_>) -> Result<Option<T>> {
    Err(item.error(r#"needs the cargo feature "redis"; add it to the dependency"#))
}

impl Write for StoreConfig {
    fn write(&self) -> Result<Value> {
        match *self {}
    }
}

impl Write for OnOutage {
    fn write(&self) -> Result<Value> {
        match *self {}
    }
}
