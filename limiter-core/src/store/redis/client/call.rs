//! The jobs that go to Redis as one script call.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Either, join_all, select};
use redis::{RedisResult, Value};

use super::batchable::Batchable;
use super::error::StoreError;
use super::job::{Job, Redirect};

/// A job in a pipeline.
pub(super) struct Waiter<R: Batchable> {
    pub(super) job: Job<R>,
    /// On the pipeline's stopwatch.
    pub(super) deadline: Duration,
    /// The server has said that it lacks the script.
    pub(super) with_source: bool,
    is_overdue: bool,
}

impl<R: Batchable> Waiter<R> {
    pub(super) fn new(job: Job<R>, deadline: Duration) -> Self {
        Self { job, deadline, with_source: false, is_overdue: false }
    }

    pub(super) fn give_up(&mut self, error: &StoreError) {
        if !std::mem::replace(&mut self.is_overdue, true) {
            self.job.give_up(error);
        }
    }
}

/// The jobs of one call, of which there is at least one.
pub(super) struct Call<R: Batchable> {
    pub(super) waiters: Vec<Waiter<R>>,
    pub(super) batch: R::Batch,
}

impl<R: Batchable> Call<R> {
    /// Packs the oldest of `queue` into at most `count` calls, each of at most `size` jobs.
    pub(super) fn pack(queue: &mut VecDeque<Waiter<R>>, count: usize, size: usize) -> Vec<Self> {
        let mut calls = Vec::<Self>::new();
        while let Some(waiter) = queue.pop_front() {
            let Job { request, target, result } = &waiter.job;
            // A request that was dropped is not charged.
            if result.is_closed() {
                continue;
            }
            if R::SHARES_CALLS
                && !target.alone
                && let Some(call) = calls.iter_mut().rfind(|c| c.waiters[0].job.target == *target)
                && call.waiters.len() < size
                && request.join(&mut call.batch)
            {
                call.waiters.push(waiter);
            } else if calls.len() < count {
                let mut batch = R::Batch::default();
                request.join(&mut batch);
                calls.push(Self { waiters: vec![waiter], batch });
            } else {
                queue.push_front(waiter);
                break;
            }
        }
        calls
    }

    /// Gives each job its reply, and calls `before` first. False, with nothing done, if `value` is
    /// misshapen.
    pub(super) fn finish(&mut self, value: Value, before: impl FnOnce()) -> bool {
        let Some(replies) = R::replies(&self.batch, value) else { return false };
        before();
        self.waiters.drain(..).zip(replies).for_each(|(own, reply)| own.job.finish(Ok(reply)));
        true
    }

    pub(super) fn fail(self, error: &StoreError) {
        self.waiters.into_iter().for_each(|waiter| waiter.job.finish(Err(error.clone())));
    }

    pub(super) fn redirect(self, to: Redirect) {
        // Redis 6.2 says ASK when only some keys have moved, and following it would create the
        // others a second time.
        let mut keys = self.waiters.iter().flat_map(|waiter| waiter.job.request.keys());
        let several = keys.next().is_some_and(|first| keys.any(|key| key != first));
        drop(keys);
        let to =
            if several && matches!(to, Redirect::Ask { .. }) { Redirect::TryAgain } else { to };
        self.waiters.into_iter().for_each(|waiter| waiter.job.redirect(to.clone()));
    }
}

pub(super) struct SentCall<R: Batchable> {
    pub(super) call: Call<R>,
    pub(super) reply: BoxFuture<'static, RedisResult<Value>>,
    pub(super) sent: Instant,
    /// On the pipeline's stopwatch.
    pub(super) deadline: Duration,
}

impl<R: Batchable> SentCall<R> {
    /// Hands out a reply that comes too late to say anything about the server's health, unless
    /// nobody waits for it.
    pub(super) async fn finish_late(self) {
        let Self { mut call, reply, .. } = self;
        let unwanted =
            Box::pin(join_all(call.waiters.iter_mut().map(|own| own.job.result.closed())));
        let reply = match select(reply, unwanted).await {
            Either::Left((reply, _)) => reply,
            Either::Right(_) => return,
        };
        match reply {
            Ok(value) => _ = call.finish(value, || {}),
            Err(error) if error.code() == Some("NOSCRIPT") => {
                call.fail(&StoreError::from_redis(&error))
            }
            Err(error) => call.fail(&StoreError::from_redis(&error).after_sending()),
        }
    }
}
