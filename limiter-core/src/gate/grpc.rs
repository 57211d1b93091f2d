//! gRPC, whose status is a header or a trailer under HTTP 200.

use super::adapter::{Adapter, header};
use super::reply::Reply;
use super::request::RequestView;
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::millis;

const CONTENT_TYPE: &str = "application/grpc";

fn is_grpc(content_type: &[u8]) -> bool {
    content_type.starts_with(CONTENT_TYPE.as_bytes())
}

#[inline]
pub(super) fn is_call(request: &impl RequestView) -> bool {
    request.method() == "POST"
        && request.header("content-type").is_some_and(|t| is_grpc(t.as_bytes()))
}

/// Whether a gRPC client can make sense of `reply`.
pub(super) fn is_reply(reply: &Reply) -> bool {
    reply.content_type.as_deref().is_some_and(is_grpc)
}

/// A trailers-only response. A plain 429 would reach the client as UNAVAILABLE.
pub(super) fn reply(refusal: &Refusal) -> Reply {
    let reason = refusal.reason();
    let code = match reason.status() {
        400 => "3",
        429 => "8",
        503 => "14",
        504 => "4",
        _ => "13",
    };
    // Names and reasons need no percent-encoding.
    let message = match (reason, refusal.name()) {
        (Reason::NoClientAddress, _) => super::reply::NO_ADDRESS.to_owned(),
        (_, Some(name)) => format!("{}: {name}", reason.as_str()),
        (_, None) => reason.as_str().to_owned(),
    };
    let reply = Reply::new(200).with_body(CONTENT_TYPE, "");
    let reply = reply.with_header("grpc-status", code).with_header("grpc-message", message);
    let pushback = match refusal.retry_after() {
        Some(wait) => i32::try_from(millis(wait)).unwrap_or(i32::MAX),
        // This forbids retrying.
        None if reason == Reason::CostTooHigh => -1,
        None => return reply,
    };
    reply.with_header("grpc-retry-pushback-ms", pushback.to_string())
}

/// The HTTP status that a `grpc-status` stands for, as in `google.rpc.Code`, so that the breaker and
/// `charge_on` need only one kind.
pub(super) fn http_status(code: &[u8]) -> u16 {
    match code {
        b"0" => 200,
        b"1" => 499,
        b"3" | b"9" | b"11" => 400,
        b"4" => 504,
        // 12 is an unknown method, which any client can ask for, so it must not count as a failure.
        b"5" | b"12" => 404,
        b"6" | b"10" => 409,
        b"7" => 403,
        b"8" => 429,
        b"14" => 503,
        b"16" => 401,
        _ => 500,
    }
}

/// The status of the answer to a gRPC call. `Err` if only its trailers will tell.
pub(super) fn status<A: Adapter>(output: &A::Output) -> Result<Option<u16>, InTrailers> {
    match (A::status(output), header::<A>(output, "grpc-status")) {
        (Some(200), Some(code)) => Ok(Some(http_status(code))),
        (Some(200), None) if header::<A>(output, "content-type").is_some_and(is_grpc) => {
            Err(InTrailers)
        }
        (status, _) => Ok(status),
    }
}

pub(super) struct InTrailers;
