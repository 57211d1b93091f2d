//! The body of a refusal: an RFC 9457 problem.

use bytes::Bytes;

use super::refusal::{Reason, Refusal};

pub(crate) const CONTENT_TYPE: &str = "application/problem+json";

/// How to give the gate the client's address.
pub(crate) const NO_ADDRESS: &str = "The gate cannot see the client's address. With axum, serve \
    app.into_make_service_with_connect_info::<SocketAddr>(); with tonic, turn on the cargo feature tonic; with another tower server, put the \
    peer's SocketAddr in the request's extensions; in an actix test, set peer_addr. On a Unix \
    socket, add unix to client.trusted_proxies, under tower put Peer::Unix in the extensions, and \
    have the proxy send the forwarding header.";

/// The body for `refusal`.
///
/// Nothing in it needs escaping: names are plain ASCII, and no text of the request is repeated.
pub(crate) fn body(refusal: &Refusal) -> Bytes {
    let reason = refusal.reason();
    let detail = match reason {
        Reason::RateLimited => "Too many requests. Try again after the time in Retry-After.",
        Reason::CostTooHigh => "The request costs more than the limit ever allows.",
        Reason::Banned => {
            "Too many requests, so this client is banned for the time in Retry-After."
        }
        Reason::Blocked => "This client is blocked.",
        Reason::BreakerOpen => "The backend is failing, and is being given time to recover.",
        Reason::Overloaded => "The backend is too busy.",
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
    };
    let status = refusal.status();
    let (kind, title) = match status {
        400 => (None, "Bad Request"),
        403 => (None, "Forbidden"),
        408 => (None, "Request Timeout"),
        413 => (None, "Content Too Large"),
        415 => (None, "Unsupported Media Type"),
        429 if reason == Reason::Banned => (Some("abnormal-usage-detected"), "Too Many Requests"),
        429 => (Some("quota-exceeded"), "Too Many Requests"),
        503 => (Some("temporary-reduced-capacity"), "Service Unavailable"),
        504 => (None, "Gateway Timeout"),
        _ => (None, "Internal Server Error"),
    };
    let policies = refusal.name().filter(|_| kind.is_some());
    let policies = policies.map(|name| format!(r#","violated-policies":["{name}"]"#));
    let kind = kind.map_or("about:blank".to_owned(), |kind| {
        format!("https://iana.org/assignments/http-problem-types#{kind}")
    });
    let (reason, policies) = (reason.as_str(), policies.unwrap_or_default());
    format!(
        r#"{{"type":"{kind}","title":"{title}","status":{status},"detail":"{detail}","reason":"{reason}"{policies}}}"#
    )
    .into()
}

/// A [`body`] restated for another status. It loses its title, which is the usual status's name.
pub(crate) fn with_status(body: &[u8], status: u16) -> Option<Bytes> {
    let (kind, rest) = str::from_utf8(body).ok()?.split_once(',')?;
    let (_, detail) = rest.split_once(r#""detail":"#)?;
    Some(format!(r#"{kind},"status":{status},"detail":{detail}"#).into())
}
