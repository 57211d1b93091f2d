//! Clients and a pooled server on either side of a `Backend`, in simulated time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::f64::consts::TAU;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use limiter_core::{
    Backend, BackendConfig, CallError, Clock, Concurrency, Outcome, Priority, Reason,
};
use limiter_testkit::{Misses, p99};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::{HOUR, SECOND, ms};

/// A value that depends on the seconds since the start.
type Curve<T> = Box<dyn Fn(f64) -> T>;

/// How the work of one call scatters around its mean.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Spread {
    Fixed,
    Exponential,
    /// With this standard deviation of the logarithm.
    LogNormal(f64),
    /// This share of the calls takes `times` as long as the rest.
    TwoRoutes {
        slow: f64,
        times: f64,
    },
}

impl Spread {
    /// A factor whose mean is 1.
    fn draw(self, random: &mut Rng) -> f64 {
        match self {
            Self::Fixed => 1.0,
            Self::Exponential => exponential(random),
            Self::LogNormal(sigma) => {
                let normal = (2.0 * exponential(random)).sqrt() * (TAU * random.f64()).cos();
                (sigma * normal - sigma * sigma / 2.0).exp()
            }
            Self::TwoRoutes { slow, times } => {
                (if random.f64() < slow { times } else { 1.0 }) / (1.0 - slow + slow * times)
            }
        }
    }
}

fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

pub(crate) enum Clients {
    /// Poisson arrivals, this many a second, that do not wait for answers.
    Open(Curve<f64>),
    /// Each calls again as soon as it has an answer, or 50 ms after a refusal.
    Closed(u32),
    /// This many arrive together after a second, and then once in this many seconds.
    Bursts { size: u32, every: u32 },
    /// This many arrive after a second, evenly over this many milliseconds.
    Crowd { size: u32, over: u32 },
}

pub(crate) struct Scenario {
    pub(crate) concurrency: Concurrency,
    /// The server's connections, for which calls queue in order.
    pub(crate) pool: Curve<usize>,
    /// The mean seconds that a call holds a connection.
    pub(crate) work: Curve<f64>,
    pub(crate) spread: Spread,
    pub(crate) clients: Vec<(Priority, Clients)>,
    /// A client leaves after this long, which cancels its call.
    pub(crate) patience: Duration,
    /// The backend's own `timeout`.
    pub(crate) timeout: Option<Duration>,
    /// The calls are made for this many callers in turn.
    pub(crate) callers: u64,
    pub(crate) seconds: u32,
    pub(crate) seed: u64,
}

pub(crate) fn steady<T: Copy + 'static>(value: T) -> Curve<T> {
    Box::new(move |_| value)
}

pub(crate) fn step<T: Copy + 'static>(before: T, at: u32, after: T) -> Curve<T> {
    Box::new(move |now| if now < f64::from(at) { before } else { after })
}

impl Scenario {
    pub(crate) fn run(self) -> Record {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(self.drive())
    }

    /// Steps by milliseconds, the resolution of Tokio's timers.
    async fn drive(self) -> Record {
        let config = BackendConfig::new().concurrency(self.concurrency).breaker(None);
        let config = self.timeout.into_iter().fold(config, BackendConfig::timeout);
        let backend = Backend::with_clock("db", config, Clock::tokio()).unwrap();
        let pool = Arc::new(Semaphore::new(0));
        let mut random = Rng::with_seed(self.seed);
        let (mut record, mut running) = (Record::default(), JoinSet::new());
        let mut sources: Vec<_> = self.clients.iter().map(|_| Source::default()).collect();
        let (mut connections, mut callers) = (0, (0..self.callers).cycle());
        for tick in 0..self.seconds * 1000 {
            let now = f64::from(tick) / 1000.0;
            resize(&pool, &mut connections, (self.pool)(now));
            while let Some(ended) = running.try_join_next() {
                let (source, call): (usize, Call) = ended.unwrap();
                sources[source].waiting -= 1;
                record.calls.push(call);
            }
            for (index, (priority, clients)) in self.clients.iter().enumerate() {
                for _ in 0..sources[index].arrivals(clients, tick, &mut random) {
                    let work = (self.work)(now) * self.spread.draw(&mut random);
                    let work = ms((work * 1000.0).round().max(1.0) as u64);
                    let call = Call::new(tick, *priority, work);
                    let backend = backend.for_caller(callers.next().unwrap());
                    let mut call = Box::pin(call.make(backend, pool.clone(), self.patience));
                    // Most calls are refused at once, and need no task.
                    if let Some(refused) = (&mut call).now_or_never() {
                        sources[index].rest(tick);
                        record.calls.push(refused);
                    } else {
                        sources[index].waiting += 1;
                        running.spawn(call.map(move |call| (index, call)));
                    }
                }
            }
            if tick % 100 == 0 {
                record.limits.push(backend.load().limit);
            }
            sleep(ms(1)).await;
        }
        record.calls.extend(running.join_all().await.into_iter().map(|(_, call)| call));
        assert_eq!(backend.load().in_flight, 0, "a slot leaked");
        record
    }
}

