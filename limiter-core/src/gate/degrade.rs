//! Chooses the answer to a request that is not served: a stand-in, or the refusal itself.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};

use super::head::RequestHead;
use super::reply::{Reply, problem_body};
use super::request::RequestView;
use super::rules::Rules;
use super::terms::Guards;
use crate::values::refusal::{Reason, Refusal};

/// A fallback in code that takes longer than this is dropped, as if it had given no reply.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(5);

/// All shed load goes to the fallback, so past this many calls at once it is skipped too.
const MOST_FALLBACKS: usize = 1_024;

pub(super) type FallbackFn =
    Arc<dyn Fn(RequestHead, Refusal) -> BoxFuture<'static, Option<Reply>> + Send + Sync>;

/// A route's degraded answer.
pub(super) enum StandIn {
    None,
    Now(Reply),
    Later(BoxFuture<'static, Option<Reply>>),
}

impl Rules {
    /// Whether a stand-in would need the request, which the handler is about to take.
    pub(super) fn needs_head(&self, guards: Guards) -> bool {
        guards.stale.is_some()
            || self.rule(guards.fallback).is_some_and(|rule| rule.fallback_fn.is_some())
    }

    pub(super) fn has_stand_in(&self, guards: Guards, request: &dyn RequestView) -> bool {
        guards.fallback.is_some() || self.stale_copy(guards, request).is_some()
    }

    fn stale_copy(&self, guards: Guards, request: &dyn RequestView) -> Option<Reply> {
        self.copies.find(request, self.rule(guards.stale)?.stale?)
    }

    /// The stale copy, else the fallback in code, else the fixed one.
    #[inline]
    pub(super) fn stand_in(
        &self,
        refusal: &Refusal,
        guards: Guards,
        request: Option<&dyn RequestView>,
        grpc: bool,
    ) -> StandIn {
        let reason = refusal.reason();
        if !reason.is_degradable() {
            return StandIn::None;
        }
        if let Some(copy) = request.and_then(|request| self.stale_copy(guards, request)) {
            return StandIn::Now(copy.degraded(reason));
        }
        let Some(rule) = self.rule(guards.fallback) else { return StandIn::None };
        let usable = move |reply: &Reply| !grpc || super::grpc::is_reply(reply);
        let fixed = rule.fallback.clone().filter(usable);
        // Each call holds a clone of the closure.
        let code =
            rule.fallback_fn.clone().filter(|code| Arc::strong_count(code) <= MOST_FALLBACKS);
        let (Some(code), Some(request)) = (code, request) else {
            return fixed.map_or(StandIn::None, |reply| StandIn::Now(reply.degraded(reason)));
        };
        let (reply, clock) =
            (code(RequestHead::of(request), refusal.clone()), self.context.clock.clone());
        let deadline = clock.now() + FALLBACK_TIMEOUT;
        StandIn::Later(Box::pin(async move {
            let reply = match select(reply, pin!(clock.timer(deadline))).await {
                Either::Left((reply, _)) => reply,
                Either::Right(_) => None,
            };
            drop(code);
            reply.filter(usable).or(fixed).map(|reply| reply.degraded(reason))
        }))
    }

    /// The refusal's own reply.
    pub(super) fn reply(&self, refusal: &Refusal) -> Reply {
        let limit = refusal.name().filter(|_| refusal.reason() == Reason::RateLimited);
        let limit = limit.and_then(|name| self.limit(name));
        let body = limit.map_or_else(|| problem_body(refusal), |limit| limit.problem.clone());
        let reply = Reply::problem(refusal, body);
        match &self.context.hooks.reply {
            Some(hook) => Reply { retry_after: reply.retry_after, ..hook(refusal, reply) },
            None => reply,
        }
    }
}
