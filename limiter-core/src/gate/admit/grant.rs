//! What an admitted request holds.

use std::sync::Arc;

use super::claim::Tightest;
use super::settlement::Settlement;
use super::usage::Decisions;
use crate::backend::{BackendState, Call};

/// Permission for a request to reach its handler. Dropping it releases all that the request holds.
pub(crate) struct Grant<'r> {
    pub(crate) tightest: Option<Tightest<'r>>,
    /// The backend's slot, and its breaker's permit.
    pub(crate) call: Option<Call<Arc<BackendState>>>,
    /// The charges that the handler's answer may change.
    pub(crate) settlement: Option<Box<Settlement>>,
    /// For the handler, on a route with `expose = true`.
    pub(crate) decisions: Option<Decisions>,
}

impl Grant<'_> {
    /// Applies `charge_on` to the answer's status, and settles now unless the body matters.
    #[inline]
    pub(crate) fn answered(&mut self, status: u16) {
        self.settlement.take_if(|settlement| !settlement.answered(status));
    }
}
