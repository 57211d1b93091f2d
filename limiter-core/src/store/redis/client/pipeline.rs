//! The task that carries one runtime's requests of one type to one server.
//!
//! Each Tokio runtime has a pipeline and a connection of its own. A request thus never crosses a
//! thread to reach Redis, and a runtime that blocks or dies takes only its own requests with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, select};
use redis::{RedisResult, Value};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::batchable::Batchable;
use super::call::{Call, SentCall, Waiter};
use super::connection::{Connection, MAX_CALLS};
use super::dialer::Dialer;
use super::error::{StoreError, StoreErrorKind, is_cross_slot};
use super::health::Health;
use super::job::{Job, Redirect};
use super::stopwatch::Stopwatch;

/// At most this many requests wait in a pipeline, and as many again in its inbox.
pub(super) const MAX_WAITING: usize = 32_768;
/// The calls kept in flight. With two, Redis works on one while the next fills; more only makes
/// them smaller.
const DEPTH: usize = 2;
/// Fewer requests than this are not worth the fixed cost of a second call.
const MIN_SPLIT: usize = 12;
/// Once a request has queued for a twentieth of its time, more calls go out, so that a distant server
/// costs it one round trip, not two.
const URGENT_DEPTH: usize = 32;
/// A server that has stalled gets no more calls once it has this many requests. Those that time out
/// in the queue have certainly not run.
const MAX_STALLED: usize = 512;
/// After this many timeouts in a row, the connection is taken for dead, even if the server is not.
const TIMEOUTS_BEFORE_REDIAL: usize = 2;
/// How long a connection that was given up is still read for late replies, and how many are.
const DRAIN_FOR: Duration = Duration::from_secs(60);
const MAX_DRAINING: usize = 4;

/// The state of a pipeline's connection.
enum Link {
    None,
    Dialing {
        dial: BoxFuture<'static, Result<Connection, StoreError>>,
        since: Instant,
    },
    /// `overdue` has a task for each call that has timed out since the last timely reply.
    Open {
        connection: Connection,
        epoch: u32,
        overdue: Vec<JoinHandle<()>>,
    },
}

pub(super) struct Pipeline<R: Batchable> {
    dialer: Arc<Dialer>,
    health: Arc<Health>,
    timeout: Duration,
    inbox: mpsc::Receiver<Job<R>>,
    arrivals: Vec<Job<R>>,
    queue: VecDeque<Waiter<R>>,
    /// Oldest first, which is the order of their replies.
    in_flight: VecDeque<SentCall<R>>,
    link: Link,
    /// The tasks that read connections which were given up, oldest first.
    draining: VecDeque<JoinHandle<()>>,
    watch: Stopwatch,
    /// How long the latest timely reply took.
    round_trip: Duration,
}

impl<R: Batchable> Pipeline<R> {
    /// Runs until `inbox` is closed and all is answered.
    pub(super) async fn run(dialer: Arc<Dialer>, inbox: mpsc::Receiver<Job<R>>) {
        let timeout = dialer.settings.timeout;
        let mut pipeline = Self {
            health: dialer.health.clone(),
            dialer,
            timeout,
            inbox,
            arrivals: Vec::new(),
            queue: VecDeque::new(),
            in_flight: VecDeque::new(),
            link: Link::None,
            draining: VecDeque::new(),
            watch: Stopwatch::new(timeout),
            round_trip: timeout,
        };
        // One poll's work is bounded by the queue, and must not be cut short by Tokio's budget:
        // a reply left unread would look like a timeout.
        tokio::task::unconstrained(std::future::poll_fn(|cx| pipeline.poll(cx))).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = self.watch.advance();
        self.drive(cx);
        let inbox_closed = self.take_arrivals(cx);
        self.expire(now);
        if let Err(outage) = self.health.check_for::<R>() {
            self.fail_queue(&outage);
        }
        if !self.queue.is_empty() {
            self.connect(now, cx);
            self.send(now, cx);
        }
        match self.next_deadline() {
            Some(deadline) => self.watch.wake_by(deadline, cx),
            None if inbox_closed => return Poll::Ready(()),
            None => {}
        }
        Poll::Pending
    }

    /// Whether calls are many and small: they are not shared, or the server takes one slot per call.
    fn has_small_calls(&self) -> bool {
        !R::SHARES_CALLS || self.dialer.needs_slots()
    }

    fn next_deadline(&self) -> Option<Duration> {
        let sent = self.in_flight.iter().filter_map(|own| own.call.waiters.first());
        sent.chain(self.queue.front()).map(|waiter| waiter.deadline).min()
    }

