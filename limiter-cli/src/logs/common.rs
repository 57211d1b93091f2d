//! The common and combined formats of Apache and nginx.

use std::net::{IpAddr, SocketAddr};

use limiter_core::offline::LoggedRequest;
use memchr::{memchr, memchr_iter, memchr2};

use super::time::Times;

/// `[HOST:PORT] PEER - USER [TIME] "REQUEST" STATUS SIZE ["REFERER" "AGENT" ["FORWARDED"]]`
pub(super) fn parse<'a>(line: &'a str, times: &mut Times) -> Option<LoggedRequest<'a>> {
    let (first, rest) = split(line, b' ')?;
    let (second, after) = split(rest, b' ')?;
    let (host, peer, rest) = match address(second) {
        Some(peer) => (Some(first), peer, split(after, b' ')?.1),
        None => (None, address(first)?, after),
    };
    // A user's name may hold brackets, so the time is found from the request that follows it.
    let (head, rest) = rest.split_at(
        memchr_iter(b'"', rest.as_bytes())
            .find(|at| rest[..*at].trim_ascii_end().ends_with(']'))?,
    );
    let (user, time) = head.trim_ascii_end().strip_suffix(']')?.rsplit_once('[')?;
    let (request, rest) = quoted(rest)?;
    let (method, target) = request_line(request)?;
    let status = rest.trim_ascii_start().get(..3)?.parse().ok()?;
    let mut rest = rest;
    let [referer, agent, forwarded] = [(); 3].map(|()| {
        let (value, after) = quoted(rest)?;
        rest = after;
        given(value)
    });
    let (time, user) = (times.read(time)?, given(user.trim_ascii()));
    Some(LoggedRequest {
        time,
        peer,
        user,
        method,
        target,
        status,
        headers: [host, referer, agent, forwarded],
    })
}

fn split(text: &str, at: u8) -> Option<(&str, &str)> {
    let at = memchr(at, text.as_bytes())?;
    Some((&text[..at], &text[at + 1..]))
}

/// The next text in quotes, whose escapes stay as they are, and what follows it.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let (text, mut at) = (split(text, b'"')?.1, 0);
    loop {
        at += memchr2(b'"', b'\\', text.as_bytes().get(at..)?)?;
        if text.as_bytes()[at] == b'"' {
            return Some((&text[..at], &text[at + 1..]));
        }
        at += 2;
    }
}

/// Logs write a dash for what a request lacks.
pub(super) fn given(value: &str) -> Option<&str> {
    Some(value).filter(|value| !matches!(*value, "" | "-" | "\"\""))
}

pub(super) fn address(text: &str) -> Option<IpAddr> {
    let text = given(text)?;
    let with_port = || text.parse::<SocketAddr>().ok().map(|socket| socket.ip());
    // A link-local address may have brackets and a zone.
    let bare = || text.trim_matches(['[', ']']).split('%').next()?.parse().ok();
    text.parse().ok().or_else(with_port).or_else(bare)
}

/// The method and the target of `GET /path HTTP/1.1`.
pub(super) fn request_line(line: &str) -> Option<(&str, &str)> {
    let (method, rest) = split(line, b' ')?;
    method_and_target(method, split(rest, b' ').map_or(rest, |(target, _)| target))
}

/// `None` for what no gate would see, such as a TLS handshake on a plain port. A whole URL gives its path.
pub(super) fn method_and_target<'a>(
    method: &'a str,
    target: &'a str,
) -> Option<(&'a str, &'a str)> {
    let target = match target.as_bytes().first()? {
        b'/' | b'*' => target,
        _ => {
            let rest = target.split_once("://")?.1;
            rest.find('/').map_or("/", |at| &rest[at..])
        }
    };
    let is_method =
        !method.is_empty() && method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    is_method.then_some((method, target))
}
