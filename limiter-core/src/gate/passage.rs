//! A request's way through the gate: wait, call, judge, answer. It is written once for every
//! framework, and is `Send` exactly when the adapter's types are.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;

use super::adapter::{Adapter, Asker};
use super::admission::{Admission, Verdict, Wait};
use super::degrade::StandIn;
use super::grpc;
use super::head::RequestHead;
use super::headers::Report;
use super::reply::{PROBLEM, Reply};
use super::request::RequestView;
use super::rules::Rules;
use super::ticket::Ticket;
use crate::backend::{Call, Entry};
use crate::values::refusal::{Reason, Refusal};
use crate::values::time::Timer;

type AskerOf<A> = Asker<<A as Adapter>::Request, <A as Adapter>::Stub, <A as Adapter>::Output>;

pin_project! {
    /// The response future of a gate.
    pub struct Passage<A: Adapter> {
        #[pin]
        state: State<A>,
    }
}

pin_project! {
    #[project = Projection]
    #[project_replace = Replaced]
    enum State<A: Adapter> {
        // The handler runs, and only headers are left to add.
        Open { #[pin] future: A::Future, report: Option<Report> },
        // The handler runs under a breaker, a timeout or a fallback.
        Guarded { #[pin] future: A::Future, #[pin] timer: Option<Timer>, ticket: Ticket, stub: A::Stub },
        // Redis, a leaky bucket or a slot is awaited.
        Waiting { waiting: Box<Waiting<A>> },
        // A fallback in code runs.
        Degrading { degrading: Box<Degrading<A>> },
        Answered { output: A::Output },
        Finished,
    }
}

struct Waiting<A: Adapter> {
    rules: Arc<Rules>,
    wait: Wait,
    /// Set once `wait` is over, while the service gets ready.
    verdict: Option<Verdict>,
    service: A::Service,
    request: A::Request,
}

/// A request that is not served.
struct Unserved<A: Adapter> {
    refusal: Refusal,
    /// The index of its most specific rule.
    route: Option<u16>,
    grpc: bool,
    report: Option<Report>,
    asker: AskerOf<A>,
}

struct Degrading<A: Adapter> {
    rules: Arc<Rules>,
    reply: BoxFuture<'static, Option<Reply>>,
    unserved: Unserved<A>,
}

impl<A: Adapter> Passage<A> {
    #[inline(always)]
    pub(super) fn start(
        rules: &Arc<Rules>,
        admission: Admission,
        service: &mut A::Service,
        request: A::Request,
    ) -> Self {
        match admission {
            Admission::Open(report) => {
                Self { state: State::Open { future: A::call(service, request), report } }
            }
            other => Self::start_slowly(rules, other, service, request),
        }
    }

    /// Kept apart so that the path above is small enough to be inlined, which spares it copies of
    /// the request and the response.
    #[inline(never)]
    fn start_slowly(
        rules: &Arc<Rules>,
        admission: Admission,
        service: &mut A::Service,
        request: A::Request,
    ) -> Self {
        match admission {
            Admission::Open(_) => Self::start(rules, admission, service, request),
            Admission::Throttled { limit, retry_after, report } => {
                let body = rules.limits[limit].problem.clone();
                let mut output = A::respond(Asker::Request(request), 429, body);
                report.write_with::<A>(
                    &mut output,
                    Bytes::from_static(PROBLEM.as_bytes()),
                    retry_after,
                );
                Self { state: State::Answered { output } }
            }
            Admission::Now(verdict) => {
                Self { state: State::enter(rules, verdict, service, request) }
            }
            Admission::Later(wait) => Self { state: State::waiting(rules, wait, service, request) },
        }
    }
}

impl<A: Adapter> State<A> {
    #[inline(never)]
    fn enter(
        rules: &Arc<Rules>,
        verdict: Verdict,
        service: &mut A::Service,
        request: A::Request,
    ) -> Self {
        let Verdict { refusal, guards, report, slot, settlement } = verdict;
        let backend = rules.backend(guards).map(|backend| (backend, rules.context.clock.now()));
        let entry = match (refusal.map_or_else(|| guards.switch(), Err), backend) {
            (Err(refusal), _) => Err(refusal),
            (Ok(()), Some((backend, now))) if slot.is_none() => {
                backend.enter(guards.priority.unwrap_or_default(), now)
            }
            (Ok(()), _) => Ok(Entry::Now(slot)),
        };
        let call = match entry {
            Ok(Entry::Now(slot)) => {
                backend.map(|(backend, now)| Call::start(backend.clone(), slot, now)).transpose()
            }
            Ok(Entry::Queued(queued)) => {
                let wait = Box::pin(async move {
                    let (slot, refusal) = match queued.slot().await {
                        Ok(slot) => (Some(slot), None),
                        Err(refusal) => (None, Some(refusal)),
                    };
                    Verdict { refusal, guards, report, slot, settlement }
                });
                return Self::waiting(rules, wait, service, request);
            }
            Err(refusal) => Err(refusal),
        };
        let grpc = |request: &A::Request| grpc::is_call(&A::view(request));
        let call = match call {
            Ok(call) => call,
            Err(refusal) => {
                let grpc = grpc(&request);
                let stand_in = rules.stand_in(&refusal, guards, Some(&A::view(&request)), grpc);
                let unserved = Unserved {
                    refusal,
                    route: guards.route,
                    grpc,
                    report,
                    asker: Asker::Request(request),
                };
                return Self::unserved(rules, stand_in, unserved);
            }
        };
        rules.rule(guards.route).inspect(|rule| rule.counters.admitted.increment(1));
        if guards.are_open() && settlement.is_none() {
            return Self::Open { future: A::call(service, request), report };
        }
        let (rules, grpc) = (rules.clone(), grpc(&request));
        Self::guarded(
            Ticket { rules, guards, report, call, settlement, grpc, head: None },
            service,
            request,
        )
    }

    #[inline(never)]
    fn waiting(
        rules: &Arc<Rules>,
        wait: Wait,
        service: &mut A::Service,
        request: A::Request,
    ) -> Self {
        let (rules, service) = (rules.clone(), A::detach(service));
        Self::Waiting {
            waiting: Box::new(Waiting { rules, wait, verdict: None, service, request }),
        }
    }

    #[inline]
    fn guarded(mut ticket: Ticket, service: &mut A::Service, mut request: A::Request) -> Self {
        if ticket.rules.needs_head(ticket.guards) {
            let head = RequestHead::of(&A::view(&request));
            ticket.head = Some(Box::new((head, ticket.rules.copies.begin())));
        }
        if let Some(settlement) = &mut ticket.settlement {
            settlement.begin::<A>(&mut request);
        }
        let stub = A::stub(&request);
        let future = match &mut ticket.call {
            Some(call) => {
                A::watch_upload(&mut request, || call.watch_upload());
                call.run(|| A::call(service, request))
            }
            None => A::call(service, request),
        };
        Self::Guarded { future, timer: None, ticket, stub }
    }

    /// `Err` is the timeout.
    fn concluded(mut ticket: Ticket, stub: A::Stub, result: Result<A::Output, Refusal>) -> Self {
        let (refusal, asker) = match result {
            Ok(output) if ticket.judge::<A>(&output) => {
                (Refusal::new(Reason::HandlerFailed), Asker::Output(stub, output))
            }
            Ok(output) => return Self::answered(ticket.watch_body::<A>(output), ticket.report),
            Err(refusal) => {
                ticket.answered(refusal.reason().status());
                (refusal, Asker::Stub(stub))
            }
        };
        let head = ticket.head.as_ref().map(|head| &head.0 as &dyn RequestView);
        match (ticket.rules.stand_in(&refusal, ticket.guards, head, ticket.grpc), asker) {
            (StandIn::None, Asker::Output(_, output)) => {
                Self::answered(ticket.watch_body::<A>(output), ticket.report)
            }
            (stand_in, asker) => {
                if let (Asker::Output(..), Some(settlement)) = (&asker, ticket.settlement) {
                    settlement.end();
                }
                let (route, grpc, report) = (ticket.guards.route, ticket.grpc, ticket.report);
                Self::unserved(
                    &ticket.rules,
                    stand_in,
                    Unserved { refusal, route, grpc, report, asker },
                )
            }
        }
    }

    #[inline]
    fn unserved(rules: &Arc<Rules>, stand_in: StandIn, unserved: Unserved<A>) -> Self {
        let stand_in = match stand_in {
            StandIn::Later(reply) => {
                return Self::Degrading {
                    degrading: Box::new(Degrading { rules: rules.clone(), reply, unserved }),
                };
            }
            StandIn::Now(reply) => Some(reply),
            StandIn::None => None,
        };
        let Unserved { refusal, route, grpc, report, asker } = unserved;
        let (degraded, reply, asker) = match (stand_in, asker) {
            (None, Asker::Output(_, output)) => return Self::answered(output, report),
            (None, asker) if grpc => (false, grpc::reply(&refusal), asker),
            (None, asker) => (false, rules.reply(&refusal), asker),
            (Some(reply), asker) => (true, reply, asker),
        };
        rules.rule(route).inspect(|rule| rule.counters.unserved(refusal.reason(), degraded));
        Self::answered(respond::<A>(asker, reply), report)
    }

    #[inline]
    fn answered(mut output: A::Output, report: Option<Report>) -> Self {
        if let Some(report) = report {
            report.write::<A>(&mut output);
        }
        Self::Answered { output }
    }

    /// Takes any state but `Open` one step on.
    #[inline(never)]
    fn poll_step(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self> {
        match self.as_mut().project() {
            Projection::Guarded { future, timer, ticket, .. } => {
                let result = match &mut ticket.call {
                    Some(call) => ready!(call.poll(future, timer, cx)),
                    None => Ok(ready!(future.poll(cx))),
                };
                if let Replaced::Guarded { ticket, stub, .. } = self.project_replace(Self::Finished)
                {
                    return Poll::Ready(Self::concluded(ticket, stub, result.map(A::output)));
                }
            }
            Projection::Waiting { waiting } => {
                let verdict = match &mut waiting.verdict {
                    Some(verdict) => verdict,
                    none => none.insert(ready!(waiting.wait.as_mut().poll(cx))),
                };
                if verdict.refusal.is_none()
                    && let Err(output) = ready!(A::poll_ready(&mut waiting.service, cx))
                {
                    return Poll::Ready(Self::Answered { output });
                }
                if let Replaced::Waiting { waiting } = self.project_replace(Self::Finished)
                    && let Waiting { rules, verdict: Some(verdict), mut service, request, .. } =
                        *waiting
                {
                    return Poll::Ready(Self::enter(&rules, verdict, &mut service, request));
                }
            }
            Projection::Degrading { degrading } => {
                let stand_in =
                    ready!(degrading.reply.as_mut().poll(cx)).map_or(StandIn::None, StandIn::Now);
                if let Replaced::Degrading { degrading } = self.project_replace(Self::Finished) {
                    return Poll::Ready(Self::unserved(
                        &degrading.rules,
                        stand_in,
                        degrading.unserved,
                    ));
                }
            }
            Projection::Open { .. } | Projection::Answered { .. } | Projection::Finished => {}
        }
        Poll::Pending
    }
}

fn respond<A: Adapter>(asker: AskerOf<A>, mut reply: Reply) -> A::Output {
    let (status, fields) = (reply.valid_status(), reply.own_fields());
    let mut output = A::respond(asker, status, reply.body);
    // Marking allocates, and a 429 has to be cheap.
    if status != 429 {
        A::mark(&mut output);
    }
    fields.for_each(|(field, value)| A::set_headers(&mut output, [field], [value]));
    for (name, value) in reply.headers {
        A::append_header(&mut output, &name, value);
    }
    output
}

impl<A: Adapter> Future for Passage<A> {
    type Output = A::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<A::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                Projection::Open { future, report } => {
                    let mut output = A::output(ready!(future.poll(cx)));
                    if let Some(report) = report.take() {
                        report.write::<A>(&mut output);
                    }
                    return Poll::Ready(output);
                }
                Projection::Answered { .. } => {
                    if let Replaced::Answered { output } =
                        state.as_mut().project_replace(State::Finished)
                    {
                        return Poll::Ready(output);
                    }
                }
                _ => {
                    let next = ready!(state.as_mut().poll_step(cx));
                    state.set(next);
                }
            }
        }
    }
}

impl<A: Adapter> fmt::Debug for Passage<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Passage").finish_non_exhaustive()
    }
}
