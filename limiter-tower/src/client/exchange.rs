//! The requests and responses of the `http` crate, as a backend sees them.

use std::borrow::Cow;

use http::{Extensions, HeaderMap, Method, StatusCode};
use limiter_core::adapter::Outgoing;
use limiter_core::{Backend, Identity, Priority, Retry};

/// The handle for the user that a request's extensions name, if they do.
pub(super) fn for_user<'b>(backend: &'b Backend, extensions: &Extensions) -> Cow<'b, Backend> {
    let own = extensions.get::<Identity>().map(|identity| backend.for_caller(identity.user()));
    own.map_or(Cow::Borrowed(backend), Cow::Owned)
}

pub(super) fn priority(extensions: &Extensions) -> Priority {
    extensions.get().copied().unwrap_or_default()
}

pub(super) fn is_idempotent(method: &Method, headers: &HeaderMap) -> bool {
    Outgoing::is_idempotent(
        method.as_str(),
        headers.get("idempotency-key").map(|key| key.as_bytes()),
    )
}

/// See [`Outgoing::judge`].
pub(super) fn judge(outgoing: &Outgoing<'_>, status: StatusCode, headers: &HeaderMap) -> Retry {
    let lines =
        |name: &str| headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    outgoing.judge(status.as_u16(), lines)
}
