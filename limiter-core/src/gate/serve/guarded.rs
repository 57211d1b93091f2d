//! The guarded path: the life of a request that may have to wait, or whose answer matters to a
//! breaker, a settlement or the stale copies.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use super::adapter::{Adapter, ReplyTo, header};
use super::body::BodyWatch;
use super::degrade::Degrader;
use super::handler::poll_handler;
use super::judge::{Judgement, judge};
use super::read::admit_with_body;
use super::response::{refuse, send_reply, write_quota};
use crate::backend::Call;
use crate::gate::admit::{Admission, Arrival, Decisions, Denial, Grant, Usage};
use crate::gate::identity::RequestHead;
use crate::gate::respond::{Capture, grpc};
use crate::gate::rules::{IdentityPlans, Rules};
use crate::values::refusal::{Reason, Refusal};

/// A request that needs more than an immediate decision from limits in memory.
pub struct Guarded<A: Adapter> {
    pub(super) rules: Arc<Rules>,
    pub(super) arrival: Arrival,
    /// The instance that was polled ready, which may hold some of the service's capacity.
    pub(super) service: A::Service,
    pub(super) request: A::Request,
}

impl<A: Adapter> Guarded<A> {
    /// Takes the request all the way to its answer. Dropping the future releases all that it holds.
    pub async fn run(mut self) -> A::Output {
        let (rules, arrival @ Arrival { matches, client }) = (&self.rules, &self.arrival);
        let degrader = Degrader::new(rules, matches, &A::view(&self.request));
        let (route, identity_plans) = (matches.routes().next(), IdentityPlans::default());

        // Admission: the limits, any wait, and the backend's slot and permit.
        let admitted = {
            let mut admission = Admission::new(rules, &identity_plans);
            let resolved = {
                let (view, mut merged) = (A::view(&self.request), None);
                let policy = rules.policy(matches, &mut merged);

                admission.resolve(&view, arrival, A::spawn, policy, || degrader.has_answer(&view))
            };
            match resolved {
                Ok(()) if admission.needs_body() => {
                    let (request, clock) = (&mut self.request, &rules.context.clock);
                    let admit =
                        Box::pin(admit_with_body::<A>(&mut admission, request, arrival, clock));
                    unready_while_waiting(&mut self.service, admit).await
                }
                Ok(()) => unready_while_waiting(&mut self.service, pin!(admission.admit())).await,
                Err(refusal) => Err(Denial::from(refusal)),
            }
        };
        let mut grant = match admitted.map_err(|denial| Denial { route, ..denial }) {
            Ok(grant) => grant,
            // The limits have passed the request, but its handler is unavailable.
            Err(denial) if denial.is_charged => {
                let answer = degrader.answer(&denial.refusal, Some(&A::view(&self.request)));
                let Some(reply) = answer.await else {
                    return refuse::<A>(rules, self.request, &denial);
                };
                return send_reply(
                    rules,
                    ReplyTo::<A>::Request(self.request),
                    reply,
                    &denial,
                    true,
                );
            }
            Err(denial) => return refuse::<A>(rules, self.request, &denial),
        };

        // The handler, under the backend's timeout.
        rules.count_admitted(route);
        let head =
            degrader.needs_head().then(|| Box::new(RequestHead::of(&A::view(&self.request))));

        let mut stale = head.as_deref().and_then(|head| degrader.watch(head));
        let stub = hand_over::<A>(&mut grant, &mut self.request);
        let result = {
            let handler = pin!(async {
                if let Err(output) = poll_fn(|cx| A::poll_ready(&mut self.service, cx)).await {
                    return output;
                }
                let (mut future, mut has_waited) =
                    (pin!(A::call(&mut self.service, self.request)), false);
                A::output(
                    poll_fn(|cx| poll_handler(future.as_mut(), *client, &mut has_waited, cx)).await,
                )
            });
            match &mut grant.call {
                Some(call) => call.guard(handler).await,
                None => Ok(handler.await),
            }
        };

        // The answer: the handler's own, unless it failed and there is a degraded one.
        let (refusal, output) = match result {
            Ok(output) => match judge::<A>(rules, &mut grant, &output, degrader.grpc) {
                Judgement::Failed => (Refusal::new(Reason::HandlerFailed), Some(output)),
                judgement => {
                    let capture =
                        stale.take().and_then(|stale| degrader.observe::<A>(stale, &output));
                    return deliver::<A>(
                        rules,
                        grant,
                        output,
                        capture.filter(|_| judgement == Judgement::Good),
                    );
                }
            },
            Err(timeout) => {
                grant.answered(timeout.reason().status());
                (timeout, None)
            }
        };
        // A failed answer is never kept as a copy. After a timeout the watch is dropped unanswered,
        // which for a write drops the path's copies, because the write may have happened.
        drop(
            stale.zip(output.as_ref()).map(|(stale, output)| degrader.observe::<A>(stale, output)),
        );
        let answer = degrader.answer(&refusal, head.as_deref().map(|head| head as _));
        let denial = Denial { refusal, route, tightest: grant.tightest, is_charged: true };
        // A fallback in code can take seconds, so the backend's slot is freed first.
        grant.call.take_if(|_| answer.is_from_code());
        match (answer.await, output) {
            (None, Some(output)) => deliver::<A>(rules, grant, output, None),
            (Some(reply), Some(output)) => {
                grant.settlement.iter_mut().for_each(|settlement| settlement.end());
                send_reply(rules, ReplyTo::<A>::Output(stub, output), reply, &denial, true)
            }
            (Some(reply), None) => {
                send_reply(rules, ReplyTo::<A>::Stub(stub), reply, &denial, true)
            }
            (None, None) => {
                let reply = match degrader.grpc {
                    Some(flavor) => grpc::reply(flavor, &denial.refusal),
                    None => rules.reply(&denial.refusal, None),
                };
                send_reply(rules, ReplyTo::<A>::Stub(stub), reply, &denial, false)
            }
        }
    }
}

