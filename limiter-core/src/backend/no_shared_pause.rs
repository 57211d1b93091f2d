//! What takes the place of `shared_pause.rs` without the cargo feature `redis`: the same calls, on a type
//! that has no values.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::pause::PauseState;
use crate::store::redis::Redis;

#[derive(Debug)]
pub(super) enum SharedPause {}

#[rustfmt::skip]
impl SharedPause {
    pub(super) fn new(redis: &Redis, _: &str, _: Arc<PauseState>) -> Arc<Self> { match *redis {} }
    pub(super) fn is_on(&self, _: &Redis) -> bool { match *self {} }
    pub(super) fn publish(&self) { match *self {} }
    pub(super) fn cut(&self, _: Duration) { match *self {} }
    pub(super) fn refresh(&self, _: bool) -> Option<BoxFuture<'static, ()>> { match *self {} }
}
