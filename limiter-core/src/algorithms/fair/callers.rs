//! A bounded table of what is known about each caller.

use hashbrown::HashTable;

/// A table is pruned when it has this many callers, or twice as many as its last pruning left.
const PRUNE_AT: usize = 512;
/// Pruning keeps this many of the heaviest callers, so a flood of new ones cannot displace those.
const KEPT: usize = 128;

/// Whom a call is made for: the digest of a `share_by` key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallerId(pub(crate) u64);

impl CallerId {
    /// The one caller of all calls that name none.
    pub(crate) const UNNAMED: Self = Self(u64::MAX);

    /// This caller's bit in a 64-bit set, which it shares with others.
    #[inline]
    pub(crate) fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Debug)]
pub(crate) struct Callers<T> {
    table: HashTable<(CallerId, T)>,
    prune_at: usize,
}

impl<T> Default for Callers<T> {
    fn default() -> Self {
        Self { table: HashTable::new(), prune_at: PRUNE_AT }
    }
}

impl<T: Default> Callers<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline]
    pub(crate) fn get(&self, caller: CallerId) -> Option<&T> {
        self.table.find(caller.0, |(own, _)| *own == caller).map(|(_, known)| known)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, caller: CallerId) -> Option<&mut T> {
        self.table.find_mut(caller.0, |(own, _)| *own == caller).map(|(_, known)| known)
    }

    /// The caller's entry, which may be new. To make room, callers of little `weight` are forgotten.
    /// One of infinite weight never is, so the user must bound the number of those.
    #[inline]
    pub(crate) fn entry(&mut self, caller: CallerId, weight: impl Fn(&T) -> f32) -> &mut T {
        if self.table.len() >= self.prune_at && self.get(caller).is_none() {
            self.prune(weight);
        }
        let entry = self.table.entry(caller.0, |(own, _)| *own == caller, |(own, _)| own.0);
        &mut entry.or_insert_with(|| (caller, T::default())).into_mut().1
    }

    #[cold]
    fn prune(&mut self, weight: impl Fn(&T) -> f32) {
        let weights = self.table.iter().map(|(_, known)| weight(known));
        let mut finite: Vec<_> = weights.filter(|weight| weight.is_finite()).collect();
        if let Some(surplus) = finite.len().checked_sub(KEPT + 1) {
            let (_, &mut heaviest_dropped, _) =
                finite.select_nth_unstable_by(surplus, f32::total_cmp);
            self.retain(|known| weight(known) > heaviest_dropped);
        }
        self.prune_at = PRUNE_AT.max(2 * self.table.len());
        self.table.shrink_to(self.prune_at, |(own, _)| own.0);
    }

    #[inline]
    pub(crate) fn remove(&mut self, caller: CallerId) {
        drop(
            self.table.find_entry(caller.0, |(own, _)| *own == caller).map(|entry| entry.remove()),
        );
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (CallerId, &T)> {
        self.table.iter().map(|(caller, known)| (*caller, known))
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.table.retain(|(_, known)| keep(known));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_new_callers_displaces_neither_the_heavy_nor_the_pinned() {
        let (mut callers, mut random) = (Callers::<f32>::default(), fastrand::Rng::with_seed(1));
        *callers.entry(CallerId(1), |weight| *weight) = 50.0;
        *callers.entry(CallerId(2), |weight| *weight) = f32::INFINITY;
        for _ in 0..100_000 {
            *callers.entry(CallerId(random.u64(3..)), |weight| *weight) = random.f32();
            assert!(callers.len() <= PRUNE_AT);
        }
        assert_eq!(
            [1, 2].map(|id| callers.get(CallerId(id)).copied()),
            [50.0, f32::INFINITY].map(Some)
        );
    }
}
