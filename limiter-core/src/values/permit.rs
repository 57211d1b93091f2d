//! Permission to do one thing under a limit.

use std::fmt;

use super::decision::Decision;

/// Proof that a limit has let one request pass. Under a [concurrency](crate::Quota::concurrency)
/// quota it holds a place in flight, which dropping it frees.
#[must_use = "a place in flight is freed when this is dropped"]
pub struct Permit {
    decision: Decision,
    _place: Option<Box<dyn Send + Sync>>,
}

impl Permit {
    /// Dropping `place` frees it.
    pub(crate) fn new(decision: Decision, place: Option<impl Send + Sync + 'static>) -> Self {
        Self { decision, _place: place.map(|place| Box::new(place) as _) }
    }

    /// What the limit had left after this request.
    pub fn decision(&self) -> Decision {
        self.decision
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.decision).finish()
    }
}
