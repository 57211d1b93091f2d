//! One server: its lanes, and the probe that tells when it is well again.

use std::future::Future;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use redis::{Cmd, Value};
use tokio::runtime::{self, Handle};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::batch::{Batch, SOURCE};
use super::connection::{Connection, Endpoint};
use super::error::{StoreError, StoreErrorKind};
use super::health::Health;
use super::job::{Answer, Job, Route, Work};
use super::lane::{Lane, MOST_WAITING, queue_full};

/// How long dials and probes may take. No request waits for them beyond its own `timeout`, so they
/// can afford to outlast a slow server instead of storming it with new connections.
pub(super) fn patience(timeout: Duration) -> Duration {
    timeout.max(Duration::from_secs(1))
}

pub(super) struct Node {
    pub(super) health: Arc<Health>,
    timeout: Duration,
    /// Scripts have lanes of their own, so that a large value holds up no rate limit.
    lanes: DashMap<(runtime::Id, bool), mpsc::Sender<Job>, ahash::RandomState>,
    /// The background runtime's connection.
    control: Mutex<Option<Connection>>,
}

impl Node {
    pub(super) fn new(endpoint: Endpoint, timeout: Duration) -> Self {
        let health = Arc::new(Health::new(endpoint));
        Self { health, timeout, lanes: DashMap::default(), control: Mutex::default() }
    }

    /// Queues `work` at once on the lane of `runtime`.
    pub(super) fn submit(
        &self,
        runtime: &Handle,
        work: Work,
        route: Route,
    ) -> impl Future<Output = Answer> + use<> {
        let queued = self.health.check().and_then(|()| {
            let (reply, answer) = oneshot::channel();
            self.enqueue(runtime, Job { work, route, reply: Some(reply) }).map(|()| answer)
        });
        async move {
            let stopped = |_| {
                StoreError::new(StoreErrorKind::Disconnected, "runtime stopped").after_sending()
            };
            let answer = async { queued?.await.map_err(stopped) };
            answer.await.unwrap_or_else(|error| Answer::Done(Err(error)))
        }
    }

    fn enqueue(&self, runtime: &Handle, job: Job) -> Result<(), StoreError> {
        let for_scripts = matches!(job.work, Work::Script(_));
        let id = (runtime.id(), for_scripts);
        let lane = self.lanes.get(&id).unwrap_or_else(|| {
            self.lanes.retain(|_, lane| !lane.is_closed());
            let start = || {
                let (lane, inbox) = mpsc::channel(MOST_WAITING);
                runtime.spawn(Lane::run(self.health.clone(), self.timeout, inbox, for_scripts));
                lane
            };
            self.lanes.entry(id).or_insert_with(start).downgrade()
        });
        let sent = lane.try_send(job);
        drop(lane);
        sent.map_err(|error| match error {
            TrySendError::Full(_) => queue_full(),
            TrySendError::Closed(_) => {
                self.lanes.remove_if(&id, |_, lane| lane.is_closed());
                self.health.endpoint.disconnected()
            }
        })
    }

    /// Runs `command` on the control connection, and says how long its reply took. Only for the
    /// background runtime.
    pub(super) async fn control(&self, command: Cmd) -> Result<(Value, Duration), StoreError> {
        let endpoint = &self.health.endpoint;
        let mut control = self.control.lock().await;
        // Taken out, so that any error or cancellation drops it: a name may by now resolve to
        // another server.
        let open = control.take_if(|connection| !connection.is_closed());
        let mut connection = match open {
            Some(connection) => connection,
            None => endpoint.dial(patience(self.timeout)).await?,
        };
        let sent = Instant::now();
        let reply = tokio::time::timeout(patience(self.timeout), connection.query(command)).await;
        let reply = reply.map_err(|_| endpoint.timed_out())?;
        let value = reply.map_err(|error| StoreError::from_redis(&error))?;
        *control = Some(connection);
        Ok((value, sent.elapsed()))
    }

    /// Runs the real script with a real write, since replicas and full servers answer anything less.
    pub(super) async fn probe(&self, batch: &Batch) -> Result<(), StoreError> {
        let began = Instant::now();
        let reply = match self.control(batch.command(None)).await {
            Err(error) if error.to_string().contains("NOSCRIPT") => {
                self.control(batch.command(Some(SOURCE))).await
            }
            reply => reply,
        };
        let verdict = reply.and_then(|(value, took)| match batch.readings(&value) {
            Ok(_) if took > self.timeout => Err(self.health.endpoint.timed_out()),
            readings => readings.map(drop),
        });
        // The node is well; the map is what is out of date.
        let moved = |error: &StoreError| {
            error.kind() == StoreErrorKind::Redirected && self.health.endpoint.in_cluster
        };
        let verdict = verdict.or_else(|error| if moved(&error) { Ok(()) } else { Err(error) });
        match &verdict {
            Ok(()) => self.health.proved_well(),
            Err(error) => self.health.failed(error, began),
        }
        verdict
    }
}
