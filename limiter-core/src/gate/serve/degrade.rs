//! The degraded answer to a request that its handler does not serve: a stale copy or a fallback.

use std::future::{IntoFuture, ready};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};

use super::adapter::Adapter;
use crate::config::Stale;
use crate::gate::identity::{RequestHead, RequestView};
use crate::gate::respond::grpc::Flavor;
use crate::gate::respond::{Capture, StaleWatch, may_write};
use crate::gate::routes::Matches;
use crate::gate::rules::{RouteRule, Rules};
use crate::values::refusal::Refusal;
use crate::values::reply::Reply;

/// A fallback in code that takes longer than this is dropped, as if it had given no reply.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(5);
/// All shed load goes to the fallback in code, so past this many calls at once it is skipped too.
const MAX_FALLBACKS: usize = 1_024;

/// Finds the degraded answers of one request.
pub(super) struct Degrader<'r> {
    rules: &'r Rules,
    matches: &'r Matches,
    pub(super) grpc: Option<Flavor>,
    is_write: bool,
}

/// Which replies a request can take as a fallback.
#[derive(Clone, Copy)]
struct Suitability {
    grpc: Option<Flavor>,
    /// False if a success would tell the client that a write has happened, and the fallback's rule
    /// was not written for that method.
    may_succeed: bool,
}

impl Suitability {
    fn allows(self, reply: &Reply) -> bool {
        let is_success = reply.valid_status() < 300
            && reply.header("grpc-status").is_none_or(|code| code == b"0");
        let flavor = || reply.content_type.as_deref().and_then(Flavor::named_by);
        (self.may_succeed || !is_success) && (self.grpc.is_none() || self.grpc == flavor())
    }
}

/// The search for a degraded answer. Awaiting it gives the reply, or `None` if there is none.
pub(super) enum Degraded {
    Now(Option<Box<Reply>>),
    /// A fallback in code is running.
    Later(BoxFuture<'static, Option<Reply>>),
}

impl Degraded {
    pub(super) fn is_from_code(&self) -> bool {
        matches!(self, Self::Later(_))
    }
}

impl IntoFuture for Degraded {
    type Output = Option<Reply>;
    type IntoFuture = BoxFuture<'static, Option<Reply>>;

    fn into_future(self) -> Self::IntoFuture {
        match self {
            Self::Now(reply) => Box::pin(ready(reply.map(|reply| *reply))),
            Self::Later(reply) => reply,
        }
    }
}

impl<'r> Degrader<'r> {
    #[inline]
    pub(super) fn new(rules: &'r Rules, matches: &'r Matches, request: &impl RequestView) -> Self {
        Self { rules, matches, grpc: Flavor::of(request), is_write: may_write(request.method()) }
    }

    /// The `stale` setting of the most specific rule. It is not inherited, because what is safe to
    /// replay on one route need not be on a narrower one.
    #[inline]
    fn stale(&self) -> Option<Stale> {
        self.rules.route(self.matches.routes().next()?).stale
    }

    /// The most specific rule with a fallback that may suit the request.
    #[inline]
    fn fallback(&self) -> Option<(&'r RouteRule, Suitability)> {
        self.matches.routes().find_map(|id| {
            let (rule, method) = (self.rules.route(id), self.rules.router.pattern(id).method);
            let names_write_method = method.is_some_and(|method| method != "GET");
            let suitability =
                Suitability { grpc: self.grpc, may_succeed: !self.is_write || names_write_method };
            let has_fixed = rule.fallback.as_ref().is_some_and(|reply| suitability.allows(reply));
            (has_fixed || rule.fallback_fn.is_some()).then_some((rule, suitability))
        })
    }

    fn stale_copy(&self, request: &dyn RequestView) -> Option<Reply> {
        self.rules.stale.as_ref()?.find(request, self.stale()?)
    }

    pub(super) fn has_answer(&self, request: &dyn RequestView) -> bool {
        self.fallback().is_some() || self.stale_copy(request).is_some()
    }

    /// Whether a copy of the request's head must be kept, for the stale copies or a fallback in code.
    #[inline]
    pub(super) fn needs_head(&self) -> bool {
        (self.rules.stale.is_some() && (self.is_write || self.stale().is_some()))
            || self.fallback().is_some_and(|(rule, _)| rule.fallback_fn.is_some())
    }

    /// Starts to keep the stale copies in step with the handler's answer to `request`.
    pub(super) fn watch<'a>(&'a self, request: &'a RequestHead) -> Option<StaleWatch<'a>> {
        Some(self.rules.stale.as_ref()?.watch(request, self.stale()))
    }

    /// Shows the handler's answer to `watch`. If it can be kept, the result collects its body.
    pub(super) fn observe<A: Adapter>(
        &self,
        watch: StaleWatch<'_>,
        output: &A::Output,
    ) -> Option<Box<Capture>> {
        let route = self.matches.routes().next();
        let route = route
            .map(|id| (&*self.rules.router.pattern(id).text, &self.rules.route(id).forbids_copies));
        watch.answered(A::status(output)?, A::headers(output), route).map(Box::new)
    }

    /// The degraded answer to `refusal`: the stale copy, else the fallback in code, else the fixed
    /// fallback. Without `request` only the last is possible.
    pub(super) fn answer(&self, refusal: &Refusal, request: Option<&dyn RequestView>) -> Degraded {
        let now = |reply: Option<Reply>| {
            Degraded::Now(reply.map(|reply| Box::new(reply.degraded(refusal))))
        };
        let (copy, fallback) =
            (request.and_then(|request| self.stale_copy(request)), self.fallback());
        let (None, Some((rule, suitability))) = (&copy, fallback) else { return now(copy) };
        let suits = move |reply: &Reply| suitability.allows(reply);
        let fixed = rule.fallback.clone().filter(suits);
        // Each running call holds a clone of the closure, so the `Arc`'s count is the number of calls.
        let code = rule.fallback_fn.clone().filter(|code| Arc::strong_count(code) <= MAX_FALLBACKS);
        let (Some(code), Some(request)) = (code, request) else { return now(fixed) };
        let (refusal, clock) = (refusal.clone(), self.rules.context.clock.clone());
        let (reply, deadline) =
            (code(RequestHead::of(request), refusal.clone()), clock.now() + FALLBACK_TIMEOUT);
        Degraded::Later(Box::pin(async move {
            let reply = match select(reply, pin!(clock.timer(deadline))).await {
                Either::Left((reply, _)) => reply,
                Either::Right(_) => None,
            };
            drop(code);
            reply.filter(suits).or(fixed).map(|reply| reply.degraded(&refusal))
        }))
    }
}
