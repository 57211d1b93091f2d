//! What takes the place of `own.rs` without the cargo feature `console`.

#[inline(always)]
pub(super) fn is_on() -> bool {
    false
}

pub(super) fn recorder() -> &'static dyn metrics::Recorder {
    &metrics::NoopRecorder
}

pub(super) fn buffered(counter: metrics::Counter) -> metrics::Counter {
    counter
}
