//! A request's way through the gate: wait, call, judge, answer. It is written once for every
//! framework, and is `Send` exactly when the adapter's types are.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::adapter::{Adapter, Asker, Field};
use super::admission::{Admission, Verdict, Wait};
use super::headers::{Report, number};
use super::reply::Reply;
use super::rules::{Guards, Rules};
use crate::decisions::breaker::Outcome;
use crate::tools::backend::{Backend, Call};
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
        Guarded { #[pin] future: A::Future, #[pin] timer: Option<Timer>, ticket: Ticket<A> },
        // The only state that allocates.
        Waiting { waiting: Box<Waiting<A>> },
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

/// What a guarded request holds while its handler runs.
struct Ticket<A: Adapter> {
    rules: Arc<Rules>,
    guards: Guards,
    report: Option<Report>,
    call: Option<Call<Backend>>,
    stub: A::Stub,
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
        let Verdict { refusal, guards, report } = verdict;
        match refusal {
            None if guards == Guards::default() => {
                Self::Open { future: A::call(service, request), report }
            }
            None => Self::guarded(rules, guards, report, service, request),
            Some(refusal) => {
                Self::refused(rules, &refusal, guards, report, Asker::Request(request))
            }
        }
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
    fn guarded(
        rules: &Arc<Rules>,
        guards: Guards,
        report: Option<Report>,
        service: &mut A::Service,
        mut request: A::Request,
    ) -> Self {
        let start = |backend: &Backend| Call::start(backend.clone(), rules.context.clock.now());
        let mut call = match rules.backend(guards).map(start).transpose() {
            Ok(call) => call,
            Err(refusal) => {
                return Self::refused(rules, &refusal, guards, report, Asker::Request(request));
            }
        };
        let stub = A::stub(&request);
        let future = match &mut call {
            Some(call) => {
                A::watch_upload(&mut request, || call.watch_upload());
                call.run(|| A::call(service, request))
            }
            None => A::call(service, request),
        };
        let ticket = Ticket { rules: rules.clone(), guards, report, call, stub };
        Self::Guarded { future, timer: None, ticket }
    }

    fn refused(
        rules: &Rules,
        refusal: &Refusal,
        guards: Guards,
        report: Option<Report>,
        asker: AskerOf<A>,
    ) -> Self {
        Self::answered(respond::<A>(asker, rules.reply(refusal, guards)), report)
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
            Projection::Guarded { future, timer, ticket } => {
                let result = match &mut ticket.call {
                    Some(call) => ready!(call.poll(future, timer, cx)),
                    None => Ok(ready!(future.poll(cx))),
                };
                if let Replaced::Guarded { ticket, .. } = self.project_replace(Self::Finished) {
                    return Poll::Ready(ticket.conclude(result.map(A::output)));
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
            Projection::Open { .. } | Projection::Answered { .. } | Projection::Finished => {}
        }
        Poll::Pending
    }
}

impl<A: Adapter> Ticket<A> {
    /// `Err` is the timeout.
    fn conclude(self, result: Result<A::Output, Refusal>) -> State<A> {
        let Self { rules, guards, report, mut call, stub } = self;
        let output = match result {
            Ok(output) => output,
            Err(refusal) => {
                return State::refused(&rules, &refusal, guards, report, Asker::Stub(stub));
            }
        };
        let failed = A::status(&output).is_none_or(|status| status >= 500);
        if let Some(call) = &mut call {
            call.finish(match failed {
                _ if is_from_a_gate::<A>(&output) => Outcome::Ignore,
                true => Outcome::Failure,
                false => Outcome::Success,
            });
        }
        if failed && guards.fallback.is_some() {
            let refusal = Refusal::new(Reason::HandlerFailed);
            return State::refused(&rules, &refusal, guards, report, Asker::Output(stub, output));
        }
        State::answered(output, report)
    }
}

/// Whether `output` is the refusal of a gate further in, which says nothing about the backend.
fn is_from_a_gate<A: Adapter>(output: &A::Output) -> bool {
    match A::status(output) {
        Some(429) => A::header(output, Field::RetryAfter.name()).is_some(),
        _ => A::is_marked(output),
    }
}

fn respond<A: Adapter>(asker: AskerOf<A>, reply: Reply) -> A::Output {
    let status = if (200..600).contains(&reply.status) { reply.status } else { 500 };
    let retry_after = reply.retry_after.filter(|_| !reply.has_header(Field::RetryAfter.name()));
    let own_type = reply.has_header(Field::ContentType.name());
    let mut output = A::respond(asker, status, reply.body);
    // Marking allocates, and a 429 has to be cheap.
    if status != 429 {
        A::mark(&mut output);
    }
    if let Some(content_type) = reply.content_type.filter(|_| !own_type) {
        A::set_header(&mut output, Field::ContentType, content_type);
    }
    if let Some(seconds) = retry_after {
        A::set_header(&mut output, Field::RetryAfter, number(seconds));
    }
    for (name, value) in reply.headers {
        A::append_header(&mut output, &name, value);
    }
    output
}

impl<A: Adapter> Future for Passage<A> {
    type Output = A::Output;

    #[inline]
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
