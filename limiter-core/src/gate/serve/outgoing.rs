//! One request of an HTTP client, through a backend. It is written once for every client.

use std::fmt;
use std::time::Duration;

use super::body::{BodyShape, BodyWatch};
use crate::algorithms::breaker::Outcome;
use crate::algorithms::slots::Priority;
use crate::backend::{Attempts, Backend, Retry, Upload, wait_asked_by};
use crate::values::refusal::Refusal;

/// An adapter calls [`Self::run`] and then [`Self::again`], for as long as that says so.
pub struct Outgoing<'b> {
    backend: &'b Backend,
    attempts: Attempts<'b>,
}

impl<'b> Outgoing<'b> {
    /// Starts a request's first attempt.
    ///
    /// # Errors
    ///
    /// If the backend refuses it.
    pub async fn start(backend: &'b Backend, priority: Priority) -> Result<Self, Refusal> {
        let mut attempts = backend.attempts(priority);
        attempts.start().await?;
        Ok(Self { backend, attempts })
    }

    /// Whether a request may be sent twice. Its body must allow that too.
    pub fn is_idempotent(method: &str, idempotency_key: Option<&[u8]>) -> bool {
        matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE" | "PUT" | "DELETE")
            || idempotency_key.is_some_and(|key| !key.trim_ascii().is_empty())
    }

    /// What a streamed request body reports to, so that its own delay or failure is not the backend's.
    pub fn watch_upload(&mut self) -> Upload {
        self.attempts.call.watch_upload()
    }

    /// Drives the attempt that has been started.
    ///
    /// # Errors
    ///
    /// If the backend's timeout passes.
    pub async fn run<F: Future>(&mut self, attempt: F) -> Result<F::Output, Refusal> {
        self.attempts.run(attempt).await
    }

    /// Judges an answer, and pauses the backend if that asks for it. `lines` gives the lines of a header.
    pub fn judge<'a, I: Iterator<Item = &'a str>>(
        &self,
        status: u16,
        lines: impl Fn(&str) -> I,
    ) -> Retry {
        if let Some(wait) = wait_asked_by(status, lines, self.backend.clock().wall_time()) {
            self.backend.pause(wait);
        }
        match status {
            // A retry waits for the pause by itself.
            408 | 429 => Retry::After(Duration::ZERO),
            // The server lacks a method or a version, and will the next time too.
            501 | 505 => Retry::Never(Outcome::Failure),
            500.. => Retry::Soon,
            _ => Retry::Never(Outcome::Success),
        }
    }

    /// Reports the attempt, and returns whether another has been started, as it can be only if the request
    /// `may_repeat`.
    pub async fn again(&mut self, retry: Retry, may_repeat: bool) -> bool {
        self.attempts.again(if may_repeat { retry } else { Retry::Never(retry.outcome()) }).await
    }

    /// What the last answer's body holds until it ends, if anything. However small, that is still on the
    /// network, and can stall or break.
    pub fn into_watch(self, is_empty: bool) -> Option<Box<BodyWatch>> {
        let shape = if is_empty { BodyShape::Empty } else { BodyShape::Stream };
        BodyWatch::new(Some(self.attempts.call), None, None).follow(shape)
    }
}

impl fmt::Debug for Outgoing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outgoing").field(&self.backend.name()).finish()
    }
}
