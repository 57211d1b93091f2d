//! One server: its pipelines, and the probe that tells when it is healthy again.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use redis::{Cmd, Value};
use tokio::runtime::{self, Handle};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Mutex, mpsc, oneshot};

use super::batchable::Batchable;
use super::connection::Connection;
use super::dialer::{ClientSettings, Dialer, patience};
use super::endpoint::Endpoint;
use super::error::{StoreError, StoreErrorKind, classify};
use super::health::Health;
use super::job::{Job, JobResult, Target};
use super::pipeline::{MAX_WAITING, Pipeline, queue_full};

pub(crate) struct Node {
    pub(crate) health: Arc<Health>,
    pub(super) dialer: Arc<Dialer>,
    timeout: Duration,
    /// A pipeline for each runtime and type of request.
    pipelines: DashMap<(runtime::Id, TypeId), Box<dyn Inbox>, ahash::RandomState>,
    /// The background runtime's connection.
    control: Mutex<Option<Control>>,
    probing: AtomicBool,
}

/// The sending end of a pipeline, whatever its type of request.
trait Inbox: Any + Send + Sync {
    fn is_closed(&self) -> bool;
}

impl<R: Batchable> Inbox for mpsc::Sender<Job<R>> {
    fn is_closed(&self) -> bool {
        self.is_closed()
    }
}

struct Control {
    connection: Connection,
    connected: Instant,
}

/// A reply on the control connection.
pub(crate) struct ControlReply {
    pub(crate) value: Value,
    pub(crate) took: Duration,
    /// When the connection was made.
    pub(crate) connected: Instant,
}

impl Node {
    pub(super) fn new(endpoint: Endpoint, settings: &Arc<ClientSettings>) -> Arc<Self> {
        let timeout = settings.timeout;
        let health = Arc::new(Health::new(endpoint, timeout, settings.probe_wanted.clone()));
        let dialer = Arc::new(Dialer::new(health.clone(), settings.clone()));
        let (pipelines, control, probing) = Default::default();
        Arc::new(Self { health, dialer, timeout, pipelines, control, probing })
    }

    /// Queues `request` on the pipeline of `runtime`: at once, unless the server is suspect.
    pub(super) fn submit<R: Batchable>(
        self: &Arc<Self>,
        runtime: &Handle,
        request: R,
        target: Target,
    ) -> impl Future<Output = JobResult<R>> + use<R> {
        let queued = self.health.check_for::<R>().map(|()| {
            let (result, receiver) = oneshot::channel();
            let job = Job { request, target, result };
            match self.health.defer_until() {
                None => self.enqueue(runtime, job),
                Some(deadline) => drop(runtime.spawn(self.clone().defer(job, deadline))),
            }
            receiver
        });
        async move {
            let stopped = |_| {
                StoreError::new(StoreErrorKind::Disconnected, "runtime stopped").after_sending()
            };
            let result = async { queued?.await.map_err(stopped) };
            result.await.unwrap_or_else(|error| JobResult::Done(Err(error)))
        }
    }

    /// Sends `job` if the server shows by `deadline` that its stall is over.
    async fn defer<R: Batchable>(self: Arc<Self>, job: Job<R>, deadline: Instant) {
        self.health.cleared_by(deadline).await;
        match self.health.check_for::<R>() {
            Ok(()) => self.enqueue(&Handle::current(), job),
            Err(error) => job.finish(Err(error)),
        }
    }

    fn enqueue<R: Batchable>(&self, runtime: &Handle, job: Job<R>) {
        let id = (runtime.id(), TypeId::of::<R>());
        let pipeline = self.pipelines.get(&id).unwrap_or_else(|| {
            self.pipelines.retain(|_, pipeline| !pipeline.is_closed());
            let start = || {
                let (pipeline, inbox) = mpsc::channel::<Job<R>>(MAX_WAITING);
                runtime.spawn(Pipeline::run(self.dialer.clone(), inbox));
                Box::new(pipeline) as Box<dyn Inbox>
            };
            self.pipelines.entry(id).or_insert_with(start).downgrade()
        });
        let sent = match (&**pipeline as &dyn Any).downcast_ref::<mpsc::Sender<Job<R>>>() {
            Some(inbox) => inbox.try_send(job),
            None => Err(TrySendError::Closed(job)),
        };
        drop(pipeline);
        match sent {
            Ok(()) => {}
            Err(TrySendError::Full(job)) => job.finish(Err(queue_full())),
            Err(TrySendError::Closed(job)) => {
                self.pipelines.remove_if(&id, |_, pipeline| pipeline.is_closed());
                job.finish(Err(self.health.endpoint.disconnected()));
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
            None => Control { connection: self.dialer.dial().await?, connected: Instant::now() },
        };
        let sent = Instant::now();
        let reply = tokio::time::timeout(patience, connection.query(command)).await;
        let reply = reply.map_err(|_| endpoint.timed_out())?;
        let value = reply.map_err(classify)?;
        *control = Some(Control { connection, connected });
        Ok(ControlReply { value, took: sent.elapsed(), connected })
    }

    /// Like [`Self::control`], for a command that writes, and so can take the place of a probe.
    pub(crate) async fn write(&self, command: Cmd) -> Result<ControlReply, StoreError> {
        let reply = self.control(command).await;
        self.health.wrote(reply.as_ref().is_ok_and(|reply| reply.took <= self.timeout));
        reply
    }

    /// Starts a probe, unless one is running or none is needed. Only the background runtime may
    /// call this.
    pub(crate) fn probe_if_due<R: Batchable + Sync>(self: &Arc<Self>, request: impl FnOnce() -> R) {
        if self.health.needs_probe() && !self.probing.swap(true, Relaxed) {
            let (node, request) = (self.clone(), request());
            tokio::spawn(async move {
                // A probe that a stall made late says nothing about the time after the stall. Each
                // failure is a strike, so a few of them end the loop.
                while node.probe(&request).await.is_err() && node.health.is_suspect() {}
                node.probing.store(false, Relaxed);
            });
        }
    }

    /// Judges the server by `request`. That must write, since replicas and full servers answer anything
    /// less.
    pub(crate) async fn probe<R: Batchable + Sync>(&self, request: &R) -> Result<(), StoreError> {
        let (began, mut batch) = (Instant::now(), R::Batch::default());
        request.join(&mut batch);
        let reply = match self.control(request.command(&batch, false)).await {
            Err(error) if error.to_string().contains("NOSCRIPT") => {
                self.control(request.command(&batch, true)).await
            }
            reply => reply,
        };
        let sent = Instant::now() - reply.as_ref().map_or(Duration::ZERO, |reply| reply.took);
        let verdict = reply.and_then(|reply| match R::replies(&batch, reply.value) {
            Some(_) if reply.took > self.timeout => Err(self.too_slow(reply.took)),
            replies => replies.map(drop).ok_or_else(StoreError::misshapen),
        });
        let key = request.keys().next().unwrap_or_default();
        let verdict = match verdict {
            Ok(()) => self.dialer.try_atomicity(key).await,
            Err(error) => Err(self.dialer.explain(error, key).await),
        };
        // The node is healthy; the map is what is out of date.
        let moved = |error: &StoreError| {
            error.kind() == StoreErrorKind::Redirected && self.health.endpoint.in_cluster()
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
