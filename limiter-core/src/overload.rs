//! Measures the lag of each Tokio runtime that serves requests, for all gates of the process.
//!
//! A runtime's ticker runs only while requests come, so an idle process has no timer for it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::{Handle, Id, RuntimeFlavor};

use crate::algorithms::fair::CallerId;
use crate::algorithms::lag::{Lag, Shed, TICK};
use crate::algorithms::slots::Priority;
use crate::metrics::{self, Gauge, Labels};
use crate::values::time::{Clock, Moment};

/// A ticker stops after this many beats without a request, about 200 ms.
const LINGER: u32 = 100;
/// A ticker that is this late gets a successor, as it may be stuck behind one handler on one worker.
const REPLACE_AFTER: Duration = Duration::from_millis(50);
/// How long a task that does not yield stays on the short path before it is looked at again.
const EXCUSE_FOR: Duration = Duration::from_millis(5);
const PUBLISH_EVERY: Duration = Duration::from_millis(100);

/// A task that measures the lag. It must be spawned into the queue in which handlers wait to run.
pub type Ticker = BoxFuture<'static, ()>;

static MONITORS: Mutex<Vec<Weak<Monitor>>> = Mutex::new(Vec::new());

thread_local! {
    /// The monitor of the runtime that this thread last served a request on.
    static MONITOR: RefCell<Option<Arc<Monitor>>> = const { RefCell::new(None) };
    /// The request that this thread last admitted under lag, until its cost has been measured.
    static ADMITTED: Cell<Option<(CallerId, Moment)>> = const { Cell::new(None) };
}

struct Monitor {
    runtime: Id,
    /// Before this moment, requests pass without the lock.
    calm_until: AtomicU64,
    is_ticking: AtomicBool,
    /// Whether a request has come since the last beat.
    is_wanted: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lag: Lag,
    /// `None` while no ticker runs.
    ticker: Option<Running>,
    /// The number of the latest ticker to be spawned.
    tickers: u64,
    /// Set if a ticker has panicked, as it does on a runtime without timers.
    is_broken: bool,
    publish_at: Moment,
    /// Who made the latest request of this round.
    last_origin: Option<Origin>,
    /// Until this moment the runtime counts as calm, whatever its lag.
    excused_until: Moment,
}

/// The ticker in charge, and its successors. The first of them to run takes charge and retires the rest,
/// whose beats would look like an idle runtime.
#[derive(Clone, Copy)]
struct Running {
    in_charge: u64,
    first_successor: u64,
    /// When one of them last ran or was spawned.
    seen: Moment,
}

/// The task that makes a request; `None` in `block_on`.
type Origin = Option<tokio::task::Id>;

/// Whether this thread's runtime is known to keep up. If not, ask [`admit`].
#[inline]
pub(crate) fn is_calm(now: Moment) -> bool {
    let is_calm = |monitor: &Arc<Monitor>| {
        if !monitor.is_wanted.load(Relaxed) {
            monitor.is_wanted.store(true, Relaxed);
        }
        now.0 < monitor.calm_until.load(Relaxed)
    };
    MONITOR.try_with(|own| own.borrow().as_ref().is_some_and(is_calm)).unwrap_or(true)
}

/// Takes note that a handler which had to wait has answered. Otherwise, a runtime that is busy
/// finishing such handlers would look like one that is paused.
#[inline(never)]
pub(crate) fn see_answer() {
    _ = MONITOR.try_with(|own| {
        let Some(monitor) = &*own.borrow() else { return };
        let now = Clock::system().now();
        if monitor.is_ticking.load(Relaxed) && now.0 >= monitor.calm_until.load(Relaxed) {
            monitor.state.lock().lag.see_answer(now);
        }
    });
}

/// Decides on a request, and has a ticker `spawn`ed if one is needed. `now` is the system's.
pub(crate) fn admit(
    priority: Priority,
    caller: CallerId,
    spawn: fn(Ticker),
    now: Moment,
) -> Result<(), Shed> {
    let Some(monitor) = Monitor::current() else { return Ok(()) };
    let (verdict, ticker) = monitor.update(now, |state| {
        if state.is_broken {
            return (Ok(()), None);
        }
        if state.ticker.is_none() {
            state.lag.restart(now);
            state.last_origin = None;
        }
        // A task that makes one request after another without yielding, as a test's loop does, keeps the
        // ticker from running. But those requests are not queueing.
        let origin = tokio::task::try_id();
        if state.last_origin.replace(origin) == Some(origin) && !state.lag.is_shedding() {
            state.excused_until = now + EXCUSE_FOR;
            return (Ok(()), None);
        }
        let verdict = state.lag.admit(priority, caller, now);
        ADMITTED.set(verdict.ok().map(|()| (caller, now)));
        let needs_ticker = state.ticker.is_none_or(|own| now.since(own.seen) > REPLACE_AFTER);
        if needs_ticker {
            state.tickers += 1;
            let first =
                Running { in_charge: state.tickers, first_successor: state.tickers + 1, seen: now };
            state.ticker.get_or_insert(first).seen = now;
        }
        (verdict, needs_ticker.then_some(state.tickers))
    });
    if let Some(number) = ticker {
        spawn(Box::pin(TickerTask { monitor, number }.run()));
    }
    verdict
}

