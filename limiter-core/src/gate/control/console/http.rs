//! The console's paths, and the form of its answers.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};

use super::api::{Call, Failure};
use crate::gate::identity::RequestView;
use crate::values::reply::Reply;

const MAX_BODY_BYTES: usize = 32 << 10;
const READ_WITHIN: Duration = Duration::from_secs(10);
/// The page loads only its own files, talks only to its own server, and is in no other site's frame.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The mount's path without a final slash. The page's relative links need the slash.
    Redirect,
    /// A part of the page, which holds no data.
    File {
        content_type: &'static str,
        text: &'static str,
    },
    Metrics,
    Api(Call),
}

macro_rules! page {
    ($content_type:literal, $name:literal) => {
        Target::File {
            content_type: concat!($content_type, "; charset=utf-8"),
            text: include_str!(concat!("page/", $name)),
        }
    };
}

/// Each method, and path below the mount.
pub(super) const TARGETS: [(&str, &str, Target); 18] = [
    ("GET", "", Target::Redirect),
    ("GET", "/", page!("text/html", "index.html")),
    ("GET", "/page.css", page!("text/css", "page.css")),
    ("GET", "/icon.svg", page!("image/svg+xml", "icon.svg")),
    ("GET", "/page.js", page!("text/javascript", "page.js")),
    ("GET", "/common.js", page!("text/javascript", "common.js")),
    ("GET", "/chart.js", page!("text/javascript", "chart.js")),
    ("GET", "/panels.js", page!("text/javascript", "panels.js")),
    ("GET", "/dialogs.js", page!("text/javascript", "dialogs.js")),
    ("GET", "/metrics", Target::Metrics),
    ("GET", "/api/status", Target::Api(Call::Status)),
    ("GET", "/api/top", Target::Api(Call::Top)),
    ("GET", "/api/changes", Target::Api(Call::Changes)),
    ("POST", "/api/changes", Target::Api(Call::Change)),
    ("POST", "/api/preview", Target::Api(Call::Preview)),
    ("POST", "/api/undo", Target::Api(Call::Undo)),
    ("POST", "/api/show", Target::Api(Call::Show)),
    ("POST", "/api/reset", Target::Api(Call::Reset)),
];

/// What the console needs of a request's head.
pub struct ConsoleRequest {
    pub(super) target: Result<Target, Failure>,
    pub(super) mount: String,
    pub(super) authorization: Option<String>,
    pub(super) is_from_another_site: bool,
}

impl ConsoleRequest {
    /// `mount` is what [`mount`](super::mount) has returned, and `path` is relative to the router that has it.
    pub fn new(mount: &str, path: &str, request: &dyn RequestView) -> Self {
        let method = if request.method() == "HEAD" { "GET" } else { request.method() };
        let mut known =
            TARGETS.iter().filter(|(_, own, _)| Some(*own) == path.strip_prefix(mount)).peekable();
        let miss = match known.peek() {
            Some(_) => Failure::new(405, "wrong_method", "the path takes another method"),
            None => Failure::new(404, "not_found", "the console has no such path"),
        };
        Self {
            target: known.find(|(own, ..)| *own == method).map(|(.., target)| *target).ok_or(miss),
            mount: mount.to_owned(),
            authorization: request.header("authorization").map(str::to_owned),
            is_from_another_site: request
                .header("sec-fetch-site")
                .is_some_and(|site| !["same-origin", "none"].contains(&site)),
        }
    }
}

/// Leaves out the token.
impl fmt::Debug for ConsoleRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsoleRequest").finish_non_exhaustive()
    }
}

pub(super) async fn read_body<E>(
    body: impl Stream<Item = Result<Bytes, E>>,
) -> Result<Vec<u8>, Failure> {
    let (mut body, mut bytes) = (pin!(body), Vec::new());
    let read = async {
        while let Some(chunk) = body.next().await {
            let chunk = chunk.map_err(|_| Failure::new(400, "invalid", "the body broke off"))?;
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(Failure::new(413, "too_large", "the body is over 32 KiB"));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    tokio::time::timeout(READ_WITHIN, read)
        .await
        .map_err(|_| Failure::new(408, "too_slow", "the body took over 10 s"))?
}

pub(super) fn reply(status: u16, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    Reply::new(status)
        .with_body(content_type, body)
        .with_header("cache-control", "no-store")
        .with_header("content-security-policy", POLICY)
        .with_header("x-content-type-options", "nosniff")
        .with_header("referrer-policy", "no-referrer")
}

pub(super) fn json_reply(view: &Value) -> Reply {
    reply(200, "application/json", format!("{view}\n"))
}

impl From<Failure> for Reply {
    fn from(Failure { status, code, detail }: Failure) -> Self {
        let body = json!({ "status": status, "code": code, "detail": detail });
        reply(status, "application/problem+json", format!("{body}\n"))
    }
}
