//! The gate's own responses.

use http::{HeaderName, HeaderValue, Response, StatusCode};
use limiter_core::Reply;

use crate::body::GateBody;

/// Turns a [`Reply`], such as a refusal from [`Gate::limit`](crate::Gate::limit), into a response for a handler to return.
/// If the reply was made from a refusal, that is in the extensions, and a breaker ignores the response.
pub fn respond(reply: Reply) -> Response<GateBody<String>> {
    own_response(reply)
}

#[inline]
pub(crate) fn own_response<B>(mut reply: Reply) -> Response<GateBody<B>> {
    let (refusal, (status, headers, body)) = (reply.take_refusal(), reply.into_parts());
    let mut response = Response::new(GateBody::own(body));
    *response.status_mut() =
        StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    if let Some(refusal) = refusal {
        response.extensions_mut().insert(refusal);
    }
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) =
            (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value))
        {
            drop(response.headers_mut().try_append(name, value));
        }
    }
    response
}