/// The largest lag of any runtime, and whether any is shedding.
pub(crate) fn worst() -> (Duration, bool) {
    let (now, mut worst) = (Clock::system().now(), (Duration::ZERO, false));
    for monitor in MONITORS.lock().iter().filter_map(Weak::upgrade) {
        if let State { lag, ticker: Some(_), .. } = &*monitor.state.lock() {
            worst = (worst.0.max(lag.current(now)), worst.1 || lag.is_shedding());
        }
    }
    worst
}

fn publish() {
    static GAUGES: LazyLock<[Gauge; 2]> =
        LazyLock::new(|| [metrics::LAG, metrics::SHEDDING].map(|metric| metric.with(Labels::NONE)));
    if metrics::is_recorded() {
        let (lag, is_shedding) = worst();
        GAUGES[0].set(lag.as_secs_f64());
        GAUGES[1].set(is_shedding.into());
    }
}

impl Monitor {
    /// `None` outside a Tokio runtime.
    fn current() -> Option<Arc<Self>> {
        let runtime = Handle::try_current().ok()?.id();
        let own = |own: &RefCell<Option<Arc<Self>>>| {
            let own = &mut *own.borrow_mut();
            own.take_if(|monitor| monitor.runtime != runtime);
            own.get_or_insert_with(|| Self::of(runtime)).clone()
        };
        MONITOR.try_with(own).ok()
    }

    fn of(runtime: Id) -> Arc<Self> {
        let mut monitors = MONITORS.lock();
        monitors.retain(|monitor| monitor.strong_count() > 0);
        let known = monitors.iter().filter_map(Weak::upgrade).find(|own| own.runtime == runtime);
        known.unwrap_or_else(|| {
            let (calm_until, is_ticking, is_wanted, state) = Default::default();
            let monitor = Arc::new(Self { runtime, calm_until, is_ticking, is_wanted, state });
            monitors.push(Arc::downgrade(&monitor));
            monitor
        })
    }

    fn update<R>(&self, now: Moment, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        if let Some((caller, admitted)) = ADMITTED.take() {
            state.lag.measure(caller, admitted, now);
        }
        let (was_shedding, result) = (state.lag.is_shedding(), change(&mut state));
        let calm_until = state.ticker.and(state.lag.calm_until()).unwrap_or_default();
        self.calm_until.store(calm_until.max(state.excused_until).0, Relaxed);
        self.is_ticking.store(state.ticker.is_some(), Relaxed);
        let is_shedding = state.lag.is_shedding();
        let is_due = now >= state.publish_at || state.ticker.is_none();
        if is_due {
            state.publish_at = now + PUBLISH_EVERY;
        }
        drop(state);
        match (was_shedding, is_shedding) {
            (false, true) => tracing::warn!("the runtime is overloaded, so requests are shed"),
            (true, false) => tracing::info!("the runtime keeps up again"),
            _ if !is_due => return result,
            _ => {}
        }
        publish();
        result
    }
}

/// One ticker. Its monitor hears of its end, however that comes.
struct TickerTask {
    monitor: Arc<Monitor>,
    number: u64,
}

impl TickerTask {
    async fn run(self) {
        let (runtime, flavor) = (Handle::current().metrics(), Handle::current().runtime_flavor());
        let mut quiet_beats = 0;
        loop {
            // Tasks from other threads, such as new connections, wait in a queue of their own.
            let has_remote_backlog = runtime.global_queue_depth() > 0;
            if flavor != RuntimeFlavor::CurrentThread {
                requeue().await;
            }
            let now = Clock::system().now();
            let is_urgent = self.monitor.update(now, |state| {
                let is_retired = |own: Running| {
                    self.number != own.in_charge && self.number < own.first_successor
                };
                if state.ticker.is_none_or(is_retired) {
                    return None;
                }
                state.ticker = Some(Running {
                    in_charge: self.number,
                    first_successor: state.tickers + 1,
                    seen: now,
                });
                if !has_remote_backlog {
                    state.lag.beat(now);
                    state.last_origin = None;
                }
                let is_wanted =
                    self.monitor.is_wanted.swap(false, Relaxed) || state.lag.is_shedding();
                quiet_beats = if is_wanted { 0 } else { quiet_beats + 1 };
                (quiet_beats < LINGER).then(|| state.lag.is_beat_urgent() && !has_remote_backlog)
            });
            match is_urgent {
                None => return,
                Some(true) => tokio::task::yield_now().await,
                Some(false) => tokio::time::sleep(TICK).await,
            }
        }
    }
}

impl Drop for TickerTask {
    fn drop(&mut self) {
        let is_broken = std::thread::panicking();
        self.monitor.update(Clock::system().now(), |state| {
            state.ticker.take_if(|own| own.in_charge == self.number);
            state.is_broken |= is_broken;
        });
    }
}

/// Goes to the back of the queue. A multi-threaded runtime runs the task that was woken last first,
/// but not one that wakes itself.
async fn requeue() {
    let mut has_waited = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
