//! A request's charges to keys in memory, which are made together or not at all.

use smallvec::SmallVec;

use super::limit_table::KeyRef;
use crate::algorithms::counting;
use crate::algorithms::demand::{Demand, Reading};
use crate::values::decision::Decision;
use crate::values::time::Moment;

/// One request's attempt to charge one key.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Reservation<'a> {
    key: KeyRef<'a>,
    /// `None` if the cost can never fit.
    demand: Option<Demand>,
    /// The key as the attempt found it.
    pub(crate) found: Reading,
}

impl<'a> Reservation<'a> {
    #[inline]
    pub(crate) fn new(key: KeyRef<'a>, demand: Option<Demand>) -> Self {
        Self { key, demand, found: Reading::default() }
    }

    /// Whether its bucket has a queue, in which a refused request might wait instead.
    #[inline]
    pub(crate) fn may_pass_later(&self) -> bool {
        self.key.tier.quota.is_leaky()
    }

    /// `taken` is the result of [`reserve_all`].
    #[inline(always)]
    pub(crate) fn decision(&self, taken: bool) -> Decision {
        counting::decide(&self.key.tier.quota, self.demand.as_ref(), &self.found, taken)
    }

    #[inline]
    pub(crate) fn fits(&self) -> bool {
        self.demand.is_some_and(|demand| demand.fits(self.found.backlog))
    }
}

/// Charges all of `reservations`, which are to different keys, or none. Returns which.
#[inline(always)]
pub(crate) fn reserve_all(reservations: &mut [Reservation<'_>], now: Moment) -> bool {
    let [only] = reservations else { return reserve_several(reservations, now) };
    only.found = only.key.reserve(only.demand.as_ref(), now);
    only.fits()
}

/// Holds every lock until the verdict. They are taken in the order of their addresses, which rules
/// out deadlock.
fn reserve_several(reservations: &mut [Reservation<'_>], now: Moment) -> bool {
    let mut sorted: SmallVec<[_; 4]> = reservations.iter_mut().collect();
    sorted.sort_unstable_by_key(|own| own.key.lock_address());
    let mut locked = SmallVec::<[_; 4]>::new();
    let mut all_fit = true;
    for group in sorted.chunk_by_mut(|a, b| a.key.lock_address() == b.key.lock_address()) {
        let mut shard = group[0].key.lock(now);
        for own in group.iter_mut() {
            own.found = own.key.attempt(&mut shard, own.demand.as_ref(), false);
            all_fit &= own.fits();
        }
        locked.push((shard, group));
    }
    for (shard, group) in locked.iter_mut().filter(|_| all_fit) {
        for own in group.iter_mut() {
            // Two keys of one request may share an overflow state, and both have been promised.
            let demand = own.demand.map(|demand| Demand { tolerance: u128::MAX, ..demand });
            own.found.timing = own.key.attempt(shard, demand.as_ref(), true).timing;
        }
    }
    all_fit
}
