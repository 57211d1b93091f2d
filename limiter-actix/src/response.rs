//! The gate's own responses.

use actix_web::HttpResponse;
use actix_web::body::MessageBody;
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use bytes::Bytes;
use limiter_core::Reply;

/// Turns a [`Reply`], such as a refusal from [`Gate::limit`](crate::Gate::limit), into a response for a handler to return.
/// If the reply was made from a refusal, that is in the extensions, and a breaker ignores the response.
pub fn respond(reply: Reply) -> HttpResponse {
    own_response(reply, MessageBody::boxed)
}

#[inline]
pub(crate) fn own_response<B>(mut reply: Reply, wrap: impl FnOnce(Bytes) -> B) -> HttpResponse<B> {
    let (refusal, (status, headers, body)) = (reply.take_refusal(), reply.into_parts());
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let mut response = HttpResponse::with_body(status, wrap(body));
    if let Some(refusal) = refusal {
        response.extensions_mut().insert(refusal);
    }
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) =
            (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value))
        {
            response.headers_mut().append(name, value);
        }
    }
    response
}
