//! What takes the place of `store.rs` without the cargo feature `redis`.

pub(super) use self::{needs_redis as on_outage, needs_redis as store};
use super::reader::{Item, Result};

pub(super) fn needs_redis<T>(item: &Item<'_>) -> Result<Option<T>> {
    Err(item.error(r#"needs the cargo feature "redis"; add it to the dependency"#))
}
