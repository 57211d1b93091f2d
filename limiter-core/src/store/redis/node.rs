//! One server: its lanes, and the probe that tells when it is healthy again.

use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use redis::{Cmd, Value};
use tokio::runtime::{self, Handle};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Mutex, Notify, mpsc, oneshot};

use super::batch::{Batch, SOURCE};
use super::connection::{Connection, Endpoint, patience};
use super::error::{StoreError, StoreErrorKind};
use super::health::Health;
use super::job::{Answer, Job, Route, Work};
use super::lane::{Lane, MOST_WAITING, queue_full};

pub(super) struct Node {
    pub(super) health: Arc<Health>,
    timeout: Duration,
    /// Scripts have lanes of their own, so that a large value holds up no rate limit.
    lanes: DashMap<(runtime::Id, bool), mpsc::Sender<Job>, ahash::RandomState>,
    /// The background runtime's connection.
    control: Mutex<Option<Control>>,
    probing: AtomicBool,
}

struct Control {
    connection: Connection,
    connected: Instant,
}

/// A reply on the control connection.
pub(super) struct ControlReply {
    pub(super) value: Value,
    pub(super) took: Duration,
    /// When the connection was made.
    pub(super) connected: Instant,
}

impl Node {
    pub(super) fn new(
        endpoint: Endpoint,
        timeout: Duration,
        probe_wanted: Arc<Notify>,
    ) -> Arc<Self> {
        let health = Arc::new(Health::new(endpoint, timeout, probe_wanted));
        let (lanes, control, probing) = Default::default();
        Arc::new(Self { health, timeout, lanes, control, probing })
    }

    /// Queues `work` on the lane of `runtime`: at once, unless the server is suspect.
    pub(super) fn submit(
        self: &Arc<Self>,
        runtime: &Handle,
        work: Work,
        route: Route,
    ) -> impl Future<Output = Answer> + use<> {
        let queued = self.health.check().map(|()| {
            let (reply, answer) = oneshot::channel();
            let job = Job { work, route, reply: Some(reply) };
            match self.health.hold_until() {
                None => self.enqueue(runtime, job),
                Some(deadline) => drop(runtime.spawn(self.clone().hold(job, deadline))),
            }
            answer
        });
        async move {
            let stopped = |_| {
                StoreError::new(StoreErrorKind::Disconnected, "runtime stopped").after_sending()
            };
            let answer = async { queued?.await.map_err(stopped) };
            answer.await.unwrap_or_else(|error| Answer::Done(Err(error)))
        }
    }

    /// Sends `job` if the server shows by `deadline` that its stall is over.
    async fn hold(self: Arc<Self>, job: Job, deadline: Instant) {
        self.health.cleared_by(deadline).await;
        match self.health.check() {
            Ok(()) => self.enqueue(&Handle::current(), job),
            Err(error) => reject(job, error),
        }
    }

    fn enqueue(&self, runtime: &Handle, job: Job) {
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
        match sent {
            Ok(()) => {}
            Err(TrySendError::Full(job)) => reject(job, queue_full()),
            Err(TrySendError::Closed(job)) => {
                self.lanes.remove_if(&id, |_, lane| lane.is_closed());
                reject(job, self.health.endpoint.disconnected());
            }
        }
    }

    /// Runs `command` on the control connection. Only the background runtime may call this.
    pub(super) async fn control(&self, command: Cmd) -> Result<ControlReply, StoreError> {
        let (endpoint, patience) = (&self.health.endpoint, patience(self.timeout));
        let mut control = self.control.lock().await;
        // The connection is taken out, so that any error or cancellation drops it: a name may by
        // now resolve to another server.
        let open = control.take_if(|control| !control.connection.is_closed());
        let Control { mut connection, connected } = match open {
            Some(control) => control,
            None => {
                Control { connection: endpoint.dial(patience).await?, connected: Instant::now() }
            }
        };
        let sent = Instant::now();
        let reply = tokio::time::timeout(patience, connection.query(command)).await;
        let reply = reply.map_err(|_| endpoint.timed_out())?;
        let value = reply.map_err(|error| StoreError::from_redis(&error))?;
        *control = Some(Control { connection, connected });
        Ok(ControlReply { value, took: sent.elapsed(), connected })
    }

    /// Like [`Self::control`], for a command that writes, and so can take the place of a probe.
    pub(super) async fn write(&self, command: Cmd) -> Result<ControlReply, StoreError> {
        let reply = self.control(command).await;
        self.health.wrote(reply.as_ref().is_ok_and(|reply| reply.took <= self.timeout));
        reply
    }

    /// Starts a probe, unless one is running or none is needed. Only the background runtime may
    /// call this.
    pub(super) fn probe_if_due(self: &Arc<Self>, batch: impl FnOnce() -> Batch) {
        if self.health.needs_probe() && !self.probing.swap(true, Relaxed) {
            let (node, batch) = (self.clone(), batch());
            tokio::spawn(async move {
                // A probe that a stall made late says nothing about the time after the stall. Each
                // failure is a strike, so a few of them end the loop.
                while node.probe(&batch).await.is_err() && node.health.is_suspect() {}
                node.probing.store(false, Relaxed);
            });
        }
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
        let sent = Instant::now() - reply.as_ref().map_or(Duration::ZERO, |reply| reply.took);
        let verdict = reply.and_then(|reply| match batch.readings(&reply.value) {
            Ok(_) if reply.took > self.timeout => Err(self.too_slow(reply.took)),
            readings => readings.map(drop),
        });
        // The node is healthy; the map is what is out of date.
        let moved = |error: &StoreError| {
            error.kind() == StoreErrorKind::Redirected && self.health.endpoint.in_cluster
        };
        let verdict = verdict.or_else(|error| if moved(&error) { Ok(()) } else { Err(error) });
        match &verdict {
            Ok(()) => self.health.passed_probe(sent),
            Err(error) => self.health.failed(error, began),
        }
        verdict
    }

    fn too_slow(&self, took: Duration) -> StoreError {
        let (server, timeout) = (&self.health.endpoint.address, self.timeout);
        let detail = format_args!("{server} took {took:.0?}, and store.timeout is {timeout:?}");
        StoreError::new(StoreErrorKind::Timeout, detail)
    }
}

/// Answers a job that was never sent.
fn reject(job: Job, error: StoreError) {
    // The request may have been dropped.
    job.reply.map(|reply| reply.send(Answer::Done(Err(error))));
}
