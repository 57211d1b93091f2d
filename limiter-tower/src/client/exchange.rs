//! What both clients read from the types of the `http` crate.

use std::borrow::Cow;

use http::{Extensions, HeaderMap};
use limiter_core::{Backend, Identity, Priority};

/// The handle for the user that a request's extensions name, if they do.
pub(super) fn for_user<'b>(backend: &'b Backend, extensions: &Extensions) -> Cow<'b, Backend> {
    let own = extensions.get::<Identity>().map(|identity| backend.for_caller(identity.user()));
    own.map_or(Cow::Borrowed(backend), Cow::Owned)
}

pub(super) fn priority(extensions: &Extensions) -> Priority {
    extensions.get().copied().unwrap_or_default()
}

/// The lines of the header `name` that are text.
pub(super) fn lines<'h>(
    headers: &'h HeaderMap,
    name: &str,
) -> impl Iterator<Item = &'h str> + use<'h> {
    headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok())
}
