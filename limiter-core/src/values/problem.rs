//! The body of a refusal: an RFC 9457 problem.

use bytes::Bytes;
use serde::Serialize;

use super::refusal::{Reason, Refusal};

pub(crate) const CONTENT_TYPE: &str = "application/problem+json";

/// How to give the gate the client's address.
pub(crate) const NO_ADDRESS: &str = "The gate cannot see the client's address. With axum, serve \
    app.into_make_service_with_connect_info::<SocketAddr>(); with tonic, turn on the cargo feature tonic; with another tower server, put the \
    peer's SocketAddr in the request's extensions; in an actix test, set peer_addr. On a Unix \
    socket, add unix to client.trusted_proxies, under tower put Peer::Unix in the extensions, and \
    have the proxy send the forwarding header.";

macro_rules! registered {
    ($name:literal) => {
        Some(concat!("https://iana.org/assignments/http-problem-types#", $name))
    };
}

/// The usual body of a refusal, an RFC 9457 problem. It repeats no text of the request.
///
/// With `#[serde(flatten)]`, an app's own error body can add members to it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Problem {
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    title: Option<&'static str>,
    status: u16,
    detail: &'static str,
    reason: Reason,
    #[serde(rename = "violated-policies", skip_serializing_if = "Option::is_none")]
    violated_policies: Option<[String; 1]>,
}

impl From<&Refusal> for Problem {
    fn from(refusal: &Refusal) -> Self {
        let (reason, status) = (refusal.reason(), refusal.status());
        // A limit's own status changes the type only if it says that the client is not at fault.
        let kind = match reason {
            _ if status == 503 => registered!("temporary-reduced-capacity"),
            Reason::Banned => registered!("abnormal-usage-detected"),
            _ if reason.is_from_limit() => registered!("quota-exceeded"),
            _ => None,
        };
        Self {
            r#type: kind.unwrap_or("about:blank"),
            title: title(status),
            status,
            detail: detail(reason),
            reason,
            violated_policies: kind.and(refusal.name()).map(|name| [name.to_owned()]),
        }
    }
}

impl Problem {
    fn to_bytes(&self) -> Bytes {
        // Text and numbers always serialize.
        serde_json::to_vec(self).unwrap_or_default().into()
    }
}

/// The body for `refusal`.
pub(crate) fn body(refusal: &Refusal) -> Bytes {
    Problem::from(refusal).to_bytes()
}

/// The [`body`] restated for another status. It loses its title, which is the usual status's name.
pub(crate) fn with_status(refusal: &Refusal, status: u16) -> Bytes {
    Problem { title: None, status, ..refusal.into() }.to_bytes()
}

/// The name of each status that a refusal is likely to have. A problem needs no title.
fn title(status: u16) -> Option<&'static str> {
    Some(match status {
        400 => "Bad Request",
        401 => "Unauthorized",
        402 => "Payment Required",
        403 => "Forbidden",
        404 => "Not Found",
        408 => "Request Timeout",
        409 => "Conflict",
        413 => "Content Too Large",
        415 => "Unsupported Media Type",
        422 => "Unprocessable Content",
        423 => "Locked",
        429 => "Too Many Requests",
        500 => "Internal Server Error",
        502 => "Bad Gateway",
        503 => "Service Unavailable",
        504 => "Gateway Timeout",
        507 => "Insufficient Storage",
        _ => return None,
    })
}

fn detail(reason: Reason) -> &'static str {
    match reason {
        Reason::RateLimited => "Too many requests. Try again after the time in Retry-After.",
        Reason::CostTooHigh => "The request costs more than the limit ever allows.",
        Reason::Banned => {
            "Too many requests, so this client is banned for the time in Retry-After."
        }
        Reason::Blocked => "This client is blocked.",
        Reason::BreakerOpen => "The backend is failing, and is being given time to recover.",
        Reason::Overloaded => "The backend is too busy.",
        Reason::Paused => "The backend has asked for a pause.",
        Reason::BackendLimited => "The backend's own quota is used up for now.",
        Reason::SwitchedOff => "This is switched off for now.",
        Reason::StoreUnavailable => "The rate limit cannot be checked just now.",
        Reason::Timeout => "The backend did not answer in time.",
        Reason::HandlerFailed => "The backend failed.",
        Reason::AmbiguousKey => {
            "A value that a limit counts by came with several values. Send one."
        }
        Reason::KeyTooLong => "A value that a limit counts by is longer than 16 KiB.",
        Reason::BodyTooLarge => "The body is larger than 64 KiB.",
        Reason::CompressedBody => "Send the body without a Content-Encoding.",
        Reason::UnsupportedBody => {
            "The body must be in UTF-8, and JSON or a URL-encoded form, whichever this route takes."
        }
        Reason::MalformedBody => {
            "The body is malformed or nested too deeply, or a field that a limit counts by is not a \
             plain value in an object."
        }
        Reason::BodyTimeout => "The body arrived too slowly.",
        Reason::UnreadableBody => {
            "A limit has its key in the body, and the gate cannot put this type of body back. In \
             front of the gate, map the request's body with axum::body::Body::new, or with \
             http_body_util's boxed_unsync and a boxed error."
        }
        Reason::NoClientAddress => NO_ADDRESS,
    }
}
