//! Takes a call to the server that holds its keys, and follows a cluster's redirections. Those say
//! that the call did not run, so sending it again charges nothing twice.

use std::future::Future;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use redis::{FromRedisValue, from_redis_value};
use tokio::sync::oneshot;

use super::batch::{Readings, Steps};
use super::error::{StoreError, StoreErrorKind};
use super::job::{Answer, Output, Redirect, Route, Work};
use super::key::Slot;
use super::node::Node;
use super::script::ScriptCall;
use super::{Inner, Redis};

/// How long to wait for a slot that is moving.
const PAUSE: Duration = Duration::from_millis(2);

/// A call that got no reply in time, or an error.
pub(crate) struct Failure {
    pub(crate) error: StoreError,
    late: Option<oneshot::Receiver<Answer>>,
}

impl Failure {
    /// What became of the call in the end. The wait is bounded by the life of its connection.
    pub(crate) async fn late_reply(self) -> Result<Readings, StoreError> {
        let Some(late) = self.late else { return Err(self.error) };
        match late.await {
            Ok(Answer::Done(Ok(Output::Readings(readings)))) => Ok(readings),
            Ok(Answer::Done(Err(error))) => Err(error),
            Ok(Answer::Elsewhere(_)) => Err(moving()),
            _ => Err(self.error),
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self { error, late: None }
    }
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

/// A handle that does not keep its store's connections open.
#[derive(Debug)]
pub(crate) struct WeakRedis(Weak<Inner>);

impl WeakRedis {
    pub(crate) fn upgrade(&self) -> Option<Redis> {
        self.0.upgrade().map(Redis)
    }
}

impl Redis {
    pub(crate) fn downgrade(&self) -> WeakRedis {
        WeakRedis(Arc::downgrade(&self.0))
    }

    /// Keys with equal slots can go in one call.
    pub(crate) fn slot(&self, key: &[u8]) -> Slot {
        if self.0.topology.is_cluster() { Slot::of(key) } else { Slot::default() }
    }

    /// Whether calls for `key` are being sent at all.
    pub(crate) fn is_up(&self, key: &[u8]) -> bool {
        matches!(self.0.topology.owner(self.slot(key)), Some(Ok(node)) if node.health.check().is_ok())
    }

    /// Queues `steps`, which must share a slot, at once. Dropping the future before they are sent
    /// withdraws them.
    ///
    /// Several steps fail with [`StoreErrorKind::Redirected`] while their slot is moving, as their
    /// keys may be on two nodes; each can then be run alone.
    pub(crate) fn run(
        &self,
        steps: Steps,
    ) -> impl Future<Output = Result<Readings, Failure>> + use<> {
        self.dispatch(Work::Steps(steps)).map(|output| match output? {
            Output::Readings(readings) => Ok(readings),
            Output::Value(_) => Err(misshapen().into()),
        })
    }

    /// Queues `call` at once. It is sent again only if Redis says that it did not run.
    pub(crate) fn call<T: FromRedisValue>(
        &self,
        call: ScriptCall,
    ) -> impl Future<Output = Result<T, StoreError>> + use<T> {
        self.dispatch(Work::Script(call)).map(|output| match output? {
            Output::Value(value) => from_redis_value(value).map_err(|_| misshapen()),
            Output::Readings(_) => Err(misshapen()),
        })
    }

    fn dispatch(&self, work: Work) -> impl Future<Output = Result<Output, Failure>> + use<> {
        let slot = work.keys().next().map(|key| self.slot(key)).unwrap_or_default();
        let route = Route { slot, ..Route::default() };
        let first = match self.0.topology.owner(slot) {
            Some(node) => Ok(node.map(|node| (node.submit(&self.runtime(), work, route), node))),
            None => Err(work),
        };
        // One server never sends a call elsewhere.
        let retry = self.0.topology.may_move().then(|| (self.clone(), Instant::now()));
        async move {
            let (work, detour) = match first {
                Ok(sent) => {
                    let (answer, node) = sent?;
                    match answer.await {
                        Answer::Done(result) => return Ok(result?),
                        Answer::Overdue(error, late) => {
                            return Err(Failure { error, late: Some(late) });
                        }
                        Answer::Elsewhere(detour) => (detour.0, Some((detour.1, node))),
                    }
                }
                Err(work) => (work, None),
            };
            let Some((redis, began)) = retry else { return Err(moving().into()) };
            Box::pin(redis.by_deadline(began, redis.follow(work, slot, detour))).await
        }
    }

    /// Holds a request's second and later calls to the `timeout` that it `began` with.
    pub(crate) async fn by_deadline<T>(
        &self,
        began: Instant,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let left = self.0.config.timeout.saturating_sub(began.elapsed());
        let late =
            |_| StoreError::new(StoreErrorKind::Timeout, "over several calls").after_sending();
        tokio::time::timeout(left, call).await.map_err(late)?
    }

    async fn follow(
        &self,
        mut work: Work,
        slot: Slot,
        mut detour: Option<(Redirect, Arc<Node>)>,
    ) -> Result<Output, Failure> {
        let topology = &self.0.topology;
        topology.first_inquiry().await;
        loop {
            let mut route = Route { slot, alone: detour.is_some(), asking: false };
            let node = match detour {
                Some((Redirect::Moved { host, port }, teller)) => {
                    topology.outdated.notify_one();
                    topology.node(&host, port, &teller)
                }
                Some((Redirect::Ask { host, port }, teller)) => {
                    route.asking = true;
                    topology.node(&host, port, &teller)
                }
                Some((Redirect::TryAgain, _)) if matches!(&work, Work::Steps(steps) if steps.len() > 1) =>
                {
                    return Err(moving().into());
                }
                again => {
                    if again.is_some() {
                        tokio::time::sleep(PAUSE).await;
                    }
                    topology.owner(slot).unwrap_or_else(|| Err(moving()))?
                }
            };
            match node.submit(&self.runtime(), work, route).await {
                Answer::Done(result) => return Ok(result?),
                Answer::Overdue(error, late) => return Err(Failure { error, late: Some(late) }),
                Answer::Elsewhere(next) => (work, detour) = (next.0, Some((next.1, node))),
            }
        }
    }
}

fn moving() -> StoreError {
    StoreError::new(StoreErrorKind::Redirected, "the keys' slot is moving")
}

fn misshapen() -> StoreError {
    StoreError::misshapen().after_sending()
}
