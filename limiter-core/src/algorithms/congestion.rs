//! Tells a backend that is queueing from one that is merely slow or uneven.
//!
//! Latency alone cannot: it varies by route and by the minute. A queue has a signature of its own,
//! which is that each doubling of the calls in flight nearly doubles their latency. So calls are
//! sorted into bands by how many were in flight when they began, and congestion is a staircase of
//! bands. A backend that turns slow for all callers alike makes one step, not several.

use std::time::Duration;

use crate::values::time::Moment;

/// A band is a step up if its latency is this many times that of the band below.
const STEP: f64 = 1.4;
const STEPS: usize = 3;
/// The smallest ratio of the latency at the top to that at the foot. Drift and chance make lower staircases.
const HEIGHT: f64 = 4.0;
/// With fewer calls in flight than 2^5, a queue does little harm and chance makes staircases.
const LOWEST_TOP_BAND: usize = 5;
/// Latency that rises more slowly than this, in seconds per second, may be a healthy backend's
/// drift, and needs one more step.
const STEEP: f64 = 0.1;
const MIN_SAMPLES: f64 = 4.0;
/// A band's statistics follow about this many of its latest calls.
const MEMORY: f64 = 64.0;
const FORGET_AFTER: Duration = Duration::from_secs(120);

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
    in_flight: f64,
    gave_up: f64,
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

    /// The standard error of `latency`.
    fn error(&self) -> f64 {
        (self.variance / self.count).sqrt()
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
    /// The start of its latest call.
    latest: Moment,
}

/// What the bands say after one more call.
#[derive(Debug, Clone, Copy)]
pub(super) enum Finding {
    /// More calls in flight did not make them slower.
    Flat,
    Unclear,
    /// The calls below the staircase, and the calls per second at its top.
    Congested {
        base: Stats,
        throughput: f64,
    },
}

/// Band `i` has the calls that began with 2^i or more in flight.
#[derive(Debug, Default)]
pub(super) struct Bands([Band; 21]);

impl Bands {
    pub(super) fn add(&mut self, sample: &Sample) -> Finding {
        let top = (sample.in_flight.max(1).ilog2() as usize).min(self.0.len() - 1);
        let band = &mut self.0[top];
        // Traffic has been elsewhere meanwhile, so what the band knew is of another time.
        if sample.started.since(band.latest) > sample.latency.max(Duration::from_secs(1)) {
            *band = Band::default();
        }
        band.stats.add(sample, MEMORY);
        band.latest = band.latest.max(sample.started);

        let top = &self.0[..=top];
        let usable = |band: &&Band| {
            band.stats.count >= MIN_SAMPLES && sample.started.since(band.latest) < FORGET_AFTER
        };
        let known = top.iter().rev().take_while(usable).count();
        // A band's first calls are much like the last of the band below, so look one further down.
        let ([.., below, _, highest] | [below, highest]) = &top[top.len() - known..] else {
            return Finding::Unclear;
        };
        let mut pairs = top[top.len() - known..].windows(2).rev();
        let steps =
            pairs.by_ref().take_while(|pair| is_step(&pair[0].stats, &pair[1].stats)).count();
        let foot = &top[top.len() - 1 - steps];
        let rise = highest.stats.latency - foot.stats.latency;
        let steep = rise >= STEEP * highest.latest.since(foot.latest).as_secs_f64();
        let (least_steps, height) = if steep { (STEPS, HEIGHT) } else { (STEPS + 1, 2.0 * HEIGHT) };
        let high = highest.stats.latency >= height * foot.stats.latency;
        // A timeout cuts the staircase off, so there it is the timeouts that must climb.
        let calm = top.iter().rev().take(known).find(|band| band.stats.gave_up < 0.1);
        let foot = match calm {
            Some(calm) if highest.stats.gave_up > 0.5 => Some(calm),
            _ => (high && steps >= least_steps).then_some(foot),
        };
        match foot.filter(|_| top.len() > LOWEST_TOP_BAND) {
            Some(foot) => {
                let served = if highest.stats.gave_up > 0.5 { foot } else { highest };
                Finding::Congested { base: foot.stats, throughput: served.stats.throughput() }
            }
            None if highest.stats.latency < 1.2 * below.stats.latency => Finding::Flat,
            None => Finding::Unclear,
        }
    }
}

/// Whether the rise from `low` to `high` is large enough to matter, and too large for chance.
fn is_step(low: &Stats, high: &Stats) -> bool {
    high.latency >= STEP * low.latency
        && high.latency - low.latency > 2.0 * low.error().hypot(high.error())
}
