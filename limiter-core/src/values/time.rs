//! Clocks, real and controlled.

use std::future::Future;
use std::ops::Add;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use pin_project_lite::pin_project;
use tokio::sync::watch;

use super::counter::Counter;

/// A reading of a [`Clock`], in nanoseconds from that clock's own start.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(pub(crate) u64);

impl Moment {
    /// The time since `earlier`, or zero if that is in fact later: the CPU counter can differ between cores.
    #[inline]
    pub(crate) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

/// A span in nanoseconds, which saturate at 584 years.
#[inline]
pub(crate) fn nanos(span: Duration) -> u64 {
    u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)
}

fn since_1970(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanos)
}

/// Whole milliseconds, rounded up.
pub(crate) fn millis(span: Duration) -> u64 {
    nanos(span).div_ceil(1_000_000)
}

/// Whole seconds, rounded up.
#[inline]
pub(crate) fn seconds_up(span: Duration) -> u64 {
    span.as_secs().saturating_add(u64::from(span.subsec_nanos() > 0))
}

/// Where buckets, breakers and timeouts get their time. Redis always uses its own.
#[derive(Debug, Clone)]
pub struct Clock(Source);

#[derive(Debug, Clone)]
enum Source {
    System(&'static SystemClock),
    /// When it was made, on Tokio's clock and on the calendar.
    Tokio(tokio::time::Instant, SystemTime),
    Manual(ManualClock),
}

#[derive(Debug)]
struct SystemClock {
    cpu: quanta::Clock,
    counter: Counter,
    /// Turns a moment into wall time, with wrapping.
    wall_offset: AtomicU64,
    /// The moment at which that is next held against the system's clock.
    wall_check: AtomicU64,
}

impl SystemClock {
    /// How long a change of the system's date can go unnoticed.
    const WALL_TRUSTED_FOR: Duration = Duration::from_millis(100);

    #[cold]
    fn check_wall(&self, now: Moment) {
        self.wall_offset.store(since_1970(SystemTime::now()).wrapping_sub(now.0), Relaxed);
        self.wall_check.store((now + Self::WALL_TRUSTED_FOR).0, Release);
    }

    #[inline]
    fn read_cpu(cpu: &quanta::Clock) -> u64 {
        cpu.delta_as_nanos(0, cpu.raw())
    }
}

impl Clock {
    /// Real time, from the CPU's counter. The first call in a process calibrates it, which takes
    /// up to 200 ms.
    pub fn system() -> Self {
        static SYSTEM: LazyLock<SystemClock> = LazyLock::new(|| {
            let cpu = quanta::Clock::new();
            let counter = Counter::new(SystemClock::read_cpu(&cpu), Instant::now());
            SystemClock { cpu, counter, wall_offset: 0.into(), wall_check: 0.into() }
        });
        Self(Source::System(&SYSTEM))
    }

    /// Tokio's time, which `#[tokio::test(start_paused = true)]` and `tokio::time::advance` control.
    pub fn tokio() -> Self {
        Self(Source::Tokio(tokio::time::Instant::now(), SystemTime::now()))
    }

    /// The date and time. Unlike the time that buckets refill by, the system's can be set back.
    pub fn wall_time(&self) -> SystemTime {
        match &self.0 {
            Source::System(_) => SystemTime::now(),
            Source::Tokio(start, wall) => *wall + start.elapsed(),
            Source::Manual(manual) => {
                let (now, start) = (self.now(), ManualClock::START);
                manual.started_at + now.since(start) - start.since(now)
            }
        }
    }

    /// The [wall time](Self::wall_time) at `moment`, in nanoseconds since 1970.
    #[inline]
    pub(crate) fn wall_at(&self, moment: Moment) -> u64 {
        match &self.0 {
            Source::System(system) => {
                if moment.0 >= system.wall_check.load(Acquire) {
                    system.check_wall(self.now());
                }
                moment.0.wrapping_add(system.wall_offset.load(Relaxed))
            }
            Source::Tokio(_, wall) => since_1970(*wall).saturating_add(moment.0),
            Source::Manual(manual) => since_1970(manual.started_at)
                .saturating_add(moment.0)
                .saturating_sub(ManualClock::START.0),
        }
    }

