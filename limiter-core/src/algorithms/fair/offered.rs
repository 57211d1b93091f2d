//! How much each caller asks for, whether or not it gets it.
//!
//! A caller's *offered load* is its request rate times the cost of one request. It tells an abuser
//! from the rest even when the abuser has spread itself over addresses that each hold little.

use std::time::Duration;

use super::callers::{CallerId, Callers};
use crate::values::time::Moment;

/// One request adds at most this much load, so that a lone slow call does not make its caller heavy.
const MAX_LOAD_PER_REQUEST: f32 = 0.25;

/// A caller with less load than this, or fewer requests a second, is not what overloads anything.
const HEAVY_LOAD: f32 = 0.15;
const HEAVY_RATE: f32 = 3.0;

/// Adds `sample` to a moving `mean` that follows about the latest `memory` samples.
#[inline(always)]
pub(crate) fn moving_mean(mean: Option<Duration>, sample: Duration, memory: u32) -> Duration {
    mean.map_or(sample, |mean| (mean * (memory - 1) + sample) / memory)
}

/// How a caller compares with the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weight {
    /// Nobody is heavy.
    Even,
    Light,
    Heavy,
}

/// Requests a second, averaged over about the last second.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct RequestRate {
    rate: f32,
    as_of: Moment,
}

impl RequestRate {
    pub(crate) fn at(self, now: Moment) -> f32 {
        if self.is_zero() { 0.0 } else { self.rate * (-now.since(self.as_of).as_secs_f32()).exp() }
    }

    #[inline]
    pub(crate) fn is_zero(self) -> bool {
        self.rate == 0.0
    }

    pub(crate) fn count(&mut self, now: Moment) {
        *self = Self { rate: self.at(now) + 1.0, as_of: self.as_of.max(now) };
    }

    /// The calls that would be in progress if every request ran for `cost`.
    pub(crate) fn load(self, cost: Duration, now: Moment) -> f32 {
        self.at(now) * cost.as_secs_f32().min(MAX_LOAD_PER_REQUEST)
    }
}

/// Whether a caller that offers `load` is clearly below its share: it asks for under half of what the
/// `heaviest` does, and for at most half of the `capacity`.
pub(crate) fn is_light(load: f32, heaviest: f32, capacity: f32) -> bool {
    2.0 * load < heaviest && 2.0 * load <= capacity
}

/// The loads offered to something that serves one request at a time, whose capacity is 1.
#[derive(Debug, Default)]
pub(crate) struct OfferedLoads {
    callers: Callers<Offered>,
    heaviest: Option<(CallerId, Offered)>,
}

#[derive(Debug, Default, Clone, Copy)]
struct Offered {
    rate: RequestRate,
    /// The mean cost of this caller's requests, where that has been measured.
    measured: Option<Duration>,
    cost: Duration,
}

impl Offered {
    fn load(&self, now: Moment) -> f32 {
        self.rate.load(self.cost, now)
    }
}

impl OfferedLoads {
    /// Counts a request that costs `usual` unless its caller's are known to differ. Returns how that
    /// caller compares with the heaviest.
    pub(crate) fn ask(&mut self, caller: CallerId, usual: Duration, now: Moment) -> Weight {
        let own = self.callers.entry(caller, |known| known.load(now));
        own.rate.count(now);
        own.cost = own.measured.unwrap_or(usual);
        let (own, load) = (*own, own.load(now));
        let other = self.heaviest.filter(|(id, known)| *id != caller && known.load(now) > load);
        let (_, heaviest) = *self.heaviest.insert(other.unwrap_or((caller, own)));
        let is_heavy = heaviest.load(now) >= HEAVY_LOAD && heaviest.rate.at(now) >= HEAVY_RATE;
        match is_light(load, heaviest.load(now), 1.0) {
            _ if !is_heavy => Weight::Even,
            true => Weight::Light,
            false => Weight::Heavy,
        }
    }

    /// Takes note of what one of the caller's requests has cost.
    pub(crate) fn measure(&mut self, caller: CallerId, cost: Duration) {
        if let Some(own) = self.callers.get_mut(caller) {
            own.measured = Some(moving_mean(own.measured, cost, 8));
        }
    }
}
