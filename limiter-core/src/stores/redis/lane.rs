//! The task that carries one runtime's calls to one server.
//!
//! Each Tokio runtime has a lane and a connection of its own. A request thus never crosses a thread
//! to reach Redis, and a runtime that blocks or dies takes only its own requests with it.

use std::collections::VecDeque;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::{RedisError, RedisResult, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Sleep;

use super::batch::{Batch, Readings, SOURCE, Steps};
use super::connection::Connection;
use super::error::{StoreError, StoreErrorKind};
use super::health::Health;

/// The most requests that wait in a lane, and as many again in its inbox.
pub(super) const MOST_WAITING: usize = 32_768;
/// Calls in flight. With two, Redis works on one while the next fills; more only makes them smaller.
const DEPTH: usize = 2;
/// Timeouts in a row after which the connection is taken for dead, even if the server is not.
const TIMEOUTS_BEFORE_REDIAL: u32 = 2;

#[derive(Debug)]
pub(super) struct Job {
    pub(super) steps: Steps,
    pub(super) reply: oneshot::Sender<Result<Readings, StoreError>>,
}

struct Waiter {
    steps: Steps,
    /// Taken when answered.
    reply: Option<oneshot::Sender<Result<Readings, StoreError>>>,
    /// On the lane's [`Stopwatch`].
    deadline: Duration,
}

impl Waiter {
    fn answer(&mut self, answer: Result<Readings, StoreError>) {
        // The request may have left.
        self.reply.take().map(|reply| reply.send(answer));
    }
}

struct Flight {
    waiters: Vec<Waiter>,
    batch: Batch,
    reply: BoxFuture<'static, RedisResult<Value>>,
    sent: Instant,
    deadline: Duration,
}

enum Link {
    None,
    Dialing { dial: BoxFuture<'static, Result<Connection, StoreError>>, since: Instant },
    Open { connection: Connection, epoch: u32, timeouts: u32 },
}

/// Counts only the time in which the lane could have heard from Redis. When a burst of tasks keeps
/// the runtime from polling it, the silence is not Redis's, and must not start the fallback.
struct Stopwatch {
    elapsed: Duration,
    last_poll: Instant,
    /// A busy lane asks to be polled this often.
    tick: Duration,
    timer: Pin<Box<Sleep>>,
}

impl Stopwatch {
    fn advance(&mut self) -> Instant {
        let now = Instant::now();
        self.elapsed += (now - self.last_poll).min(2 * self.tick);
        self.last_poll = now;
        now
    }

    fn wake_by(&mut self, deadline: Duration, cx: &mut Context<'_>) {
        while self.timer.as_mut().poll(cx).is_ready() {
            let wait =
                deadline.saturating_sub(self.elapsed).clamp(Duration::from_millis(1), self.tick);
            self.timer.as_mut().reset(tokio::time::Instant::now() + wait);
        }
    }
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
    /// The server has said that it lacks the script.
    send_source: bool,
    watch: Stopwatch,
}

impl Lane {
    /// Runs until `inbox` is closed and all is answered.
    pub(super) async fn run(health: Arc<Health>, timeout: Duration, inbox: mpsc::Receiver<Job>) {
        let watch = Stopwatch {
            elapsed: Duration::ZERO,
            last_poll: Instant::now(),
            tick: (timeout / 20).max(Duration::from_millis(2)),
            timer: Box::pin(tokio::time::sleep(Duration::ZERO)),
        };
        let mut lane = Self {
            health,
            timeout,
            inbox,
            arrivals: Vec::new(),
            queue: VecDeque::new(),
            flights: VecDeque::new(),
            link: Link::None,
            send_source: false,
            watch,
        };
        // One poll's work is bounded by the queue, and must not be cut short by Tokio's budget:
        // a reply left unread would look like a timeout.
        tokio::task::unconstrained(std::future::poll_fn(|cx| lane.poll(cx))).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let now = self.watch.advance();
        let inbox_closed = self.take_arrivals(cx);
        self.drive(cx);
        self.expire();
        if let Err(outage) = self.health.check() {
            self.fail_queue(&outage);
        }
        if !self.queue.is_empty() {
            self.connect(now, cx);
            self.send(now, cx);
        }
        let sent = self.flights.iter().flat_map(|flight| flight.waiters.first());
        match sent.chain(self.queue.front()).next() {
            Some(oldest) => self.watch.wake_by(oldest.deadline, cx),
            None if inbox_closed => return Poll::Ready(()),
            None => {}
        }
        Poll::Pending
    }

    fn take_arrivals(&mut self, cx: &mut Context<'_>) -> bool {
        let deadline = self.watch.elapsed + self.timeout;
        let polled = self.inbox.poll_recv_many(cx, &mut self.arrivals, MOST_WAITING);
        for Job { steps, reply } in self.arrivals.drain(..) {
            let mut waiter = Waiter { steps, reply: Some(reply), deadline };
            if self.queue.len() < MOST_WAITING {
                self.queue.push_back(waiter);
            } else {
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
                    self.link = Link::Open { connection, epoch: self.health.epoch(), timeouts: 0 };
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
        }
        if unusable {
            self.hang_up();
        }
    }

    fn land(&mut self, flight: Flight, reply: RedisResult<Value>) {
        let Flight { mut waiters, batch, sent, .. } = flight;
        let error = match reply {
            Ok(value) => match batch.readings(&value) {
                Ok(readings) => {
                    if let Link::Open { timeouts, .. } = &mut self.link {
                        *timeouts = 0;
                    }
                    self.health.answered();
                    return waiters.iter_mut().zip(readings).for_each(|(w, r)| w.answer(Ok(r)));
                }
                Err(error) => error,
            },
            Err(error) if did_not_run(&error) => {
                self.send_source = true;
                self.queue.extend(waiters);
                return self.queue.make_contiguous().sort_by_key(|waiter| waiter.deadline);
            }
            Err(error) => StoreError::from_redis(&error),
        };
        self.health.failed(&error, sent);
        waiters.iter_mut().for_each(|waiter| waiter.answer(Err(error.clone())));
    }

    /// A request gives up at its own deadline; a call counts against the server only after a whole
    /// `timeout` of its own.
    fn expire(&mut self) {
        let now = self.watch.elapsed;
        let sent = self.flights.iter_mut().flat_map(|flight| &mut flight.waiters);
        let mut late = sent.chain(&mut self.queue).take_while(|w| w.deadline <= now).peekable();
        if late.peek().is_none() {
            return;
        }
        let error = self.health.endpoint.timed_out();
        late.for_each(|waiter| waiter.answer(Err(error.clone())));
        let expired = self.queue.partition_point(|waiter| waiter.deadline <= now);
        self.queue.drain(..expired);
        if let (Link::Dialing { .. }, Some(began)) =
            (&self.link, self.watch.last_poll.checked_sub(self.timeout))
        {
            self.health.failed(&error, began);
        }
        while let Some(flight) = self.flights.pop_front_if(|flight| flight.deadline <= now) {
            self.health.failed(&error, flight.sent);
            if let Link::Open { timeouts, .. } = &mut self.link {
                *timeouts += 1;
            }
        }
        if matches!(self.link, Link::Open { timeouts: TIMEOUTS_BEFORE_REDIAL.., .. }) {
            self.hang_up();
        }
    }

    fn connect(&mut self, now: Instant, cx: &mut Context<'_>) {
        if matches!(self.link, Link::None) {
            let (health, patience) = (self.health.clone(), super::node::patience(self.timeout));
            let dial = async move { health.endpoint.dial(patience).await }.boxed();
            self.link = Link::Dialing { dial, since: now };
            self.drive(cx);
        }
    }

    fn send(&mut self, now: Instant, cx: &mut Context<'_>) {
        let Link::Open { connection, .. } = &mut self.link else { return };
        let mut sent_any = false;
        while self.flights.len() < DEPTH && !self.queue.is_empty() {
            let (mut batch, mut waiters) = (Batch::default(), Vec::new());
            while let Some(waiter) = self.queue.pop_front_if(|w| batch.has_room_for(&w.steps)) {
                // A request that has left is not charged.
                if waiter.reply.as_ref().is_some_and(|reply| !reply.is_closed()) {
                    batch.push(&waiter.steps);
                    waiters.push(waiter);
                }
            }
            if waiters.is_empty() {
                continue;
            }
            let source = std::mem::take(&mut self.send_source).then_some(SOURCE);
            let mut reply = connection.send(batch.command(source)).boxed();
            // The first poll hands the command over, which keeps the calls in order.
            if let Poll::Ready(early) = reply.poll_unpin(cx) {
                reply = std::future::ready(early).boxed();
                cx.waker().wake_by_ref();
            }
            let deadline = self.watch.elapsed + self.timeout;
            self.flights.push_back(Flight { waiters, batch, reply, sent: now, deadline });
            sent_any = true;
        }
        if sent_any && connection.poll_closed(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Calls in flight may have run, so they fail rather than being sent again.
    fn hang_up(&mut self) {
        self.link = Link::None;
        for mut waiter in self.flights.drain(..).flat_map(|flight| flight.waiters) {
            waiter.answer(Err(self.health.endpoint.disconnected()));
        }
    }

    fn fail_queue(&mut self, error: &StoreError) {
        self.queue.drain(..).for_each(|mut waiter| waiter.answer(Err(error.clone())));
    }
}

fn did_not_run(error: &RedisError) -> bool {
    error.code() == Some("NOSCRIPT")
}

pub(super) fn queue_full() -> StoreError {
    StoreError::new(StoreErrorKind::QueueFull, format_args!("over {MOST_WAITING}"))
}
