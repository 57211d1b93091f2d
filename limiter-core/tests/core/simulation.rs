//! Clients and a pooled server on either side of a `Backend`, in simulated time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use limiter_core::{Backend, BackendConfig, CallError, Clock, Concurrency, Outcome, Priority};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::support::ms;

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
    pub(crate) seconds: u32,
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
        let backend = Backend::with_clock("db", config, Clock::tokio()).unwrap();
        let pool = Arc::new(Semaphore::new(0));
        let mut random = Rng::with_seed(1);
        let (mut record, mut running) = (Record::default(), JoinSet::new());
        let mut sources: Vec<_> = self.clients.iter().map(|_| Source::default()).collect();
        let mut connections = 0;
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
                    let call = Call { second: tick / 1000, priority: *priority, work, took: None };
                    let mut call =
                        Box::pin(call.make(backend.clone(), pool.clone(), self.patience));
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
        while self.refusals.pop_front_if(|refused| *refused + 50 <= tick).is_some() {}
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
        }
    }
}

#[derive(Clone, Copy)]
struct Call {
    second: u32,
    priority: Priority,
    work: Duration,
    /// None if it was shed.
    took: Option<Duration>,
}

impl Call {
    async fn make(self, backend: Backend, pool: Arc<Semaphore>, patience: Duration) -> Self {
        let start = Instant::now();
        let query = async {
            let _connection = pool.acquire().await.unwrap();
            sleep(self.work).await;
            Ok::<_, Infallible>(())
        };
        match timeout(patience, backend.call_as(self.priority, query, |_| Outcome::Success)).await {
            Ok(Ok(())) => Self { took: Some(start.elapsed()), ..self },
            Ok(Err(CallError::Refused(_))) => self,
            Ok(Err(error)) => panic!("{error:?}"),
            Err(_) => Self { took: Some(patience), work: Duration::ZERO, ..self },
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
        self.calls.iter().filter(move |call| span.contains(&call.second))
    }

    /// The mean number of connections at work.
    pub(crate) fn busy(&self, span: Range<u32>) -> f64 {
        let answered = self.during(span.clone()).filter(|call| call.took.is_some());
        answered.map(|call| call.work).sum::<Duration>().as_secs_f64() / span.len() as f64
    }

    /// The p99 of the admitted calls, over what it would be if none had queued.
    pub(crate) fn slowdown(&self, span: Range<u32>) -> f64 {
        let p99 = |mut times: Vec<Duration>| {
            let rank = times.len() * 99 / 100;
            *times.select_nth_unstable(rank).1
        };
        let (took, work) =
            self.during(span).filter_map(|call| Some((call.took?, call.work))).unzip();
        p99(took).div_duration_f64(p99(work))
    }

    /// The share of the calls of this priority that were answered.
    pub(crate) fn answered(&self, priority: Priority, span: Range<u32>) -> f64 {
        let calls = || self.during(span.clone()).filter(|call| call.priority == priority);
        calls().filter(|call| call.took.is_some()).count() as f64 / calls().count() as f64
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
