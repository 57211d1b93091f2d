//! What a lane is asked to do, and what it answers.

use redis::{RedisError, Value};
use tokio::sync::oneshot;

use super::batch::{Readings, Steps};
use super::error::StoreError;
use super::key::Slot;
use super::script::ScriptCall;

#[allow(clippy::large_enum_variant, reason = "the large one is the one that must be fast")]
pub(super) enum Work {
    /// Shares its call with other requests.
    Steps(Steps),
    Script(ScriptCall),
}

impl Work {
    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let (steps, keys) = match self {
            Self::Steps(steps) => (&steps[..], &[][..]),
            Self::Script(call) => (&[][..], &call.keys[..]),
        };
        steps.iter().map(|step| step.key.as_bytes()).chain(keys.iter().map(Vec::as_slice))
    }
}

/// Of the same kind as its [`Work`].
pub(super) enum Output {
    Readings(Readings),
    Value(Value),
}

pub(super) struct Job {
    pub(super) work: Work,
    pub(super) route: Route,
    /// Taken when answered.
    pub(super) reply: Option<oneshot::Sender<Answer>>,
}

/// What a cluster needs to know of a job.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) slot: Slot,
    /// Its slot may be moving, so it shares its call with no other keys.
    pub(super) alone: bool,
    pub(super) asking: bool,
}

pub(super) enum Answer {
    Done(Result<Output, StoreError>),
    /// The job was sent and not answered in time. Its reply may still come.
    Overdue(StoreError, oneshot::Receiver<Answer>),
    /// The job did not run.
    Elsewhere(Box<(Work, Redirect)>),
}

#[derive(Debug, Clone)]
pub(super) enum Redirect {
    Moved { host: String, port: u16 },
    Ask { host: String, port: u16 },
    TryAgain,
}

impl Redirect {
    pub(super) fn of(error: &RedisError) -> Option<Self> {
        let target = || {
            let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
            Some((host.to_owned(), port.parse().ok()?))
        };
        match error.code()? {
            "MOVED" => target().map(|(host, port)| Self::Moved { host, port }),
            "ASK" => target().map(|(host, port)| Self::Ask { host, port }),
            code => (code == "TRYAGAIN").then_some(Self::TryAgain),
        }
    }
}
