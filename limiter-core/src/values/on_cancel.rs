//! Work that runs only if a future is dropped before it ends.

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