/// A connection in use goes when its call ends.
fn resize(pool: &Arc<Semaphore>, connections: &mut usize, wanted: usize) {
    pool.add_permits(wanted.saturating_sub(*connections));
    for _ in wanted..*connections {
        tokio::spawn(pool.clone().acquire_owned().map(|connection| connection.unwrap().forget()));
    }
    *connections = wanted;
}

/// The state of one group of clients.
#[derive(Default)]
struct Source {
    /// Expected arrivals until the next real one.
    gap: f64,
    /// Calls in flight.
    waiting: u32,
    /// The ticks of the refusals in the last 50 ms.
    refusals: VecDeque<u32>,
}

impl Source {
    fn rest(&mut self, tick: u32) {
        self.refusals.push_back(tick);
    }

    fn arrivals(&mut self, clients: &Clients, tick: u32, random: &mut Rng) -> u32 {
        while self.refusals.front().is_some_and(|refused| *refused + 50 <= tick) {
            self.refusals.pop_front();
        }
        match *clients {
            Clients::Open(ref rate) => {
                self.gap -= rate(f64::from(tick) / 1000.0) / 1000.0;
                let mut arrivals = 0;
                while self.gap < 0.0 {
                    self.gap += exponential(random);
                    arrivals += 1;
                }
                arrivals
            }
            Clients::Closed(count) => count - self.waiting - self.refusals.len() as u32,
            Clients::Bursts { size, every } => size * u32::from(tick % (every * 1000) == 1000),
            Clients::Crowd { size, over } => {
                let by = |tick: u32| size * tick.saturating_sub(1000).min(over) / over;
                by(tick + 1) - by(tick)
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Call {
    /// The time from the start of the scenario to its arrival.
    arrived: Duration,
    priority: Priority,
    work: Duration,
    /// None if it was shed.
    took: Option<Duration>,
    /// How long it waited to be shed.
    shed_after: Duration,
}

impl Call {
    fn new(tick: u32, priority: Priority, work: Duration) -> Self {
        Self { arrived: ms(tick.into()), priority, work, took: None, shed_after: Duration::ZERO }
    }

    async fn make(self, backend: Backend, pool: Arc<Semaphore>, patience: Duration) -> Self {
        let start = Instant::now();
        let query = async {
            let _connection = pool.acquire().await.unwrap();
            sleep(self.work).await;
            Ok::<_, Infallible>(())
        };
        match timeout(patience, backend.call_as(self.priority, query, |_| Outcome::Success)).await {
            Ok(Ok(())) => Self { took: Some(start.elapsed()), ..self },
            Ok(Err(CallError::Refused(refusal))) if refusal.reason() != Reason::Timeout => {
                Self { shed_after: start.elapsed(), ..self }
            }
            _ => Self { took: Some(start.elapsed()), work: Duration::ZERO, ..self },
        }
    }
}

/// What happened. A span selects calls by the second in which they arrived.
#[derive(Default)]
pub(crate) struct Record {
    calls: Vec<Call>,
    /// Ten a second.
    limits: Vec<Option<u32>>,
}

impl Record {
    fn during(&self, span: Range<u32>) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(move |call| span.contains(&(call.arrived.as_secs() as u32)))
    }

    /// The mean number of connections at work.
    pub(crate) fn busy(&self, span: Range<u32>) -> f64 {
        let answered = self.during(span.clone()).filter(|call| call.took.is_some());
        answered.map(|call| call.work).sum::<Duration>().as_secs_f64() / span.len() as f64
    }

    /// The p99 of the admitted calls, over what it would be if none had queued.
    pub(crate) fn slowdown(&self, span: Range<u32>) -> f64 {
        let (took, work): (Vec<_>, Vec<_>) =
            self.during(span).filter_map(|call| Some((call.took?, call.work))).unzip();
        p99(took).div_duration_f64(p99(work))
    }

    /// The share of the calls of this priority that were answered.
    pub(crate) fn answered(&self, priority: Priority, span: Range<u32>) -> f64 {
        let calls = || self.during(span.clone()).filter(|call| call.priority == priority);
        calls().filter(|call| call.took.is_some()).count() as f64 / calls().count() as f64
    }

    /// The mean number of connections that worked during `span` on calls which were then answered.
    pub(crate) fn mean_busy(&self, span: Range<u32>) -> f64 {
        let (from, to) = (SECOND * span.start, SECOND * span.end);
        let overlaps = self.calls.iter().filter_map(|call| {
            let end = call.arrived + call.took?;
            end.min(to).checked_sub(end.saturating_sub(call.work).max(from))
        });
        overlaps.sum::<Duration>().div_duration_f64(to - from)
    }

    /// The least that [`Self::mean_busy`] is in any two seconds of `span`.
    pub(crate) fn least_busy(&self, span: Range<u32>) -> f64 {
        let busy = |second| self.mean_busy(second..second + 2);
        (span.start..span.end - 1).map(busy).fold(f64::INFINITY, f64::min)
    }

    /// The most seconds that an admitted call queued, in the gate and in the server.
    pub(crate) fn longest_delay(&self, span: Range<u32>) -> f64 {
        let delays = self.during(span).filter_map(|call| call.took?.checked_sub(call.work));
        delays.max().expect("calls were admitted").as_secs_f64()
    }

    /// The longest that a call waited only to be shed.
    pub(crate) fn slowest_refusal(&self, span: Range<u32>) -> Duration {
        self.during(span).map(|call| call.shed_after).max().unwrap_or_default()
    }

    pub(crate) fn least_limit(&self, span: Range<u32>) -> u32 {
        let limits = &self.limits[span.start as usize * 10..span.end as usize * 10];
        limits.iter().flatten().copied().min().unwrap()
    }

    pub(crate) fn shed(&self) -> usize {
        self.calls.iter().filter(|call| call.took.is_none()).count()
    }

    pub(crate) fn mean_limit(&self, span: Range<u32>) -> f64 {
        let limits = &self.limits[span.start as usize * 10..span.end as usize * 10];
        let sum: f64 = limits.iter().map(|limit| limit.map_or(f64::INFINITY, f64::from)).sum();
        sum / limits.len() as f64
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Server {
    pub(crate) pool: usize,
    /// The mean seconds that a call holds a connection.
    pub(crate) work: f64,
    pub(crate) spread: Spread,
}

impl Server {
    /// Arrivals at `load` times the capacity.
    pub(crate) fn flood(self, load: f64) -> Clients {
        Clients::Open(steady(load * self.pool as f64 / self.work))
    }

    pub(crate) fn under(self, clients: Clients, seconds: u32) -> Scenario {
        Scenario {
            concurrency: Concurrency::Auto,
            pool: steady(self.pool),
            work: steady(self.work),
            spread: self.spread,
            clients: vec![(Priority::Normal, clients)],
            patience: HOUR,
            timeout: None,
            callers: 1,
            seconds,
            seed: 1,
        }
    }
}

/// Checks that the pool is 90% used, and that the p99 is within three times that without a queue.
pub(crate) fn check_settled(
    misses: &mut Misses,
    case: impl Debug,
    record: &Record,
    pool: usize,
    span: Range<u32>,
) {
    let (used, slowdown) = (record.busy(span.clone()) / pool as f64, record.slowdown(span));
    let found = format!("{used:.2} of the pool used, p99 {slowdown:.2} times unloaded");
    misses.check(used >= 0.9 && slowdown <= 3.0, case, found);
}

pub(crate) fn check_nothing_shed(misses: &mut Misses, case: impl Debug, scenario: Scenario) {
    let shed = scenario.run().shed();
    misses.check(shed == 0, case, format!("{shed} shed"));
}