/// Drives `admission`. If it has to wait, `service` is replaced by a clone, which holds none of its
/// capacity meanwhile.
#[inline]
fn unready_while_waiting<'a, S: Clone, F: Future + Unpin>(
    service: &'a mut S,
    mut admission: F,
) -> impl Future<Output = F::Output> + use<'a, S, F> {
    let mut ready = Some(service);
    poll_fn(move |cx| {
        let polled = std::pin::Pin::new(&mut admission).poll(cx);
        if let Some(service) = ready.take_if(|_| polled.is_pending()) {
            *service = service.clone();
        }
        polled
    })
}

/// Puts the `Usage` and the `Decisions` in the request's extensions, and has its upload watched.
#[inline]
fn hand_over<A: Adapter>(grant: &mut Grant<'_>, request: &mut A::Request) -> A::Stub {
    if let Some(usage) = grant.settlement.as_mut().and_then(|settlement| settlement.begin()) {
        extend_twice::<A, Usage, A::Usage>(request, |outer| usage.inside(outer));
    }
    if let Some(decisions) = grant.decisions.take() {
        extend_twice::<A, Decisions, A::Decisions>(request, |outer| decisions.inside(outer));
    }
    A::hand_over(request, || grant.call.as_mut().map(Call::watch_upload))
}

/// Sets an extension as this crate's type, for code that knows no framework, and as the adapter's.
fn extend_twice<A: Adapter, T, Extractor>(
    request: &mut A::Request,
    make: impl FnOnce(Option<T>) -> T,
) where
    T: Clone + Send + Sync + 'static,
    Extractor: From<T> + Clone + Send + Sync + 'static,
{
    let mut copy = None;
    A::extend(request, |outer| copy.insert(make(outer)).clone());
    copy.into_iter().for_each(|copy| A::extend(request, |_| Extractor::from(copy)));
}

/// Adds the quota headers to the handler's answer. The grant's slot and settlement move into the
/// body, and are released when that ends.
#[inline]
fn deliver<A: Adapter>(
    rules: &Rules,
    grant: Grant<'_>,
    mut output: A::Output,
    capture: Option<Box<Capture>>,
) -> A::Output {
    let Grant { tightest, call, settlement, .. } = grant;
    let mut watch = BodyWatch::new(call, settlement, capture);
    // After an upgrade the connection is no longer a request.
    if watch.is_idle() || A::status(&output).is_none_or(|status| status == 101) {
        watch.end();
    } else {
        let flavor = header::<A>(&output, "content-type").and_then(grpc::Flavor::named_by);
        watch.web_trailers = flavor.and_then(grpc::WebTrailers::new).map(Box::new);
        let length = header::<A>(&output, "content-length");
        watch.remaining = length.and_then(|length| str::from_utf8(length).ok()?.parse().ok());
        output = A::watch_body(output, watch);
    }
    if let Some(quota) = tightest.and_then(|tightest| tightest.status(rules)) {
        write_quota::<A>(&mut output, quota);
    }
    output
}

impl<A: Adapter> fmt::Debug for Guarded<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guarded").finish_non_exhaustive()
    }
}
