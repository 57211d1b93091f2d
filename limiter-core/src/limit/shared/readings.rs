//! What Redis has said about keys in the last second, so that refused requests need not ask it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::expiring::ExpiringMap;
use crate::algorithms::demand::{Demand, Reading, Timing};
use crate::store::memory::Digest;
use crate::values::quota::Quota;
use crate::values::time::{Moment, nanos};

/// How long a refusal is repeated without asking, and so how late a reset or a refund on another
/// replica can take effect.
const LIFETIME: Duration = Duration::from_secs(1);
/// The most peeks a second that one limit makes for requests which another has refused.
const PEEKS_PER_SECOND: u32 = 32;

#[derive(Debug)]
pub(super) struct ReadingCache {
    keys: ExpiringMap<Known>,
    /// A token bucket for peeks, as the moment at which it is full again.
    peeks_regained: AtomicU64,
}

#[derive(Debug, Default, Clone, Copy)]
struct Known {
    reading: Option<CachedReading>,
    /// When this replica last corrected the bucket. A reading asked for before that is outdated.
    corrected: Moment,
    next_peek: Moment,
}

/// A key as Redis had it, some time between `asked` and `answered`.
#[derive(Debug, Clone, Copy)]
pub(super) struct CachedReading {
    pub(super) quota: Quota,
    pub(super) demand: Option<Demand>,
    pub(super) found: Reading,
    pub(super) asked: Moment,
    pub(super) answered: Moment,
}

impl ReadingCache {
    pub(super) fn new() -> Self {
        Self { keys: ExpiringMap::new(), peeks_regained: 0.into() }
    }

    /// The key as it is now, if its backlog is known to be too large for `demand`. Other replicas only make
    /// it larger, short of a reset or a refund.
    pub(super) fn refusal(
        &self,
        key: Digest,
        quota: &Quota,
        demand: &Demand,
        now: Moment,
    ) -> Option<Reading> {
        let seen = self.keys.get(key, now)?.reading?;
        if seen.quota != *quota || now >= seen.asked + LIFETIME {
            return None;
        }
        // The least that the backlog can be decides; the most that it can be gives the wait.
        let Reading { backlog, timing, .. } = seen.found;
        if quota.is_bucket() {
            let backlog = |from| backlog.saturating_sub(quota.ticks_in(now.since(from)));
            return (!demand.fits(backlog(seen.asked)))
                .then(|| Reading::of_bucket(backlog(seen.answered), 0));
        }
        // A tally's reading has the wait only for the demand that it was read with.
        let holds = seen.demand == Some(*demand) && nanos(now.since(seen.asked)) < timing.next;
        let [next, reset] = [timing.next, timing.reset]
            .map(|time| time.saturating_sub(nanos(now.since(seen.answered))));
        (holds && !demand.fits(backlog))
            .then_some(Reading { timing: Timing { next, reset, ..timing }, ..seen.found })
    }

    pub(super) fn put(&self, key: Digest, reading: CachedReading) {
        self.keys.update(key, reading.answered, LIFETIME, |known| {
            if reading.asked > known.corrected {
                known.reading = Some(reading);
            }
        });
    }

    /// Forgets the key's reading, and any that is on its way.
    pub(super) fn outdate(&self, key: Digest, now: Moment) {
        self.keys
            .update(key, now, LIFETIME, |known| (known.reading, known.corrected) = (None, now));
    }

    /// Whether the key may be peeked at now. If so, the peek is counted.
    pub(super) fn may_peek(&self, key: Digest, now: Moment) -> bool {
        let spend = |regained: u64| {
            let regained = regained.max(now.0) + nanos(LIFETIME / PEEKS_PER_SECOND);
            (regained <= (now + LIFETIME).0).then_some(regained)
        };
        let claim = |known: &mut Known| {
            let is_due = now >= known.next_peek;
            known.next_peek = if is_due { now + LIFETIME } else { known.next_peek };
            is_due
        };
        self.keys.get(key, now).is_none_or(|known| now >= known.next_peek)
            && self.peeks_regained.fetch_update(Relaxed, Relaxed, spend).is_ok()
            && self.keys.update(key, now, LIFETIME, claim) == Some(true)
    }
}
