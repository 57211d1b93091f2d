//! The parts that are of use without HTTP.

pub(crate) mod backend;
#[cfg(feature = "cache")]
pub(crate) mod cache;
#[cfg(feature = "filters")]
pub(crate) mod filter;
pub(crate) mod limiter;
#[cfg(feature = "redis")]
pub(crate) mod lock;
pub(crate) mod meter;
#[cfg(feature = "redis")]
pub(crate) mod redis_limiter;

/// Runs a closure when dropped, unless disarmed: how a cancelled wait gives its place back.
pub(crate) struct OnCancel<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> OnCancel<F> {
    pub(crate) fn new(undo: F) -> Self {
        Self(Some(undo))
    }

    pub(crate) fn disarm(mut self) {
        self.0 = None;
    }
}

impl<F: FnOnce()> Drop for OnCancel<F> {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            undo();
        }
    }
}
