//! What HTTP says about storing a response: whether it may be, under which key, and when not any more.

use std::hash::BuildHasher;
use std::time::Duration;

use bytes::Bytes;

use crate::config::Audience;
use crate::gate::identity::{self, RequestView};
use crate::gate::routes::decode;
use crate::values::reply::{Reply, is_caching_header};

pub(super) const MAX_COPY_BYTES: usize = 1 << 20;

/// Headers about one connection, one moment or one client's quota.
#[rustfmt::skip]
const NOT_REPLAYED: [&str; 15] = [
    "connection", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade",
    "content-length", "date", "age", "retry-after",
    "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "ratelimit", "ratelimit-policy",
];

/// Whether a request with this method may change its resource: it is not safe (RFC 9110 §9.2.1).
#[inline]
pub(crate) fn may_write(method: &str) -> bool {
    !matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE" | "QUERY" | "PROPFIND" | "REPORT")
}

/// Parts of a request, each with its length, so that no two lists of them run together.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub(super) struct Parts(pub(super) Vec<u8>);

impl Parts {
    fn push(&mut self, part: Option<&[u8]>) {
        self.0.extend(part.map_or(usize::MAX, <[u8]>::len).to_le_bytes());
        self.0.extend(part.unwrap_or_default());
    }

    fn push_header(&mut self, request: &dyn RequestView, name: &str) {
        request.header_lines(name, &mut |line| self.push(Some(line)));
        self.push(None);
    }

    pub(super) fn of_headers(request: &dyn RequestView, names: &[String]) -> Self {
        let mut parts = Self::default();
        names.iter().for_each(|name| parts.push_header(request, name));
        parts
    }

    /// The audience, host, path and query. A copy skips the handler and every check in it, so who
    /// may see it is part of its key. `None` if the request may neither store nor get a copy.
    pub(super) fn key_of(
        request: &dyn RequestView,
        audience: Audience,
        credentials: &[String],
    ) -> Option<Self> {
        let (identity, mut key) = (request.identity(), Self::default());
        // The answer may depend on a body, which is not in the key.
        let has_body = request.header("transfer-encoding").is_some()
            || request.header("content-length").is_some_and(|length| length != "0");
        if has_body || !matches!(request.method(), "GET" | "HEAD") {
            return None;
        }
        match (audience, &identity) {
            (Audience::User, Some(identity)) if !identity.user().is_empty() => {
                key.push(Some(identity.user().as_bytes()));
                key.push(identity.plan().map(str::as_bytes));
            }
            (Audience::Public, None) => {
                let mut private = false;
                request
                    .headers(&mut |name, _| private |= credentials.iter().any(|own| own == name));
                (!private).then(|| key.push(None))?;
            }
            _ => return None,
        }
        key.push(request.authority().map(str::as_bytes));
        // Frameworks take the host from any of these.
        ["host", "x-forwarded-host"].into_iter().for_each(|name| key.push_header(request, name));
        request.header_lines("forwarded", &mut |line| {
            let pairs = line.split(|byte| b",;".contains(byte)).map(<[u8]>::trim_ascii);
            let is_host = |pair: &&[u8]| {
                pair.get(..5).is_some_and(|name| name.eq_ignore_ascii_case(b"host="))
            };
            pairs.filter(is_host).for_each(|pair| key.push(Some(pair)));
        });
        key.push(None);
        key.push(Some(request.path().as_bytes()));
        key.push(request.query().map(str::as_bytes));
        Some(key)
    }
}

/// The digest of a host and something on it that has copies, for any audience. Two that share one
/// only lose their copies together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Resource(u64);

impl Resource {
    /// `path` in every spelling, and under any query.
    fn folded(hasher: &impl BuildHasher, request: &dyn RequestView, path: &str) -> Self {
        let mut segments = Vec::new();
        for segment in path.split('/').map(decode) {
            match &*segment {
                "" | "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(identity::value(segment)),
            }
        }
        Self(hasher.hash_one((request.header("host").map(identity::host), segments)))
    }

