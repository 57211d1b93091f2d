//! Where a request enters the gate: the short path, or else a box for the guarded one.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arc_swap::ArcSwap;
use pin_project_lite::pin_project;

use super::adapter::Adapter;
use super::guarded::Guarded;
use super::handler::poll_handler;
use super::response::{refuse, write_quota};
use crate::gate::admit::{Arrival, AtOnce};
use crate::gate::identity::Client;
use crate::gate::respond::QuotaStatus;
use crate::gate::rules::Rules;

pin_project! {
    /// The response future of a gate. `B` is the framework's box for a [`Guarded`] request.
    pub struct GateFuture<A: Adapter, B> {
        #[pin]
        state: State<A, B>,
    }
}

pin_project! {
    #[project = Projection]
    enum State<A: Adapter, B> {
        // The handler runs, and only the quota headers are left to add.
        Admitted { #[pin] future: A::Future, quota: Option<QuotaStatus>, client: Client, has_waited: bool },
        Refused { output: Option<A::Output> },
        Guarded { #[pin] future: B },
    }
}

/// Runs `request` through `rules` to `service`, which must be ready.
#[inline(always)]
pub(crate) fn serve<A: Adapter, B>(
    rules: &ArcSwap<Rules>,
    service: &mut A::Service,
    request: A::Request,
    boxed: impl FnOnce(Guarded<A>) -> B,
) -> GateFuture<A, B> {
    // The guard on the rules is dropped before the service is called, so that the service's future
    // can be built in place.
    let (quota, client) = {
        let (rules, mut arrival) = (rules.load(), Arrival::default());
        let at_once = rules.admit_at_once(&A::view(&request), &mut arrival);
        match at_once {
            AtOnce::Admitted(quota) => (quota, arrival.client),
            AtOnce::Denied(denial) => {
                let output = Some(refuse::<A>(&rules, request, &denial));
                return GateFuture { state: State::Refused { output } };
            }
            AtOnce::Guarded => {
                // The request takes the instance that is ready, and leaves a clone behind.
                let service = std::mem::replace(service, service.clone());
                let future = boxed(Guarded { rules: rules.clone(), arrival, service, request });
                return GateFuture { state: State::Guarded { future } };
            }
        }
    };
    GateFuture {
        state: State::Admitted {
            future: A::call(service, request),
            quota,
            client,
            has_waited: false,
        },
    }
}

impl<A: Adapter, B: Future<Output = A::Output>> Future for GateFuture<A, B> {
    type Output = A::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<A::Output> {
        match self.project().state.project() {
            Projection::Admitted { future, quota, client, has_waited } => {
                let result = ready!(poll_handler(future, *client, has_waited, cx));
                let Some(quota) = quota.take() else { return Poll::Ready(A::output(result)) };
                let mut output = A::output(result);
                write_quota::<A>(&mut output, quota);
                Poll::Ready(output)
            }
            Projection::Refused { output } => output.take().map_or(Poll::Pending, Poll::Ready),
            Projection::Guarded { future } => future.poll(cx),
        }
    }
}

impl<A: Adapter, B> fmt::Debug for GateFuture<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateFuture").finish_non_exhaustive()
    }
}
