//! The smallest count that each key of a limit would have needed, at the limit's period and algorithm.

use std::collections::VecDeque;

use ahash::AHashMap;

use crate::limit::Digest;
use crate::values::quota::{Algorithm, Quota};
use crate::values::rate::Span;
use crate::values::time::nanos;

/// Past this many keys, half of them are dropped by their digests, which leaves a fair sample.
const MAX_KEYS: usize = 16_384;
/// The number of counts with which each key's bucket is simulated, side by side.
const STEPS: usize = 64;
/// A window is followed in this many slices, and so may seem longer by one slice.
const SLICES: u64 = 256;
/// The advice leaves fewer than one key in this many refused.
const ONE_IN: usize = 1_000;

pub(super) struct Needs {
    quota: Quota,
    /// 1 to 10, and then ten steps for each power of ten.
    ladder: [u64; STEPS],
    /// For each count of `ladder`: the tokens that it refills in a second, and those that it holds.
    rates: [f32; STEPS],
    sizes: [f32; STEPS],
    keys: AHashMap<Digest, Need>,
    /// Only keys whose digests are at most this are followed.
    sampled_up_to: u64,
}

struct Need {
    /// The smallest count that passes all of the key's requests; `u64::MAX` if none of the ladder does.
    count: u64,
    /// The time of the key's latest request, in nanoseconds since 1970.
    last: u64,
    state: Spent,
}

enum Spent {
    /// The tokens spent and not regained, under each count of the ladder.
    Buckets(Box<[f32; STEPS]>),
    /// When each slice expires and its tokens, and the sum of those.
    Tally(VecDeque<(u64, u64)>, u64),
}

impl Needs {
    /// `None` for requests in flight, of which a log says nothing.
    pub(super) fn of(quota: Quota) -> Option<Self> {
        const DECADE: [u64; 10] = [12, 15, 20, 25, 30, 40, 50, 60, 80, 100];
        let rate = (!quota.is_concurrency()).then(|| quota.rate())?;
        let unit = 10_u64.pow(rate.count.max(1).ilog10().saturating_sub(4));
        let ladder: [u64; STEPS] = std::array::from_fn(|step| match step.checked_sub(10) {
            None => unit * (step as u64 + 1),
            Some(step) => unit.saturating_mul(DECADE[step % 10] * 10_u64.pow(step as u32 / 10)),
        });
        // A leaky bucket keeps its queue.
        let size = |count: u64| if quota.is_leaky() { quota.burst() } else { count } as f32 + 0.001;
        let rates = ladder.map(|count| count as f32 / rate.period.as_secs_f32());
        Some(Self {
            quota,
            ladder,
            rates,
            sizes: ladder.map(size),
            keys: AHashMap::new(),
            sampled_up_to: u64::MAX,
        })
    }

    /// `now` is in nanoseconds since 1970, and never falls.
    pub(super) fn charge(&mut self, key: Digest, cost: u64, now: u64) {
        if self.keys.len() == MAX_KEYS {
            self.sampled_up_to /= 2;
            self.keys.retain(|key, _| key.0 <= self.sampled_up_to);
        }
        if key.0 > self.sampled_up_to {
            return;
        }
        let Self { quota, ladder, rates, sizes, keys, .. } = self;
        let need = keys.entry(key).or_insert_with(|| {
            let state = if quota.is_bucket() {
                Spent::Buckets(Box::new([0.0; STEPS]))
            } else {
                Spent::Tally(VecDeque::new(), 0)
            };
            Need { count: 0, last: now, state }
        });
        let count = match &mut need.state {
            Spent::Buckets(levels) => {
                let (seconds, mut overflowing) = ((now - need.last) as f32 / 1e9, 0);
                for ((level, rate), size) in levels.iter_mut().zip(&*rates).zip(&*sizes) {
                    *level = (*level - rate * seconds).max(0.0) + cost as f32;
                    overflowing += u32::from(*level > *size);
                }
                // Whenever a count overflows, so do all smaller ones.
                ladder.get(overflowing as usize).copied().unwrap_or(u64::MAX)
            }
            Spent::Tally(slices, sum) => {
                while let Some(&(expiry, tokens)) = slices.front()
                    && expiry <= now
                {
                    slices.pop_front();
                    *sum -= tokens;
                }
                let length = nanos(quota.rate().period);
                let expiry = if quota.algorithm == Algorithm::Calendar {
                    quota.period_at(now).end
                } else {
                    now + length
                };
                match slices.back_mut() {
                    Some((last, tokens))
                        if *last / length.div_ceil(SLICES) == expiry / length.div_ceil(SLICES) =>
                    {
                        (*last, *tokens) = (expiry, *tokens + cost);
                    }
                    _ => slices.push_back((expiry, cost)),
                }
                *sum += cost;
                *sum
            }
        };
        (need.count, need.last) = (need.count.max(count), now);
    }

    /// The number of keys, which is an estimate once they are sampled.
    pub(super) fn keys(&self) -> u64 {
        (self.keys.len() as u64) << self.sampled_up_to.leading_zeros()
    }

    /// The smallest rate that would have refused under 0.1% of the keys.
    pub(super) fn advice(&self) -> Option<String> {
        let mut counts = Vec::from_iter(self.keys.values().map(|need| need.count));
        counts.sort_unstable();
        let spared = counts.len().checked_sub(counts.len().div_ceil(ONE_IN).max(1))?;
        let count = Some(counts[spared].max(1)).filter(|count| *count < u64::MAX)?;
        let written = self.quota.to_string();
        let per =
            written.split([' ', ',']).find_map(|word| Some(word.split_once('/')?.1.to_owned()));
        Some(format!(
            "{count}/{}",
            per.unwrap_or_else(|| Span(self.quota.rate().period).to_string())
        ))
    }
}
