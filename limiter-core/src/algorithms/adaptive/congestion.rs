//! Tells a backend that is queueing from one that is merely slow or uneven.
//!
//! Latency alone cannot: it varies by route and by the minute. A queue has a signature of its own,
//! which is that more calls in flight get no more done. So calls are sorted into bands by how many
//! were in flight when they began. The lowest bands have the unloaded latency, and a band that is
//! clearly slower suggests a queue.

use std::time::Duration;

use smallvec::SmallVec;

use crate::values::time::Moment;

const BANDS: usize = 21;
const MIN_SAMPLES: f64 = 4.0;
/// A band's statistics follow about this many of its latest calls, or two rounds if that is more.
const MEMORY: f64 = 64.0;
const FORGET_AFTER: Duration = Duration::from_secs(120);
/// The standard errors between a mean and its bounds. They are narrow, as a dip tests each finding.
const CONFIDENCE: f64 = 1.1;
/// A queue is suspected when this share of calls give up that would not with fewer in flight.
pub(super) const MAX_LOST: f64 = 0.12;
/// The backend has slowed when this many calls in a row are far slower than their bands.
const SLOW_RUN: u32 = 4;

/// One finished call.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sample {
    /// The calls in flight when it began, itself included.
    pub(crate) in_flight: u32,
    pub(crate) started: Moment,
    pub(crate) latency: Duration,
    /// It timed out or its client left, so the true latency is longer.
    pub(crate) gave_up: bool,
}

/// Running means over calls. Latencies are in seconds.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Stats {
    pub(super) count: f64,
    pub(super) latency: f64,
    variance: f64,
    pub(super) in_flight: f64,
    pub(super) gave_up: f64,
}

/// A confidence interval for a mean latency, in seconds.
#[derive(Debug, Clone, Copy)]
pub(super) struct Bounds {
    pub(super) low: f64,
    pub(super) high: f64,
}

impl Stats {
    /// Adds a sample. Past `memory` samples, older ones fade.
    pub(super) fn add(&mut self, sample: &Sample, memory: f64) {
        self.count = (self.count + 1.0).min(memory);
        let (weight, surprise) = (self.count.recip(), sample.latency.as_secs_f64() - self.latency);
        self.latency += weight * surprise;
        self.variance = (1.0 - weight) * (self.variance + weight * surprise * surprise);
        self.in_flight += weight * (f64::from(sample.in_flight) - self.in_flight);
        self.gave_up += weight * (f64::from(sample.gave_up) - self.gave_up);
    }

    /// The statistics of both sets of calls together.
    fn merged(self, other: Self) -> Self {
        let count = self.count + other.count;
        let mix = |own: f64, others: f64| (own * self.count + others * other.count) / count;
        Self {
            count,
            latency: mix(self.latency, other.latency),
            variance: mix(self.variance, other.variance),
            in_flight: mix(self.in_flight, other.in_flight),
            gave_up: mix(self.gave_up, other.gave_up),
        }
    }

    /// Where the true mean latency is likely to be, if calls have this `variation`.
    pub(super) fn bounds(&self, variation: f64) -> Bounds {
        let error = CONFIDENCE * variation / self.count.sqrt();
        Bounds { low: self.latency / (1.0 + error), high: self.latency / (1.0 - error).max(0.01) }
    }

    /// The standard deviation of the latencies, over their mean.
    pub(super) fn variation(&self) -> f64 {
        self.variance.sqrt() / self.latency.max(f64::MIN_POSITIVE)
    }

    /// Calls per second, by Little's law.
    pub(super) fn throughput(&self) -> f64 {
        self.in_flight / self.latency.max(f64::MIN_POSITIVE)
    }
}

#[derive(Debug, Default, Clone, Copy)]
struct Band {
    stats: Stats,
    /// The starts of its first and its latest call.
    first: Moment,
    latest: Moment,
}

/// What the bands say after one more call.
#[derive(Debug, Clone, Copy)]
pub(super) struct Finding {
    /// The calls in flight when that call began.
    in_flight: u32,
    /// The calls in its band.
    pub(super) top: Stats,
    /// The calls in the lowest bands, which seem to have had no queue.
    pub(super) base: Stats,
    /// The least that [`Self::height`] is likely to be.
    least_height: f64,
    /// The share of the calls that gave up, beyond the share that does with fewer in flight.
    pub(super) lost: f64,
    /// Whether the backend has slowed within the last few calls.
    pub(super) has_slowed: bool,
}

impl Finding {
    /// How many times as long as unloaded the calls took.
    pub(super) fn height(&self) -> f64 {
        (self.top.latency / self.base.latency.max(f64::MIN_POSITIVE)).max(1.0)
    }

