//! Carries a backend's pause between the replicas that share a store.
//!
//! A replica asks Redis only when it is about to make a call, so an idle backend costs nothing. A busy one
//! asks ahead of need, and its calls never wait.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::pause::PauseState;
use crate::algorithms::pause::Pause;
use crate::store::redis::{ExitTasks, Redis, Script};
use crate::values::store_error::StoreError;
use crate::values::time::{Clock, Moment, millis};

static SCRIPT: Script = Script::new(include_str!("pause.lua"));

/// A call makes the replica ask again once Redis's last answer is this old.
const ASK_AFTER: Duration = Duration::from_millis(100);
/// No call goes by an older answer. It is how long a pause can take to reach a replica.
const TRUST_FOR: Duration = Duration::from_millis(200);
/// How long calls wait for one answer. After that they go by what this replica knows.
const MAX_WAIT: Duration = Duration::from_millis(100);

/// A backend's end of the exchange. Dropping it waits briefly for a pause that is still on its way to Redis.
pub(super) struct SharedPause {
    link: Arc<Link>,
    exit: ExitTasks,
}

/// What the task that calls Redis shares with the backend.
struct Link {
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
    is_unpublished: bool,
    /// A shorter `max_pause` that the stored pause is yet to be cut to. Otherwise that would come back on a replica
    /// that starts, and hide shorter pauses from the fleet.
    cut_to: Option<Duration>,
    /// The end of the last pause that was read, on Redis's clock. Each is taken over only once, so that
    /// `max_pause` does not start anew with every reading.
    last_end: i64,
}

impl SharedPause {
    pub(super) fn new(redis: &Redis, name: &str, pause: Arc<PauseState>) -> Arc<Self> {
        let (heard, on_heard, exchange) = Default::default();
        let (redis, key) = (redis.detached(), redis.stem("pause", name) + "{pause}");
        let exit = ExitTasks::new(redis.background().clone());
        Arc::new(Self {
            link: Arc::new(Link { redis, key, pause, heard, on_heard, exchange }),
            exit,
        })
    }

    pub(super) fn is_on(&self, redis: &Redis) -> bool {
        self.link.redis.config() == redis.config()
    }

    /// Sends this replica's pause to the fleet, now or when Redis is back.
    pub(super) fn publish(&self) {
        let was_unpublished =
            std::mem::replace(&mut self.link.exchange.lock().is_unpublished, true);
        self.link.ask();
        if !was_unpublished {
            self.exit.spawn(self.link.clone().until_published());
        }
    }

    /// Cuts the fleet's pause to `max`, if Redis can be reached now.
    pub(super) fn cut(&self, max: Duration) {
        self.link.exchange.lock().cut_to = Some(max);
        self.link.ask();
    }

    /// Asks Redis for the fleet's pause in the background, if that is due. If the last answer is too old to go by
    /// and the call `waits`, returns the wait for the next.
    #[inline]
    pub(super) fn refresh(&self, waits: bool) -> Option<BoxFuture<'static, ()>> {
        let age = self.link.age();
        if age >= ASK_AFTER {
            self.link.ask();
        }
        (waits && age >= TRUST_FOR).then(|| self.link.clone().catch_up().boxed())
    }
}

impl fmt::Debug for SharedPause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedPause").field(&self.link.key).finish()
    }
}

impl Link {
    /// Waits for the answer that is on its way, until [`MAX_WAIT`] after it was asked for.
    async fn catch_up(self: Arc<Self>) {
        let (heard, began) = (self.on_heard.notified(), self.exchange.lock().began);
        let left = began.map(|began| (began + MAX_WAIT).since(Clock::system().now()));
        if let Some(left) = left.filter(|left| !left.is_zero() && self.age() >= TRUST_FOR) {
            drop(timeout(left, heard).await);
        }
    }

    /// Waits for Redis's answer to a published pause. The first answer may be to a call that left before the pause
    /// began, so this waits for up to two.
    async fn until_published(self: Arc<Self>) {
        for _ in 0..2 {
            let (heard, began) = (self.on_heard.notified(), self.exchange.lock().began);
            OptionFuture::from(began.map(|_| heard)).await;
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
            self.redis.background().spawn(self.clone().exchange_until_published());
        }
    }

    /// Calls Redis until nothing is left to publish. After a failure it tries again, for as long as the pause lasts.
    async fn exchange_until_published(self: Arc<Self>) {
        loop {
            let (is_unpublished, cut_to) = {
                let mut exchange = self.exchange.lock();
                (std::mem::take(&mut exchange.is_unpublished), exchange.cut_to.take())
            };
            let own = Some(self.pause.current())
                .filter(|own| is_unpublished && own.until > self.pause.clock.now());
            let has_failed =
                self.exchange(own.unwrap_or_default(), cut_to.unwrap_or_default()).await.is_err();
            self.heard.store(Clock::system().now().0, Relaxed);
            let is_done = {
                let mut exchange = self.exchange.lock();
                exchange.is_unpublished |= has_failed && own.is_some();
                let is_done = !exchange.is_unpublished && exchange.cut_to.is_none();
                exchange.began.take_if(|_| is_done).is_some()
            };
            self.on_heard.notify_waiters();
            if is_done {
                return;
            }
            if has_failed {
                sleep(ASK_AFTER).await;
            }
        }
    }

    async fn exchange(&self, own: Pause, cut_to: Duration) -> Result<(), StoreError> {
        let clock = &self.pause.clock;
        let longest = Pause::of(cut_to, clock.now());
        let spans = [cut_to, longest.ramp, own.until.since(clock.now()), own.ramp].map(millis);
        let (end, left, ramp): (i64, i64, u64) =
            self.redis.call(SCRIPT.call(&[&self.key]).arg(&spans)).await?;
        if std::mem::replace(&mut self.exchange.lock().last_end, end) != end && end != 0 {
            let until = Moment(clock.now().0.saturating_add_signed(left.saturating_mul(1_000_000)));
            self.pause.add(Pause { until, ramp: Duration::from_millis(ramp) });
        }
        Ok(())
    }
}
