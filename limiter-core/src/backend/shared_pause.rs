//! Carries a backend's pause between the replicas that share a store.
//!
//! A replica asks Redis only when it is about to make a call, so an idle backend costs nothing. A busy one
//! asks ahead of need, and its calls never wait.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::pause::PauseState;
use crate::algorithms::pause::Pause;
use crate::store::redis::{Redis, Script};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment, millis};

static SCRIPT: Script = Script::new(include_str!("pause.lua"));

/// A call has Redis asked again once its last answer is this old.
const ASK_AFTER: Duration = Duration::from_millis(100);
/// No call goes by an older answer. It is how long a pause can take to reach a replica.
const TRUST_FOR: Duration = Duration::from_millis(200);
/// How long calls wait for one answer. After that they go by what this replica knows.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct SharedPause {
    redis: Redis,
    key: String,
    pause: Arc<PauseState>,
    /// When Redis last answered or failed, in real time as all moments here are; zero if it has done neither.
    heard: AtomicU64,
    on_heard: Notify,
    exchange: Mutex<Exchange>,
}

#[derive(Debug, Default)]
struct Exchange {
    /// Set while the task that calls Redis runs.
    began: Option<Moment>,
    /// Whether this replica has a pause that Redis has yet to hear of.
    is_untold: bool,
    /// The end of the last pause that was read, on Redis's clock. Each is taken over only once, so that
    /// `max_pause` does not start anew with every reading.
    last_end: i64,
}

impl SharedPause {
    pub(super) fn new(redis: &Redis, name: &str, pause: Arc<PauseState>) -> Arc<Self> {
        let (heard, on_heard, exchange) = Default::default();
        let (redis, key) = (redis.detached(), redis.stem("pause", name) + "{pause}");
        Arc::new(Self { redis, key, pause, heard, on_heard, exchange })
    }

    pub(super) fn is_on(&self, redis: &Redis) -> bool {
        self.redis.config() == redis.config()
    }

    /// Sends this replica's pause to the fleet, now or when Redis is back.
    pub(super) fn tell(self: &Arc<Self>) {
        self.exchange.lock().is_untold = true;
        self.ask();
    }

    /// Has Redis asked if that is due. Returns whether its last answer is too old to go by.
    #[inline]
    pub(super) fn is_outdated(self: &Arc<Self>) -> bool {
        let age = self.age();
        if age >= ASK_AFTER {
            self.ask();
        }
        age >= TRUST_FOR
    }

    /// Waits for the answer that [`Self::is_outdated`] has asked for.
    pub(super) async fn catch_up(self: Arc<Self>) {
        let (heard, began) = (self.on_heard.notified(), self.exchange.lock().began);
        let left = began.map(|began| (began + PATIENCE).since(Clock::system().now()));
        if let Some(left) = left.filter(|left| !left.is_zero() && self.age() >= TRUST_FOR) {
            drop(timeout(left, heard).await);
        }
    }

    #[inline]
    fn age(&self) -> Duration {
        match self.heard.load(Relaxed) {
            0 => Duration::MAX,
            heard => Clock::system().now().since(Moment(heard)),
        }
    }

    fn ask(self: &Arc<Self>) {
        let mut exchange = self.exchange.lock();
        if exchange.began.is_none() {
            exchange.began = Some(Clock::system().now());
            self.redis.background().spawn(self.clone().exchange_until_told());
        }
    }

    /// This ends with the pause at the latest.
    async fn exchange_until_told(self: Arc<Self>) {
        loop {
            let is_untold = std::mem::take(&mut self.exchange.lock().is_untold);
            let own = Some(self.pause.current())
                .filter(|own| is_untold && own.until > self.pause.clock.now());
            let has_failed = self.exchange(own.unwrap_or_default()).await.is_err();
            self.heard.store(Clock::system().now().0, Relaxed);
            self.on_heard.notify_waiters();
            {
                let mut exchange = self.exchange.lock();
                exchange.is_untold |= has_failed && own.is_some();
                if !exchange.is_untold {
                    return exchange.began = None;
                }
            }
            if has_failed {
                sleep(ASK_AFTER).await;
            }
        }
    }

    async fn exchange(&self, own: Pause) -> Result<(), StoreError> {
        let clock = &self.pause.clock;
        let call = SCRIPT.call(&[&self.key]).arg(millis(own.until.since(clock.now())));
        let (end, left, ramp): (i64, i64, u64) =
            self.redis.call(call.arg(millis(own.ramp))).await?;
        if std::mem::replace(&mut self.exchange.lock().last_end, end) != end && end != 0 {
            let until = Moment(clock.now().0.saturating_add_signed(left.saturating_mul(1_000_000)));
            self.pause.add(Pause { until, ramp: Duration::from_millis(ramp) });
        }
        Ok(())
    }
}
