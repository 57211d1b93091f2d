//! Quotas that a table knows by number, so that a bucket need not store them.

use std::num::NonZeroU16;

use crate::values::quota::Quota;

/// A quota, with its number in one table if it has one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tier {
    pub(crate) quota: Quota,
    pub(super) id: Option<TierId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct TierId(NonZeroU16);

impl TierId {
    pub(super) const FIRST: Self = Self(NonZeroU16::MIN);

    #[inline]
    fn index(self) -> usize {
        usize::from(self.0.get() - 1)
    }
}

impl Tier {
    /// A tier that suits any table. There can be any number of these, as each bucket stores its own.
    pub(crate) fn unnumbered(quota: Quota) -> Self {
        Self { quota, id: None }
    }
}

impl AsRef<Quota> for Tier {
    fn as_ref(&self) -> &Quota {
        &self.quota
    }
}

/// Every tier that a table has numbered, each with the one in force in its place, which may be itself.
#[derive(Debug, Default)]
pub(crate) struct Tiers(Vec<(Tier, TierId)>);

impl Tiers {
    /// The tier of `quota`, which gets a number unless they have run out.
    pub(super) fn number(&mut self, quota: Quota) -> Tier {
        if let Some((known, _)) = self.0.iter().find(|(tier, _)| tier.quota == quota) {
            return *known;
        }
        let id = u16::try_from(self.0.len() + 1).ok().and_then(NonZeroU16::new).map(TierId);
        self.0.extend(id.map(|own| (Tier { quota, id }, own)));
        Tier { quota, id }
    }

    #[inline]
    pub(super) fn get(&self, id: TierId) -> &Tier {
        &self.0[id.index()].0
    }

    pub(super) fn in_force<'a>(&'a self, tier: &'a Tier) -> &'a Tier {
        tier.id.map_or(tier, |id| self.get(self.0[id.index()].1))
    }

    /// Puts the tiers `in_force` in force, and the second of each pair in `moves` in place of the first.
    pub(super) fn change(&mut self, in_force: &[Tier], moves: &[(Tier, Tier)]) {
        for (tier, successor) in &mut self.0 {
            let moved = || moves.iter().find(|(from, _)| from.id == Some(*successor))?.1.id;
            *successor =
                tier.id.filter(|_| in_force.contains(tier)).or_else(moved).unwrap_or(*successor);
        }
    }
}