    /// Whether this is real time, which nothing but the system moves.
    pub(crate) fn is_system(&self) -> bool {
        matches!(self.0, Source::System(_))
    }

    #[inline(always)]
    pub(crate) fn now(&self) -> Moment {
        match &self.0 {
            Source::System(SystemClock { cpu, counter, .. }) => {
                Moment(counter.now(|| SystemClock::read_cpu(cpu), Instant::now))
            }
            _ => self.controlled_now(),
        }
    }

    #[cold]
    fn controlled_now(&self) -> Moment {
        match &self.0 {
            Source::Tokio(start, _) => Moment(nanos(start.elapsed())),
            Source::Manual(manual) => *manual.now.borrow(),
            Source::System(_) => self.now(),
        }
    }

    pub(crate) fn timer(&self, deadline: Moment) -> Timer {
        match &self.0 {
            Source::Manual(manual) => {
                let clock = manual.clone();
                let reached = Box::pin(async move {
                    // Cannot fail: `clock` keeps the sender alive.
                    drop(clock.now.subscribe().wait_for(|now| *now >= deadline).await);
                });
                Timer::Manual { reached }
            }
            _ => Timer::Tokio { sleep: tokio::time::sleep(deadline.since(self.now())) },
        }
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::system()
    }
}

/// A clock for tests, which moves only when told to, from any thread.
///
/// ```
/// use std::time::Duration;
/// use limiter_core::{Limiter, ManualClock, Quota};
///
/// let time = ManualClock::new();
/// let quota = Quota::token_bucket(1, Duration::from_secs(60))?;
/// let limiter = Limiter::builder(quota).clock(time.clock()).build()?;
///
/// assert!(limiter.check("ann").is_allowed());
/// assert!(!limiter.check("ann").is_allowed());
/// time.advance(Duration::from_secs(60));
/// assert!(limiter.check("ann").is_allowed());
/// # Ok::<(), limiter_core::ConfigError>(())
/// ```
#[derive(Debug, Clone)]
pub struct ManualClock {
    now: Arc<watch::Sender<Moment>>,
    started_at: SystemTime,
}

impl ManualClock {
    /// The first reading is a day in, so that the clock can be rewound.
    const START: Moment = Moment(86_400_000_000_000);
    /// 292 years: the latest reading that a bucket can store.
    const END: Moment = Moment(1 << 63);

    /// A clock that stands still, at the start of 2024 in UTC.
    pub fn new() -> Self {
        Self::starting_at(SystemTime::UNIX_EPOCH + Duration::from_secs(1_704_067_200))
    }

    /// A clock that stands still at this [wall time](Clock::wall_time).
    ///
    /// ```
    /// use std::time::{Duration, UNIX_EPOCH};
    ///
    /// let time = limiter_core::ManualClock::starting_at(UNIX_EPOCH);
    /// time.advance(Duration::from_secs(90));
    /// time.rewind(Duration::from_secs(100));
    /// assert_eq!(time.clock().wall_time(), UNIX_EPOCH - Duration::from_secs(10));
    /// ```
    pub fn starting_at(started_at: SystemTime) -> Self {
        Self { now: Arc::new(watch::Sender::new(Self::START)), started_at }
    }

    /// The [`Clock`] to hand to a builder.
    pub fn clock(&self) -> Clock {
        Clock(Source::Manual(self.clone()))
    }

    /// Moves time forward and wakes every wait and timeout that is then due.
    pub fn advance(&self, by: Duration) {
        self.now.send_modify(|now| *now = (*now + by).min(Self::END));
    }

    /// Moves time back, as a faulty clock would.
    pub fn rewind(&self, by: Duration) {
        self.now.send_modify(|now| now.0 = now.0.saturating_sub(nanos(by)));
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

pin_project! {
    /// Resolves at a moment on a [`Clock`].
    #[project = TimerProjection]
    pub(crate) enum Timer {
        Tokio { #[pin] sleep: tokio::time::Sleep },
        Manual { reached: Pin<Box<dyn Future<Output = ()> + Send>> },
    }
}

impl Future for Timer {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.project() {
            TimerProjection::Tokio { sleep } => sleep.poll(cx),
            TimerProjection::Manual { reached } => reached.as_mut().poll(cx),
        }
    }
}
