//! What the handler's answer says about its backend.

use super::adapter::{Adapter, header};
use crate::algorithms::breaker::Outcome;
use crate::gate::admit::Grant;
use crate::gate::respond::grpc::{self, Flavor};
use crate::gate::rules::{Answer, Rules};
use crate::values::refusal::Reason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Judgement {
    /// The answer is sent, and may be kept as a stale copy.
    Good,
    /// The user's `failure_fn` calls it a failure. It is sent, but must not replace a stale copy.
    Suspect,
    /// It is a 5xx or an error, which a degraded answer replaces.
    Failed,
}

/// Reports the head of the handler's answer to the breaker and to the charges that depend on it.
#[inline]
pub(super) fn judge<A: Adapter>(
    rules: &Rules,
    grant: &mut Grant<'_>,
    output: &A::Output,
    grpc: Option<Flavor>,
) -> Judgement {
    let mut status = A::status(output);
    if grpc.is_some() && status == Some(200) {
        if let Some(code) = header::<A>(output, "grpc-status") {
            status = Some(grpc::http_status(code));
        } else if header::<A>(output, "content-type").and_then(Flavor::named_by).is_some() {
            // The call's status is in its trailers, so the body's watch judges it.
            grant.call.iter_mut().for_each(|call| call.defer());
            return Judgement::Good;
        }
    }
    grant.answered(status.unwrap_or(500));
    // A limit's refusal gets no degraded answer, whatever its status.
    let failed = status.is_none_or(|status| status >= 500)
        && !A::reason(output).is_some_and(Reason::is_from_limit);
    let mut outcome = if failed { Outcome::Failure } else { Outcome::Success };
    if let Some(call) = &mut grant.call {
        if A::reason(output).is_some() {
            outcome = Outcome::Ignore;
        } else if let Some(hook) = &rules.context.hooks.failure {
            let header = &|name: &str| header::<A>(output, name);
            outcome =
                hook(&Answer { backend: &call.backend().name, status, header }).unwrap_or(outcome);
        }
        call.answer(outcome);
    }
    match outcome {
        _ if failed => Judgement::Failed,
        Outcome::Failure => Judgement::Suspect,
        Outcome::Success | Outcome::Ignore => Judgement::Good,
    }
}
