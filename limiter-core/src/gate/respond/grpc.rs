//! gRPC, whose status is a header or a trailer under HTTP 200.

use crate::gate::identity::RequestView;
use crate::values::problem::NO_ADDRESS;
use crate::values::refusal::{Reason, Refusal};
use crate::values::reply::Reply;
use crate::values::time::millis;

/// The forms of gRPC, which differ in their content type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flavor {
    Native,
    Web,
    WebText,
}

impl Flavor {
    fn content_type(self) -> &'static str {
        match self {
            Self::Native => "application/grpc",
            Self::Web => "application/grpc-web",
            Self::WebText => "application/grpc-web-text",
        }
    }

    /// The flavor that a content type names, with any suffix such as `+proto`.
    pub(crate) fn named_by(content_type: &[u8]) -> Option<Self> {
        let base = content_type.split(|byte| b"+;".contains(byte)).next()?.trim_ascii();
        let is_named = |flavor: &Self| base.eq_ignore_ascii_case(flavor.content_type().as_bytes());
        [Self::Native, Self::Web, Self::WebText].into_iter().find(is_named)
    }

    /// `None` unless `request` is a real call. Any client can send the content type, and one that
    /// does not speak gRPC would take a refusal under status 200 for a success.
    #[inline]
    pub(crate) fn of(request: &impl RequestView) -> Option<Self> {
        let content_type =
            (request.method() == "POST").then(|| request.header("content-type"))??;
        Self::named_by(content_type.as_bytes())
            .filter(|own| *own != Self::Native || request.can_carry_grpc())
    }
}

/// A trailers-only response. A plain 429 would reach the client as UNAVAILABLE.
pub(crate) fn reply(flavor: Flavor, refusal: &Refusal) -> Reply {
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
        (Reason::NoClientAddress, _) => NO_ADDRESS.to_owned(),
        (_, Some(name)) => format!("{}: {name}", reason.as_str()),
        (_, None) => reason.as_str().to_owned(),
    };
    let reply = Reply { is_refusal: true, ..Reply::new(200) }.with_body(flavor.content_type(), "");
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
pub(crate) fn http_status(code: &[u8]) -> u16 {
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
