//! Whether a filter can rule ids out.

/// Whether a [`Filter`](crate::Filter) can rule ids out. In every state but `Ready` it says
/// "maybe".
///
/// The metric `limiter_filter_state` numbers the states from 0, in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FilterState {
    /// The filter rules out unknown ids.
    Ready,
    /// The filter has no usable contents, and a rebuild is running here or on another replica.
    Rebuilding,
    /// The filter was never built or has lost its contents, and no rebuild is running.
    Unbuilt,
    /// Redis is unreachable, or has not yet been told of an add that failed.
    Unreachable,
}

/// The outcome of looking up one id.
#[derive(Debug, Clone, Copy)]
pub(super) struct Lookup {
    pub(super) state: FilterState,
    pub(super) might_contain: bool,
}

impl Lookup {
    pub(super) fn ready(might_contain: bool) -> Self {
        Self { state: FilterState::Ready, might_contain }
    }

    pub(super) fn unsure(state: FilterState) -> Self {
        Self { state, might_contain: true }
    }
}
