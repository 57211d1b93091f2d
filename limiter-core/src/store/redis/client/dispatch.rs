//! Takes a request to the server that holds its keys, and follows a cluster's redirections. Those
//! say that the call did not run, so sending it again charges nothing twice.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::batchable::Batchable;
use super::error::{StoreError, StoreErrorKind};
use super::job::{JobResult, Redirect, Target};
use super::node::Node;
use super::slot::Slot;
use super::topology::{Topology, UNKNOWN_HOST};

/// How long to wait for a slot that is moving.
const PAUSE: Duration = Duration::from_millis(2);

/// Why a request got no reply in time, and the means to get a late one.
pub(crate) struct Failure<R: Batchable> {
    pub(crate) error: StoreError,
    late: Option<oneshot::Receiver<JobResult<R>>>,
}

impl<R: Batchable> Failure<R> {
    /// What became of the request in the end. The wait is bounded by the life of its connection.
    pub(crate) async fn late_reply(self) -> Result<R::Reply, StoreError> {
        let Some(late) = self.late else { return Err(self.error) };
        match late.await {
            Ok(JobResult::Done(result)) => result,
            Ok(JobResult::Redirected(_)) => Err(moving()),
            _ => Err(self.error),
        }
    }
}

impl<R: Batchable> From<StoreError> for Failure<R> {
    fn from(error: StoreError) -> Self {
        Self { error, late: None }
    }
}

impl<R: Batchable> From<Failure<R>> for StoreError {
    fn from(failure: Failure<R>) -> Self {
        failure.error
    }
}

impl Topology {
    /// Keys with equal slots can go in one call.
    pub(crate) fn slot(&self, key: &[u8]) -> Slot {
        if self.needs_slots() { Slot::of(key) } else { Slot::default() }
    }

    fn slot_of(&self, request: &impl Batchable) -> Slot {
        request.keys().next().map(|key| self.slot(key)).unwrap_or_default()
    }

    /// Queues `request` at once, on a connection of `runtime`. Dropping the future before it is sent
    /// withdraws it. It is sent again only if Redis says that it did not run.
    pub(crate) fn send<R: Batchable>(
        self: &Arc<Self>,
        runtime: &Handle,
        request: R,
    ) -> impl Future<Output = Result<R::Reply, Failure<R>>> + use<R> {
        self.note_use();
        let slot = self.slot_of(&request);
        let target = Target { slot, ..Target::default() };
        let first = match self.owner(slot) {
            Some(node) => Ok(node.map(|node| (node.submit(runtime, request, target), node))),
            None => Err(request),
        };
        let retry = self.may_redirect().then(|| (self.clone(), Instant::now()));
        async move {
            let (request, redirect) = match first {
                Ok(sent) => {
                    let (result, node) = sent?;
                    match result.await {
                        JobResult::Done(result) => return Ok(result?),
                        JobResult::Overdue(error, late) => {
                            return Err(Failure { error, late: Some(late) });
                        }
                        JobResult::Redirected(next) => (next.0, Some((next.1, node))),
                    }
                }
                Err(request) => (request, None),
            };
            let Some((topology, began)) = retry else { return Err(moving().into()) };
            Box::pin(topology.by_deadline(began, topology.follow(request, redirect))).await
        }
    }

    /// Holds a request's second and later calls to the `timeout` that it `began` with.
    pub(crate) async fn by_deadline<T, E: From<StoreError>>(
        &self,
        began: Instant,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let left = self.settings.timeout.saturating_sub(began.elapsed());
        let late =
            |_| StoreError::new(StoreErrorKind::Timeout, "over several calls").after_sending();
        tokio::time::timeout(left, call).await.map_err(late)?
    }

    /// `redirect` is what the last node said, and that node; `None` if none has been asked.
    async fn follow<R: Batchable>(
        &self,
        mut request: R,
        mut redirect: Option<(Redirect, Arc<Node>)>,
    ) -> Result<R::Reply, Failure<R>> {
        self.first_discovery().await;
        let slot = self.slot_of(&request);
        loop {
            let asking = matches!(redirect, Some((Redirect::Ask { .. }, _)));
            let target = Target { slot, alone: redirect.is_some(), asking };
            let owner = || self.owner(slot).unwrap_or_else(|| Err(moving()));
            let node = match redirect {
                None => owner()?,
                Some((Redirect::Moved { host, port } | Redirect::Ask { host, port }, source)) => {
                    if !asking {
                        self.outdated.notify_one();
                    }
                    if host == UNKNOWN_HOST {
                        tokio::time::sleep(PAUSE).await;
                        self.guess_node(port, &source).map_or_else(owner, Ok)?
                    } else {
                        self.node(&host, port, &source)
                    }
                }
                Some((Redirect::CrossSlot, _))
                    if !request.keys().all(|key| Slot::of(key) == slot) =>
                {
                    return Err(cross_slot().into());
                }
                Some((Redirect::TryAgain, _)) if request.fails_while_moving() => {
                    return Err(moving().into());
                }
                Some((Redirect::TryAgain | Redirect::CrossSlot, _)) => {
                    tokio::time::sleep(PAUSE).await;
                    owner()?
                }
            };
            match node.submit(&Handle::current(), request, target).await {
                JobResult::Done(result) => return Ok(result?),
                JobResult::Overdue(error, late) => return Err(Failure { error, late: Some(late) }),
                JobResult::Redirected(next) => (request, redirect) = (next.0, Some((next.1, node))),
            }
        }
    }
}

fn moving() -> StoreError {
    StoreError::new(StoreErrorKind::Redirected, "the keys' slot is moving")
}

fn cross_slot() -> StoreError {
    StoreError::new(StoreErrorKind::Redirected, "the keys are in several slots")
}
