//! A request on its way to one server, and what comes back.

use redis::RedisError;
use tokio::sync::oneshot;

use super::batchable::Batchable;
use super::error::StoreError;
use super::slot::Slot;

pub(super) struct Job<R: Batchable> {
    pub(super) request: R,
    pub(super) target: Target,
    pub(super) result: oneshot::Sender<JobResult<R>>,
}

impl<R: Batchable> Job<R> {
    pub(super) fn finish(self, result: Result<R::Reply, StoreError>) {
        // The request may have been dropped.
        drop(self.result.send(JobResult::Done(result)));
    }

    pub(super) fn redirect(self, to: Redirect) {
        drop(self.result.send(JobResult::Redirected(Box::new((self.request, to)))));
    }

    /// Lets the request go on without the reply to a call that was sent. That reply becomes a second
    /// result.
    pub(super) fn give_up(&mut self, error: &StoreError) {
        let (second, late) = oneshot::channel();
        let first = std::mem::replace(&mut self.result, second);
        drop(first.send(JobResult::Overdue(error.clone().after_sending(), late)));
    }
}

/// What a cluster needs to know of a job. Only jobs with equal targets share a call.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) struct Target {
    pub(super) slot: Slot,
    /// Its slot may be moving, so it shares its call with no other keys.
    pub(super) alone: bool,
    /// The node is only importing the slot, so the call must follow `ASKING`.
    pub(super) asking: bool,
}

pub(super) enum JobResult<R: Batchable> {
    Done(Result<R::Reply, StoreError>),
    /// The job was sent and not answered in time. Its reply may still come.
    Overdue(StoreError, oneshot::Receiver<Self>),
    /// The job did not run.
    Redirected(Box<(R, Redirect)>),
}

#[derive(Debug, Clone)]
pub(super) enum Redirect {
    Moved {
        host: String,
        port: u16,
    },
    Ask {
        host: String,
        port: u16,
    },
    TryAgain,
    /// The server takes only one slot's keys in a call, which was not known.
    CrossSlot,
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
