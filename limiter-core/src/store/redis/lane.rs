//! The task that carries one runtime's calls to one server.
//!
//! Each Tokio runtime has a lane and a connection of its own. A request thus never crosses a thread
//! to reach Redis, and a runtime that blocks or dies takes only its own requests with it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all, select};
use redis::{RedisResult, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::batch::{Batch, SOURCE};
use super::connection::{Connection, MOST_CALLS};
use super::error::{StoreError, StoreErrorKind};
use super::health::Health;
use super::job::{Answer, Job, Output, Redirect, Route, Work};
use super::stopwatch::Stopwatch;

/// The most requests that wait in a lane, and as many again in its inbox.
pub(super) const MOST_WAITING: usize = 32_768;
/// Calls in flight. With two, Redis works on one while the next fills; more only makes them smaller.
const DEPTH: usize = 2;
/// Fewer requests than this are not worth the fixed cost of a second call.
const LEAST_SPLIT: usize = 12;
/// Once a request has queued for a twentieth of its time, more go out, so that a distant server
/// costs it one round trip, not two.
const URGENT_DEPTH: usize = 32;
/// A server that has stalled gets no more calls once it has this many requests. Those that time out
/// in the queue have certainly not run.
const MAX_STALLED: usize = 512;
/// Timeouts in a row after which the connection is taken for dead, even if the server is not.
const TIMEOUTS_BEFORE_REDIAL: usize = 2;
/// How long a connection that was given up is still read for late replies, and how many are.
const DRAIN_FOR: Duration = Duration::from_secs(60);
const MAX_DRAINING: usize = 4;

struct Waiter {
    job: Job,
    /// On the lane's [`Stopwatch`].
    deadline: Duration,
    is_overdue: bool,
}

impl Waiter {
    fn send(&mut self, answer: Answer) {
        // The request may have left.
        self.job.reply.take().map(|reply| reply.send(answer));
    }

    fn answer(&mut self, result: Result<Output, StoreError>) {
        self.send(Answer::Done(result));
    }

    /// Lets the request go on without the reply to a call that was sent. That reply becomes its
    /// second answer.
    fn give_up(&mut self, error: &StoreError) {
        if !std::mem::replace(&mut self.is_overdue, true) {
            let (reply, late) = oneshot::channel();
            self.send(Answer::Overdue(error.clone().after_sending(), late));
            self.job.reply = Some(reply);
        }
    }
}

struct Flight {
    waiters: Vec<Waiter>,
    /// `None` for one script call.
    batch: Option<Batch>,
    reply: BoxFuture<'static, RedisResult<Value>>,
    sent: Instant,
    deadline: Duration,
}

impl Flight {
    /// Hands out a reply that came too late to say anything about the server's health.
    async fn answer_late(mut self) {
        let Some(batch) = self.batch else { return };
        let error = match self.reply.await {
            Ok(value) => {
                let readings = batch.readings(&value).into_iter().flatten();
                let answers = self.waiters.iter_mut().zip(readings);
                return answers.for_each(|(waiter, own)| waiter.answer(Ok(Output::Readings(own))));
            }
            Err(error) if error.code() == Some("NOSCRIPT") => StoreError::from_redis(&error),
            Err(error) => StoreError::from_redis(&error).after_sending(),
        };
        self.waiters.iter_mut().for_each(|waiter| waiter.answer(Err(error.clone())));
    }
}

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

pub(super) struct Lane {
    health: Arc<Health>,
    timeout: Duration,
    inbox: mpsc::Receiver<Job>,
    arrivals: Vec<Job>,
    queue: VecDeque<Waiter>,
    /// Oldest first, which is the order of their replies.
    flights: VecDeque<Flight>,
    link: Link,
    /// The tasks that read connections which were given up, oldest first.
    draining: VecDeque<JoinHandle<()>>,
    /// The server has said that it lacks the script.
    send_source: bool,
    /// Calls are many and small: scripts go one by one, and a cluster takes one slot per call.
    small_calls: bool,
    watch: Stopwatch,
    /// How long the latest timely reply took.
    round_trip: Duration,
}

impl Lane {
    /// Runs until `inbox` is closed and all is answered.
    pub(super) async fn run(
        health: Arc<Health>,
        timeout: Duration,
        inbox: mpsc::Receiver<Job>,
        for_scripts: bool,
    ) {
        let mut lane = Self {
            small_calls: for_scripts || health.endpoint.in_cluster,
            health,
            timeout,
            inbox,
            arrivals: Vec::new(),
            queue: VecDeque::new(),
            flights: VecDeque::new(),
            link: Link::None,
            draining: VecDeque::new(),
            send_source: false,
            watch: Stopwatch::new(timeout),
            round_trip: timeout,
        };
        // One poll's work is bounded by the queue, and must not be cut short by Tokio's budget:
        // a reply left unread would look like a timeout.
        tokio::task::unconstrained(std::future::poll_fn(|cx| lane.poll(cx))).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = self.watch.advance();
        self.drive(cx);
        let inbox_closed = self.take_arrivals(cx);
        self.expire(now);
        if let Err(outage) = self.health.check() {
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

    fn next_deadline(&self) -> Option<Duration> {
        let sent = self.flights.iter().filter_map(|flight| flight.waiters.first());
        sent.chain(self.queue.front()).map(|waiter| waiter.deadline).min()
    }

    fn take_arrivals(&mut self, cx: &mut Context<'_>) -> bool {
        let deadline = self.watch.elapsed + self.timeout;
        let polled = self.inbox.poll_recv_many(cx, &mut self.arrivals, MOST_WAITING);
        for job in self.arrivals.drain(..) {
            let mut waiter = Waiter { job, deadline, is_overdue: false };
            if self.queue.len() < MOST_WAITING {
                self.queue.push_back(waiter);
            } else {
                self.health.missed(&queue_full());
                waiter.answer(Err(queue_full()));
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
            self.flights.front_mut().map(|f| f.reply.poll_unpin(cx))
            && let Some(flight) = self.flights.pop_front()
        {
            self.land(flight, reply);
            // The requests just answered run first, so that Redis works on their next call while the
            // next reply is handed out. A reply left unread must not be taken for a timeout.
            let in_time = self.next_deadline().is_some_and(|next| self.watch.elapsed < next);
            if !unusable && in_time && !self.flights.is_empty() && !self.small_calls {
                return cx.waker().wake_by_ref();
            }
        }
        if unusable {
            self.hang_up();
        }
    }

    fn land(&mut self, flight: Flight, reply: RedisResult<Value>) {
        let Flight { mut waiters, batch, sent, .. } = flight;
        let error = match reply {
            Ok(value) => {
                let Some(batch) = &batch else {
                    self.answered(sent);
                    return waiters[0].answer(Ok(Output::Value(value)));
                };
                match batch.readings(&value) {
                    Ok(readings) => {
                        self.answered(sent);
                        let answers = readings.map(|readings| Ok(Output::Readings(readings)));
                        return waiters
                            .iter_mut()
                            .zip(answers)
                            .for_each(|(w, answer)| w.answer(answer));
                    }
                    Err(error) => error,
                }
            }
            Err(error) if error.code() == Some("NOSCRIPT") => {
                match &mut waiters[0].job.work {
                    Work::Steps(_) => self.send_source = true,
                    Work::Script(call) => call.with_source = true,
                }
                self.queue.extend(waiters);
                return self.queue.make_contiguous().sort_by_key(|waiter| waiter.deadline);
            }
            Err(error)
                if self.health.endpoint.in_cluster
                    && let Some(to) = Redirect::of(&error) =>
            {
                // Redis 6.2 says ASK when only some keys have moved, and following it would create
                // the others a second time.
                let mut keys = waiters.iter().flat_map(|waiter| waiter.job.work.keys());
                let several = keys.next().is_some_and(|first| keys.any(|key| key != first));
                drop(keys);
                let to = if several && matches!(to, Redirect::Ask { .. }) {
                    Redirect::TryAgain
                } else {
                    to
                };
                return waiters.iter_mut().for_each(|waiter| {
                    let work =
                        std::mem::replace(&mut waiter.job.work, Work::Steps(Default::default()));
                    waiter.send(Answer::Elsewhere(Box::new((work, to.clone()))));
                });
            }
            Err(error) => StoreError::from_redis(&error),
        };
        // A cache's own error, such as a missing permission, must not take the limits off Redis.
        if batch.is_some() || error.may_be_chance() {
            self.health.failed(&error, sent);
        }
        let error = error.after_sending();
        waiters.iter_mut().for_each(|waiter| waiter.answer(Err(error.clone())));
    }

    fn answered(&mut self, sent: Instant) {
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
        let sent = self.flights.iter_mut().flat_map(|flight| &mut flight.waiters);
        for waiter in sent.filter(|waiter| waiter.deadline <= now) {
            waiter.give_up(&error);
        }
        while let Some(mut waiter) = self.queue.pop_front_if(|waiter| waiter.deadline <= now) {
            waiter.answer(Err(error.clone()));
        }
        if let (Link::Dialing { .. }, Some(began)) =
            (&self.link, real_now.checked_sub(self.timeout))
        {
            self.health.failed(&error, began);
        }
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.deadline <= now) {
            self.health.failed(&error, flight.sent);
            if let Link::Open { overdue, .. } = &mut self.link {
                overdue.push(tokio::spawn(flight.answer_late()));
            }
        }
        if matches!(&self.link, Link::Open { overdue, .. } if overdue.len() >= TIMEOUTS_BEFORE_REDIAL)
        {
            self.hang_up();
        }
    }

    fn connect(&mut self, now: Instant, cx: &mut Context<'_>) {
        if matches!(self.link, Link::None) {
            let (health, patience) =
                (self.health.clone(), super::connection::patience(self.timeout));
            let dial = async move { health.endpoint.dial(patience).await }.boxed();
            self.link = Link::Dialing { dial, since: now };
            self.drive(cx);
        }
    }

    fn send(&mut self, now: Instant, cx: &mut Context<'_>) {
        let Link::Open { connection, .. } = &mut self.link else { return };
        let urgent =
            |oldest: &Waiter| oldest.deadline <= self.watch.elapsed + self.timeout * 19 / 20;
        let before = self.flights.len();
        let is_stalled = self.flights.front().is_some_and(|f| now - f.sent > 2 * self.round_trip);
        let in_flight = || self.flights.iter().map(|flight| flight.waiters.len()).sum::<usize>();
        let depth = match self.queue.front() {
            _ if self.small_calls => MOST_CALLS,
            Some(oldest) if !urgent(oldest) => DEPTH,
            _ if !is_stalled => URGENT_DEPTH,
            _ if in_flight() < MAX_STALLED => URGENT_DEPTH.min(before + DEPTH),
            _ => DEPTH,
        };
        // An idle lane sends a crowd as two calls, which then take turns.
        let size = if before == 0 {
            self.queue.len().div_ceil(DEPTH).max(LEAST_SPLIT)
        } else {
            usize::MAX
        };
        for (route, batch, waiters) in
            next_calls(&mut self.queue, depth.saturating_sub(before), size)
        {
            let (command, batch) = match &waiters[0].job.work {
                Work::Steps(_) => (
                    batch.command(std::mem::take(&mut self.send_source).then_some(SOURCE)),
                    Some(batch),
                ),
                Work::Script(call) => (call.command(), None),
            };
            let mut reply = match route.asking {
                true => connection.send_asking(command).boxed(),
                false => connection.send(command).boxed(),
            };
            // The first poll hands the command over, which keeps the calls in order.
            if let Poll::Ready(early) = reply.poll_unpin(cx) {
                reply = std::future::ready(early).boxed();
                cx.waker().wake_by_ref();
            }
            let deadline = self.watch.elapsed + self.timeout;
            self.flights.push_back(Flight { waiters, batch, reply, sent: now, deadline });
        }
        if self.flights.len() > before && connection.poll_closed(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Calls in flight may have run, so they fail rather than being sent again. Only their replies
    /// can tell, so the connection is read a while longer.
    fn hang_up(&mut self) {
        let link = std::mem::replace(&mut self.link, Link::None);
        let Link::Open { mut connection, mut overdue, .. } = link else { return };
        let error = self.health.endpoint.disconnected();
        for mut flight in self.flights.drain(..) {
            flight.waiters.iter_mut().for_each(|waiter| waiter.give_up(&error));
            overdue.push(tokio::spawn(flight.answer_late()));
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
        self.queue.drain(..).for_each(|mut waiter| waiter.answer(Err(error.clone())));
    }
}

/// Packs the oldest requests into at most `most` calls, each of 1 to `size` requests.
fn next_calls(
    queue: &mut VecDeque<Waiter>,
    most: usize,
    size: usize,
) -> Vec<(Route, Batch, Vec<Waiter>)> {
    let mut calls: Vec<(Route, Batch, Vec<Waiter>)> = Vec::new();
    while let Some(waiter) = queue.pop_front() {
        let Job { work, route, reply } = &waiter.job;
        // A request that has left is not charged.
        if reply.as_ref().is_none_or(|reply| reply.is_closed()) {
            continue;
        }
        let steps = if let Work::Steps(steps) = work { Some(steps) } else { None };
        let shared = steps.filter(|_| !route.alone).and_then(|steps| {
            let latest = calls.iter().rposition(|(own, ..)| own == route)?;
            let (_, batch, waiters) = &calls[latest];
            (waiters.len() < size && batch.has_room_for(steps)).then_some(latest)
        });
        let index = shared.unwrap_or(calls.len());
        if index == most {
            queue.push_front(waiter);
            break;
        } else if index == calls.len() {
            calls.push((*route, Batch::default(), Vec::new()));
        }
        steps.inspect(|steps| calls[index].1.push(steps));
        calls[index].2.push(waiter);
    }
    calls
}

pub(super) fn queue_full() -> StoreError {
    StoreError::new(StoreErrorKind::QueueFull, format_args!("over {MOST_WAITING}"))
}
