//! What a guarded request holds while its handler runs, and the judging of the handler's answer.

use std::fmt;
use std::sync::Arc;

use super::adapter::{Adapter, Field, header};
use super::body::BodyWatch;
use super::head::RequestHead;
use super::headers::Report;
use super::rules::Rules;
use super::settlement::Settlement;
use super::stale::Began;
use super::terms::Guards;
use crate::algorithms::breaker::Outcome;
use crate::backend::{Backend, Call};

/// A handler's answer, as the hook of [`GateBuilder::failure_fn`](crate::GateBuilder::failure_fn)
/// sees it.
pub struct Answer<'a> {
    backend: &'a str,
    status: Option<u16>,
    header: &'a dyn Fn(&str) -> Option<&'a [u8]>,
}

impl Answer<'_> {
    /// The name of the backend that is being judged.
    pub fn backend(&self) -> &str {
        self.backend
    }

    /// `None` if the service gave an error instead of a response. For gRPC, the HTTP status that its
    /// `grpc-status` header stands for.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// The first line of the header `name`, if it is UTF-8.
    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8((self.header)(&name.to_ascii_lowercase())?).ok()
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut answer = f.debug_struct("Answer");
        answer.field("backend", &self.backend).field("status", &self.status).finish_non_exhaustive()
    }
}

pub(super) struct Ticket {
    pub(super) rules: Arc<Rules>,
    pub(super) guards: Guards,
    pub(super) report: Option<Report>,
    pub(super) call: Option<Call<Backend>>,
    pub(super) settlement: Option<Box<Settlement>>,
    pub(super) grpc: bool,
    /// The request and when it began, if a stand-in or a stale copy needs them.
    pub(super) head: Option<Box<(RequestHead, Began)>>,
}

impl Ticket {
    /// Reports to the breaker, and says whether the handler failed.
    pub(super) fn judge<A: Adapter>(&mut self, output: &A::Output) -> bool {
        let status =
            if self.grpc { super::grpc::status::<A>(output) } else { Ok(A::status(output)) };
        let (deferred, status) = (status.is_err(), status.unwrap_or(Some(200)));
        let failed = status.is_none_or(|status| status >= 500);
        if !deferred {
            self.answered(status.unwrap_or(500));
        }
        if let Some(call) = self.call.as_mut().filter(|_| deferred) {
            call.defer();
        } else if let Some(call) = &mut self.call {
            let hook = |hook: &super::builder::FailureFn| {
                let header = &|name: &str| header::<A>(output, name);
                hook(&Answer { backend: call.backend().name(), status, header })
            };
            let usual = match status {
                _ if failed => Outcome::Failure,
                // The 429 of a gate further in is not marked, and says nothing about the backend.
                Some(429) if header::<A>(output, Field::RetryAfter.name()).is_some() => {
                    Outcome::Ignore
                }
                _ => Outcome::Success,
            };
            let outcome = if A::is_marked(output) {
                Outcome::Ignore
            } else {
                self.rules.context.hooks.failure.as_ref().and_then(hook).unwrap_or(usual)
            };
            if outcome == Outcome::Failure && !failed {
                // It must not replace a good stale copy.
                self.head = None;
            }
            call.finish(outcome);
        }
        failed
    }

    pub(super) fn answered(&mut self, status: u16) {
        self.settlement.take_if(|settlement| !settlement.answered(status));
    }

    /// Hands what is still held to the body of the handler's answer.
    pub(super) fn watch_body<A: Adapter>(&mut self, output: A::Output) -> A::Output {
        let mut watch = BodyWatch {
            slot: self.call.as_mut().and_then(Call::take_slot),
            ..BodyWatch::default()
        };
        watch.settlement = self.settlement.take();
        watch.call = self.call.take_if(|call| call.is_unjudged()).map(Box::new);
        let status = A::status(&output);
        if let (Some(head), Some(status)) = (&self.head, status)
            && let Some(stale) = self.rules.rule(self.guards.stale).and_then(|rule| rule.stale)
        {
            let headers = A::headers(&output);
            let capture = self.rules.copies.offer(&head.0, head.1, stale.audience, status, headers);
            watch.capture = capture.map(Box::new);
        }
        // After an upgrade the connection is no longer a request.
        if status.is_none_or(|status| status == 101) || watch.is_idle() {
            watch.end();
            return output;
        }
        let length = header::<A>(&output, "content-length");
        watch.remaining = length.and_then(|length| str::from_utf8(length).ok()?.parse().ok());
        A::watch_body(output, watch)
    }
}
