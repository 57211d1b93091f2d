//! The console, as an app holds it and an adapter serves it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use tokio::runtime::Handle;

use super::api::{Api, Failure};
use super::fleet::Fleet;
use super::http::{ConsoleRequest, TARGETS, Target, json_reply, read_body, reply};
use super::state::State;
use super::token::{Access, Token};
use super::upkeep;
use crate::gate::control::handle::Gate;
use crate::values::error::{ConfigError, require};
use crate::values::reply::Reply;
use crate::values::time::seconds_up;

/// Lets an operator see who is loading a gate, and change its rules for a while on the whole fleet.
///
/// Mount it with the adapter's `console` function, on every replica: only those that have a console report
/// their keys and follow the changes. Clones share it. Dropping the last one ends the changes on this replica.
///
/// ```
/// use limiter_core::{Console, Gate};
///
/// let gate = Gate::per_ip("100/min")?;
/// let console = Console::new(&gate, "from-your-secret-store")?;
/// # Ok::<(), limiter_core::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Console {
    api: Arc<Api>,
    token: Arc<Token>,
    runtime: Handle,
}

impl Console {
    /// Starts to count for `gate`, and to follow the fleet's changes, on a thread of its own. Requests must send
    /// `token` as `Authorization: Bearer`.
    ///
    /// # Errors
    ///
    /// If `token` has under 16 characters, or the gate has a console already.
    pub fn new(gate: &Gate, token: impl AsRef<str>) -> Result<Self, ConfigError> {
        let token = Arc::new(Token::new(token.as_ref())?);
        let own = token.clone();
        let state =
            State::attach(gate, Arc::new(move |line, client| own.may_skip_gate(line, client)))?;
        let api = Arc::new(Api { state, fleet: Fleet::default() });
        let no_thread =
            |error| ConfigError::new("", format_args!("cannot start a thread: {error}"));
        Ok(Self { runtime: upkeep::start(&api).map_err(no_thread)?, api, token })
    }
}

impl fmt::Debug for Console {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Console").finish_non_exhaustive()
    }
}

/// Takes note that `console` is served under `path`, so that its gate lets those requests through. Returns the
/// path in its usual form, and all paths that are to be routed to [`answer`].
///
/// # Errors
///
/// If `path` is not plain.
pub fn mount(console: &Console, path: &str) -> Result<(String, Vec<String>), ConfigError> {
    let segments = Vec::from_iter(path.trim().split('/').filter(|segment| !segment.is_empty()));
    let is_plain =
        |own: &&str| own.chars().all(|c| c.is_ascii_alphanumeric() || "_-.~".contains(c));
    require(
        segments.iter().all(is_plain),
        "path",
        "must be letters, digits and any of /_-.~, such as /_limiter",
    )?;
    let mount = String::from_iter(segments.into_iter().flat_map(|segment| ["/", segment]));
    let mut paths = Vec::from_iter(TARGETS.iter().map(|(_, path, _)| format!("{mount}{path}")));
    paths.retain(|path| !path.is_empty());
    paths.dedup();
    console.api.state.exempt(paths.clone())?;
    Ok((mount, paths))
}

/// Answers a request to `console`. Its `body` is read only if it has the token.
pub async fn answer<E>(
    console: &Console,
    request: ConsoleRequest,
    body: impl Stream<Item = Result<Bytes, E>>,
) -> Reply {
    let call = match request.target {
        Err(failure) => return failure.into(),
        Ok(Target::Redirect) => {
            // A relative link also holds behind a proxy that adds to the path.
            let last = request.mount.rsplit('/').next().unwrap_or_default();
            return reply(308, "text/plain", "").with_header("location", format!("./{last}/"));
        }
        Ok(Target::File { content_type, text }) => return reply(200, content_type, text),
        Ok(Target::Metrics) => None,
        Ok(Target::Api(call)) => Some(call),
    };
    if request.is_from_another_site {
        return Failure::new(403, "cross_site", "another site's page may not use the console")
            .into();
    }
    match console.token.check(request.authorization.as_deref()) {
        Access::Granted => {}
        Access::Denied => {
            let failure = Failure::new(401, "unauthorized", "the token is missing or wrong");
            return Reply::from(failure).with_header("www-authenticate", "Bearer");
        }
        Access::Throttled(wait) => {
            let failure =
                Failure::new(429, "unauthorized", "the token is wrong, as were many before it");
            return Reply::from(failure).with_header("retry-after", seconds_up(wait).to_string());
        }
    }
    let (api, body) = match read_body(body).await {
        Ok(body) => (console.api.clone(), body),
        Err(failure) => return failure.into(),
    };
    // On the console's thread, a change is also carried through if its request is dropped.
    let answered = console.runtime.spawn(async move {
        match call {
            Some(call) => {
                api.call(call, &body).await.map_or_else(Reply::from, |view| json_reply(&view))
            }
            None => {
                reply(200, "text/plain; version=0.0.4; charset=utf-8", api.state.exporter.render())
            }
        }
    });
    answered.await.unwrap_or_else(|_| Failure::new(500, "failed", "the console has failed").into())
}
