//! What takes the place of `steering/` without the cargo feature `console`: the same calls, on types that
//! have no values.

use std::net::IpAddr;
use std::sync::Arc;

use super::plans::{Allowed, PlanRule};
use crate::config::Settings;
use crate::gate::identity::{Caller, RequestView};
use crate::limit::Digest;
use crate::values::key::Key;

pub(crate) enum Overlay {}

#[rustfmt::skip]
impl Overlay {
    pub(super) fn lay_over(&self, _: &mut Settings) -> Steering { match *self {} }
}

pub(crate) enum Steering {}

#[rustfmt::skip]
impl Steering {
    pub(crate) fn is_console(&self, _: &impl RequestView, _: impl FnOnce() -> Option<IpAddr>) -> bool { match *self {} }
    pub(crate) fn blocks(&self, _: &Caller<'_, impl RequestView>) -> bool { match *self {} }
    pub(crate) fn allows(&self, _: &Caller<'_, impl RequestView>) -> bool { match *self {} }
    pub(crate) fn count_admitted(&self) { match *self {} }
    pub(crate) fn count_unserved(&self, _: bool) { match *self {} }
    pub(crate) fn forced(&self, _: &str) -> Option<bool> { match *self {} }
    pub(super) fn allows_some(&self) -> bool { match *self {} }
    pub(super) fn limit(&self, _: &str) -> Option<Arc<LimitSteering>> { match *self {} }
}

pub(crate) enum LimitSteering {}

#[rustfmt::skip]
impl LimitSteering {
    pub(crate) fn has_quotas(&self) -> bool { match *self {} }
    pub(crate) fn count(&self, _: Digest, _: bool) { match *self {} }
    pub(super) fn see(&self, _: Digest, _: impl Key) { match *self {} }
    pub(super) fn allowed(&self, _: impl Key, _: bool) -> Option<Allowed<&PlanRule>> { match *self {} }
}