    /// Returns whether the inbox is closed.
    fn take_arrivals(&mut self, cx: &mut Context<'_>) -> bool {
        let deadline = self.watch.elapsed + self.timeout;
        let polled = self.inbox.poll_recv_many(cx, &mut self.arrivals, MAX_WAITING);
        for job in self.arrivals.drain(..) {
            if self.queue.len() < MAX_WAITING {
                self.queue.push_back(Waiter::new(job, deadline));
            } else {
                self.health.missed(&queue_full());
                job.finish(Err(queue_full()));
            }
        }
        match polled {
            Poll::Ready(0) => return true,
            // The inbox has not registered a waker.
            Poll::Ready(_) => cx.waker().wake_by_ref(),
            Poll::Pending if self.queue.is_empty() => {
                self.queue.shrink_to(1_024);
                self.arrivals.shrink_to(1_024);
            }
            Poll::Pending => {}
        }
        false
    }

    /// Does the connection's I/O and hands out the replies that have come.
    fn drive(&mut self, cx: &mut Context<'_>) {
        if let Link::Dialing { dial, since } = &mut self.link
            && let Poll::Ready(dialed) = dial.poll_unpin(cx)
        {
            let since = *since;
            self.link = Link::None;
            match dialed {
                Ok(connection) => {
                    let epoch = self.health.epoch();
                    self.link = Link::Open { connection, epoch, overdue: Vec::new() };
                }
                Err(error) => {
                    self.health.failed(&error, since);
                    self.fail_queue(&error);
                }
            }
        }
        let Link::Open { connection, epoch, .. } = &mut self.link else { return };
        let unusable = connection.poll_closed(cx).is_ready() || *epoch != self.health.epoch();
        while let Some(Poll::Ready(reply)) =
            self.in_flight.front_mut().map(|own| own.reply.poll_unpin(cx))
            && let Some(SentCall { call, sent, .. }) = self.in_flight.pop_front()
        {
            self.handle_reply(call, sent, reply);
            // The requests just answered run first, so that Redis works on their next call while the
            // next reply is handed out. A reply left unread must not be taken for a timeout.
            let in_time = self.next_deadline().is_some_and(|next| self.watch.elapsed < next);
            if !unusable && in_time && !self.in_flight.is_empty() && !self.has_small_calls() {
                return cx.waker().wake_by_ref();
            }
        }
        if unusable {
            self.hang_up();
        }
    }

    fn handle_reply(&mut self, mut call: Call<R>, sent: Instant, reply: RedisResult<Value>) {
        let error = match reply {
            Ok(value) => match call.finish(value, || self.note_reply(sent)) {
                true => return,
                false => StoreError::misshapen(),
            },
            Err(error) if error.code() == Some("NOSCRIPT") => {
                call.waiters.iter_mut().for_each(|waiter| waiter.with_source = true);
                self.queue.extend(call.waiters);
                return self.queue.make_contiguous().sort_by_key(|waiter| waiter.deadline);
            }
            Err(error) if is_cross_slot(&error) => {
                self.dialer.note_cross_slot();
                return call.redirect(Redirect::CrossSlot);
            }
            Err(error) => {
                match Redirect::of(&error).filter(|_| self.health.endpoint.in_cluster()) {
                    Some(to) => return call.redirect(to),
                    None => StoreError::from_redis(&error),
                }
            }
        };
        if R::ERRORS_ARE_OUTAGES || error.is_transient() {
            self.health.failed(&error, sent);
        } else if let (
            StoreErrorKind::ReadOnly | StoreErrorKind::Authentication,
            Link::Open { epoch, .. },
        ) = (error.kind(), &self.link)
        {
            self.health.distrust(*epoch);
        }
        call.fail(&error.after_sending());
    }

    fn note_reply(&mut self, sent: Instant) {
        if let Link::Open { overdue, .. } = &mut self.link {
            overdue.clear();
        }
        self.health.answered();
        self.round_trip = self.watch.last_poll.saturating_duration_since(sent);
        self.health.latency.record(self.round_trip);
        self.watch.saw_reply();
    }