    /// How many calls the backend was working on at once.
    pub(super) fn parallelism(&self) -> f64 {
        self.top.in_flight.min(self.in_flight.into()) / self.height()
    }

    /// Whether a dip should test for a queue. It takes less to suggest one while requests are kept waiting.
    pub(super) fn suggests_queue(&self, is_backed_up: bool) -> bool {
        let height = if is_backed_up { 1.8 } else { 3.5 };
        // A timeout caps the latency, so there it is the calls that give up that climb.
        let times_out = self.lost > MAX_LOST && self.lost * self.top.count >= 3.5;
        self.in_flight >= 12 && (self.least_height >= height || times_out)
    }
}

/// Band `i` has the calls that began with 2^i or more in flight.
#[derive(Debug, Default)]
pub(super) struct Bands {
    bands: [Band; BANDS],
    /// The calls in a row that were far slower than others with as many in flight.
    slow_run: u32,
    /// When such a run last showed that the backend had slowed.
    slowed: Option<Moment>,
}

fn band_of(in_flight: u32) -> usize {
    (in_flight.max(1).ilog2() as usize).min(BANDS - 1)
}

impl Bands {
    /// Bands that know only these calls.
    pub(super) fn of(stats: Stats, now: Moment) -> Self {
        let mut known = Self { slowed: Some(now), ..Self::default() };
        known.bands[band_of(stats.in_flight as u32)] = Band { stats, first: now, latest: now };
        known
    }

    /// Forgets everything when the backend slows. A queue cannot pass for that, as it at most doubles
    /// the latency within a band.
    fn notice_slowdown(&mut self, sample: &Sample) {
        let Band { stats: known, first, .. } = self.bands[band_of(sample.in_flight)];
        // The first calls of a band to finish are its quickest, so a young band says nothing.
        if known.count >= 2.0 * MIN_SAMPLES && sample.started.since(first) >= 2 * sample.latency {
            let far = 2.2 + 0.3 * known.variation().min(1.0);
            let is_slow = sample.latency.as_secs_f64() > far * known.latency;
            self.slow_run = if is_slow { self.slow_run + 1 } else { 0 };
        }
        if self.slow_run >= SLOW_RUN {
            *self = Self { slowed: Some(sample.started), ..Self::default() };
        }
    }

    /// `None` while the call's band has too few calls to go by.
    pub(super) fn add(&mut self, sample: &Sample) -> Option<Finding> {
        self.notice_slowdown(sample);
        let index = band_of(sample.in_flight);
        let band = &mut self.bands[index];
        // Traffic has been elsewhere meanwhile, so what the band knew is of another time.
        let lately = 10 * sample.latency;
        let is_old = sample.started.since(band.latest) > lately.max(Duration::from_secs(1));
        if band.stats.count == 0.0 || is_old {
            *band = Band { first: sample.started, ..Band::default() };
        }
        band.stats.add(sample, f64::from(2 << index).max(MEMORY));
        band.latest = band.latest.max(sample.started);
        let top = band.stats;
        if top.count < MIN_SAMPLES {
            return None;
        }
        let is_known = |band: &&Band| {
            band.stats.count > 0.0 && sample.started.since(band.latest) < FORGET_AFTER
        };
        let known = || self.bands[..=index].iter().rev().filter(is_known).map(|band| band.stats);
        // Fewer calls cannot get more done, so the backend has slowed since the calls of a band that did.
        let most_done = 1.4 * top.in_flight / top.bounds(top.variation()).low;
        let is_current = |band: &Stats| {
            let slowest = band.bounds(band.variation().max(top.variation())).high;
            band.count < 24.0 || band.in_flight / slowest <= most_done
        };
        let current: SmallVec<[_; BANDS]> = known().take_while(is_current).collect();
        let variation = current.iter().map(Stats::variation).fold(0.0, f64::max);
        // The lowest bands have few calls, so higher ones join them for as long as that lowers the bound.
        let (mut base, mut pooled) = (top, Stats::default());
        for band in current.iter().rev() {
            pooled = pooled.merged(*band);
            if pooled.bounds(variation).high < base.bounds(variation).high {
                base = pooled;
            }
        }
        let least_gave_up = known()
            .filter(|band| band.count >= 2.0 * MIN_SAMPLES)
            .fold(top.gave_up, |least, band| least.min(band.gave_up));
        Some(Finding {
            in_flight: sample.in_flight,
            top,
            base,
            least_height: top.bounds(variation).low
                / base.bounds(variation).high.max(f64::MIN_POSITIVE),
            has_slowed: current.len() < known().count()
                || self.slowed.is_some_and(|at| sample.started.since(at) < lately),
            lost: top.gave_up - least_gave_up,
        })
    }
}
