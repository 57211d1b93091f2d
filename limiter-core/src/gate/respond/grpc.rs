//! gRPC, whose status is a header or a trailer under HTTP 200.

use base64::prelude::{BASE64_STANDARD, Engine};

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
    let code = match refusal.status() {
        400 | 413 | 415 => "3",
        403 => "7",
        429 => "8",
        503 => "14",
        408 | 504 => "4",
        // A limit's own `status` can be any of these.
        401 => "16",
        404 => "5",
        409 => "10",
        502 => "14",
        402..500 => "8",
        _ => "13",
    };
    // Names and reasons need no percent-encoding.
    let message = match (reason, refusal.name()) {
        (Reason::NoClientAddress, _) => NO_ADDRESS.to_owned(),
        (_, Some(name)) => format!("{}: {name}", reason.as_str()),
        (_, None) => reason.as_str().to_owned(),
    };
    let reply = Reply { refusal: Some(refusal.clone()), ..Reply::new(200) }
        .with_body(flavor.content_type(), "");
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

/// Finds the status of a gRPC-web response, whose trailers are the last frame of its body.
#[derive(Debug, Default)]
pub(crate) struct WebTrailers {
    /// For the text flavor: the base64 that has yet to be decoded, as it is not a whole group.
    undecoded: Option<Vec<u8>>,
    /// The bytes of the current message that are still to come.
    skip: usize,
    /// The part of a frame's header that has come, and then the trailers.
    frame: Vec<u8>,
}

impl WebTrailers {
    /// A flag byte and a length.
    const HEADER: usize = 5;
    const IS_TRAILERS: u8 = 0x80;
    const MAX_BYTES: usize = 16 << 10;

    /// `None` for native gRPC, which has real trailers.
    pub(crate) fn new(flavor: Flavor) -> Option<Self> {
        (flavor != Flavor::Native).then(|| Self {
            undecoded: (flavor == Flavor::WebText).then(Vec::new),
            ..Self::default()
        })
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        let Some(mut text) = self.undecoded.take() else { return self.push_frames(chunk) };
        text.extend_from_slice(chunk);
        // Each chunk may have been padded, so the groups are decoded one by one.
        let (groups, rest) = text.as_chunks::<4>();
        for group in groups {
            let mut bytes = [0; 3];
            let length = BASE64_STANDARD.decode_slice(group, &mut bytes).unwrap_or(0);
            self.push_frames(&bytes[..length]);
        }
        self.undecoded = Some(rest.to_vec());
    }

    fn push_frames(&mut self, mut bytes: &[u8]) {
        while let Some((&byte, rest)) = bytes.get(self.skip..).and_then(<[u8]>::split_first) {
            (self.skip, bytes) = (0, rest);
            self.frame.extend((self.frame.len() < Self::MAX_BYTES).then_some(byte));
            if let Ok([flags, length @ ..]) = <[u8; Self::HEADER]>::try_from(&self.frame[..])
                && flags & Self::IS_TRAILERS == 0
            {
                self.skip = u32::from_be_bytes(length) as usize;
                self.frame.clear();
            }
        }
        self.skip -= bytes.len();
    }

    /// The `grpc-status`, once the body has ended.
    pub(crate) fn status(&self) -> Option<&[u8]> {
        self.frame.get(Self::HEADER..)?.split(|byte| *byte == b'\n').find_map(|line| {
            let (name, value) = line.split_at_checked("grpc-status:".len())?;
            name.eq_ignore_ascii_case(b"grpc-status:").then(|| value.trim_ascii())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_grpc_web_is_found_however_the_body_is_cut() {
        let frames: [&[u8]; 3] = [
            b"\0\0\0\0\x0dgrpc-status:0",
            b"\0\0\0\0\0",
            b"\x80\0\0\0\x16a: b\r\nGrpc-Status: 16\r\n",
        ];
        let text = frames.map(|frame| BASE64_STANDARD.encode(frame)).concat().into_bytes();
        for (flavor, body) in [(Flavor::Web, frames.concat()), (Flavor::WebText, text)] {
            for size in 1..=body.len() {
                let mut trailers = WebTrailers::new(flavor).unwrap();
                body.chunks(size).for_each(|chunk| trailers.push(chunk));
                assert_eq!(trailers.status(), Some(&b"16"[..]), "{flavor:?} in chunks of {size}");
            }
        }
    }
}