    /// A request gives up at its own deadline; a call counts against the server only after a whole
    /// `timeout` of its own.
    fn expire(&mut self, real_now: Instant) {
        let now = self.watch.elapsed;
        if self.next_deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        let error = self.health.endpoint.timed_out();
        self.health.missed(&error);
        let sent = self.in_flight.iter_mut().flat_map(|own| &mut own.call.waiters);
        for waiter in sent.filter(|waiter| waiter.deadline <= now) {
            waiter.give_up(&error);
        }
        while self.queue.front().is_some_and(|waiter| waiter.deadline <= now)
            && let Some(waiter) = self.queue.pop_front()
        {
            waiter.job.finish(Err(error.clone()));
        }
        if let (Link::Dialing { .. }, Some(began)) =
            (&self.link, real_now.checked_sub(self.timeout))
        {
            self.health.failed(&error, began);
        }
        while self.in_flight.front().is_some_and(|own| own.deadline <= now)
            && let Some(own) = self.in_flight.pop_front()
        {
            self.health.failed(&error, own.sent);
            if let Link::Open { overdue, .. } = &mut self.link {
                overdue.push(tokio::spawn(own.finish_late()));
            }
        }
        if matches!(&self.link, Link::Open { overdue, .. } if overdue.len() >= TIMEOUTS_BEFORE_REDIAL)
        {
            self.hang_up();
        }
    }

    fn connect(&mut self, now: Instant, cx: &mut Context<'_>) {
        if matches!(self.link, Link::None) {
            let dialer = self.dialer.clone();
            let dial = async move { dialer.dial().await }.boxed();
            self.link = Link::Dialing { dial, since: now };
            self.drive(cx);
        }
    }

    fn send(&mut self, now: Instant, cx: &mut Context<'_>) {
        let has_small_calls = self.has_small_calls();
        let Link::Open { connection, .. } = &mut self.link else { return };
        let urgent =
            |oldest: &Waiter<R>| oldest.deadline <= self.watch.elapsed + self.timeout * 19 / 20;
        let before = self.in_flight.len();
        let is_stalled =
            self.in_flight.front().is_some_and(|own| now - own.sent > 2 * self.round_trip);
        let requests = || self.in_flight.iter().map(|own| own.call.waiters.len()).sum::<usize>();
        let depth = match self.queue.front() {
            _ if has_small_calls => MAX_CALLS,
            Some(oldest) if !urgent(oldest) => DEPTH,
            _ if !is_stalled => URGENT_DEPTH,
            _ if requests() < MAX_STALLED => URGENT_DEPTH.min(before + DEPTH),
            _ => DEPTH,
        };
        // An idle pipeline sends many requests as two calls, which then take turns.
        let size =
            if before == 0 { self.queue.len().div_ceil(DEPTH).max(MIN_SPLIT) } else { usize::MAX };
        for call in Call::pack(&mut self.queue, depth.saturating_sub(before), size) {
            let Waiter { job, with_source, .. } = &call.waiters[0];
            let command = job.request.command(&call.batch, *with_source);
            let mut reply = match job.target.asking {
                true => connection.send_asking(command).boxed(),
                false => connection.send(command).boxed(),
            };
            // The first poll hands the command over, which keeps the calls in order.
            if let Poll::Ready(early) = reply.poll_unpin(cx) {
                reply = std::future::ready(early).boxed();
                cx.waker().wake_by_ref();
            }
            let deadline = self.watch.elapsed + self.timeout;
            self.in_flight.push_back(SentCall { call, reply, sent: now, deadline });
        }
        if self.in_flight.len() > before && connection.poll_closed(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Calls in flight may have run, so they fail rather than being sent again. Only their replies
    /// can tell, so the connection is read a while longer.
    fn hang_up(&mut self) {
        let link = std::mem::replace(&mut self.link, Link::None);
        let Link::Open { mut connection, mut overdue, .. } = link else { return };
        let error = self.health.endpoint.disconnected();
        for mut own in self.in_flight.drain(..) {
            own.call.waiters.iter_mut().for_each(|waiter| waiter.give_up(&error));
            overdue.push(tokio::spawn(own.finish_late()));
        }
        self.draining.retain(|task| !task.is_finished());
        if self.draining.len() == MAX_DRAINING {
            self.draining.pop_front().inspect(JoinHandle::abort);
        }
        self.draining.push_back(tokio::spawn(async move {
            let closed = std::future::poll_fn(|cx| connection.poll_closed(cx));
            drop(tokio::time::timeout(DRAIN_FOR, select(join_all(overdue), closed)).await);
        }));
    }

    fn fail_queue(&mut self, error: &StoreError) {
        self.queue.drain(..).for_each(|waiter| waiter.job.finish(Err(error.clone())));
    }
}

pub(super) fn queue_full() -> StoreError {
    StoreError::new(StoreErrorKind::QueueFull, format_args!("over {MAX_WAITING}"))
}