    /// From the widest: the request's path in every spelling, as it was spelled, and with its query.
    /// Without a query, the last two are the same.
    pub(super) fn of(hasher: &impl BuildHasher, request: &dyn RequestView) -> [Self; 3] {
        let (host, path) = (request.header("host").map(identity::host), request.path());
        let spelled = |query: &str| Self(hasher.hash_one((&host, path, query)));
        [
            Self::folded(hasher, request, path),
            spelled(""),
            spelled(request.query().unwrap_or_default()),
        ]
    }

    /// The path that a response's `Location` or `Content-Location` names, unless it is another host's.
    pub(super) fn named_by(
        hasher: &impl BuildHasher,
        request: &dyn RequestView,
        location: &str,
    ) -> Option<Self> {
        let location = location.trim().split(['?', '#']).next()?;
        let path = match location.split_once("//").filter(|(scheme, _)| !scheme.contains('/')) {
            Some((_, rest)) => {
                let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
                let is_own =
                    |name| request.header(name).map(identity::host) == Some(identity::host(host));
                (is_own("host") || is_own("x-forwarded-host")).then(|| path.to_owned())?
            }
            None if location.starts_with('/') => location.to_owned(),
            None => format!("{}/{location}", request.path().rsplit_once('/')?.0),
        };
        Some(Self::folded(hasher, request, &path))
    }
}

/// The head of a response that may be stored.
pub(super) struct Storable {
    /// The headers to replay.
    pub(super) reply: Reply,
    /// The request headers that it depends on, in lower case.
    pub(super) vary: Vec<String>,
    /// The declared `Content-Length`.
    pub(super) length: Option<usize>,
    /// From `s-maxage`, after which a shared cache must not serve it.
    pub(super) max_age: Duration,
}

/// Why a response may not be stored.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unstorable {
    /// It is for one client, a stream, or too large.
    Unsuitable,
    /// Its caching headers forbid storing it or serving it stale (RFC 9111 §4.2.4), with this directive.
    Forbidden(String),
}

impl Storable {
    /// Reads the header lines of a 200.
    pub(super) fn new<'h>(
        audience: Audience,
        headers: impl Iterator<Item = (&'h str, &'h [u8])>,
    ) -> Result<Self, Unstorable> {
        let mut head =
            Self { reply: Reply::new(200), vary: Vec::new(), length: None, max_age: Duration::MAX };
        let (is_public, mut is_suitable) = (audience == Audience::Public, true);
        for (name, line) in headers {
            let text = String::from_utf8_lossy(line).to_ascii_lowercase();
            let directives = text.split(',').map(|item| item.split_once('=').unwrap_or((item, "")));
            let directives =
                directives.map(|(word, value)| (word.trim(), value.trim_matches([' ', '"'])));
            match name {
                _ if is_caching_header(name) => {
                    for (word, value) in directives {
                        match word {
                            "private" | "proxy-revalidate" | "s-maxage" if !is_public => {}
                            "no-store" | "no-cache" | "must-revalidate" | "private"
                            | "proxy-revalidate" => {
                                return Err(Unstorable::Forbidden(word.to_owned()));
                            }
                            "s-maxage" => {
                                head.max_age = head
                                    .max_age
                                    .min(Duration::from_secs(value.parse().unwrap_or(0)))
                            }
                            _ => {}
                        }
                    }
                    continue;
                }
                "set-cookie" | "trailer" => is_suitable = false,
                "content-type" => is_suitable &= !text.starts_with("text/event-stream"),
                "vary" => head.vary.extend(directives.map(|(word, _)| word.to_owned())),
                "content-encoding" => head.vary.push("accept-encoding".to_owned()),
                "content-length" => head.length = text.trim().parse().ok(),
                _ => {}
            }
            if !NOT_REPLAYED.contains(&name) {
                head.reply.headers.push((name.to_owned(), Bytes::copy_from_slice(line)));
            }
        }
        is_suitable &=
            head.vary.iter().all(|name| name != "*") && head.length <= Some(MAX_COPY_BYTES);
        if is_suitable { Ok(head) } else { Err(Unstorable::Unsuitable) }
    }
}
