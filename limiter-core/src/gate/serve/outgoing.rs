//! One request of an HTTP client, through a backend. It is written once for every client.

use std::fmt;
use std::time::Duration;

use super::body::BodyWatch;
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::{Attempts, Backend, Retry, wait_asked_by};
use crate::values::refusal::Refusal;

/// An adapter calls [`Self::attempt`] and then [`Self::answered`] or [`Self::failed`], for as long as those say
/// that another attempt follows.
pub struct Outgoing<'b> {
    backend: &'b Backend,
    attempts: Attempts<'b>,
}

impl<'b> Outgoing<'b> {
    /// A request that is yet to be sent.
    pub fn new(backend: &'b Backend, priority: Priority) -> Self {
        Self { backend, attempts: backend.attempts(priority) }
    }

    /// Whether a request may be sent twice. Its body must allow that too.
    pub fn is_idempotent(method: &str, idempotency_key: Option<&[u8]>) -> bool {
        matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE")
            || idempotency_key.is_some_and(|key| !key.trim_ascii().is_empty())
    }

    /// Waits for the attempt's time, and calls `send`.
    ///
    /// # Errors
    ///
    /// If the backend refuses the attempt, or its timeout passes.
    pub async fn attempt<F: Future>(
        &mut self,
        send: impl FnOnce() -> F,
    ) -> Result<F::Output, Refusal> {
        self.attempts.make(send).await
    }

    /// Takes note of an answer, and pauses the backend if that asks for it. `lines` gives the lines of a
    /// header. Returns whether another attempt follows, as it can only if the request `may_repeat`.
    pub fn answered<'a, I: Iterator<Item = &'a str>>(
        &mut self,
        status: u16,
        lines: impl Fn(&str) -> I,
        may_repeat: bool,
    ) -> bool {
        if let Some(wait) = wait_asked_by(status, lines, self.backend.clock().wall_time()) {
            self.backend.pause(wait);
        }
        let retry = match status {
            // A retry waits for the pause by itself.
            408 | 429 => Retry::After(Duration::ZERO),
            // The server lacks a method or a version, and will the next time too.
            501 | 505 => Retry::Never(Outcome::Failure),
            500.. => Retry::Soon,
            _ => Retry::Never(Outcome::Success),
        };
        self.judge(retry, may_repeat)
    }

    /// Like [`Self::answered`], for an attempt that got no answer. One that `is_ours` failed for a mistake on
    /// this side, such as a bad URL, and says nothing about the backend.
    pub fn failed(&mut self, is_ours: bool, may_repeat: bool) -> bool {
        self.judge(if is_ours { Retry::Never(Outcome::Ignore) } else { Retry::Soon }, may_repeat)
    }

    fn judge(&mut self, retry: Retry, may_repeat: bool) -> bool {
        self.attempts.judge(if may_repeat { retry } else { Retry::Never(retry.outcome()) })
    }

    /// What the last answer's body holds until it ends.
    pub fn into_watch(self) -> BodyWatch {
        BodyWatch::new(self.attempts.into_call(), None, None)
    }
}

impl fmt::Debug for Outgoing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outgoing").field(&self.backend.name()).finish()
    }
}
